"""Values in generated code. Python's operators on them emit instructions."""

from __future__ import annotations

import itertools
import struct
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from fusewright.backends.common.records import NoKernelFormError
from fusewright.backends.cpu.targets import Target
from fusewright.ir.dims import Dim, Size
from fusewright.ir.op import DType

BOOL, U8, U32, I32, I64 = map(np.dtype, (bool, np.uint8, np.uint32, np.int32, np.int64))
F16, F32, F64 = map(np.dtype, (np.float16, np.float32, np.float64))
BF16: DType = np.dtype(ml_dtypes.bfloat16)
HALVES = F16, BF16

Operand: TypeAlias = "Vec | float"


def has_registers_for(dtype: DType) -> bool:
    return dtype.kind in "biu" or dtype in (*HALVES, F32, F64)


def computed(dtype: DType) -> DType:
    """What a register holds for a tensor of `dtype`."""
    return F32 if dtype in HALVES else dtype


@cache
def type_name(dtype: DType, lanes: int = 1) -> str:
    bits = 1 if dtype == BOOL else 8 * dtype.itemsize
    element = {32: "float", 64: "double"}[bits] if dtype.kind == "f" else f"i{bits}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def mangled(dtype: DType, lanes: int) -> str:
    """How the name of an intrinsic spells a type."""
    element = f"f{8 * dtype.itemsize}" if dtype.kind == "f" else type_name(dtype)
    return element if lanes == 1 else f"v{lanes}{element}"


def literal_text(number: Any, dtype: DType) -> str:
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return "0x" + struct.pack(">d", float(dtype.type(number))).hex()
    return str(int(bool(number)) if dtype == BOOL else int(number))


