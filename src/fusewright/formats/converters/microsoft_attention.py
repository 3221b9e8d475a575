"""ONNX Runtime's attention ops, as MatMul, Softmax and MatMul on [batch, head, token, feature]."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright.formats.converters.importer import MICROSOFT, Importer, NoCoreForm, converts
from fusewright.ir import dims
from fusewright.ir.dims import Size
from fusewright.ir.graph import Value
from fusewright.ops import compose


def _heads(b: Importer, x: Value, count: Size) -> Value:
    batch, tokens, width = x.shape
    split = compose.reshape(b, x, (batch, tokens, count, width // count))
    return compose.transpose(b, split, (0, 2, 1, 3))


def _merged(b: Importer, x: Value) -> Value:
    batch, heads, tokens, width = x.shape
    return compose.reshape(b, compose.transpose(b, x, (0, 2, 1, 3)), (batch, tokens, heads * width))


def _scores(b: Importer, q: Value, k: Value, scale: float) -> Value:
    product = b.MatMul(q, compose.move_axis(b, k, -1, -2))
    if scale or isinstance(q.shape[-1], int):
        return compose.scaled(b, product, scale or dims.static(q.shape[-1:])[0] ** -0.5)
    return b.Div(product, b.Sqrt(b.sizes(q.shape[-1], q.dtype)))


def _hidden(b: Importer, scores: Value, visible: Value, fill: float = -np.inf) -> Value:
    return b.Add(scores, b.Where(visible, 0, b.constant(fill, scores.dtype)))


def _visible(b: Importer, mask: Value, batch: Size, keys: Size) -> Value:
    """Which keys each query sees, as booleans.

    `mask` holds ones and zeros, or each row's length, or each row's end and then its start.
    """
    if mask.rank in (2, 3):
        rows = mask.shape[1] if mask.rank == 3 else 1
        return b.Greater(compose.reshape(b, mask, (mask.shape[0], 1, rows, mask.shape[-1])), 0)
    with_starts = mask.size == 2 * batch
    if mask.rank != 1 or mask.size == 3 * batch + 2:
        raise NoCoreForm(f"a mask of shape {list(mask.shape)}")
    b.equal(mask.size, batch * (1 + with_starts), "the length of the mask")
    limits = compose.along(b, compose.cast(b, mask, np.int64), 0, 4)
    visible = b.Less(b.Iota(count=keys), compose.narrow(b, limits, 0, 0, batch))
    if with_starts:
        starts = compose.narrow(b, limits, 0, batch, batch)
        return b.And(visible, b.GreaterOrEqual(b.Iota(count=keys), starts))
    return visible


def _attend(
    b: Importer,
    qkv: Sequence[Value],
    mask: Value | None,
    bias: Value | None,
    *,
    scale: float = 0,
    mask_filter_value: float = -10000,
    unidirectional: int = 0,
) -> Value:
    q, k, v = qkv
    scores = compose.plus(b, _scores(b, q, k, scale), bias)
    (batch, _, queries, _), keys = q.shape, k.shape[2]
    if mask:
        scores = _hidden(b, scores, _visible(b, mask, batch, keys), mask_filter_value)
    if unidirectional:
        newest = b.Add(compose.positions(b, queries, 0, 2), dims.maximum(keys - queries, 0))
        scores = _hidden(b, scores, b.LessOrEqual(b.Iota(count=keys), newest))
    return _merged(b, b.MatMul(b.Softmax(scores), v))


@converts("Attention", domain=MICROSOFT)
def _attention(
    b: Importer,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    score_bias: Value | None = None,
    past_length: Value | None = None,
    **attrs: Any,
) -> list[Value]:
    projected = compose.plus(b, b.MatMul(x, weights), bias)
    return packed_attention(b, projected, mask, past, score_bias, **attrs)


def packed_attention(
    b: Importer,
    projected: Value,
    mask: Value | None,
    past: Value | None,
    score_bias: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    **options: int,
) -> list[Value]:
    if do_rotary or past_present_share_buffer:
        raise NoCoreForm("do_rotary or past_present_share_buffer")
    parts = compose.split(b, projected, 2, qkv_hidden_sizes or [projected.shape[2] // 3] * 3)
    q, *kv = (_heads(b, part, num_heads) for part in parts)
    if past:
        kv = [b.Concat(compose.select(b, past, 0, i), new, axis=2) for i, new in enumerate(kv)]
    present = [compose.stack(b, kv, 0)] if b.wants(1) else []
    return [_attend(b, [q, *kv], mask, score_bias, **options), *present]


@converts("MultiHeadAttention", domain=MICROSOFT)
def _multi_head_attention(
    b: Importer,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    score_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *shared_buffer: Value,
    num_heads: int,
    **options: int,
) -> list[Value]:
    if shared_buffer or b.wants(3):
        raise NoCoreForm("a shared cache buffer or the qk output")
    parts: list[Value] = []
    for x in filter(None, (query, key, value)):
        if x.rank == 5:  # It packs the rest of Q, K and V along axis 3.
            packed = [compose.select(b, x, 3, i) for i in range(3 - len(parts))]
            parts += [compose.reshape(b, v, (*v.shape[:2], dims.prod(v.shape[2:]))) for v in packed]
        else:
            parts.append(x)
    if bias:
        width = parts[0].shape[2]
        shares = compose.split(b, bias, 0, [width, width, bias.size - 2 * width])
        parts = [b.Add(x, s) if x.rank == 3 else x for x, s in zip(parts, shares, strict=True)]
    q, k, v = (_heads(b, x, num_heads) if x.rank == 3 else x for x in parts)
    if past_key and past_value:
        k, v = b.Concat(past_key, k, axis=2), b.Concat(past_value, v, axis=2)
    return [_attend(b, [q, k, v], mask, score_bias, **options), k, v]


def _rotated(b: Importer, x: Value, at: Value, tables: Sequence[Value], interleaved: int) -> Value:
    """`x` with rotary embedding, at the positions `at`. `tables` are the cosines and the sines."""
    cos, sin = (compose.unsqueeze(b, b.Gather(table, at, axis=0), 1) for table in tables)
    half = cos.shape[-1]
    starts, step = ((0, 1), 2) if interleaved else ((0, half), 1)
    real, imaginary = (compose.narrow(b, x, 3, start, half, step) for start in starts)
    turned = [
        b.Sub(b.Mul(real, cos), b.Mul(imaginary, sin)),
        b.Add(b.Mul(real, sin), b.Mul(imaginary, cos)),
    ]
    if interleaved:
        turned = [compose.reshape(b, compose.stack(b, turned, -1), (*x.shape[:3], 2 * half))]
    if x.shape[3] != 2 * half:
        turned.append(compose.narrow(b, x, 3, 2 * half, x.shape[3] - 2 * half))
    return compose.concat(b, turned, 3)


def _counted_from(b: Importer, first: Value, count: Size) -> Value:
    start = compose.reshape(b, compose.cast(b, first, np.int64), (first.size, 1))
    return b.Add(start, b.Iota(count=count))


@converts("RotaryEmbedding", domain=MICROSOFT)
def _rotary_embedding(
    b: Importer,
    x: Value,
    positions: Value,
    *tables: Value,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
    is_packed_batching: int = 0,
) -> Value:
    if is_packed_batching or scale != 1:
        raise NoCoreForm("is_packed_batching or a scale")
    if rotary_embedding_dim:
        tables = tuple(compose.narrow(b, t, 1, 0, rotary_embedding_dim // 2) for t in tables)
    heads = x if x.rank == 4 else _heads(b, x, num_heads or x.shape[2] // (2 * tables[0].shape[1]))
    at = positions if positions.rank == 2 else _counted_from(b, positions, heads.shape[2])
    y = _rotated(b, heads, at, tables, interleaved)
    return y if x.rank == 4 else _merged(b, y)


def _cached(b: Importer, past: Value | None, new: Value, start: Value, length: Size) -> Value:
    return b.write_cache(past or compose.narrow(b, new, 2, 0, 0), new, start, length=length)


def _evicted(b: Importer, total: Value, held: Size, window: int) -> Value:
    """How many of `total` positions a sliding cache has dropped. It frees all its slack at once.

    One that is shorter than its window, as an empty one is, first grows to that.
    """
    capacity = dims.maximum(held, window)
    step = capacity - window + 1
    return b.Mul(b.Div(b.Max(b.Add(total, step - 1 - capacity), 0), step), step)


def _given_positions(b: Importer, ids: Value, total: Value, shape: Sequence[Size]) -> Value:
    """`position_ids` as ONNX Runtime reads them: in memory order, whatever their shape.

    On the first prompt, which is the whole sequence, every row counts on from the very first id.
    """
    batch, tokens = shape
    ids = b.flat(compose.cast(b, ids, np.int64))
    first_prompt = b.Equal(compose.reshape(b, compose.cast(b, total, np.int64), ()), tokens)
    in_order = compose.reshape(b, b.Iota(count=batch * tokens), shape)
    taken = b.Gather(ids, b.Where(first_prompt, 0, in_order), axis=0)
    return b.Add(taken, b.Where(first_prompt, b.Iota(count=tokens), 0))


@converts("GroupQueryAttention", domain=MICROSOFT)
def _group_query_attention(
    b: Importer,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last: Value,
    total: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    positions: Value | None = None,
    score_bias: Value | None = None,
    sink: Value | None = None,
    *others: Value,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
    causal: int = 1,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    q_norm_epsilon: float = 0,
    k_norm_epsilon: float = 0,
    qk_norm_epsilon: float = 0,
) -> list[Value]:
    """`last` is the position of each row's newest token, and `total` the longest row's length."""
    if others or qk_output or {k_quant_type, v_quant_type} != {"NONE"}:
        raise NoCoreForm("a quantized cache, norms of the heads, packed batches or the qk output")
    if not causal:
        raise NoCoreForm("causal=0")
    counts = [num_heads, kv_num_heads, kv_num_heads]
    if key and value:
        q, k, v = (_heads(b, x, n) for x, n in zip((query, key, value), counts, strict=True))
    else:
        q, k, v = compose.split(b, _heads(b, query, sum(counts)), 1, counts)
    batch, _, tokens, _ = q.shape
    last = compose.reshape(b, compose.cast(b, last, np.int64), [batch])
    at = _counted_from(b, b.Max(b.Add(last, 1 - tokens), 0), tokens)
    start = b.Max(b.Add(last, 1 - k.shape[2]), 0)  # A layer that borrows a cache brings no keys.
    if do_rotary and cos and sin:
        places = _given_positions(b, positions, total, at.shape) if positions else at
        q, k = (
            _rotated(
                b, x, compose.narrow(b, places, 1, 0, x.shape[2]), (cos, sin), rotary_interleaved
            )
            for x in (q, k)
        )
    length = b.length(total)
    held, pairs = past_key.shape[2] if past_key else 0, ((past_key, k), (past_value, v))
    if sliding_window_cache:
        b.require(local_window_size > 0 and not score_bias, "its cache needs a window, and no bias")
        room, length = dims.maximum(held, dims.minimum(length, local_window_size)), held + tokens
        gone, going = (_evicted(b, n, held, local_window_size) for n in (start, b.Add(last, 1)))
        filled = [_cached(b, *pair, b.Sub(start, gone), length) for pair in pairs]
        kept = b.Min(_counted_from(b, b.Sub(going, gone), room), length - 1)
        kept = compose.reshape(b, kept, (batch, 1, room, 1))
        kept = compose.broadcast_to(b, kept, (batch, kv_num_heads, room, k.shape[3]))
        present = [b.GatherElements(x, kept, axis=2) for x in filled]
        at = b.Sub(at, compose.unsqueeze(b, gone, 1))
    else:
        present = [_cached(b, *pair, start, dims.maximum(length, held)) for pair in pairs]
        filled = [compose.narrow(b, x, 2, 0, length) for x in present]
    k, v = (compose.repeat(b, x, [1, num_heads // kv_num_heads, 1, 1]) for x in filled)
    scores = _scores(b, q, k, scale)
    if softcap:
        scores = b.Mul(b.Tanh(b.Div(scores, softcap)), softcap)
    if score_bias:
        missing = length - score_bias.shape[3]
        scores = b.Add(scores, compose.pad(b, score_bias, [0] * 4, [0, 0, 0, missing]))
    age = b.Sub(compose.reshape(b, at, (batch, 1, tokens, 1)), b.Iota(count=length))
    visible = b.GreaterOrEqual(age, 0)
    if local_window_size >= 0:
        visible = b.And(visible, b.Less(age, local_window_size))
    scores = _hidden(b, scores, visible)
    if sink or smooth_softmax == 1:
        extra = compose.along(b, sink, 1, 4) if sink else b.constant(0, q.dtype)
        scores = b.Concat(scores, compose.broadcast_to(b, extra, (*q.shape[:3], 1)), axis=3)
    weights = compose.narrow(b, b.Softmax(scores), 3, 0, length)
    return [_merged(b, b.MatMul(weights, v)), *present]
