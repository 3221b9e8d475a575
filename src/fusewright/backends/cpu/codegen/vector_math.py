"""The functions that an elementwise formula may call, as vector code.

None calls a library. docs/architecture.md states their error bounds, and the tests hold them.
A function raises NoKernelFormError for a dtype that it lacks, and the op then runs in NumPy.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from fusewright.backends.common.records import NoKernelFormError
from fusewright.backends.cpu.codegen import half
from fusewright.backends.cpu.codegen.vector import (
    F32,
    F64,
    HALVES,
    I32,
    I64,
    Operand,
    Vec,
    fma,
    together,
    where,
)
from fusewright.ir.op import DType

__all__ = ["where"]

# Minimax fits for float32, lowest power first: expm1(r) / r for |r| <= ln(2) / 2, and rational
# functions of x * x for erf(x) / x and tanh(x) / x, each up to where the function rounds to 1.
_EXPM1 = (1.0, 0.499999981, 0.166665056, 0.0416671381, 0.00836914004, 0.00138888725)
_ERF = (
    (1.12837915, 0.187900112, 0.052480017, 0.00367403106, 0.000285676585, 2.10825623e-06),
    (1.0, 0.499855013, 0.11312995, 0.0147850951, 0.00114552436, 3.87317642e-05),
    3.85,
)
_TANH = (
    (1.0, 0.134004673, 0.00351874484, 2.09938485e-05, 1.38976561e-08),
    (1.0, 0.467337875, 0.0259648969, 0.000332364942, 7.99653696e-07),
    8.7,
)
_LN2_HEAD = 355 / 512
"""The leading bits of ln 2: so few that the product with any exponent is exact."""
_LN2_TAIL = -2.1219444005469058e-04


def _missing(name: str) -> NoReturn:
    if name[0] != "_" and hasattr(np, name):
        raise NoKernelFormError(f"only NumPy has {name}")
    raise AttributeError(f"a formula has no function {name!r}")


if not TYPE_CHECKING:  # A type checker would accept any name.
    __getattr__ = _missing


def _floats(x: Vec, *dtypes: DType) -> None:
    if x.dtype not in (dtypes or (F32, F64)):
        raise NoKernelFormError(f"this function of {x.dtype}")


def _polynomial(x: Vec, coefficients: Sequence[float]) -> Vec:
    total = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = fma(total, x, coefficient)
    return total


def ones_like(x: Vec) -> Vec:
    return x.f.constant(1, x.dtype)


def _extreme(x: Operand, y: Operand, beats: Callable[[Vec, Vec], Vec]) -> Vec:
    """The operand that `beats` the other, or NaN if either is. A constant needs no NaN test."""
    a, b = together(x, y)
    a, b = (b, a) if b.literal is not None else (a, b)
    best = where(beats(a, b), a, b)
    never_nan = a.dtype.kind != "f" or (a.literal is not None and not math.isnan(a.literal))
    return best if never_nan else where(a != a, a, best)


def maximum(x: Operand, y: Operand) -> Vec:
    return _extreme(x, y, Vec.__gt__)


def minimum(x: Operand, y: Operand) -> Vec:
    return _extreme(x, y, Vec.__lt__)


def across_lanes(x: Vec, combine: Callable[[Vec, Vec], Vec]) -> Vec:
    while x.lanes > 1:
        half = x.lanes // 2
        x = combine(x.shuffle(range(half)), x.shuffle(range(half, x.lanes)))
    return x


def floor(x: Vec) -> Vec:
    return x.call("floor") if x.dtype.kind == "f" else x


def ceil(x: Vec) -> Vec:
    return x.call("ceil") if x.dtype.kind == "f" else x


def rint(x: Vec) -> Vec:
    return x.call("roundeven") if x.dtype.kind == "f" else x


def sqrt(x: Vec) -> Vec:
    _floats(x)
    return x.call("sqrt")


def cast(x: Vec, dtype: DType) -> Vec:
    """Floats are truncated towards zero and saturate at 64 bits; NaN becomes 0."""
    if dtype in HALVES:
        return half.rounded(x, dtype)
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.to(dtype)
    wide: DType = np.dtype(np.uint64) if dtype == np.uint64 else I64
    low, high = np.iinfo(wide).min, np.iinfo(wide).max
    inside = where((x > float(low)) & (x < float(high)), x, 0).to(wide)
    return where(x >= float(high), high, where(x <= float(low), low, inside)).to(dtype)


def saturate(x: Vec, dtype: DType) -> Vec:
    """A whole number as the nearest one that `dtype` holds. NaN becomes the lowest."""
    limits = np.iinfo(dtype)
    x = x.to(F64) if dtype.itemsize >= 4 else x
    x = where(x > limits.min, x, limits.min)
    return where(x < limits.max, x, limits.max).to(I64 if dtype.itemsize >= 4 else I32).to(dtype)


def _safe_divisor(y: Vec) -> Vec:
    """`y` with 1 in place of 0 and -1, as integer division by those can trap."""
    return where((y == 0) | (y == -1) if y.dtype.kind == "i" else y == 0, 1, y)


def divide(x: Vec, y: Vec) -> Vec:
    x, y = together(x, y)
    if x.dtype.kind == "f":
        return x / y
    divisor = _safe_divisor(y)
    return where(divisor == y, x.binary(divisor, "", "sdiv", "udiv"), x * y)


def fmod(x: Vec, y: Vec) -> Vec:
    return x.binary(_safe_divisor(y), "", "srem", "urem")


def mod(x: Vec, y: Vec) -> Vec:
    rest = fmod(x, y)
    return where((rest != 0) & ((rest ^ y) < 0), rest + y, rest)


def _expm1_near_zero(r: Vec) -> Vec:
    """expm1(r) / r."""
    taylor = [1 / math.factorial(n + 1) for n in range(13)]
    return _polynomial(r, _EXPM1 if r.dtype == F32 else taylor)


def _reduced(x: Vec, less: int = 0) -> tuple[Vec, Vec]:
    """A small r and 2^(n - less), where x = n ln 2 + r. That power may be just 0 or infinite."""
    info = np.finfo(x.dtype)
    magic = 1.5 * 2.0**info.nmant + info.maxexp - 1 - less
    shifted = fma(x, 1 / math.log(2), magic)  # Its low bits are now the exponent field.
    n = shifted - magic
    scale = (shifted.bits_as(I32 if x.dtype == F32 else I64) << info.nmant).bits_as(x.dtype)
    return fma(n, -_LN2_TAIL, fma(n, -_LN2_HEAD, x)), scale


def exp(x: Vec) -> Vec:
    """e^x as 2^(n-1) * 2e^r, since 2^n overflows for the largest finite results."""
    _floats(x)
    info = np.finfo(x.dtype)
    limit = math.log(2) * (info.maxexp + 0.25)
    r, scale = _reduced(minimum(maximum(x, math.log(2) * (info.minexp - 0.25)), limit), less=1)
    return fma(_expm1_near_zero(r), r + r, 2.0) * scale


def decay(x: Vec) -> Vec:
    """e^x for x <= 0, as a softmax needs it. It cannot overflow, and so takes fewer steps."""
    _floats(x)
    r, scale = _reduced(maximum(x, math.log(2) * (np.finfo(x.dtype).minexp - 1)))
    return fma(_expm1_near_zero(r), r, 1.0) * scale


def expm1(x: Vec) -> Vec:
    return where(abs(x) < math.log(2) / 2, x * _expm1_near_zero(x), exp(x) - 1)


def log(x: Vec) -> Vec:
    """n * ln 2 + 2 * atanh((m - 1) / (m + 1)), with the mantissa m brought near 1."""
    _floats(x)
    whole, places = I32 if x.dtype == F32 else I64, np.finfo(x.dtype).nmant
    bits = x.bits_as(whole)
    exponent = (bits - int(np.array(math.sqrt(0.5), x.dtype).view(whole))) >> places
    m, n = (bits - (exponent << places)).bits_as(x.dtype), exponent.to(I32).to(x.dtype)
    s = (m - 1) / (m + 1)
    series = _polynomial(s * s, [2 / (2 * k + 1) for k in range(5 if x.dtype == F32 else 11)])
    result = fma(n, _LN2_HEAD, fma(s, series, n * _LN2_TAIL))
    return where(x > 0, where(x < math.inf, result, x), where(x == 0, -math.inf, x * 0 + math.nan))


def log1p(x: Vec) -> Vec:
    rounded = x + 1
    return where((rounded == 1) | (x == math.inf), x, log(rounded) * (x / (rounded - 1)))


def _saturating(x: Vec, above: Sequence[float], below: Sequence[float], limit: float) -> Vec:
    _floats(x, F32)
    square = x * x
    ratio = x * _polynomial(square, above) / _polynomial(square, below)
    return where(square > limit * limit, ones_like(x).call("copysign", x), ratio)


def erf(x: Vec) -> Vec:
    return _saturating(x, *_ERF)


def tanh(x: Vec) -> Vec:
    return minimum(maximum(_saturating(x, *_TANH), -1), 1)


def sigmoid(x: Vec) -> Vec:
    """Where the power of two overflows, the result is below the smallest normal number."""
    _floats(x)
    info = np.finfo(x.dtype)
    low, high = (math.log(2) * n for n in (info.minexp - 1, info.maxexp))
    r, scale = _reduced(minimum(maximum(-x, low), high))
    return 1 / fma(fma(_expm1_near_zero(r), r, 1.0), scale, 1.0)


def power(x: Vec, y: Vec) -> Vec:
    """x ** y, computed in float64 so that a result that float32 can hold comes out exactly."""
    _floats(x, F32)
    base, exponent = x.to(F64), y.to(F64)
    magnitude = where((abs(base) == 1) | (exponent == 0), 1, exp(exponent * log(abs(base))))
    whole, half = floor(exponent) == exponent, exponent * 0.5
    signed = where(whole & (floor(half) != half), magnitude.call("copysign", base), magnitude)
    undefined = ((base < 0) & (base > -math.inf) & ~whole) | ((exponent != exponent) & (base != 1))
    return where(undefined, math.nan, signed).to(F32)


def _turn_pieces() -> list[float]:
    """1 / (2 pi) in pieces of 29 bits, whose products with a float32 are exact in float64."""

    def arctan_of_inverse(n: int) -> Fraction:
        return sum(
            (Fraction((-1) ** k, (2 * k + 1) * n ** (2 * k + 1)) for k in range(60)), Fraction()
        )

    bits = int(2 ** (29 * 7) / (32 * arctan_of_inverse(5) - 8 * arctan_of_inverse(239)))
    return [math.ldexp(bits >> 29 * (6 - i) & (1 << 29) - 1, -29 * (i + 1)) for i in range(7)]


def _sine(x: Vec, quarter_turns: int) -> Vec:
    """sin(x + quarter_turns * pi / 2). The angle is reduced exactly, however large it is."""
    _floats(x, F32)
    wide = x.to(F64)
    turns = x.f.constant(quarter_turns / 4, F64)
    for piece in _turn_pieces():
        part = wide * piece
        turns = turns + (part - rint(part))
    halves = rint(turns * 2)
    angle = fma(halves, -0.5, turns) * (2 * math.pi)
    series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(8)]
    result = angle * _polynomial(angle * angle, series)
    return where(floor(halves * 0.5) * 2 == halves, result, -result).to(F32)


def sin(x: Vec) -> Vec:
    return where(x == 0, x, _sine(x, 0))


def cos(x: Vec) -> Vec:
    return _sine(x, 1)


def _in_float64(function: Callable[[Vec], Vec]) -> Callable[[Vec], Vec]:
    """A function of float32 that is rare enough to be computed plainly, and rounded once."""

    def rounded(x: Vec) -> Vec:
        _floats(x, F32)
        return function(x.to(F64)).to(F32)

    return rounded


def _arctan(x: Vec) -> Vec:
    """The angle is taken from the nearest of 0, 45 and 90 degrees, which leaves a short series."""
    size = abs(x)
    steep, middling = size > math.tan(3 * math.pi / 8), size > math.tan(math.pi / 8)
    top = where(steep, -1, where(middling, size - 1, size))
    r = top / where(steep, size, where(middling, size + 1, 1))
    series = _polynomial(r * r, [(-1) ** k / (2 * k + 1) for k in range(10)])
    start = where(steep, math.pi / 2, where(middling, math.pi / 4, 0.0))
    return fma(r, series, start).call("copysign", x)


def _odd(function: Callable[[Vec], Vec]) -> Callable[[Vec], Vec]:
    return _in_float64(lambda x: function(abs(x)).call("copysign", x))


def tan(x: Vec) -> Vec:
    return sin(x) / cos(x)


arctan = _in_float64(_arctan)
arcsin = _in_float64(lambda x: _arctan(x / sqrt(1 - x * x)))
arccos = _in_float64(lambda x: 2 * _arctan(sqrt((1 - x) / (1 + x))))
sinh = _odd(lambda x: (expm1(x) - expm1(-x)) * 0.5)
cosh = _in_float64(lambda x: (exp(x) + exp(-x)) * 0.5)
arcsinh = _odd(
    lambda x: where(x > 1, log(x + sqrt(x * x + 1)), log1p(x + x * x / (1 + sqrt(x * x + 1))))
)
arccosh = _in_float64(lambda x: log(x + sqrt(x - 1) * sqrt(x + 1)))
arctanh = _odd(lambda x: 0.5 * log1p(2 * x / (1 - x)))