class Emitter(ABC):
    """The part of a `Function` that values and pointers use: it writes single instructions."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.declarations: dict[str, None] = {}
        self._serial = itertools.count()

    @abstractmethod
    def do(self, instruction: str) -> None:
        """Append a line of LLVM IR."""

    @abstractmethod
    def index(self, size: Size) -> Vec:
        """The value of a symbolic size."""

    def assign(self, instruction: str) -> str:
        name = f"%v{next(self._serial)}"
        self.do(f"{name} = {instruction}")
        return name

    def emit(self, instruction: str, dtype: DType, lanes: int = 1) -> Vec:
        return Vec(self, self.assign(instruction), dtype, lanes)

    def constant(self, number: Any, dtype: DType, lanes: int = 1) -> Vec:
        dtype = computed(dtype)
        text = literal_text(number, dtype)
        text = text if lanes == 1 else f"splat ({type_name(dtype)} {text})"
        return Vec(self, text, dtype, lanes, number)

    def constants(self, numbers: Sequence[Any], dtype: DType) -> Vec:
        """A vector with a number for each lane."""
        if len(numbers) == 1:
            return self.constant(numbers[0], dtype)
        items = ", ".join(f"{type_name(dtype)} {literal_text(n, dtype)}" for n in numbers)
        return Vec(self, f"<{items}>", dtype, len(numbers))

    def intrinsic(self, name: str, dtype: DType, lanes: int, *operands: object) -> Vec:
        return self.emit(
            self.call_text(type_name(dtype, lanes), f"llvm.{name}", operands), dtype, lanes
        )

    def call(self, name: str, *operands: object) -> None:
        """Call a function that returns nothing."""
        self.do(self.call_text("void", name, self._values(operands)))

    def _values(self, operands: Sequence[object]) -> list[object]:
        return [self.index(x) if isinstance(x, int | Dim) else x for x in operands]

    def call_text(self, result: str, name: str, operands: Sequence[object]) -> str:
        types = ", ".join(getattr(x, "type", None) or str(x).split(" %")[0] for x in operands)
        self.declarations[f"declare {result} @{name}({types})"] = None
        return f"call {result} @{name}({', '.join(map(str, operands))})"


class Vec:
    """A scalar (one lane) or a vector. A scalar beside a vector is broadcast."""

    __array_ufunc__ = None
    widened_from: tuple[DType, Vec] | None = None
    """The 16-bit format and the bits that it was made of, which need no rounding to be stored."""

    def __init__(
        self, f: Emitter, text: str, dtype: DType, lanes: int, literal: Any = None
    ) -> None:
        self.f, self.text, self.dtype, self.lanes = f, text, dtype, lanes
        self.literal = literal
        """The number in every lane, if it is known while generating."""

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    def __bool__(self) -> bool:
        raise TypeError("a value in generated code has no truth value: use where() or when()")

    def splat(self, lanes: int) -> Vec:
        if self.lanes == lanes:
            return self
        assert self.lanes == 1, f"cannot mix {self.lanes} lanes with {lanes}"
        if self.literal is not None:
            return self.f.constant(self.literal, self.dtype, lanes)
        wide = type_name(self.dtype, lanes)
        first = self.f.emit(f"insertelement {wide} poison, {self}, i32 0", self.dtype, lanes)
        return first.shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int], other: Vec | None = None) -> Vec:
        """A vector of the lanes `picks`, numbered through this vector and then `other`."""
        if len(picks) == 1:
            return self.f.emit(f"extractelement {self}, i32 {picks[0]}", self.dtype)
        mask = f"<{len(picks)} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>"
        second = f"{self.type} poison" if other is None else other
        return self.f.emit(f"shufflevector {self}, {second}, {mask}", self.dtype, len(picks))

    def with_lane(self, lane: int, value: Vec) -> Vec:
        return self.f.emit(f"insertelement {self}, {value}, i32 {lane}", self.dtype, self.lanes)

    def bits_as(self, dtype: DType) -> Vec:
        return self._convert("bitcast", dtype)

    def to(self, dtype: DType) -> Vec:
        """Converted as C would: a float must lie in the range of the integer type."""
        source, signed, dtype = self.dtype, self.dtype.kind == "i", computed(dtype)
        if dtype == source:
            return self
        if dtype == BOOL:
            return self != 0
        if self.literal is not None and dtype.kind == "f":
            return self.f.constant(source.type(self.literal), dtype, self.lanes)
        wider = source == BOOL or dtype.itemsize > source.itemsize
        if source.kind == "f":
            how = "fptosi" if dtype.kind == "i" else "fptoui"
            return self._convert(
                ("fpext" if wider else "fptrunc") if dtype.kind == "f" else how, dtype
            )
        if dtype.kind == "f":
            return self._convert("sitofp" if signed else "uitofp", dtype)
        if wider:
            return self._convert("sext" if signed else "zext", dtype)
        return self._convert("trunc" if dtype.itemsize < source.itemsize else "bitcast", dtype)

    def _convert(self, how: str, dtype: DType) -> Vec:
        return self.f.emit(f"{how} {self} to {type_name(dtype, self.lanes)}", dtype, self.lanes)

    def any(self) -> Vec:
        if self.lanes == 1:
            return self
        return self.f.intrinsic(f"vector.reduce.or.{mangled(BOOL, self.lanes)}", BOOL, 1, self)

    def call(self, intrinsic: str, *others: Operand) -> Vec:
        """Apply an LLVM intrinsic whose operands and result have one type."""
        first, *rest = together(self, *others)
        name = f"{intrinsic}.{mangled(first.dtype, first.lanes)}"
        return self.f.intrinsic(name, first.dtype, first.lanes, first, *rest)

    def binary(self, other: Operand, floats: str, signed: str, unsigned: str = "") -> Vec:
        a, b = together(self, other)
        name = {"f": floats, "i": signed}.get(a.dtype.kind, unsigned or signed)
        if not name:
            raise NoKernelFormError(f"{floats or signed} on {a.dtype}")
        return self.f.emit(f"{name} {a}, {b.text}", BOOL if "cmp" in name else a.dtype, a.lanes)

    def _flipped(self, other: Operand) -> Vec:
        return together(self, other)[1]

    def __add__(self, other: Operand) -> Vec:
        return self.binary(other, "fadd", "add")

    def __sub__(self, other: Operand) -> Vec:
        return self.binary(other, "fsub", "sub")

    def __mul__(self, other: Operand) -> Vec:
        return self.binary(other, "fmul", "mul")

    def __truediv__(self, other: Operand) -> Vec:
        return self.binary(other, "fdiv", "")

    def __and__(self, other: Operand) -> Vec:
        return self.binary(other, "", "and")

    def __or__(self, other: Operand) -> Vec:
        return self.binary(other, "", "or")

    def __xor__(self, other: Operand) -> Vec:
        return self.binary(other, "", "xor")

    __radd__, __rmul__, __rand__, __ror__ = __add__, __mul__, __and__, __or__

    def __rsub__(self, other: Operand) -> Vec:
        return self._flipped(other) - self

    def __rtruediv__(self, other: Operand) -> Vec:
        return self._flipped(other) / self

    def __lshift__(self, amount: Operand) -> Vec:
        return self._shifted(self.binary(amount, "", "shl"), amount, 0)

    def __rshift__(self, amount: Operand) -> Vec:
        sign = self.binary(8 * self.dtype.itemsize - 1, "", "ashr") if self.dtype.kind == "i" else 0
        return self._shifted(self.binary(amount, "", "ashr", "lshr"), amount, sign)

    def _shifted(self, result: Vec, amount: Operand, beyond: Operand) -> Vec:
        if not isinstance(amount, Vec):
            return result
        return where(amount.binary(8 * self.dtype.itemsize, "", "icmp ult"), result, beyond)

    def __neg__(self) -> Vec:
        if self.dtype.kind != "f":
            return 0 - self
        return self.f.emit(f"fneg {self}", self.dtype, self.lanes)

    def __abs__(self) -> Vec:
        return self.call("fabs") if self.dtype.kind == "f" else where(self < 0, -self, self)

    def __invert__(self) -> Vec:
        return self ^ (True if self.dtype == BOOL else -1)

    def __lt__(self, other: Operand) -> Vec:
        return self.binary(other, "fcmp olt", "icmp slt", "icmp ult")

    def __le__(self, other: Operand) -> Vec:
        return self.binary(other, "fcmp ole", "icmp sle", "icmp ule")

    def __gt__(self, other: Operand) -> Vec:
        return self.binary(other, "fcmp ogt", "icmp sgt", "icmp ugt")

    def __ge__(self, other: Operand) -> Vec:
        return self.binary(other, "fcmp oge", "icmp sge", "icmp uge")

    def __eq__(self, other: Operand) -> Vec:  # type: ignore[override]
        return self.binary(other, "fcmp oeq", "icmp eq")

    def __ne__(self, other: Operand) -> Vec:  # type: ignore[override]
        return self.binary(other, "fcmp une", "icmp ne")


def together(*operands: Operand) -> list[Vec]:
    """The operands with one dtype and one number of lanes. Plain numbers adapt to the others."""
    vectors = [x for x in operands if isinstance(x, Vec)]
    dtype, lanes = _common(*[(x.dtype, x.lanes) for x in vectors])
    if dtype.kind != "f" and any(isinstance(x, float) for x in operands):
        raise NoKernelFormError(f"a fraction beside {dtype}")
    f = vectors[0].f
    return [
        x.to(dtype).splat(lanes) if isinstance(x, Vec) else f.constant(x, dtype, lanes)
        for x in operands
    ]


@cache
def _common(*types: tuple[DType, int]) -> tuple[DType, int]:
    dtypes, lanes = zip(*types, strict=True)
    return max(dtypes, key=lambda d: (d.kind == "f", d != BOOL, d.itemsize)), max(lanes)


def where(condition: Vec, x: Operand, y: Operand) -> Vec:
    if not isinstance(x, Vec) and not isinstance(y, Vec):
        x = condition.f.constant(x, F64 if isinstance(x + y, float) else I64)
    a, b = (v.splat(max(v.lanes, condition.lanes)) for v in together(x, y))
    return condition.f.emit(f"select {condition}, {a}, {b}", a.dtype, a.lanes)


def fma(a: Operand, b: Operand, c: Operand) -> Vec:
    """a * b + c, rounded once where the target can. Nothing else is ever contracted."""
    x, y, z = together(a, b, c)
    return x.call("fmuladd", y, z) if x.dtype.kind == "f" else x * y + z


def transposed(rows: Sequence[Vec]) -> list[Vec]:
    """The transpose of `rows`, a power of two of them, cut into vectors of the same length."""
    lanes, half = rows[0].lanes, len(rows) // 2
    low = [lane // 2 + lanes * (lane % 2) for lane in range(lanes)]
    for _ in range(len(rows).bit_length() - 1):
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [a.shuffle([i + skip for i in low], b) for a, b in pairs for skip in (0, lanes // 2)]
    return list(rows)


def interleaved(rows: Sequence[Vec]) -> list[Vec]:
    """Lane 0 of each of `rows`, then lane 1 of each, and so on, in vectors of the same length."""
    lanes, results = rows[0].lanes, []
    for start in range(0, lanes * len(rows), lanes):
        places = [divmod(start + lane, len(rows)) for lane in range(lanes)]
        vector, picks = rows[0], [lane for lane, _ in places]
        for number, row in enumerate(rows[1:], 1):
            for i, (lane, source) in enumerate(places):
                picks[i] = lanes + lane if source == number else picks[i]
            vector, picks = vector.shuffle(picks, row), list(range(lanes))
        results.append(vector)
    return results


def summed_apart(vectors: list[Vec]) -> Vec:
    """Lane i is the sum of vector i. There are as many as each has lanes."""
    lanes = vectors[0].lanes
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        evens, odds = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
        vectors = [a.shuffle(evens, b) + a.shuffle(odds, b) for a, b in pairs]
    return vectors[0]
