"""Ops that pick, place or count elements by position."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusewright.formats.converters.importer import Importer, NeedsData, converts
from fusewright.formats.element_types import dtype_of
from fusewright.ir import dims
from fusewright.ir.graph import Value
from fusewright.ops import compose
from fusewright.ops.compose import replaced


@converts("GatherND")
def _gather_nd(b: Importer, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    depth, outer = indices.shape[-1], indices.shape[:-1]
    if not isinstance(depth, int):
        raise NeedsData
    end = batch_dims + depth
    b.require(end <= x.rank and batch_dims < indices.rank, "its index tuples are too long")
    row = b.constant(0, np.int64)
    for axis, size in enumerate(x.shape[:end]):
        if axis < batch_dims:
            b.equal(outer[axis], size, f"axis {axis} of the indices")
            position = compose.positions(b, size, axis, len(outer))
        else:  # The Gather checks the index, and counts a negative one from the end.
            index = compose.select(b, indices, -1, axis - batch_dims)
            position = b.Gather(b.Iota(count=size), index, axis=0)
        row = b.Add(b.Mul(row, size), position) if axis else position
    rows = compose.reshape(b, x, (dims.prod(x.shape[:end]), *x.shape[end:]))
    return b.Gather(rows, compose.broadcast_to(b, row, outer), axis=0)


def _scattered(
    b: Importer, op: str, x: Value, indices: Value, updates: Value, reduction: str, **attrs: int
) -> Value:
    """A mean counts the data's own element too. One of integers is rounded down."""
    if reduction != "mean":
        return b.op(op, x, indices, updates, reduction=reduction, **attrs)

    def total(start: Value, terms: Value) -> Value:
        return b.op(op, start, indices, terms, reduction="add", **attrs)

    whole = x.dtype.kind in "iu"
    wide = np.dtype(f"{x.dtype.kind}8" if whole else np.float64)
    count = total(*(compose.full(b, v.shape, 1, wide) for v in (x, updates)))
    data, terms = (compose.cast(b, v, wide) for v in (x, updates))
    if not whole:  # Where a sum overflows, that of scaled terms serves.
        scale = 0.5**32
        large = b.Div(b.Div(total(b.Mul(data, scale), b.Mul(terms, scale)), count), scale)
        mean = b.Div(total(data, terms), count)
        return compose.cast(b, b.Where(b.Less(b.Abs(mean), np.inf), mean, large), x.dtype)
    # The halves of 64-bit numbers are summed apart, for the same reason.
    lows = [b.Mod(v, 1 << 32, fmod=0) for v in (data, terms)]
    high = total(
        *(b.Div(b.Sub(v, low), 1 << 32) for v, low in zip((data, terms), lows, strict=True))
    )
    rest = b.Mod(high, count, fmod=0)
    low = b.Div(b.Add(b.Mul(rest, 1 << 32), total(*lows)), count)
    return compose.cast(b, b.Add(b.Mul(b.Div(b.Sub(high, rest), count), 1 << 32), low), x.dtype)


@converts("ScatterND")
def _scatter_nd(
    b: Importer, x: Value, indices: Value, updates: Value, *, reduction: str = "none"
) -> Value:
    if not dims.is_static(indices.shape[-1:]):
        raise NeedsData
    return _scattered(b, "ScatterND", x, compose.cast(b, indices, np.int64), updates, reduction)


