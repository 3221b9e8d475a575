"""What ONNX Runtime's quantizers make of fused ops, its channels-last forms, and MatMulBnb4."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright.formats.converters import microsoft, microsoft_attention, quantization
from fusewright.formats.converters.importer import (
    CONVERTERS,
    MICROSOFT,
    Importer,
    Ints,
    NoCoreForm,
    converts,
)
from fusewright.formats.converters.microsoft_quantized import in_floats
from fusewright.formats.converters.normalization import normalize
from fusewright.ir.graph import Value
from fusewright.ops import compose

_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_NF4 = """-1 -0.6961928 -0.52507305 -0.39491749 -0.28444138 -0.18477343 -0.09105004 0 0.0795803
    0.1609302 0.2461123 0.33791524 0.44070983 0.562617 0.72295684 1"""
_LEVELS = np.array([[*_FP4, *-_FP4], _NF4.split()], float)
"""What the 16 codes of bitsandbytes' two formats stand for, as shares of a block's largest."""


@converts("QAttention", domain=MICROSOFT)
def _attention(
    b: Importer,
    x: Value,
    w: Value,
    bias: Value,
    x_scale: Value,
    w_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    past: Value | None = None,
    **attrs: Any,
) -> list[Value]:
    projected = microsoft.matmul_integer_to_float(b, x, w, x_scale, w_scale, x_zero, w_zero, bias)
    return microsoft_attention.packed_attention(b, projected, mask, past, **attrs)


@converts("QEmbedLayerNormalization", domain=MICROSOFT)
def _embed_norm(
    b: Importer, words: Value, segments: Value | None, *inputs: Any, epsilon: float = 1e-12
) -> list[Value]:
    """Five tables come before the mask, and their scales and zero points after it."""
    mask, triples = inputs[5], zip(inputs[:5], inputs[6:11], inputs[11:], strict=True)
    places = [words, b.Iota(count=words.shape[1]), segments, None, None]
    *parts, scale, shift = (
        table and quantization.dequantize(b, b.Gather(table, at, axis=0) if at else table, *grid)
        for (table, *grid), at in zip(triples, places, strict=True)
    )
    total = compose.plus(b, b.Add(*parts[:2]), segments and parts[2])
    mask = mask or compose.full(b, words.shape, 0, np.int32)
    return [
        normalize(b, "LayerNormalization", total, 2, scale, shift, epsilon),
        compose.reduce(b, "ReduceSum", mask, [1], keep=False),
    ]


@converts("QLinearReduceMean", domain=MICROSOFT)
def _mean(b: Importer, *inputs: Value | None, axes: Ints, keepdims: int) -> Value:
    def mean(x: Value) -> Value:
        return compose.reduce(b, "ReduceMean", x, b.axes(axes, x.rank), keep=bool(keepdims))

    return in_floats(b, mean, *inputs)


@converts("QLinearConv", domain=MICROSOFT)
def _conv(b: Importer, x: Value, *inputs: Value, channels_last: int = 0, **attrs: Any) -> Value:
    channels = -1 if channels_last else 1
    y = CONVERTERS["", "QLinearConv"](b, compose.move_axis(b, x, channels, 1), *inputs, **attrs)
    return compose.move_axis(b, y, 1, channels)


@converts("NhwcMaxPool", domain=MICROSOFT)
def _max_pool(b: Importer, x: Value, **attrs: Any) -> Value:
    (y,) = CONVERTERS["", "MaxPool"](b, compose.move_axis(b, x, -1, 1), **attrs)
    return compose.move_axis(b, y, 1, -1)


@converts("MatMulBnb4", domain=MICROSOFT)
def _matmul_bnb4(
    b: Importer,
    x: Value,
    packed: Value,
    largest: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    training_mode: int = 0,
    transB: int = 1,
) -> Value:
    """The blocks run on across the ends of the N rows. A byte's high half comes first."""
    b.require(quant_type in (0, 1), "its quant_type must be 0 for FP4 or 1 for NF4")
    if not transB:
        raise NoCoreForm("transB=0")
    levels = _LEVELS[quant_type]
    pairs = b.constant(np.stack([levels.repeat(16), np.tile(levels, 16)], 1), largest.dtype)
    shares = b.flat(b.Gather(pairs, compose.cast(b, packed, np.int32), axis=0))
    scales = compose.repeat(b, b.flat(largest), [block_size])
    weights = b.Mul(*(compose.narrow(b, v, 0, 0, N * K) for v in (shares, scales)))
    matrix = compose.reshape(b, weights, (N, K))
    return compose.matmul(b, x, compose.transpose(b, matrix, (1, 0)))
