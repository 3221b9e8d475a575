"""The shared routines of Winograd's inner product, which `ops.pairs` explains.

Each row is staged, scaled to a mean square of about 1. A row that no scale suits, such as one with
an infinity, is staged as it is and multiplied directly. The rows of a tile lie together, as slabs
of [rows, BLOCK], so that one pointer serves them all. The first slab holds each row's `Head`.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from functools import cache, partial

from fusewright.backends.cpu.codegen.function import Function
from fusewright.backends.cpu.codegen.memory import CACHE_LINE, Pointer, Register
from fusewright.backends.cpu.codegen.object_code import Module
from fusewright.backends.cpu.codegen.vector import F32, I32, I64, Vec, fma, where
from fusewright.backends.cpu.codegen.vector_math import across_lanes
from fusewright.backends.cpu.kernels.kernel import Kernel
from fusewright.backends.cpu.ops.pairs import BLOCK, RUN
from fusewright.backends.cpu.targets import Target
from fusewright.ir import dims
from fusewright.ir.dims import Size

HEIGHTS = {2: (1, 4, 7, 10), 3: (1, 3, 5, 7)}
"""Of a tile that is so many vectors wide. With one vector, the loads would set the pace. Each takes
time to compile, so the others are rounded up, and their spare rows summed to no purpose."""
PREFETCHED = 5 * CACHE_LINE
"""For every three terms, so that two tiles can ask for all of the next weights."""
SQUARES = 2.0**-80, 2.0**80
"""The range of a row's mean square in which nothing that counts overflows or is flushed."""


class Head(IntEnum):
    PRODUCTS = 0
    """The sum of the products of its pairs."""
    UNSCALE = 1
    """What undoes its scale: 0 for a row of zeros, and negative if it was not scaled."""