@converts("ScatterElements", "Scatter")
def _scatter_elements(
    b: Importer, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    return _scattered(
        b, "ScatterElements", x, indices, updates, reduction, axis=b.axis(axis, x.rank)
    )


@converts("TensorScatter")
def _tensor_scatter(
    b: Importer,
    cache: Value,
    update: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Value:
    axis = b.axis(axis, cache.rank)
    b.require(axis and mode in ("linear", "circular"), "its axis or its mode is wrong")
    outer = update.shape[: axis + 1]
    *others, place = (compose.positions(b, n, i, axis + 1) for i, n in enumerate(outer))
    if starts:
        place = b.Add(place, compose.along(b, starts, 0, axis + 1))
    if mode == "circular":
        place = b.Mod(place, cache.shape[axis], fmod=0)
    else:  # A negative place would count from the end, and must be out of range.
        place = b.Where(b.Less(place, 0), b.Sub(place, cache.shape[axis]), place)
    indices = compose.stack(b, [compose.broadcast_to(b, v, outer) for v in (*others, place)], -1)
    return b.ScatterND(cache, indices, update, reduction="none")


@converts("Trilu")
def _trilu(b: Importer, x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    b.require(x.rank >= 2, "its input must have at least two axes")
    diagonal = b.Sub(b.Iota(count=x.shape[-1]), compose.positions(b, x.shape[-2], 0, 2))
    limit = compose.reshape(b, k, ()) if k else 0
    return b.Where(b.op("GreaterOrEqual" if upper else "LessOrEqual", diagonal, limit), x, 0)


@converts("EyeLike")
def _eye_like(b: Importer, x: Value, *, k: int = 0, dtype: int = 0) -> Value:
    rows, columns = x.shape
    diagonal = b.Sub(b.Iota(count=columns), compose.positions(b, rows, 0, 2))
    return compose.cast(b, b.Equal(diagonal, k), dtype_of(dtype) if dtype else x.dtype)


@converts("OneHot")
def _one_hot(b: Importer, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Value:
    axis, count = b.axis(axis, indices.rank + 1), b.length(compose.cast(b, depth, np.int64))
    index = compose.unsqueeze(b, compose.cast(b, indices, np.int64), axis)
    index = b.Where(b.Less(index, 0), b.Add(index, count), index)
    hot = b.Equal(index, compose.positions(b, count, axis, index.rank))
    return b.Where(hot, compose.select(b, values, 0, 1), compose.select(b, values, 0, 0))


@converts("ReverseSequence")
def _reverse_sequence(
    b: Importer, x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0
) -> Value:
    batch_axis, time_axis = b.axes([batch_axis, time_axis], x.rank)
    time = compose.positions(b, x.shape[time_axis], time_axis, x.rank)
    mirrored = b.Sub(b.Sub(compose.along(b, lengths, batch_axis, x.rank), 1), time)
    source = compose.broadcast_to(b, b.Where(b.Less(mirrored, 0), time, mirrored), x.shape)
    return b.GatherElements(x, source, axis=time_axis)


@converts("CumSum", "CumProd")
def _cumulative(
    b: Importer, x: Value, which: Value, *, exclusive: int = 0, reverse: int = 0
) -> Value:
    axis, none = b.axis(b.number(which), x.rank), [0] * x.rank
    x = compose.flip(b, x, axis) if reverse else x
    if exclusive:
        shifted = compose.pad(b, x, replaced(none, axis, 1), none, b.op_type == "CumProd")
        x = compose.narrow(b, shifted, axis, 0, x.shape[axis])
    y = b.op(b.op_type, x, axis=axis)
    return compose.flip(b, y, axis) if reverse else y


@converts("TopK")
def _top_k(
    b: Importer,
    x: Value,
    count: Value | None = None,
    *,
    k: int = 0,
    axis: int = -1,
    largest: int = 1,
    sorted: int = 1,
) -> Sequence[Value]:
    size = b.length(count) if count else k
    return b.ops("TopK", x, k=size, axis=b.axis(axis, x.rank), largest=largest)


@converts("NonZero")
def _non_zero(b: Importer, x: Value) -> Value:
    return b.NonZero(x)


@converts("Compress")
def _compress(b: Importer, x: Value, condition: Value, *, axis: int | None = None) -> Value:
    x = b.flat(x) if axis is None else x
    kept = compose.select(b, b.NonZero(condition), 0, 0)
    return b.Gather(x, kept, axis=b.axis(axis or 0, x.rank))


@converts("NonMaxSuppression")
def _suppression(
    b: Importer, boxes: Value, scores: Value, *given: Value | None, center_point_box: int = 0
) -> Value:
    defaults = (np.array(0), np.array(0, np.float32), np.array(-np.inf, np.float32))
    limits = [
        compose.reshape(b, value, ()) if value and value.size != 0 else b.constant(default)
        for value, default in zip((*given, None, None, None), defaults, strict=False)
    ]
    return b.NonMaxSuppression(boxes, scores, *limits, center_point_box=center_point_box)
