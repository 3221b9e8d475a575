"""The shared routines that do the arithmetic of products: a tile held in registers.

    out[rows, width] (+)= sum over taps and depth of  table[tap][row][d] * panel[tap, d, :]

The left operand comes as a table of row pointers, so a convolution needs no im2col buffer and
any strided view can be an operand. The tile is stored to cache-resident scratch, where the calling
kernel finishes it. That costs a few cycles a tile, and lets all kernels share this code.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial

from fusewright.backends.cpu.codegen.function import Function
from fusewright.backends.cpu.codegen.memory import CACHE_LINE, Pointer, Register
from fusewright.backends.cpu.codegen.object_code import Module
from fusewright.backends.cpu.codegen.vector import I64, U8
from fusewright.backends.cpu.kernels.kernel import Kernel
from fusewright.backends.cpu.kernels.micro import MicroKernel, micro_kernel
from fusewright.backends.cpu.targets import Target
from fusewright.ir import dims
from fusewright.ir.dims import Size
from fusewright.ir.op import DType


@dataclass(frozen=True)
class Tile:
    """A block of sums that stays in registers: `rows` high and `vectors` of `lanes` wide.

    Depth is counted in cells: a cell is as wide as a sum, and holds 1, 2 or 4 numbers.
    """

    micro: MicroKernel
    lanes: int
    vectors: int
    rows: int

    @classmethod
    def of_panels(
        cls, target: Target, weights: DType, row_length: int, stored: DType | None = None
    ) -> Tile:
        return next(t for t in cls.choices(target, weights, stored) if t.row_length == row_length)

    @classmethod
    def choices(cls, target: Target, weights: DType, stored: DType | None = None) -> list[Tile]:
        micro = micro_kernel(target, weights, stored)
        assert micro, f"{target.name} cannot multiply by {weights}"
        widths = range(1, len(target.tile_rows) + 1)
        return [cls(micro, micro.lanes(target), n, micro.most_rows(target, n)) for n in widths]

    @classmethod
    def best(cls, target: Target, weights: DType, columns: int) -> Tile:
        """The shape that wastes the least on a result with this many columns."""

        def cost(tile: Tile) -> float:
            products, loads = tile.rows * tile.vectors, tile.rows + tile.vectors
            padded = dims.round_up(max(columns, 1), tile.width)
            return padded * (max(products, loads * 1.2) + 0.1 * loads) / products

        return min(cls.choices(target, weights), key=cost)

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    @property
    def dtype(self) -> DType:
        """The dtype of the sums. The left operand's cells are loaded as this too."""
        return self.micro.sums

    @property
    def row_length(self) -> int:
        """The weights in one row of a panel: a cell for each column."""
        return self.width * self.micro.cell

    @property
    def row_bytes(self) -> int:
        return self.row_length * self.micro.weights.itemsize

    @property
    def name(self) -> str:
        return f"tile_{self.micro.name}_{self.vectors}"

    def multiply(
        self,
        k: Kernel,
        out: Pointer,
        table: Pointer,
        panel: Pointer,
        *,
        rows: Size,
        depth: Size,
        taps: Size = 1,
        resume: Size = 0,
        out_pitch: Size | None = None,
        ahead: tuple[Pointer, Size] | None = None,
    ) -> None:
        """Call the routine. It adds to `out` if `resume` is not 0, and overwrites it otherwise.

        `ahead` is memory to prefetch meanwhile, and the bytes to advance it by for each panel row.
        """
        k.routines[self.name] = partial(_compiled_routine, k.target, self)
        pitch = self.width if out_pitch is None else out_pitch
        k.call(self.name, out, table, panel, depth, taps, rows, resume, pitch, *(ahead or (out, 0)))

    def spread(self, block: Pointer, depth: Size, tile: Size, tiles: Size) -> tuple[Pointer, Size]:
        """The `ahead` for tile number `tile`, such that `tiles` tiles together prefetch `block`."""
        stride = dims.minimum(dims.ceildiv(self.row_bytes, tiles), CACHE_LINE)
        return block.of(U8) + tile * depth * stride, stride


def _places(
    f: Function, tile: Tile, sums: dict[tuple[int, int], Register], out: Pointer, pitch: Size
) -> Iterator[tuple[Register, Pointer]]:
    rows = f.cursor(out.of(tile.dtype))
    for (_, v), total in sums.items():
        yield total, rows.advance(pitch if v == tile.vectors - 1 else 0) + v * tile.lanes


@cache
def _compiled_routine(target: Target, tile: Tile) -> bytes:
    return routine(target, tile).object_code()


def routine(target: Target, tile: Tile) -> Module:
    """The function that `Tile.multiply` calls, for any number of rows up to the tile's."""
    add_product = tile.micro.add_products
    f = Function(target, [None, None, None, I64, I64, I64, I64, I64, None, I64])
    out, table, panel, *sizes, ahead, stride = f.parameters
    depth, taps, rows, resume, pitch = (f.name(size, 0) for size in sizes)
    for height in f.cases(rows, range(1, tile.rows + 1)):
        zero = f.constant(0, tile.dtype, tile.lanes)
        sums = {(r, v): f.variable(zero) for r in range(height) for v in range(tile.vectors)}
        right = f.cursor(panel.of(tile.dtype if tile.micro.cell > 1 else tile.micro.weights))
        later = f.cursor(ahead)
        with f.loop(taps) as tap:
            entries = table.of(I64) + tap * tile.rows
            left = [(entries + r).load_pointer(tile.dtype) for r in range(height)]
            # Most tiles are full or nearly so. Unrolling the others would only cost compile time.
            unroll = target.unroll if (tile.rows - height) * target.unroll < 3 else 1
            rounds = [(depth // unroll, unroll, 0), (depth % unroll, 1, depth - depth % unroll)]
            for count, unrolled, start in rounds[: 1 + (unroll > 1)]:
                with f.loop(count, step=unrolled, start=start) as d:
                    for i in range(unrolled):
                        later.advance(stride).prefetch(nearest=False)
                        row = right.advance(tile.width)
                        b = [(row + v * tile.lanes).load(tile.lanes) for v in range(tile.vectors)]
                        for r in range(height):
                            a = (left[r] + d + i).load().splat(tile.lanes)
                            for v in range(tile.vectors):
                                sums[r, v].set(add_product(sums[r, v].get(), a, b[v]))
        with f.when(f.less(0, resume)):  # Adding the old sums last keeps rounding errors small.
            for total, place in _places(f, tile, sums, out, pitch):
                total.set(total.get() + place.load(tile.lanes))
        for total, place in _places(f, tile, sums, out, pitch):
            place.store(total.get())
    module = Module(target)
    module.add(f, tile.name)
    return module
