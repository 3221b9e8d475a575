"""Softmax and the normalizations. Inputs are reshaped so that core ops work on the last axis."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusewright.formats.converters.importer import Importer, converts
from fusewright.formats.converters.reduction import lp_norm
from fusewright.formats.element_types import dtype_of
from fusewright.ir import dims
from fusewright.ir.graph import Value
from fusewright.ops import batch_norm, compose
from fusewright.ops.compose import replaced


def _rows(b: Importer, x: Value, axis: int) -> Value:
    """`x` with the axes from `axis` on merged into one."""
    return compose.reshape(b, x, (*x.shape[:axis], dims.prod(x.shape[axis:])))


@converts("Softmax", "LogSoftmax", "Hardmax")
def _softmax(b: Importer, x: Value, *, axis: int | None = None) -> Value:
    merges = b.version < 13
    axis = b.axis((1 if merges else -1) if axis is None else axis, x.rank)
    rows = _rows(b, x, axis) if merges else compose.move_axis(b, x, axis, -1)
    if b.op_type == "Hardmax":
        best = b.ArgMax(rows, axis=rows.rank - 1, select_last_index=0)
        y = compose.cast(b, b.Equal(best, b.Iota(count=rows.shape[-1])), x.dtype)
    else:
        y = b.op(b.op_type, rows)
    return compose.reshape(b, y, x.shape) if merges else compose.move_axis(b, y, -1, axis)


def normalize(
    b: Importer, op: str, x: Value, axis: int, scale: Value | None, bias: Value | None, eps: float
) -> Value:
    """Layer or RMS normalization over the axes from `axis` on."""
    inner, rows = x.shape[axis:], _rows(b, x, axis)
    within = all(v.rank <= len(inner) and v.dtype == x.dtype for v in (scale, bias) if v)

    def per_column(value: Value | None, neutral: float) -> Value:
        if value is None or not within:
            return compose.full(b, rows.shape[-1:], neutral, x.dtype)
        if value.size != rows.shape[-1]:
            value = compose.broadcast_to(b, value, inner)
        return b.flat(value)

    shift = [per_column(bias, 0)] if op == "LayerNormalization" else []
    y = compose.reshape(b, b.op(op, rows, per_column(scale, 1), *shift, epsilon=eps), x.shape)
    if within:
        return y
    return compose.plus(b, b.Mul(compose.cast(b, y, scale.dtype), scale) if scale else y, bias)


def moments(b: Importer, x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """The mean and the variance."""
    mean = compose.reduce(b, "ReduceMean", x, axes)
    centered = b.Sub(x, mean)
    return mean, compose.reduce(b, "ReduceMean", b.Mul(centered, centered), axes)


@converts("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def _layer_norm(
    b: Importer,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    axis, rms = b.axis(axis, x.rank), b.op_type != "LayerNormalization"
    b.require(not (rms and bias), "it takes no bias")
    y = normalize(b, "RMSNormalization" if rms else b.op_type, x, axis, scale, bias, epsilon)
    if not any(b.wanted[1:]):
        return [y]
    wide, axes = compose.cast(b, x, dtype_of(stash_type)), range(axis, x.rank)
    if rms:
        power = compose.reduce(b, "ReduceMean", b.Mul(wide, wide), axes)
        return [y, b.Reciprocal(b.Sqrt(b.Add(power, epsilon)))]
    mean, variance = moments(b, wide, axes)
    return [y, mean, b.Reciprocal(b.Sqrt(b.Add(variance, epsilon)))]


def per_channel(b: Importer, x: Value, scale: Value, bias: Value, axis: int = 1) -> Value:
    scale, bias = (compose.along(b, value, axis, x.rank) for value in (scale, bias))
    return b.Add(b.Mul(x, scale), bias)


@converts("InstanceNormalization")
def _instance_norm(
    b: Importer, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5
) -> Value:
    b.require(x.rank >= 2, "its input needs a batch and a channel axis")
    b.equal(x.shape[1], scale.size, "the number of channels")
    normal = normalize(b, "LayerNormalization", x, 2, None, None, epsilon)
    return per_channel(b, normal, scale, bias)


@converts("GroupNormalization")
def _group_norm(
    b: Importer,
    x: Value,
    scale: Value,
    bias: Value,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Value:
    b.require(x.rank >= 2 and num_groups > 0, "it needs a channel axis and at least one group")
    b.equal(x.shape[1] % num_groups, 0, "the number of channels left over by the groups")
    length = x.shape[1] // num_groups * dims.prod(x.shape[2:])
    rows = compose.reshape(b, x, (x.shape[0], num_groups, length))
    normal = normalize(b, "LayerNormalization", rows, 2, None, None, epsilon)
    if b.version < 21 and scale.size == num_groups:
        return compose.reshape(b, per_channel(b, normal, scale, bias), x.shape)
    return per_channel(b, compose.reshape(b, normal, x.shape), scale, bias)


@converts("BatchNormalization")
def _batch_norm(
    b: Importer,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> list[Value]:
    vectors = [b.flat(v) for v in (scale, bias, mean, variance)]
    dtypes = {value.dtype for value in (x, *vectors)}
    mixed = np.float64 if np.dtype(np.float64) in dtypes else np.float32
    dtype = x.dtype if len(dtypes) == 1 else np.dtype(mixed)
    data, *vectors = (compose.cast(b, v, dtype) for v in (x, *vectors))
    data = data if spatial and x.rank > 1 else _rows(b, data, 1)
    if not training_mode and not any(b.wanted[1:]):
        y = b.BatchNormalization(data, *vectors, epsilon=epsilon)
        return [compose.cast(b, compose.reshape(b, y, x.shape), x.dtype)]
    data = x if spatial and x.rank > 1 else data
    y = b.batch_norm_training(data, *vectors, epsilon=epsilon, momentum=momentum)
    batch = batch_norm.batch_moments(b, data)
    running = (
        batch_norm.blend(b, *pair, momentum) for pair in zip(vectors[2:], batch, strict=True)
    )
    statistics = (compose.cast(b, value, mean.dtype) for value in (*running, *batch))
    return [compose.cast(b, compose.reshape(b, y, x.shape), x.dtype), *statistics]


@converts("LpNormalization")
def _lp_normalization(b: Importer, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    wide = compose.widen(b, x)
    norm = lp_norm(b, wide, [b.axis(axis, x.rank)], p)
    return compose.cast(b, b.Where(b.Equal(norm, 0), 0, b.Div(wide, norm)), x.dtype)


@converts("LRN")
def _lrn(
    b: Importer, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> Value:
    b.require(x.rank >= 2 and size > 0, "it needs a channel axis and a positive size")
    wide, none = compose.widen(b, x), [0] * x.rank
    before, after = replaced(none, 1, (size - 1) // 2), replaced(none, 1, size // 2)
    squares = compose.pad(b, b.Mul(wide, wide), before, after)
    total = compose.narrow(b, squares, 1, 0, x.shape[1])
    for shift in range(1, size):
        total = b.Add(total, compose.narrow(b, squares, 1, shift, x.shape[1]))
    damping = b.Pow(b.Add(b.Mul(total, alpha / size), bias), beta)
    return compose.cast(b, b.Div(wide, damping), x.dtype)


@converts("MeanVarianceNormalization")
def _standardized(
    b: Importer,
    x: Value,
    *,
    axes: Sequence[int] = (0, 2, 3),
    epsilon: float = 1e-9,
    across_channels: int = 0,
    normalize_variance: int = 1,
) -> Value:
    """The last two attributes are those of its experimental form, before opset 9."""
    wide = compose.widen(b, x)
    axes = range(x.rank) if across_channels or not axes else axes
    mean, variance = moments(b, wide, b.axes(axes, x.rank))
    y = b.Sub(wide, mean)
    y = b.Div(y, b.Add(b.Sqrt(variance), epsilon)) if normalize_variance else y
    return compose.cast(b, y, x.dtype)
