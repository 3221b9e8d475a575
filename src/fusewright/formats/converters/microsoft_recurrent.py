"""The layers with a state, and their gates, that onnxruntime-genai writes into hybrid decoders."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.formats.converters import control
from fusewright.formats.converters.importer import MICROSOFT, Importer, NoCoreForm, converts
from fusewright.formats.converters.normalization import normalize
from fusewright.formats.converters.window import conv
from fusewright.ir import dims
from fusewright.ir.graph import Value
from fusewright.ops import compose


def _silu(b: Importer, x: Value) -> Value:
    return b.Mul(x, b.Sigmoid(x))


@converts("CausalConvWithState", domain=MICROSOFT)
def _causal_conv(
    b: Importer,
    x: Value,
    w: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    ndim: int = 1,
    channels_last: int = 0,
    state_channels_last: int = -1,
    **others: int,
) -> list[Value]:
    if ndim != 1 or x.rank != 3 or state_channels_last != -1 or any(others.values()):
        raise NoCoreForm("more than one spatial axis, windows of states, or the options for CUDA")
    b.require(activation in ("none", "silu", "swish"), f"there is no activation {activation!r}")
    channels, kept = -1 if channels_last else 1, (w.shape[2] - 1) * dilation
    x = compose.move_axis(b, x, channels, 1)
    if past:
        past = compose.move_axis(b, past, channels, 1)
        b.equal(past.shape[2], kept, "the length of its state")
    joined = b.Concat(past, x, axis=2) if past else compose.pad(b, x, [0, 0, kept], [0] * 3)
    y = conv(b, joined, w, bias, group=dims.static(w.shape[:1])[0], dilations=(dilation,))
    results = (
        y if activation == "none" else _silu(b, y),
        compose.narrow(b, joined, 2, x.shape[2], kept),
    )
    return [compose.move_axis(b, v, 1, channels) for v in results]


@converts("LinearAttention", domain=MICROSOFT)
def _linear_attention(
    b: Importer,
    query: Value,
    key: Value,
    value: Value,
    past: Value | None = None,
    decay: Value | None = None,
    rate: Value | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    update_rule: str = "gated_delta",
    scale: float = 0,
    chunk_size: int = 64,
    state_window: int = 0,
) -> list[Value]:
    if state_window:
        raise NoCoreForm("state_window")
    known = update_rule in ("linear", "gated", "delta", "gated_delta")
    gated, delta = "gated" in update_rule, "delta" in update_rule
    b.require(known, f"there is no update_rule {update_rule!r}")
    b.require((decay or not gated) and (rate or not delta), "its rule lacks an input")
    (batch, tokens, _), heads = query.shape, kv_num_heads
    (width,) = dims.static([query.shape[2] // q_num_heads])

    def steps(x: Value, size: dims.Size) -> Value:
        """[token, batch, head, any queries of that head, size]. Heads that are too few repeat."""
        (count,) = dims.static([x.shape[2] // size])
        x = compose.reshape(b, compose.widen(b, x), (batch, tokens, count, size))
        x = compose.repeat(b, x, [1, 1, max(heads // count, 1), 1])
        x = compose.reshape(b, x, (batch, tokens, heads, max(count // heads, 1), size))
        return compose.move_axis(b, x, 1, 0)

    rows = [steps(query, width), steps(key, width), steps(value, value.shape[2] // heads)]
    rows += [b.Exp(steps(decay, decay.shape[2] // heads))] if decay and gated else []
    rows += [steps(rate, 1)] if rate and delta else []

    def step(b: Importer, own: Sequence[Value], _: Sequence[Value]) -> list[Value]:
        state, q, k, v, *gates = own
        state = b.Mul(state, compose.move_axis(b, gates[0], 3, 2)) if gated else state
        v = b.Mul(b.Sub(v, b.MatMul(k, state)), gates[-1]) if delta else v
        state = b.Add(state, b.Mul(compose.move_axis(b, k, 3, 2), v))
        return [state, b.MatMul(q, state)]

    shape = (batch, heads, width, rows[2].shape[-1])
    first = compose.widen(b, past) if past else compose.full(b, shape, 0, rows[0].dtype)
    state, y = control.scan(b, [first], rows, [], step)
    y = compose.scaled(b, b.matrix(compose.move_axis(b, y, 0, 1), 2), scale or width**-0.5)
    y = compose.reshape(b, y, (batch, tokens, y.shape[1]))
    return [compose.cast(b, y, query.dtype), compose.cast(b, state, (past or query).dtype)]


@converts("LinearAttentionGate", domain=MICROSOFT)
def _gates(
    b: Importer, x: Value, bias: Value, scale: Value, rate: Value | None = None
) -> list[Value]:
    decay = b.Mul(b.Softplus(b.Add(compose.widen(b, x), bias)), scale)
    return [compose.cast(b, decay, x.dtype), *([b.Sigmoid(rate)] if rate else [])]


@converts("GatedRMSNorm", domain=MICROSOFT)
def _gated_norm(
    b: Importer,
    x: Value,
    scale: Value,
    gate: Value,
    *,
    activation: str = "silu",
    epsilon: float = 1e-5,
) -> Value:
    b.require(activation in ("sigmoid", "silu", "swish"), f"there is no activation {activation!r}")
    shape = (*x.shape[:-1], x.shape[-1] // scale.size, scale.size)
    rows, gate = compose.reshape(b, compose.widen(b, x), shape), compose.widen(b, gate)
    y = normalize(b, "RMSNormalization", rows, x.rank, compose.widen(b, scale), None, epsilon)
    gate = b.Sigmoid(gate) if activation == "sigmoid" else _silu(b, gate)
    return compose.cast(b, b.Mul(compose.reshape(b, y, x.shape), gate), x.dtype)


@converts("GatedAdd", domain=MICROSOFT)
def _gated_add(b: Importer, x: Value, y: Value, gate: Value, weights: Value | None = None) -> Value:
    return b.Add(x, b.Mul(y, b.Sigmoid(b.MatMul(gate, weights)) if weights else gate))
