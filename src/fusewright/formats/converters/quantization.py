"""Quantization, and the integer products. These are exact: they run in int32."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright.formats.converters.blockwise import note_blocks
from fusewright.formats.converters.importer import Importer, NoCoreForm, converts
from fusewright.formats.converters.window import conv
from fusewright.formats.element_types import dtype_of
from fusewright.ir import dims
from fusewright.ir.graph import Value
from fusewright.ir.op import DType
from fusewright.ops import compose
from fusewright.ops.compose import replaced


def _spread(b: Importer, parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or zero point, shaped to broadcast against `x`."""
    if parameter.size == 1:
        return compose.reshape(b, parameter, ())
    axis = b.axis(axis, x.rank)
    if not block_size:
        if isinstance(parameter.size, int):
            b.equal(x.shape[axis], parameter.size, f"the length of axis {axis}")
        return compose.along(b, parameter, axis, x.rank)
    blocks = dims.ceildiv(x.shape[axis], block_size)
    b.equal(parameter.shape[axis], blocks, "the number of blocks")
    repeated = compose.repeat(b, parameter, replaced([1] * x.rank, axis, block_size))
    return compose.narrow(b, repeated, axis, 0, x.shape[axis])


def _require_integers(dtype: DType) -> None:
    if dtype.kind not in "iu":
        raise NoCoreForm("float8 and the 2-bit and 4-bit types")


@converts("QuantizeLinear")
def quantize(
    b: Importer,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    zero = zero or b.constant(0, dtype_of(output_dtype) if output_dtype else np.uint8)
    _require_integers(zero.dtype)
    working = dtype_of(precision) if precision else scale.dtype
    working = working if working.kind == "f" else np.dtype(np.float32)
    x, scale = compose.cast(b, x, working), compose.cast(b, scale, working)
    return b.QuantizeLinear(x, *(_spread(b, v, x, axis, block_size) for v in (scale, zero)))


def unpacked(b: Importer, x: Value) -> Value:
    """Constant 2-bit and 4-bit integers as int8, which holds them all."""
    if x.data is not None and x.dtype.name in ("int2", "uint2", "int4", "uint4"):
        return b.constant(x.data.astype(np.int8), name=x.name)
    return x


@converts("DequantizeLinear")
def dequantize(
    b: Importer,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    given, x = (x, scale, zero), unpacked(b, x)
    zero = unpacked(b, zero) if zero else b.constant(0, x.dtype)
    _require_integers(x.dtype)
    _require_integers(zero.dtype)
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    scale = scale if scale.dtype == dtype else compose.widen(b, scale)
    y = b.DequantizeLinear(x, *(_spread(b, v, x, axis, block_size) for v in (scale, zero)))
    note_blocks(b, y, *given, axis, block_size)
    return compose.cast(b, y, dtype)


@converts("DynamicQuantizeLinear")
def dynamic_quantize(b: Importer, x: Value) -> list[Value]:
    low = b.Min(compose.reduce(b, "ReduceMin", x, range(x.rank), keep=False), 0)
    high = b.Max(compose.reduce(b, "ReduceMax", x, range(x.rank), keep=False), 0)
    scale = b.Where(b.Equal(high, low), 1, b.Div(b.Sub(high, low), 255))
    zero = b.QuantizeLinear(b.Neg(low), scale, np.zeros((), np.uint8))
    return [b.QuantizeLinear(x, scale, zero), scale, zero]


def _centered(b: Importer, x: Value, zero: Value | None, axis: int) -> Value:
    _require_integers(x.dtype)
    wide = compose.cast(b, x, np.int32)
    if zero is None or zero.scalar == 0:
        return wide
    zero = zero if zero.rank > 1 else _spread(b, zero, x, axis)
    return b.Sub(wide, compose.cast(b, zero, np.int32))


@converts("MatMulInteger")
def matmul_integer(
    b: Importer, x: Value, y: Value, x_zero: Value | None = None, y_zero: Value | None = None
) -> Value:
    return compose.matmul(b, _centered(b, x, x_zero, -2), _centered(b, y, y_zero, -1))


@converts("ConvInteger")
def _conv_integer(
    b: Importer,
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    **attrs: Any,
) -> Value:
    return conv(b, _centered(b, x, x_zero, 1), _centered(b, w, w_zero, 0), **attrs)


def _requantize(b: Importer, total: Value, scales: list[Value], zero: Value) -> Value:
    """Exact sums in units of `scales[0] * scales[1]`, as integers in units of `scales[2]`."""
    _require_integers(zero.dtype)
    left, right, result = (compose.widen(b, scale) for scale in scales)
    steps = b.Mul(compose.widen(b, total), b.Div(b.Mul(left, right), result))
    return b.QuantizeLinear(steps, b.constant(1, steps.dtype), zero)


@converts("QLinearMatMul")
def _qlinear_matmul(b: Importer, *inputs: Value) -> Value:
    x, x_scale, x_zero, y, y_scale, y_zero, scale, zero = inputs
    total = matmul_integer(b, x, y, x_zero, y_zero)
    *scales, zero = (
        value if value.rank > 1 else _spread(b, value, total, axis)
        for value, axis in ((x_scale, -2), (y_scale, -1), (scale, -2), (zero, -2))
    )
    return _requantize(b, total, scales, zero)


@converts("QLinearConv")
def _qlinear_conv(b: Importer, *inputs: Value, **attrs: Any) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    total = conv(b, _centered(b, x, x_zero, 1), _centered(b, w, w_zero, 0), *bias, **attrs)
    *scales, zero = (_spread(b, value, total, 1) for value in (x_scale, w_scale, scale, zero))
    return _requantize(b, total, scales, zero)
