"""Products with blockwise weights, which are read at their few bits.

A few rows are multiplied as the numbers are unpacked. For more, a piece of a panel is widened into
scratch, and the ordinary tile takes it from there. Activations are not rounded in either way.
"""

from __future__ import annotations

from fusewright.backends.cpu.codegen import vector_math
from fusewright.backends.cpu.codegen.memory import CACHE_LINE, Pointer
from fusewright.backends.cpu.codegen.vector import BOOL, F32, I32, Vec, fma
from fusewright.backends.cpu.kernels import product
from fusewright.backends.cpu.kernels.elements import element, row_index
from fusewright.backends.cpu.kernels.kernel import Kernel
from fusewright.backends.cpu.kernels.matmul import matrix_product
from fusewright.backends.cpu.kernels.record import kernel
from fusewright.backends.cpu.kernels.tile import Tile
from fusewright.backends.cpu.ops.blockwise import CELL_BITS
from fusewright.ir import dims
from fusewright.ir.dims import Size
from fusewright.passes.fusion import loads_left_rows

FEW_ROWS = 3
AHEAD_BYTES = 2048


class _Blockwise:
    def __init__(self, k: Kernel) -> None:
        self.k, (self.a, self.cells, self.scales, *self.zeros) = k, k.anchor.inputs
        self.bits, self.block = (int(k.anchor.attrs[name]) for name in ("bits", "block"))
        _, self.blocks, width = dims.static(self.scales.shape)
        self.tile = Tile.of_panels(k.target, F32, width)
        self.each, self.deep = CELL_BITS // self.bits, self.blocks * self.block
        self.vectors = range(0, width, self.tile.lanes)
        self.staged = k.scratch(F32, FEW_ROWS * self.deep + self.tile.lanes)
        self.block_sums = k.scratch(F32, FEW_ROWS * self.blocks)
        self.sums = k.scratch(F32, width)
        self.wide = k.scratch(F32, (product.cached_depth(k, self.tile) + 2 * self.each) * width)

    def run(self) -> None:
        k, tile, p = self.k, self.tile, matrix_product(self.k, stacked=False)
        blocks, most_tiles = product.row_blocks(k, p, tile)
        block, panel = k.task(blocks, self.cells.shape[0])
        first, rows = k.share(p.rows, blocks, block)
        finite = k.variable(k.less(p.rows, FEW_ROWS + 1))
        with k.when(finite.get()), k.loop(rows) as r:
            finite.set(finite.get() & self.stage(first + r, r))
        for few in k.branches(finite.get()):
            if few:
                with k.loop(rows) as r:
                    self.multiply_row(panel, r)
                    column = panel * tile.width
                    product.finish_tile(k, tile, self.sums, first + r, 1, 0, column, p.columns)
            else:
                product.multiply_block(k, p, tile, 0, panel, first, rows, most_tiles, self.widened)

    def _shift(self, place: int) -> int:
        """By how many bits a number is left shifted when it is unpacked. A sign bit must not be."""
        return 0 if place == self.each - 1 else place * self.bits

    def _number(self, cell: Vec, place: int) -> Vec:
        if place == self.each - 1:
            return (cell >> CELL_BITS - self.bits).bits_as(I32).to(F32)
        return (cell & (1 << self.bits) - 1 << place * self.bits).bits_as(I32).to(F32)

    def _zero(self, panel: Size, block: Size, v: Size) -> Vec | int:
        if not self.zeros:
            return 1 << self.bits - 1
        return self.k.at(self.zeros[0], panel, block, v).load(self.tile.lanes)

    def stage(self, row: Size, slot: Size) -> Vec:
        """Sum a row's blocks for the zero points, and undo the shifts in it. Is it all finite?"""
        k, depth, staged = self.k, self.a.shape[-1], self.staged + slot * self.deep
        for span in k.spans(depth):
            value = element(k, self.a, row_index(self.a, row, span.position), span)
            span.store(staged + span.start, value)
        for span in k.spans(self.deep - depth, depth) if self.deep != depth else ():
            span.store(staged + span.start, k.constant(0, F32))
        lanes = max(min(self.tile.lanes, self.block & -self.block), self.each)
        factors = k.constants([0.5 ** self._shift(i % self.each) for i in range(lanes)], F32)
        finite = k.variable(k.constant(True, BOOL))
        with k.loop(self.blocks) as block:
            total = k.variable(k.constant(0, F32, lanes))
            with k.loop(self.block // lanes, step=lanes, start=block * self.block) as at:
                total.set(total.get() + (numbers := (staged + at).load(lanes)))
                (staged + at).store(numbers * factors)
            block_sum = vector_math.across_lanes(total.get(), Vec.__add__)
            (self.block_sums + (slot * self.blocks + block)).store(block_sum)
            finite.set(finite.get() & (abs(block_sum) < 1e30))
        return finite.get()

    def multiply_row(self, panel: Size, slot: Size) -> None:
        k, lanes, width = self.k, self.tile.lanes, self.tile.width
        zero, cells = k.constant(0, F32, lanes), self.block // self.each
        totals = {v: k.variable(zero) for v in self.vectors}
        with k.loop(self.blocks) as block:
            sums = {(v, half): k.variable(zero) for v in self.vectors for half in (0, 1)}
            with k.loop(cells, start=block * cells) as cell:
                row, left = k.at(self.cells, panel, cell, 0), self.staged + slot * self.deep
                for line in range(0, width, CACHE_LINE // 4):
                    (row + (AHEAD_BYTES // 4 + line)).prefetch()
                loaded = {v: (row + v).load(lanes) for v in self.vectors}
                for place in range(self.each):
                    a = (left + cell * self.each + place).load()
                    for v, numbers in loaded.items():
                        part = sums[v, place % 2]
                        part.set(fma(a, self._number(numbers, place), part.get()))
            block_sum = (self.block_sums + (slot * self.blocks + block)).load()
            for v, total in totals.items():
                scales = k.at(self.scales, panel, block, v)
                (scales + AHEAD_BYTES // 4).prefetch()
                exact = fma(-block_sum, self._zero(panel, block, v), sums[v, 0].get())
                total.set(fma(exact + sums[v, 1].get(), scales.load(lanes), total.get()))
        for v, total in totals.items():
            (self.sums + v).store(total.get())

    def widened(self, panel: Size, first: Size, depth: Size) -> Pointer:
        """Some rows of a panel as float32."""
        k, lanes, width = self.k, self.tile.lanes, self.tile.width
        start, end = first // self.each, dims.ceildiv(first + depth, self.each)
        with k.loop(end - start) as i, k.loop(self.tile.vectors, step=lanes) as v:
            block = k.settle((start + i) * self.each // self.block)
            scale, zero = (
                k.at(self.scales, panel, block, v).load(lanes),
                self._zero(panel, block, v),
            )
            source = k.at(self.cells, panel, start + i, v)
            (source + AHEAD_BYTES // 4).prefetch()
            cell = source.load(lanes)
            for place in range(self.each):
                number = fma(self._number(cell, place), 0.5 ** self._shift(place), -zero)
                (self.wide + ((i * self.each + place) * width + v)).store(number * scale)
        return self.wide + first % self.each * width


@kernel(
    "blockwise_matmul",
    dtypes=("float32",),
    loads=loads_left_rows,
    flops=lambda node: 2 * node.output.size * node.inputs[0].shape[-1],
)
def blockwise_matmul(k: Kernel) -> None:
    _Blockwise(k).run()
