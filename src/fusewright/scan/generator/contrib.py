"""The fused ops of the domain com.microsoft, which ONNX Runtime's optimizer writes."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright.scan.generator.draft import Draft, Free, Operand, Traced, least
from fusewright.scan.generator.operands import operand
from fusewright.scan.generator.plants import plant
from fusewright.scan.generator.products import parameters
from fusewright.scan.generator.surroundings import epilogue

BATCH, TOKENS, WIDTH = Free(1, 3), Free(1, 20), Free(2, 40, static=True)


def _op(d: Draft, op_type: str, *inputs: Operand, **attrs: Any) -> Traced:
    return d.op(op_type, *inputs, domain="com.microsoft", **attrs)


def _perhaps(d: Draft, given: Operand) -> Operand:
    return given if d.chance(0.5) else None


@plant(float32_only=True)
def contrib_rows(d: Draft) -> None:
    x = operand(d, BATCH, TOKENS, WIDTH)
    scale, shift, bias = (d.weights(x.shape[-1]) for _ in range(3))
    match d.between(0, 5):
        case 0:
            y = _op(d, "BiasGelu", x, bias)
        case 1:
            y = _op(d, "FastGelu", x, *[bias] * d.between(0, 1))
        case 2:
            y = _op(d, "QuickGelu", x, alpha=d.pick(None, 1.0))
        case 3:
            y = _op(d, "Gelu", x)
        case _:
            op_type, *more = d.pick(
                ("SkipLayerNormalization", _perhaps(d, shift)),
                ("SkipSimplifiedLayerNormalization",),
            )
            y = _op(d, op_type, x, d.input(*x.shape), scale, *more, _perhaps(d, bias), epsilon=0.01)
    epilogue(d, y)


@plant(float32_only=True)
def contrib_products(d: Draft) -> None:
    columns, activation = d.between(1, 40), d.pick("Relu", "Tanh", "Sigmoid")
    match d.between(0, 3):
        case 0:
            x, turned = operand(d, BATCH, TOKENS, WIDTH), d.between(0, 1)
            w = parameters(d, *[x.fixed(2), columns][:: 1 - 2 * turned], fan_in=x.fixed(2))
            y = _op(d, "FusedMatMul", x, w, transB=turned, alpha=d.pick(None, 0.125))
        case 1:
            x = operand(d, TOKENS, WIDTH)
            w = parameters(d, columns, x.fixed(1), fan_in=x.fixed(1))
            y = _op(d, "FusedGemm", x, w, d.weights(columns), transB=1, activation=activation)
        case 2:
            x = operand(d, BATCH, Free(1, 17, static=True), Free(3, 12), Free(3, 12))
            w = parameters(d, columns, x.fixed(1), 3, 3, fan_in=9 * x.fixed(1))
            pads = [d.between(0, 1)] * 4
            y = _op(d, "FusedConv", x, w, d.weights(columns), pads=pads, activation=activation)
        case _:
            x, block = operand(d, BATCH, TOKENS, Free(2, 70, static=True)), d.pick(16, 32)
            blocks = -(-x.fixed(2) // block)
            packed = d.weights(columns, blocks, block // 2, low=0, high=255, dtype=np.uint8)
            scales = d.weights(columns * blocks, low=0.01, high=0.05)
            zeros = d.weights(columns * -(-blocks // 2), low=0, high=255, dtype=np.uint8)
            sizes = {"K": x.fixed(2), "N": columns, "bits": 4, "block_size": block}
            y = _op(d, "MatMulNBits", x, packed, scales, _perhaps(d, zeros), **sizes)
    epilogue(d, y)


@plant(float32_only=True)
def contrib_attention(d: Draft) -> None:
    heads = d.between(1, 3)
    width = heads * d.pick(4, 8, 10)
    x = operand(d, BATCH, TOKENS, width)
    (batch, tokens, _), bias = x.shape, d.weights(3 * width)
    crossed = d.chance(0.5)
    (keys,) = d.shape(TOKENS) if crossed else (tokens,)
    mask = d.input(batch, keys, low=0, high=1, dtype=np.int32)
    for array in mask.arrays:
        array[:, 0] = 1
    lengths = d.input(batch, low=1, high=least(keys), dtype=np.int32)
    padding, scale = d.pick(None, mask, lengths), d.pick(None, 0.25)
    given: tuple[Operand, ...]
    if crossed:
        k, v = (d.input(batch, keys, width) for _ in range(2))
        given = x, k, v, _perhaps(d, bias), padding
        y = _op(d, "MultiHeadAttention", *given, num_heads=heads, scale=scale)
    else:
        given = x, parameters(d, width, 3 * width, fan_in=width), bias, padding
        y = _op(d, "Attention", *given, num_heads=heads, scale=scale, unidirectional=d.pick(0, 1))
    epilogue(d, y)
