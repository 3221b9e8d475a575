"""What ONNX Runtime's quantizers write in operator form, as Q/DQ nodes or as integer products."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fusewright.formats.converters import quantization
from fusewright.formats.converters.importer import CONVERTERS, MICROSOFT, Importer, converts
from fusewright.formats.converters.quantization import dequantize, quantize
from fusewright.ir import dims
from fusewright.ir.graph import Value
from fusewright.ops import compose
from fusewright.ops.blockwise import bit_fields


def in_floats(b: Importer, compute: Callable[..., Value], *inputs: Any, count: int = 1) -> Value:
    """`inputs` are `count` times a tensor, a scale and a zero point, then the result's last two."""
    padded: list[Any] = [*inputs, None]
    *given, scale, zero = padded[: 3 * count + 2]
    operands = [dequantize(b, *given[at : at + 3]) for at in range(0, len(given), 3)]
    return quantize(b, compute(*operands), scale, zero or b.constant(0, given[0].dtype))


@converts("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def _binary(b: Importer, *inputs: Value | None) -> Value:
    return in_floats(b, getattr(b, b.op_type.removeprefix("QLinear")), *inputs, count=2)


@converts("QLinearSigmoid", domain=MICROSOFT)
def _sigmoid(b: Importer, *inputs: Value | None) -> Value:
    return in_floats(b, b.Sigmoid, *inputs)


@converts("QLinearLeakyRelu", domain=MICROSOFT)
def _leaky_relu(b: Importer, *inputs: Value | None, alpha: float = 0.01) -> Value:
    return in_floats(b, lambda x: b.LeakyRelu(x, alpha=alpha), *inputs)


@converts("QLinearWhere", domain=MICROSOFT)
def _where(b: Importer, condition: Value, *inputs: Value | None) -> Value:
    return in_floats(b, lambda x, y: b.Where(condition, x, y), *inputs, count=2)


@converts("QLinearConcat", domain=MICROSOFT)
def _concat(b: Importer, scale: Value, zero: Value, *inputs: Value, axis: int) -> Value:
    def join(*parts: Value) -> Value:
        return compose.concat(b, parts, b.axis(axis, parts[0].rank))

    return in_floats(b, join, *inputs, scale, zero, count=len(inputs) // 3)


@converts("QLinearSoftmax", domain=MICROSOFT)
def _softmax(b: Importer, *inputs: Value | None, opset: int, axis: int = -1) -> Value:
    def softmax(x: Value) -> Value:
        along = b.axis(axis, x.rank)
        if opset < 13:
            return compose.reshape(b, b.Softmax(b.matrix(x, along)), x.shape)
        return compose.move_axis(b, b.Softmax(compose.move_axis(b, x, along, -1)), -1, along)

    return in_floats(b, softmax, *inputs)


@converts("QLinearAveragePool", "QLinearGlobalAveragePool", domain=MICROSOFT)
def _pool(b: Importer, *inputs: Value | None, channels_last: int = 0, **attrs: Any) -> Value:
    channels = -1 if channels_last else 1

    def pool(x: Value) -> Value:
        convert = CONVERTERS["", b.op_type.removeprefix("QLinear")]
        y = convert(b, compose.move_axis(b, x, channels, 1), **attrs)
        return compose.move_axis(b, y, 1, channels)

    return in_floats(b, pool, *inputs)


@converts("QGemm", domain=MICROSOFT)
def _gemm(
    b: Importer,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    bias: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """The bias is in units of the sums. Without a `scale` the result stays in floats."""
    x, w = (compose.transpose(b, v, (1, 0)) if t else v for v, t in ((x, transA), (w, transB)))
    total = compose.plus(b, quantization.matmul_integer(b, x, w, x_zero, w_zero), bias)
    unit = compose.scaled(b, b.Mul(b.flat(x_scale), b.flat(w_scale)), alpha)
    y = b.Mul(compose.widen(b, total), unit)
    return quantize(b, y, scale, zero) if scale else y


@converts("GatherBlockQuantized", domain=MICROSOFT)
def _gather_blocks(
    b: Importer,
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Only the rows that are looked up get widened. Bytes hold several numbers, lowest first."""
    axis, blocked = b.axis(gather_axis, table.rank), b.axis(quantize_axis, table.rank)
    packed = table.dtype == np.uint8
    each = 8 // bits if packed else 1
    b.require(bits in (2, 4, 8), "its numbers must have 2, 4 or 8 bits")
    b.require(
        not packed or axis < blocked == table.rank - 1, "bytes are packed along the last axis"
    )
    size = table.shape[blocked] * each
    blocks = dims.ceildiv(size, block_size)
    b.equal(scales.shape[blocked], blocks, "the number of blocks")

    def steps(v: Value, places: Value, count: Any) -> Value:
        v = b.Gather(quantization.unpacked(b, v), places, axis=axis)
        if each > 1:
            parts = bit_fields(b, compose.unsqueeze(b, v, -1), bits, v.rank)
            v = compose.reshape(b, parts, (*v.shape[:-1], v.shape[-1] * each))
            v = compose.narrow(b, v, -1, 0, count)
        return compose.cast(b, v, np.float32)

    def spread(v: Value) -> Value:
        """From a number for each block to one for each element."""
        if axis == blocked:
            return v
        along = blocked + (indices.rank - 1) * (blocked > axis)
        return b.Gather(v, b.Div(b.Iota(count=size), block_size), axis=along)

    places = indices
    if axis == blocked:
        places = b.Div(b.Where(b.Less(indices, 0), b.Add(indices, size), indices), block_size)
    zero = spread(steps(zeros, places, blocks)) if zeros else (1 << bits - 1) * packed
    scale = spread(compose.widen(b, b.Gather(scales, places, axis=axis)))
    return compose.cast(b, b.Mul(b.Sub(steps(table, indices, size), zero), scale), scales.dtype)
