"""Products by Winograd's inner product. A thread stages a block of rows once for all its panels."""

from __future__ import annotations

from collections.abc import Iterator

from fusewright.backends.cpu.calling import THREADS
from fusewright.backends.cpu.codegen.memory import Pointer
from fusewright.backends.cpu.codegen.vector import F32, U8
from fusewright.backends.cpu.kernels.elements import prefetch_row
from fusewright.backends.cpu.kernels.kernel import Kernel
from fusewright.backends.cpu.kernels.pair_tile import PREFETCHED, PairTile
from fusewright.backends.cpu.kernels.product import Product, finish_tile
from fusewright.backends.cpu.ops.pairs import BLOCK, RUN
from fusewright.ir import dims
from fusewright.ir.dims import Size

TASK_FLOPS = 1 << 20
FEW_ROWS, FEWEST_ROWS, MOST_ROWS = 28, 48, 210
"""In a block. Few will do if all the weights stay in cache. Otherwise each block streams them."""


class _Pairs:
    def __init__(self, k: Kernel, p: Product) -> None:
        self.k, self.p, (_, self.panels, self.scales, self.table) = k, p, k.anchor.inputs
        self.count, self.terms, width = dims.static(self.panels.shape[-3:])
        self.tile = tile = PairTile(width // RUN)
        cache, panel_bytes = k.target.cache_bytes, self.terms * tile.row_bytes
        self.stays = self.count * panel_bytes <= cache // 2
        self.chunks = -(-panel_bytes // (cache // 6))
        cached = min(max(cache // 2 // (4 * self.terms), FEWEST_ROWS), MOST_ROWS)
        self.most = dims.round_up(FEW_ROWS if self.stays else cached, tile.rows)
        self.length = tile.staged_length(self.terms)
        self.staged = k.scratch(F32, self.most // tile.rows * self.length)
        self.gathered = k.scratch(F32, self.terms * (p.taps > 1))
        self.sums = k.scratch(F32, (tile.rows if self.chunks == 1 else self.most) * tile.width)

    def run(self) -> None:
        k, p = self.k, self.p
        if k.lines:
            first, count = k.rows()
            blocks = k.settle(dims.ceildiv(count, self.most))
            with k.loop(blocks) as block:
                start, rows = self.share(count, blocks, block)
                self.stage(first + start, rows)
                with k.loop(self.count) as panel:
                    self.multiply(first + start, rows, panel)
            return
        # A thread with rows of its own finds them in its cache, where the last kernel left them.
        needed = dims.ceildiv(p.rows, self.most)
        even = dims.minimum(dims.round_up(needed, THREADS), p.rows // FEWEST_ROWS)
        blocks = dims.maximum(needed, even)
        each = min(self.count, TASK_FLOPS // (2 * self.most * self.terms * self.tile.width) + 1)
        groups = -(-self.count // each)
        block, group = k.task(blocks, groups)
        first, rows = self.share(p.rows, blocks, block)
        with k.when(k.begins_run(groups)):
            self.stage(first, rows)
        first_panel, panels = k.share(self.count, groups, group)
        with k.loop(panels, start=first_panel) as panel:
            self.multiply(first, rows, panel)

    def share(self, rows: Size, blocks: Size, block: Size) -> tuple[Size, Size]:
        """The start and the length of a block. Only the last tile of the last can be short."""
        k, height = self.k, self.tile.rows
        first, tiles = k.share(dims.ceildiv(rows, height), blocks, block)
        return first * height, k.settle(dims.minimum(tiles * height, rows - first * height))

    def tiles(self, rows: Size) -> Iterator[tuple[Size, Size, Size]]:
        """A loop over the number, the first row and the height of each."""
        k, height = self.k, self.tile.rows
        with k.loop(dims.ceildiv(rows, height)) as t:
            yield t, t * height, k.settle(dims.minimum(height, rows - t * height))

    def stage(self, first: Size, rows: Size) -> None:
        k = self.k
        for t, top, height in self.tiles(rows):
            with k.loop(height) as r:
                source, scales = self.row(first + top + r), k.buffer(self.scales)
                self.tile.stage(k, self.staged + t * self.length, r, source, scales, self.terms)

    def ahead(self, first: Size, rows: Size, panel: Size) -> tuple[Pointer, Size]:
        """What to prefetch during one panel, and its bytes: the next rows, or the next weights."""
        k, x, length = self.k, self.k.anchor.inputs[0], self.terms * self.tile.row_bytes
        in_memory = x.node not in k.pointwise and x.size == self.p.rows * self.terms
        if self.stays and in_memory:
            row_bytes = k.pitch(x) * F32.itemsize
            share = dims.ceildiv(rows * row_bytes, self.count)
            return k.buffer(x).of(U8) + ((first + rows) * row_bytes + panel * share), share
        return k.buffer(self.panels).of(U8) + (panel * length + length // self.chunks), length

    def multiply(self, first: Size, rows: Size, panel: Size) -> None:
        k, tile, whole = self.k, self.tile, self.terms // BLOCK
        tiles = k.settle(dims.ceildiv(rows, tile.rows))
        right, column = k.buffer(self.panels) + panel * self.terms * tile.width, panel * tile.width
        later, length = self.ahead(first, rows, panel)
        stride = k.settle(dims.minimum(dims.ceildiv(length, tiles * whole * RUN), PREFETCHED))
        for chunk, start, blocks in k.shares(whole, self.chunks):
            last = k.less(self.chunks - 2, chunk)
            for t, top, height in self.tiles(rows):
                with k.when(last), k.loop(height) as r:
                    prefetch_row(k, first + top + r, column, tile.width)
                out = self.sums + (0 if self.chunks == 1 else top * tile.width)
                tile.multiply(
                    k,
                    out,
                    self.staged + t * self.length,
                    right,
                    (k.buffer(self.scales), k.at(self.table, panel, 0, 0)),
                    rows=height,
                    terms=self.terms,
                    blocks=(start, blocks),
                    ahead=(later + (start * tiles + t * blocks) * RUN * stride, stride),
                )
                with k.when(last):
                    finish_tile(k, tile, out, first + top, height, 0, column, self.p.columns)

    def row(self, number: Size) -> Pointer:
        """A row of the left operand, with all its taps in one run."""
        k, p = self.k, self.p
        for tap, source in p.left(0, number, 0):
            for span in k.spans(p.depth, lanes=RUN) if p.taps > 1 else ():
                place = self.gathered + (tap * p.depth + span.start)
                span.store(place, span.load(source + span.start))
        return self.gathered if p.taps > 1 else source


def multiply(k: Kernel, p: Product) -> None:
    _Pairs(k, p).run()
