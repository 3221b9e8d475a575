"""Ops that search, sort, accumulate or scatter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright.ir import dims
from fusewright.ir.dims import Size
from fusewright.ir.graph import Value
from fusewright.ir.guards import Checks
from fusewright.ir.op import Array, Type, define
from fusewright.ops.compose import replaced
from fusewright.ops.elementwise import same_dtype
from fusewright.ops.movement import INT64, check_indices
from fusewright.ops.numpy_math import precise

_REDUCTIONS: dict[str, Any] = {
    "none": None,
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def _cumulative_type(c: Checks, x: Value, *, axis: int) -> Type:
    c.require(0 <= axis < x.rank, f"axis {axis} does not exist in a rank-{x.rank} tensor")
    return x.type


define("CumSum", infer=_cumulative_type, reference=lambda x, *, axis: precise(x).cumsum(axis))
define("CumProd", infer=_cumulative_type, reference=lambda x, *, axis: precise(x).cumprod(axis))


def _top_k_type(c: Checks, x: Value, *, k: Size, axis: int, largest: int) -> list[Type]:
    c.at_most(k, x.shape[c.axis(axis, x.rank)], "k")
    shape = replaced(x.shape, axis, c.size(k, "k"))
    return [Type(x.dtype, shape), Type(INT64, shape)]


def _top_k(x: Array, *, k: int, axis: int, largest: int) -> Any:
    """Of equal elements, the one that comes first wins."""
    if largest:
        order = x.shape[axis] - 1 - np.flip(np.flip(x, axis).argsort(axis, kind="stable"), axis)
    else:
        order = x.argsort(axis, kind="stable")
    best = order.take(np.arange(k), axis)
    return np.take_along_axis(x, best, axis), best


define("TopK", infer=_top_k_type, reference=_top_k)
define(
    "NonZero",
    infer=lambda c, x: Type(INT64, (x.rank, c.fresh())),
    reference=lambda x: np.argwhere(x).T,
)


def _scatter_type(c: Checks, x: Value, indices: Value, updates: Value, reduction: str) -> Type:
    c.require(reduction in _REDUCTIONS, f"its reduction must be one of {', '.join(_REDUCTIONS)}")
    c.require(
        indices.dtype.kind == "i" and indices.rank, "its indices must be a tensor of integers"
    )
    return Type(same_dtype(c, x, updates), x.shape)


def _require_shape(c: Checks, updates: Value, shape: Sequence[Size]) -> None:
    c.require(updates.rank == len(shape), f"its updates must have {len(shape)} axes")
    for axis, size in enumerate(shape):
        c.equal(updates.shape[axis], size, f"axis {axis} of the updates")


def _scattered(x: Array, where: tuple[Any, ...], updates: Array, reduction: str) -> Array:
    y = precise(x).copy()
    if reduction == "none":
        y[where] = updates
    else:
        _REDUCTIONS[reduction].at(y, where, precise(updates))
    return y


def _scatter_nd_type(
    c: Checks, x: Value, indices: Value, updates: Value, *, reduction: str
) -> Type:
    result = _scatter_type(c, x, indices, updates, reduction)
    c.require(indices.shape[-1] in range(1, x.rank + 1), "its index tuples have the wrong length")
    (depth,) = dims.static(indices.shape[-1:])
    _require_shape(c, updates, indices.shape[:-1] + x.shape[depth:])
    return result


def _scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str) -> Array:
    where = tuple(indices[..., axis] for axis in range(indices.shape[-1]))
    for along, size in zip(where, x.shape, strict=False):
        check_indices(along, size)
    return _scattered(x, where, updates, reduction)


def _scatter_elements_type(
    c: Checks, x: Value, indices: Value, updates: Value, *, axis: int, reduction: str
) -> Type:
    c.require(indices.rank == x.rank, "its data and indices must have one rank")
    _require_shape(c, updates, indices.shape)
    for other in set(range(x.rank)) - {axis}:
        c.at_most(indices.shape[other], x.shape[other], f"axis {other} of the indices")
    return _scatter_type(c, x, indices, updates, reduction)


def _scatter_elements(
    x: Array, indices: Array, updates: Array, *, axis: int, reduction: str
) -> Any:
    check_indices(indices, x.shape[axis])
    where = replaced(np.indices(indices.shape, sparse=True), axis, indices)
    return _scattered(x, where, updates, reduction)


define("ScatterND", infer=_scatter_nd_type, reference=_scatter_nd)
define("ScatterElements", infer=_scatter_elements_type, reference=_scatter_elements)


def _suppression_type(c: Checks, boxes: Value, scores: Value, *limits: Value, **_: Any) -> Type:
    """After the scores: the most boxes per class, the overlap limit and the score limit."""
    c.require(boxes.rank == scores.rank == 3, "its boxes and scores must have three axes")
    c.require([v.rank for v in limits] == [0, 0, 0], "it needs three scalar limits")
    for got, expected in zip(boxes.shape, (scores.shape[0], scores.shape[2], 4), strict=True):
        c.equal(got, expected, "an axis of the boxes")
    return Type(INT64, (c.fresh(), 3))


def _suppress(
    boxes: Array, scores: Array, most: Array, overlap: Array, least: Array, *, center_point_box: int
) -> Array:
    p, q = boxes[..., :2], boxes[..., 2:]
    p, q = (p - q / 2, p + q / 2) if center_point_box else (p, q)
    lows, highs = np.minimum(p, q), np.maximum(p, q)
    chosen = []
    for image, kind in np.ndindex(scores.shape[:2]):
        score, low, high = scores[image, kind], lows[image], highs[image]
        area, left = (high - low).prod(-1), np.flatnonzero(score > least)
        left = left[np.argsort(-score[left], kind="stable")]
        for _ in range(min(int(most), len(left))):
            if not len(left):
                break
            best, left = left[0], left[1:]
            chosen.append((image, kind, best))
            sides = np.minimum(high[left], high[best]) - np.maximum(low[left], low[best])
            shared = np.maximum(sides, 0).prod(-1)
            left = left[~(shared / (area[left] + area[best] - shared) > overlap)]
    return np.array(chosen, np.int64).reshape(-1, 3)


define("NonMaxSuppression", infer=_suppression_type, reference=_suppress)
