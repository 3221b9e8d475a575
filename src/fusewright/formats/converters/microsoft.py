"""ONNX Runtime's fused ops, other than attention, taken apart again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright.formats.converters import quantization
from fusewright.formats.converters.importer import MICROSOFT, Importer, NoCoreForm, converts
from fusewright.formats.converters.linear import gemm
from fusewright.formats.converters.normalization import moments, normalize
from fusewright.formats.converters.recurrent import activation
from fusewright.formats.converters.window import conv
from fusewright.ir.graph import Value
from fusewright.ops import compose

converts("QuantizeLinear", domain=MICROSOFT)(quantization.quantize)
converts("DequantizeLinear", domain=MICROSOFT)(quantization.dequantize)


@converts("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def _gelu(b: Importer, x: Value, bias: Value | None = None) -> Value:
    return b.Gelu(compose.plus(b, x, bias), approximate="tanh" if "Fast" in b.op_type else "none")


@converts("QuickGelu", domain=MICROSOFT)
def _quick_gelu(b: Importer, x: Value, *, alpha: float = 1.702) -> Value:
    return b.Mul(x, b.Sigmoid(compose.scaled(b, x, alpha)))


@converts("FusedMatMul", "TransposeMatMul", domain=MICROSOFT)
def fused_matmul(
    b: Importer,
    x: Value,
    y: Value,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(v: Value, swap: int, batch: int) -> Value:
        v = compose.move_axis(b, v, 0, -2) if batch else v
        return compose.move_axis(b, v, -1, -2) if swap and v.rank > 1 else v

    product = compose.matmul(b, arranged(x, transA, transBatchA), arranged(y, transB, transBatchB))
    return compose.scaled(b, product, alpha)


@converts("GemmFastGelu", domain=MICROSOFT)
def _gemm_gelu(b: Importer, x: Value, w: Value, bias: Value | None = None) -> Value:
    return _gelu(b, compose.matmul(b, x, w), bias)


@converts("CDist", domain=MICROSOFT)
def _distances(b: Importer, x: Value, y: Value, *, metric: str = "sqeuclidean") -> Value:
    """Multiplied out, the squares nearly cancel for close points. So this works in float64."""
    if metric not in ("euclidean", "sqeuclidean"):
        raise NoCoreForm(f"the metric {metric!r}")
    left, right = (compose.cast(b, v, np.float64) for v in (x, compose.transpose(b, y, (1, 0))))
    norms = [compose.reduce(b, "ReduceSum", b.Mul(v, v), [i]) for i, v in enumerate((right, left))]
    squares = b.Max(b.Sub(b.Add(*norms), b.Mul(b.MatMul(left, right), 2)), 0)
    return compose.cast(b, b.Sqrt(squares) if metric == "euclidean" else squares, x.dtype)


def _activated(b: Importer, x: Value, name: str, parameters: Sequence[float]) -> Value:
    if name == "Clip":
        return b.Clip(x, *parameters)
    if name in ("Selu", "HardSwish"):
        return b.op(name, x, **dict(zip(("alpha", "gamma"), parameters, strict=False)))
    given = {"alpha": list(parameters[:1]), "beta": list(parameters[1:])}
    return activation(b, name, given)(b, x) if name else x


@converts("FusedGemm", domain=MICROSOFT)
def _fused_gemm(b: Importer, *inputs: Value, activation: str = "", **attrs: Any) -> Value:
    keys = (f"activation_{name}" for name in ("alpha", "beta", "gamma"))
    parameters = [attrs.pop(key) for key in keys if key in attrs]
    return _activated(b, gemm(b, *inputs, **attrs), activation, parameters)


@converts("FusedConv", domain=MICROSOFT)
def _fused_conv(
    b: Importer,
    x: Value,
    w: Value,
    bias: Value | None = None,
    addend: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attrs: Any,
) -> Value:
    y = compose.plus(b, conv(b, x, w, bias, **attrs), addend)
    return _activated(b, y, activation, activation_params)


def _wide(b: Importer, x: Value | None) -> Value | None:
    """The norms that add first do all their work in float32, as a sum can overflow float16."""
    return x and compose.widen(b, x)


@converts("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def _skip_norm(
    b: Importer, x: Value, skip: Value, scale: Value, *more: Value | None, epsilon: float = 1e-12
) -> list[Value]:
    simple = "Simplified" in b.op_type
    shift, bias = (*[None] * simple, *more, None, None)[:2]
    total = b.Add(compose.plus(b, compose.widen(b, x), _wide(b, bias)), compose.widen(b, skip))
    op = "RMSNormalization" if simple else "LayerNormalization"
    mean, variance = moments(b, compose.cast(b, total, np.float32), [-1])
    if simple:
        mean, variance = b.Mul(mean, 0), b.Add(variance, b.Mul(mean, mean))
    y = normalize(b, op, total, total.rank - 1, _wide(b, scale), _wide(b, shift), epsilon)
    y, total = (compose.cast(b, value, x.dtype) for value in (y, total))
    return [y, mean, b.Reciprocal(b.Sqrt(b.Add(variance, epsilon))), total]


@converts("EmbedLayerNormalization", domain=MICROSOFT)
def _embed_norm(
    b: Importer,
    words: Value,
    segments: Value | None,
    word_table: Value,
    position_table: Value,
    segment_table: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    if positions:
        placed = b.Gather(position_table, positions, axis=0)
    else:
        placed = compose.narrow(b, position_table, 0, 0, words.shape[1])
    total = b.Add(compose.widen(b, b.Gather(word_table, words, axis=0)), compose.widen(b, placed))
    if segments and segment_table:
        total = b.Add(total, compose.widen(b, b.Gather(segment_table, segments, axis=0)))
    mask = mask or compose.full(b, words.shape, 0, np.int32)
    lengths = compose.reduce(b, "ReduceSum", mask, [1], keep=False)
    y = normalize(b, "LayerNormalization", total, 2, _wide(b, scale), _wide(b, shift), epsilon)
    y, total = (compose.cast(b, value, word_table.dtype) for value in (y, total))
    return [y, lengths, total]


@converts("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    b: Importer,
    x: Value,
    y: Value,
    x_scale: Value,
    y_scale: Value,
    x_zero: Value | None = None,
    y_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    total = compose.cast(b, quantization.matmul_integer(b, x, y, x_zero, y_zero), np.float32)
    scale = b.Mul(compose.widen(b, x_scale), compose.widen(b, y_scale))
    return compose.plus(b, compose.cast(b, b.Mul(total, scale), x_scale.dtype), bias)


@converts("DynamicQuantizeMatMul", domain=MICROSOFT)
def _dynamic_quantize_matmul(
    b: Importer, x: Value, y: Value, y_scale: Value, *more: Value
) -> Value:
    steps, scale, zero = quantization.dynamic_quantize(b, x)
    return matmul_integer_to_float(b, steps, y, scale, y_scale, zero, *more)
