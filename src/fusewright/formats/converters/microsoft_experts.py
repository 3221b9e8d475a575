"""Mixtures of experts, as a Scan over the experts that may have been chosen.

Each of those works on every token, and only its own weights are widened.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusewright.formats.converters import control
from fusewright.formats.converters.importer import (
    CONVERTERS,
    MICROSOFT,
    Importer,
    NoCoreForm,
    converts,
)
from fusewright.ir import dims
from fusewright.ir.graph import Value
from fusewright.ops import compose
from fusewright.ops.blockwise import bit_fields

Layer = Sequence[Any]
"""A layer's bias, its weights and what else describes them, or None. Axis 0 is the expert."""


def _largest(b: Importer, x: Value, count: dims.Size) -> Value:
    places: Value = CONVERTERS["", "TopK"](b, x, b.sizes([count]))[1]
    return places


def _mixture(
    b: Importer,
    x: Value,
    logits: Value,
    layers: Sequence[Layer],
    matrix: Callable[..., Value],
    *,
    k: int = 1,
    activation_type: str = "relu",
    activation_alpha: float = 1,
    activation_beta: float = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = np.inf,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: int = 0,
    swiglu_limit_after_activation: int = 0,
) -> Value:
    """`matrix` turns one expert's part of a layer, less the bias, into [outputs, inputs]."""
    if use_sparse_mixer or swiglu_limit_after_activation:
        raise NoCoreForm("use_sparse_mixer or swiglu_limit_after_activation")
    if activation_type != "swiglu" or swiglu_fusion != 1:
        raise NoCoreForm("other activations than an interleaved swiglu")
    rows, count = compose.widen(b, b.matrix(x, x.rank - 1)), logits.shape[1]
    b.equal(logits.shape[0], rows.shape[0], "the number of tokens")
    logits = compose.widen(b, logits)
    hits = b.Equal(compose.unsqueeze(b, _largest(b, logits, k), 2), b.Iota(count=count))
    chosen = compose.reduce(b, "ReduceSum", compose.cast(b, hits, np.int32), [1], keep=False)
    shares = b.Softmax(b.Where(b.Greater(chosen, 0), logits, -np.inf))
    if not normalize_routing_weights:
        shares = b.Where(b.Greater(chosen, 0), b.Softmax(logits), 0)
    uses = compose.reduce(b, "ReduceSum", chosen, [0], keep=False)
    experts = _largest(b, uses, dims.minimum(count, rows.shape[0] * k))
    captures = [rows, shares, *(v for layer in layers for v in layer if v)]

    def step(b: Importer, own: Sequence[Value], seen: Sequence[Value]) -> list[Value]:
        (total, expert), inside = own, dict(zip(captures, seen, strict=True))

        def through(x: Value, layer: Layer) -> Value:
            bias, *parts = (v and b.Gather(inside[v], expert, axis=0) for v in layer)
            y = b.MatMul(x, compose.transpose(b, matrix(b, *parts), (1, 0)))
            return compose.plus(b, y, bias and compose.widen(b, bias))

        both = through(inside[rows], layers[0])
        gate, linear = (compose.narrow(b, both, 1, at, both.shape[1] // 2, 2) for at in (0, 1))
        gate, linear = b.Min(gate, swiglu_limit), b.Clip(linear, -swiglu_limit, swiglu_limit)
        gate = b.Mul(gate, b.Sigmoid(compose.scaled(b, gate, activation_alpha)))
        y = through(b.Mul(gate, b.Add(linear, activation_beta)), layers[1])
        share = compose.unsqueeze(b, b.Gather(inside[shares], expert, axis=1), 1)
        return [b.Add(total, b.Where(b.Equal(share, 0), 0, b.Mul(y, share)))]

    (y,) = control.scan(b, [compose.full(b, rows.shape, 0, rows.dtype)], [experts], captures, step)
    return compose.cast(b, compose.reshape(b, y, x.shape), x.dtype)


@converts("MoE", domain=MICROSOFT)
def _experts(b: Importer, x: Value, logits: Value, *inputs: Value | None, **attrs: Any) -> Value:
    first, first_bias, second, second_bias, *others = *inputs, None
    if any(others):
        raise NoCoreForm("a third layer")
    layers = [(first_bias, first), (second_bias, second)]
    return _mixture(b, x, logits, layers, compose.widen, **attrs)


@converts("QMoE", domain=MICROSOFT)
def _quantized_experts(
    b: Importer,
    x: Value,
    logits: Value,
    *inputs: Any,
    expert_weight_bits: int = 4,
    block_size: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    accuracy_level: int = 0,
    **attrs: Any,
) -> Value:
    """Each of three layers has weights, scales and a bias. Then come their zero points."""
    given, bits = [*inputs, *[None] * 12], expert_weight_bits
    if any(given[6:9] + given[11:]) or quant_type != "int" or bits not in (2, 4, 8):
        raise NoCoreForm("a third layer, router_weights, or other than 2, 4 and 8-bit integers")
    if weights_prepacked == 1:
        raise NoCoreForm("weights that are packed for CUDA")

    def numbers(b: Importer, packed: Value) -> Value:
        if bits < 8:
            parts = bit_fields(b, compose.unsqueeze(b, packed, -1), bits, packed.rank)
            packed = compose.reshape(b, parts, (*packed.shape[:-1], packed.shape[-1] * 8 // bits))
        return compose.cast(b, packed, np.float32)

    def matrix(b: Importer, packed: Value, scales: Value, zeros: Value | None) -> Value:
        steps, shape = numbers(b, packed), (packed.shape[0], scales.size // packed.shape[0], 1)
        blocks = compose.reshape(b, steps, (*shape[:2], steps.shape[1] // shape[1]))
        zero: Any = 1 << bits - 1
        if zeros:
            zero = compose.narrow(b, numbers(b, zeros), -1, 0, scales.shape[-1])
            zero = compose.reshape(b, zero, shape)
        weights = b.Mul(b.Sub(blocks, zero), compose.reshape(b, compose.widen(b, scales), shape))
        return compose.reshape(b, weights, steps.shape)

    layers = [(given[3 * i + 2], *given[3 * i : 3 * i + 2], given[9 + i]) for i in range(2)]
    return _mixture(b, x, logits, layers, matrix, **attrs)
