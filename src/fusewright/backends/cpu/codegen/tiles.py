"""The eight registers of a matrix unit, each 16 rows of 64 bytes.

Where the processor has none they are spelled in vectors, so that all which is built on them runs
anywhere. The instructions themselves have never run: tests only read their assembly.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from fusewright.backends.cpu.codegen import dot
from fusewright.backends.cpu.codegen.function import Function
from fusewright.backends.cpu.codegen.memory import Pointer
from fusewright.backends.cpu.codegen.vector import F32, I32, U8, Vec
from fusewright.ir.dims import Size
from fusewright.ir.op import DType

ROWS, ROW_BYTES, REGISTERS = 16, 64, 8
LANES = ROW_BYTES // 4


def _in_hardware(f: Function) -> bool:
    return "amx-tile" in f.target.features


@contextmanager
def configured(f: Function) -> Iterator[None]:
    """The thread's tiles at their full size. Another library may have left them at any other."""
    if not _in_hardware(f):
        yield
        return
    palette, widths, heights = [1] + [0] * 15, [ROW_BYTES, 0] * REGISTERS, [ROWS] * REGISTERS
    settings = f.stack(U8, 64)
    settings.store(f.constants([*palette, *widths, *[0] * 16, *heights, *[0] * 8], U8))
    f.call("llvm.x86.ldtilecfg", settings)
    yield
    f.call("llvm.x86.tilerelease")


class Tiles:
    """A pitch is in bytes. `multiply` adds rows of cells times a cell for each column."""

    def __init__(self, f: Function) -> None:
        self.f = f

    @staticmethod
    def of(f: Function) -> Tiles:
        return Tiles(f) if _in_hardware(f) else _Spelled(f)

    def _number(self, tile: int) -> Vec:
        return self.f.constant(tile, U8)

    def zero(self, tile: int) -> None:
        self.f.call("llvm.x86.tilezero", self._number(tile))

    def load(self, tile: int, source: Pointer, pitch: Size) -> None:
        self.f.call("llvm.x86.tileloadd64", self._number(tile), source, pitch)

    def store(self, tile: int, target: Pointer, pitch: Size) -> None:
        self.f.call("llvm.x86.tilestored64", self._number(tile), target, pitch)

    def multiply(self, sums: DType, total: int, left: int, right: int) -> None:
        """Pairs of bfloat16 if the `sums` are floats, and else fours of uint8 times int8."""
        name = "llvm.x86.tdpbf16ps" if sums == F32 else "llvm.x86.tdpbusd"
        self.f.call(name, *map(self._number, (total, left, right)))


class _Spelled(Tiles):
    def __init__(self, f: Function) -> None:
        super().__init__(f)
        self._memory = f.stack(I32, REGISTERS * ROWS, LANES)

    def _row(self, tile: int, row: Size) -> Pointer:
        return self._memory + (tile * ROWS + row) * LANES

    def zero(self, tile: int) -> None:
        with self.f.loop(ROWS) as row:
            self._row(tile, row).store(self.f.constant(0, I32, LANES))

    def load(self, tile: int, source: Pointer, pitch: Size) -> None:
        with self.f.loop(ROWS) as row:
            self._row(tile, row).store((source.of(U8) + row * pitch).of(I32).load(LANES))

    def store(self, tile: int, target: Pointer, pitch: Size) -> None:
        with self.f.loop(ROWS) as row:
            (target.of(U8) + row * pitch).of(I32).store(self._row(tile, row).load(LANES))

    def multiply(self, sums: DType, total: int, left: int, right: int) -> None:
        add_products, together = dot.dot_bfloats if sums == F32 else dot.dot_unsigned, ROWS // 2
        with self.f.loop(ROWS // together, step=together) as first:
            places = [self._row(total, first + r).of(sums) for r in range(together)]
            totals = [self.f.variable(place.load(LANES)) for place in places]
            with self.f.loop(LANES) as cell:
                b = self._row(right, cell).load(LANES)
                for r, row in enumerate(totals):
                    a = (self._row(left, first + r) + cell).load().splat(LANES)
                    row.set(add_products(row.get(), a, b))
            for place, row in zip(places, totals, strict=True):
                place.store(row.get())
