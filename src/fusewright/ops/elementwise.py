"""Elementwise ops. One formula is both an op's reference and its kernel."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright.ir import dims
from fusewright.ir.builder import Builder
from fusewright.ir.dims import Size
from fusewright.ir.graph import Value
from fusewright.ir.guards import Checks
from fusewright.ir.op import Array, DType, Op, Type, define
from fusewright.ops.numpy_math import NumpyMath, precise

BOOL = np.dtype(bool)
_NUMPY = NumpyMath()


def same_dtype(c: Checks, *values: Value, **_: Any) -> DType:
    found = dict.fromkeys(value.dtype for value in values)
    if len(found) != 1:  # Printing a dtype is slow.
        c.require(False, f"its inputs must have one dtype, not {' and '.join(map(str, found))}")
    return values[0].dtype


def _numeric(c: Checks, *values: Value, **_: Any) -> DType:
    c.require(same_dtype(c, *values) != BOOL, "its inputs must be numbers, not bool")
    return values[0].dtype


def _predicate(c: Checks, *values: Value, **_: Any) -> DType:
    same_dtype(c, *values)
    return BOOL


def _logical(c: Checks, *values: Value) -> DType:
    c.require(same_dtype(c, *values) == BOOL, "its inputs must be bool")
    return BOOL


def _selected(c: Checks, condition: Value, x: Value, y: Value) -> DType:
    _logical(c, condition)
    return same_dtype(c, x, y)


def elementwise(
    name: str,
    formula: Callable[..., Any],
    dtype: Callable[..., DType] = _numeric,
    on_sizes: Callable[..., Size | None] | None = None,
    **rules: Any,
) -> Op:
    """Define an op by its `formula(math, *elements, **attrs)`. Its inputs broadcast.

    `on_sizes` is the same function of symbolic integers, or None where it cannot tell.
    """
    code = formula.__code__
    arity = code.co_argcount - 1
    keywords = set(code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount])

    def infer(c: Checks, *values: Value, **attrs: Any) -> Type:
        c.require(len(values) == arity, f"it takes {arity} inputs, not {len(values)}")
        c.require(set(attrs) == keywords, f"its attributes are {sorted(keywords)}")
        return Type(dtype(c, *values, **attrs), c.broadcast(*(value.shape for value in values)))

    def reference(*arrays: Array, **attrs: Any) -> Any:
        return formula(_NUMPY, *map(precise, arrays), **attrs)

    def symbolic(*arrays: Array, **attrs: Any) -> Array | None:
        assert on_sizes
        together = np.broadcast(*arrays)
        results = [on_sizes(*sizes, **attrs) for sizes in together]
        return None if None in results else np.array(results, object).reshape(together.shape)

    return define(
        name,
        infer=infer,
        reference=reference,
        formula=formula,
        symbolic=symbolic if on_sizes else None,
        **rules,
    )


def _less(a: Size, b: Size) -> Size:
    return dims.clamp(b - a, 0, 1)


def _equal(a: Size, b: Size) -> Size:
    apart = dims.proves_at_most(a, b - 1) or dims.proves_at_most(b + 1, a)
    return 0 if apart else dims.is_zero(a - b)


def _truncating_div(a: Size, b: Size) -> Size | None:
    if b == 0 or dims.bounds(b)[0] < 0:
        return None
    return dims.floordiv(dims.maximum(a, 0), b) - dims.floordiv(dims.maximum(-a, 0), b)


def _remainder(a: Size, b: Size, *, fmod: int) -> Size | None:
    quotient = _truncating_div(a, b)
    if quotient is None:
        return None
    return a - b * quotient if fmod else dims.mod(a, b)


def _cast_size(size: Size, *, to: DType) -> Size | None:
    if to == BOOL:
        return 1 - dims.is_zero(size)
    return size if to in (np.int32, np.int64) else None


def _gelu(m: Any, x: Any, *, approximate: str) -> Any:
    if approximate == "tanh":
        return x * m.sigmoid(x * (1 + 0.044715 * x * x) * math.sqrt(8 / math.pi))
    return 0.5 * x * (1 + m.erf(x * math.sqrt(0.5)))


def _expand_gelu(b: Builder, x: Value, *, approximate: str) -> Value:
    if approximate == "tanh":
        cubic = b.Add(x, b.Mul(b.Mul(b.Mul(x, x), x), 0.044715))
        curve = b.Tanh(b.Mul(cubic, math.sqrt(2 / math.pi)))
    else:
        curve = b.Erf(b.Mul(x, math.sqrt(0.5)))
    return b.Mul(b.Mul(x, 0.5), b.Add(curve, 1))


def _softplus(m: Any, x: Any) -> Any:
    return m.maximum(x, 0) + m.log1p(m.exp(-abs(x)))


def _clip(m: Any, x: Any, low: Any, high: Any) -> Any:
    return m.minimum(m.maximum(x, low), high)


def _is_inf(m: Any, x: Any, *, detect_negative: int, detect_positive: int) -> Any:
    return ((x == math.inf) & bool(detect_positive)) | ((x == -math.inf) & bool(detect_negative))


elementwise("Add", lambda m, x, y: x + y, on_sizes=lambda a, b: a + b, commutative=True)
elementwise("Sub", lambda m, x, y: x - y, on_sizes=lambda a, b: a - b)
elementwise("Mul", lambda m, x, y: x * y, on_sizes=lambda a, b: a * b, commutative=True)
elementwise("Div", lambda m, x, y: m.divide(x, y), on_sizes=_truncating_div)
elementwise(
    "Mod", lambda m, x, y, *, fmod: m.fmod(x, y) if fmod else m.mod(x, y), on_sizes=_remainder
)
elementwise("Pow", lambda m, x, y: m.power(x, y), lambda c, x, y: _numeric(c, x))
elementwise(
    "Min", lambda m, x, y: m.minimum(x, y), same_dtype, on_sizes=dims.minimum, commutative=True
)
elementwise(
    "Max", lambda m, x, y: m.maximum(x, y), same_dtype, on_sizes=dims.maximum, commutative=True
)
elementwise("Clip", _clip, on_sizes=dims.clamp)
elementwise("Neg", lambda m, x: -x, on_sizes=lambda a: -a)
elementwise("Abs", lambda m, x: abs(x), on_sizes=lambda a: dims.maximum(a, -a))
elementwise("Sign", lambda m, x: m.where(x > 0, 1, m.where(x < 0, -m.ones_like(x), x)))
elementwise("Floor", lambda m, x: m.floor(x))
elementwise("Ceil", lambda m, x: m.ceil(x))
elementwise("Round", lambda m, x: m.rint(x))
elementwise("Reciprocal", lambda m, x: 1 / x)
elementwise("Sqrt", lambda m, x: m.sqrt(x))
elementwise("Exp", lambda m, x: m.exp(x))
elementwise("Log", lambda m, x: m.log(x))
elementwise("Expm1", lambda m, x: m.expm1(x))
elementwise("Log1p", lambda m, x: m.log1p(x))
elementwise("Erf", lambda m, x: m.erf(x))
elementwise("Sin", lambda m, x: m.sin(x))
elementwise("Cos", lambda m, x: m.cos(x))
elementwise("Tan", lambda m, x: m.tan(x))
elementwise("Asin", lambda m, x: m.arcsin(x))
elementwise("Acos", lambda m, x: m.arccos(x))
elementwise("Atan", lambda m, x: m.arctan(x))
elementwise("Sinh", lambda m, x: m.sinh(x))
elementwise("Cosh", lambda m, x: m.cosh(x))
elementwise("Tanh", lambda m, x: m.tanh(x))
elementwise("Asinh", lambda m, x: m.arcsinh(x))
elementwise("Acosh", lambda m, x: m.arccosh(x))
elementwise("Atanh", lambda m, x: m.arctanh(x))

elementwise("Relu", lambda m, x: m.maximum(x, 0))
elementwise("LeakyRelu", lambda m, x, *, alpha: m.where(x < 0, alpha * x, x))
elementwise("PRelu", lambda m, x, slope: m.where(x < 0, slope * x, x))
elementwise("ThresholdedRelu", lambda m, x, *, alpha: m.where(x > alpha, x, 0))
elementwise("Elu", lambda m, x, *, alpha: m.where(x < 0, alpha * m.expm1(x), x))
elementwise(
    "Celu", lambda m, x, *, alpha: m.maximum(x, 0) + m.minimum(alpha * m.expm1(x / alpha), 0)
)
elementwise("Selu", lambda m, x, *, alpha, gamma: gamma * m.where(x > 0, x, alpha * m.expm1(x)))
elementwise("Sigmoid", lambda m, x: m.sigmoid(x))
elementwise("HardSigmoid", lambda m, x, *, alpha, beta: _clip(m, alpha * x + beta, 0, 1))
elementwise("HardSwish", lambda m, x: x * _clip(m, x * (1 / 6) + 0.5, 0, 1))
elementwise("Softplus", _softplus)
elementwise("Softsign", lambda m, x: x / (1 + abs(x)))
elementwise("Mish", lambda m, x: x * m.tanh(_softplus(m, x)))
elementwise("Gelu", _gelu, expand=_expand_gelu)

elementwise("Equal", lambda m, x, y: x == y, _predicate, _equal, commutative=True)
elementwise("Less", lambda m, x, y: x < y, _predicate, _less)
elementwise("Greater", lambda m, x, y: x > y, _predicate, lambda a, b: _less(b, a))
elementwise("LessOrEqual", lambda m, x, y: x <= y, _predicate, lambda a, b: 1 - _less(b, a))
elementwise("GreaterOrEqual", lambda m, x, y: x >= y, _predicate, lambda a, b: 1 - _less(a, b))
elementwise("IsNaN", lambda m, x: x != x, _predicate)
elementwise("IsInf", _is_inf, _predicate)
elementwise("Not", lambda m, x: ~x, _logical, lambda a: 1 - a)
elementwise("And", lambda m, x, y: x & y, _logical, lambda a, b: a * b, commutative=True)
elementwise("Or", lambda m, x, y: x | y, _logical, dims.maximum, commutative=True)
elementwise("Xor", lambda m, x, y: x ^ y, _logical, commutative=True)
elementwise("BitwiseNot", lambda m, x: ~x)
elementwise("BitwiseAnd", lambda m, x, y: x & y, commutative=True)
elementwise("BitwiseOr", lambda m, x, y: x | y, commutative=True)
elementwise("BitwiseXor", lambda m, x, y: x ^ y, commutative=True)
elementwise("BitShift", lambda m, x, y, *, direction: x << y if direction == "LEFT" else x >> y)
elementwise(
    "Where", lambda m, c, x, y: m.where(c, x, y), _selected, lambda c, a, b: c * a + (1 - c) * b
)
elementwise("Cast", lambda m, x, *, to: m.cast(x, to), lambda c, x, *, to: np.dtype(to), _cast_size)
