"""Loads, stores and atomic operations in generated code."""

from __future__ import annotations

from dataclasses import dataclass

from fusewright.backends.cpu.codegen import half
from fusewright.backends.cpu.codegen.vector import (
    BOOL,
    HALVES,
    I32,
    I64,
    U8,
    Emitter,
    Vec,
    mangled,
    type_name,
)
from fusewright.ir.dims import Size
from fusewright.ir.op import DType

CACHE_LINE = 64


@dataclass(frozen=True)
class Pointer:
    """An address. `pointer + n` moves by n elements. A bool is a byte; a half is widened."""

    f: Emitter
    text: str
    dtype: DType
    type = "ptr"

    def __str__(self) -> str:
        return f"ptr {self.text}"

    @property
    def _stored(self) -> DType:
        return half.BITS if self.dtype in HALVES else U8 if self.dtype == BOOL else self.dtype

    def _loaded(self, stored: Vec) -> Vec:
        return half.widened(stored, self.dtype) if self.dtype in HALVES else stored.to(self.dtype)

    def of(self, dtype: DType) -> Pointer:
        return Pointer(self.f, self.text, dtype)

    def __add__(self, offset: Size | Vec) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        steps = offset if isinstance(offset, Vec) else self.f.index(offset)
        moved = self.f.assign(f"getelementptr {type_name(self._stored)}, {self}, {steps}")
        return Pointer(self.f, moved, self.dtype)

    def address(self) -> Vec:
        return self.f.emit(f"ptrtoint {self} to i64", I64)

    def otherwise(self, condition: Vec, other: Pointer) -> Pointer:
        """This pointer where `condition` holds, and `other` elsewhere."""
        return Pointer(self.f, self.f.assign(f"select {condition}, {self}, {other}"), self.dtype)

    def load(self, lanes: int = 1, mask: Vec | None = None) -> Vec:
        """Lanes outside `mask` are not touched, and read as 0."""
        dtype = self._stored
        if mask is None:
            line = f"load {type_name(dtype, lanes)}, {self}, align {dtype.itemsize}"
            return self._loaded(self.f.emit(line, dtype, lanes))
        name, zero = f"masked.load.{mangled(dtype, lanes)}.p0", self.f.constant(0, dtype, lanes)
        return self._loaded(self.f.intrinsic(name, dtype, lanes, self, mask, zero))

    def gather(self, offsets: Vec, mask: Vec | None) -> Vec:
        dtype, lanes = self._stored, offsets.lanes
        places = self.f.assign(f"getelementptr {type_name(dtype)}, {self}, {offsets}")
        mask = self.f.constant(True, BOOL, lanes) if mask is None else mask
        name = f"masked.gather.{mangled(dtype, lanes)}.v{lanes}p0"
        operands = f"<{lanes} x ptr> {places}", mask, self.f.constant(0, dtype, lanes)
        return self._loaded(self.f.intrinsic(name, dtype, lanes, *operands))

    def store(self, value: Vec | Size, mask: Vec | None = None) -> None:
        value = value if isinstance(value, Vec) else self.f.index(value)
        value = half.narrowed(value, self.dtype) if self.dtype in HALVES else value.to(self._stored)
        if mask is None:
            self.f.do(f"store {value}, {self}, align {value.dtype.itemsize}")
        else:
            value = value.splat(mask.lanes)
            self.f.call(
                f"llvm.masked.store.{mangled(value.dtype, value.lanes)}.p0", value, self, mask
            )

    def load_pointer(self, dtype: DType = U8) -> Pointer:
        return Pointer(self.f, self.f.assign(f"load ptr, {self}, align 8"), dtype)

    def store_pointer(self, pointer: Pointer) -> None:
        self.f.do(f"store {pointer}, {self}, align 8")

    def prefetch(self, *, nearest: bool = True) -> None:
        """Ask for this cache line, in the first-level cache or the second. It never faults."""
        hints = (self.f.constant(n, I32) for n in (0, 3 if nearest else 2, 1))
        self.f.call("llvm.prefetch.p0", self, *hints)

    def atomic_load(self) -> Vec:
        return self.f.emit(f"load atomic i64, {self} seq_cst, align 8", I64)

    def atomic_store(self, value: Vec | Size) -> None:
        """A release store: a thread that sees the value also sees all earlier writes."""
        value = value if isinstance(value, Vec) else self.f.index(value)
        self.f.do(f"store atomic {value}, {self} release, align 8")

    def atomic(self, operation: str, value: Vec | Size) -> Vec:
        """Apply "add" or "xchg", and return what was there before."""
        value = value if isinstance(value, Vec) else self.f.index(value)
        return self.f.emit(f"atomicrmw {operation} {self}, {value} seq_cst", I64)

    def compare_and_swap(self, expected: Vec, value: Vec) -> Vec:
        pair = self.f.assign(f"cmpxchg {self}, {expected}, {value} seq_cst seq_cst")
        return self.f.emit(f"extractvalue {{i64, i1}} {pair}, 1", BOOL)


@dataclass(frozen=True)
class Cursor:
    """A pointer that the generated code can advance, such as from one iteration to the next."""

    slot: Pointer
    dtype: DType

    def advance(self, steps: Size | Vec) -> Pointer:
        """Move by `steps` elements, and return where it pointed before."""
        here = self.slot.load_pointer(self.dtype)
        self.slot.store_pointer(here + steps)
        return here


@dataclass(frozen=True)
class Register:
    """A value that can be set again. It is a stack slot, which LLVM keeps in a register."""

    slot: Pointer
    lanes: int

    def get(self) -> Vec:
        dtype = self.slot.dtype
        return self.slot.f.emit(
            f"load {type_name(dtype, self.lanes)}, {self.slot}", dtype, self.lanes
        )

    def set(self, value: Vec) -> None:
        self.slot.f.do(f"store {value.to(self.slot.dtype).splat(self.lanes)}, {self.slot}")
