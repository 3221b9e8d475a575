"""Products on a matrix unit, a square of the result at a time.

The unit reads rows that lie evenly apart, so a task first copies its rows into scratch, and cuts
them there if they are float32. All its panels then share that copy.
"""

from __future__ import annotations

from fusewright.backends.cpu.calling import THREADS
from fusewright.backends.cpu.codegen import tiles
from fusewright.backends.cpu.codegen.dot import bfloat_pair
from fusewright.backends.cpu.codegen.memory import Pointer
from fusewright.backends.cpu.codegen.tiles import LANES, ROW_BYTES
from fusewright.backends.cpu.codegen.vector import F32, I32, U8, fma, where
from fusewright.backends.cpu.kernels.kernel import Kernel
from fusewright.backends.cpu.kernels.matrix_unit import PANEL_ROW_BYTES, STEP_BYTES, tile_kernel
from fusewright.backends.cpu.kernels.product import Product, finish_tile
from fusewright.backends.cpu.ops.packed import SQUARE
from fusewright.ir import dims
from fusewright.ir.dims import Size

MOST_ROWS = 8 * SQUARE
CHUNK_BYTES = 24 << 10
"""So much of a panel stays in first-level cache while a task's rows pass by."""


class _Squares:
    width, lanes = SQUARE, LANES

    def __init__(self, k: Kernel, p: Product) -> None:
        self.k, self.p, (x, self.panels, *_) = k, p, k.anchor.inputs
        self.micro = micro = tile_kernel(x.dtype, k.anchor.attrs["parts"])
        (terms,) = dims.static([p.taps * p.depth])
        self.steps = -(-terms * micro.operand.itemsize // ROW_BYTES)
        # Rows an odd number of cache lines apart spread over all sets of the cache.
        self.pitch = (self.steps * micro.parts[0] | 1) * ROW_BYTES
        cached = k.target.cache_bytes // 2 // self.pitch // SQUARE * SQUARE
        self.most = min(max(cached, SQUARE), MOST_ROWS)
        self.staged = k.scratch(U8, self.most * self.pitch)
        self.sums = k.scratch(micro.sums, self.most * SQUARE)

    def run(self) -> None:
        k, p, micro = self.k, self.p, self.micro
        squares, panels = dims.ceildiv(p.rows, SQUARE), dims.ceildiv(p.columns, SQUARE)
        blocks = dims.ceildiv(p.rows, self.most)
        wanted = dims.ceildiv(4 * THREADS - 3, dims.maximum(p.batches * blocks, 1))
        groups = dims.clamp(dims.minimum(wanted, THREADS), 1, panels)
        batch, block, group = k.task(p.batches, blocks, groups)
        first_square, own_squares = k.share(squares, blocks, block)
        first = first_square * SQUARE
        rows = k.settle(dims.minimum(own_squares * SQUARE, p.rows - first))
        first_panel, own_panels = k.share(panels, groups, group)
        (top, left), part_bytes = p.corner(batch), self.steps * STEP_BYTES
        chunks = -(-part_bytes * micro.parts[1] // CHUNK_BYTES)

        with k.loop(rows) as r:
            self.stage(batch, first + r, self.staged + r * self.pitch)
        with tiles.configured(k), k.loop(own_panels, start=first_panel) as panel:
            number = p.panels(batch) * panels + panel
            right = k.buffer(self.panels).of(U8) + number * micro.parts[1] * part_bytes
            for chunk, step, steps in k.shares(self.steps, chunks):
                with k.loop(own_squares, step=SQUARE) as r:
                    start = self.staged + (r * self.pitch + step * ROW_BYTES)
                    micro.multiply(
                        k,
                        (self.sums + r * SQUARE, 4 * SQUARE),
                        (start, self.pitch, self.steps * ROW_BYTES),
                        (right + step * STEP_BYTES, part_bytes),
                        steps,
                        resume=chunk,
                    )
            if micro.parts[0] > 1:
                with k.loop(rows) as r:
                    self.mend(batch, first + r, self.sums + r * SQUARE, right)
            finish_tile(k, self, self.sums, top + first, rows, left, panel * SQUARE, p.columns)

    def stage(self, batch: Size, row: Size, target: Pointer) -> None:
        k, p, operand = self.k, self.p, self.micro.operand
        parts = [target + i * self.steps * ROW_BYTES for i in range(self.micro.parts[0])]
        for part in parts:
            (part + (self.steps - 1) * ROW_BYTES).store(k.constant(0, U8, ROW_BYTES))
        for tap, source in p.left(batch, row, 0):
            for span in k.spans(p.depth, lanes=ROW_BYTES if operand == U8 else LANES):
                pieces = self.micro.cut(span.load(source + span.start))
                for part, piece in zip(parts, pieces, strict=True):
                    span.store(part.of(operand) + (tap * p.depth + span.start), piece)

    def mend(self, batch: Size, row: Size, sums: Pointer, panel: Pointer) -> None:
        """An infinity's low part is NaN, so a row that is not finite is computed again directly."""
        k, p, halves = self.k, self.p, range(0, SQUARE, LANES)
        probe = ((sums + halves[0]).load(LANES) + (sums + halves[1]).load(LANES)) * 0
        with k.when((probe != probe).any()):
            sums.store(k.constant(0, F32, SQUARE))
            for tap, source in p.left(batch, row, 0):
                with k.loop(p.depth) as d, k.loop(len(halves), step=LANES) as column:
                    term, weight = k.settle(tap * p.depth + d), k.constant(0, F32, LANES)
                    for part in range(self.micro.parts[1]):
                        cells = panel + (
                            part * self.steps * STEP_BYTES + term // 2 * PANEL_ROW_BYTES
                        )
                        pair = bfloat_pair((cells.of(I32) + column).load(LANES))
                        weight = weight + where(k.less(term % 2, 1), *pair)
                    (sums + column).store(
                        fma((source + d).load(), weight, (sums + column).load(LANES))
                    )


def multiply(k: Kernel, p: Product) -> None:
    _Squares(k, p).run()