@dataclass(frozen=True)
class PairTile:
    vectors: int
    lanes = RUN

    @classmethod
    def best(cls, columns: int) -> PairTile:
        """A narrower one needs more loads."""
        return min(
            map(cls, HEIGHTS), key=lambda t: dims.round_up(columns, t.width) * (1 + 0.3 / t.vectors)
        )

    @property
    def width(self) -> int:
        return self.vectors * RUN

    @property
    def rows(self) -> int:
        return HEIGHTS[self.vectors][-1]

    @property
    def slab(self) -> int:
        return self.rows * BLOCK

    @property
    def row_bytes(self) -> int:
        return self.width * F32.itemsize

    @property
    def name(self) -> str:
        return f"tile_pairs_{self.vectors}"

    def staged_length(self, terms: int) -> int:
        return (1 + -(-terms // BLOCK)) * self.slab

    def stage(
        self, k: Kernel, staged: Pointer, row: Size, source: Pointer, scales: Pointer, terms: int
    ) -> None:
        k.routines["stage_pairs"] = partial(_compiled_staging, k.target)
        k.call("stage_pairs", staged + row * BLOCK, source, scales, terms, self.slab)

    def multiply(
        self,
        k: Kernel,
        out: Pointer,
        staged: Pointer,
        panel: Pointer,
        scales: tuple[Pointer, Pointer],
        *,
        rows: Size,
        terms: int,
        blocks: tuple[Size, Size],
        ahead: tuple[Pointer, Size],
    ) -> None:
        """Sum a range of whole blocks. The last range takes the other terms, and completes `out`.

        `scales` are those of the terms, and the panel's table of columns. `ahead` is memory to
        prefetch meanwhile, and the bytes to advance it by for every three terms.
        """
        k.routines[self.name] = partial(_compiled_routine, k.target, self)
        k.call(self.name, out, staged, panel, *scales, rows, terms, *blocks, *ahead)


@cache
def _compiled_staging(target: Target) -> bytes:
    f = Function(target, [None, None, None, I64, I64])
    pointers: list[Pointer] = f.parameters[:3]
    head, source, scales = (pointer.of(F32) for pointer in pointers)
    terms, slab = (f.name(size, 0, dims.MAX_SIZE) for size in f.parameters[3:])
    blocks, runs, zero = terms // BLOCK, range(0, BLOCK, RUN), f.constant(0, F32, RUN)
    rest = dims.ceildiv(terms % BLOCK, RUN)

    def mask(start: Size) -> Vec:
        return f.constants(range(RUN), I32) < f.index(terms - start).to(I32)

    def weighted(start: Size, lanes: Vec | None = None) -> Vec:
        return (source + start).load(RUN, lanes) * (scales + start).load(RUN, lanes)

    def place(block: Size, run: Size) -> Pointer:
        return head + ((block + 1) * slab + run)

    squares, products = [f.variable(zero) for _ in runs], f.variable(zero)
    with f.loop(blocks, step=BLOCK) as start:
        a, b, _ = numbers = [weighted(start + run) for run in runs]
        products.set(fma(a, b, products.get()))
        for total, x in zip(squares, numbers, strict=True):
            total.set(fma(x, x, total.get()))
    with f.loop(rest, step=RUN, start=blocks * BLOCK) as start:
        x = weighted(start, mask(start))
        squares[0].set(fma(x, x, squares[0].get()))
    square = across_lanes(squares[0].get() + squares[1].get() + squares[2].get(), Vec.__add__)
    square = square * (1 / f.index(terms).to(F32))
    for usual in f.branches((square > SQUARES[0]) & (square < SQUARES[1])):
        if usual:
            exponent = ((square.bits_as(I32) >> 23) - 126) >> 1
            scale, unscale = (((127 + n) << 23).bits_as(F32) for n in (-exponent, exponent))
            with f.loop(blocks) as block:
                for run in runs:
                    place(block, run).store(weighted(block * BLOCK + run) * scale)
            with f.loop(rest, step=RUN) as offset:
                start = blocks * BLOCK + offset
                place(blocks, offset).store(weighted(start, mask(start)) * scale)
            (head + Head.PRODUCTS).store(across_lanes(products.get(), Vec.__add__) * scale * scale)
            (head + Head.UNSCALE).store(unscale)
        else:
            some = f.variable(zero != 0)
            with f.loop(dims.ceildiv(terms, RUN), step=RUN) as start:
                x = (source + start).load(RUN, mask(start))
                place(start // BLOCK, start % BLOCK).store(x)
                some.set(some.get() | (x != 0))
            (head + Head.PRODUCTS).store(f.constant(0, F32))
            (head + Head.UNSCALE).store(where(some.get().any(), f.constant(-1, F32), 0))
    module = Module(target)
    module.add(f, "stage_pairs")
    return module.object_code()


@cache
def _compiled_routine(target: Target, tile: PairTile) -> bytes:
    return _Routine(target, tile).module().object_code()


Sums = dict[tuple[int, int], Register]


class _Routine:
    def __init__(self, target: Target, tile: PairTile) -> None:
        self.f = f = Function(target, [*[None] * 5, *[I64] * 4, None, I64])
        self.tile, self.vectors = tile, range(0, tile.width, RUN)
        pointers, (*sizes, self.ahead, self.stride) = f.parameters[:5], f.parameters[5:]
        self.out, self.heads, self.panel, self.scales, self.columns = (p.of(F32) for p in pointers)
        self.rows, self.terms, self.first, self.blocks = (
            f.name(size, 0, dims.MAX_SIZE) for size in sizes
        )

    def module(self) -> Module:
        f = self.f
        last = f.less(self.terms // BLOCK - 1, self.first + self.blocks)
        rest = f.name(where(last, f.index(self.terms % BLOCK), 0), 0)
        heights = HEIGHTS[self.tile.vectors]
        for height in f.cases(1 + dims.round_up(self.rows - 1, heights[1] - 1), heights):
            zero = f.constant(0, F32, RUN)
            sums = {(r, v): f.variable(zero) for r in range(height) for v in self.vectors}
            self.add_terms(sums, height, rest)
            with f.when(f.less(0, self.first)):
                for (r, v), total in sums.items():
                    total.set(total.get() + (self.out + (r * self.tile.width + v)).load(RUN))
            for (r, v), total in sums.items():
                (self.out + (r * self.tile.width + v)).store(total.get())
        with f.when(last):
            self.complete()
        module = Module(f.target)
        module.add(f, self.tile.name)
        return module

    def vectors_at(self, row: Pointer) -> dict[int, Vec]:
        return {v: (row + v).load(RUN) for v in self.vectors}

    def add_terms(self, sums: Sums, height: int, rest: Size) -> None:
        f, width = self.f, self.tile.width
        left = f.cursor(self.heads + (self.first + 1) * self.tile.slab)
        right, later = f.cursor(self.panel + self.first * BLOCK * width), f.cursor(self.ahead)

        def plainly(numbers: Pointer, row: Pointer) -> None:
            weights = self.vectors_at(row)
            for r in range(height):
                x = (numbers + r * BLOCK).load().splat(RUN)
                for v in self.vectors:
                    sums[r, v].set(fma(x, weights[v], sums[r, v].get()))

        with f.loop(self.blocks):
            with f.loop(RUN):
                ahead = later.advance(self.stride)
                for line in range(0, PREFETCHED, CACHE_LINE):
                    (ahead + line).prefetch(nearest=False)
                numbers, row = left.advance(1), right.advance(3 * width)
                first, second = self.vectors_at(row), self.vectors_at(row + width)
                for r in range(height):
                    a, b = ((numbers + (r * BLOCK + run)).load().splat(RUN) for run in (0, RUN))
                    for v in self.vectors:
                        sums[r, v].set(fma(a + second[v], b + first[v], sums[r, v].get()))
                plainly(numbers + 2 * RUN, row + 2 * width)
            left.advance(self.tile.slab - RUN)
        with f.loop(rest):
            plainly(left.advance(1), right.advance(width))

    def complete(self) -> None:
        """Take out the products of the pairs, and undo the scales."""
        f, tile = self.f, self.tile
        scales, products = (self.vectors_at(self.columns + i * tile.width) for i in (0, 1))
        with f.loop(self.rows) as r:
            head, out = self.heads + r * BLOCK, self.out + r * tile.width
            own, unscale = (head + Head.PRODUCTS).load(), (head + Head.UNSCALE).load()
            for v in self.vectors:
                (out + v).store(((out + v).load(RUN) - (products[v] + own)) * unscale * scales[v])
            with f.when(unscale < 0):
                self.directly(head + tile.slab, out, scales)

    def directly(self, row: Pointer, out: Pointer, scales: dict[int, Vec]) -> None:
        f = self.f
        sums = {v: f.variable(f.constant(0, F32, RUN)) for v in self.vectors}
        with f.loop(self.terms) as place:
            turn = place % BLOCK
            in_block = f.index(place - turn + turn % 3 * RUN + turn // 3)
            whole = f.less(place // BLOCK, self.terms // BLOCK)
            term = f.name(where(whole, in_block, f.index(place)), 0)
            x = (row + (term // BLOCK * self.tile.slab + term % BLOCK)).load()
            scale = (self.scales + term).load()
            for v, weight in self.vectors_at(self.panel + place * self.tile.width).items():
                sums[v].set(fma(x, weight * scales[v] * scale, sums[v].get()))
        for v, total in sums.items():
            (out + v).store(total.get())
