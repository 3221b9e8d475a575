"""Random numbers, and MaxRoiPool."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusewright.formats.converters.importer import Importer, converts
from fusewright.formats.element_types import dtype_of
from fusewright.ir.graph import Value
from fusewright.ops import compose


def _drawn(b: Importer, kind: str, like: Value, seed: float | None) -> Value:
    seeded = {} if seed is None or np.isnan(seed) else {"seed": seed}
    return b.op(f"Random{kind}Like", like, stream=repr(b.names), **seeded)


@converts("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def _random(
    b: Importer,
    x: Value | None = None,
    *,
    dtype: int | None = None,
    shape: Sequence[int] = (),
    seed: float | None = None,
    mean: float = 0,
    scale: float = 1,
    low: float = 0,
    high: float = 1,
) -> Value:
    kind = dtype_of(dtype) if dtype else x.dtype if x else np.float32
    like = b.Expand(b.constant(0, kind), shape=x.shape if x else shape)
    normal = "Normal" in b.op_type
    start, factor = (mean, scale) if normal else (low, high - low)
    noise = compose.scaled(b, _drawn(b, "Normal" if normal else "Uniform", like, seed), factor)
    return b.Add(noise, start) if start else noise


@converts("Multinomial")
def _multinomial(
    b: Importer, logits: Value, *, sample_size: int = 1, dtype: int = 6, seed: float | None = None
) -> Value:
    batch, classes = logits.shape
    totals = b.CumSum(b.Softmax(compose.widen(b, logits)), axis=1)
    drawn = _drawn(b, "Uniform", compose.full(b, (batch, sample_size, 1), 0, totals.dtype), seed)
    totals = compose.unsqueeze(b, totals, 1)
    drawn = b.Mul(drawn, compose.narrow(b, totals, 2, classes - 1, 1))
    passed = compose.cast(b, b.LessOrEqual(totals, drawn), np.int64)
    chosen = b.Min(compose.reduce(b, "ReduceSum", passed, [2], keep=False), classes - 1)
    return compose.cast(b, chosen, dtype_of(dtype))


@converts("MaxRoiPool")
def _max_roi_pool(
    b: Importer, x: Value, rois: Value, *, pooled_shape: tuple[int, int], spatial_scale: float = 1
) -> Value:
    """A row of `rois` is an image's number, then x1, y1, x2, y2. An empty bin gives 0."""
    b.require(x.rank == 4 and rois.rank == len(pooled_shape) == 2, "it pools images in two axes")
    y = b.Gather(x, compose.cast(b, compose.select(b, rois, 1, 0), np.int64), axis=0)
    corners = compose.scaled(b, compose.widen(b, rois), spatial_scale)
    corners = b.Mul(b.Sign(corners), b.Floor(b.Add(b.Abs(corners), 0.5)))
    for axis, bins in enumerate(pooled_shape, 2):
        first, last = (
            compose.along(b, compose.select(b, corners, 1, column - axis), 0, 5)
            for column in (4, 6)
        )
        width = b.Div(b.Max(b.Add(b.Sub(last, first), 1), 1), bins)
        number, place = (
            compose.cast(b, compose.positions(b, count, along, 5), corners.dtype)
            for count, along in ((bins, axis), (x.shape[axis], axis + 1))
        )
        low = b.Add(b.Floor(b.Mul(number, width)), first)
        high = b.Add(b.Ceil(b.Mul(b.Add(number, 1), width)), first)
        inside = b.And(b.GreaterOrEqual(place, low), b.Less(place, high))
        candidates = b.Where(inside, compose.unsqueeze(b, y, axis), -np.inf)
        y = compose.reduce(b, "ReduceMax", candidates, [axis + 1], keep=False)
    return b.Where(b.Equal(y, -np.inf), 0, y)
