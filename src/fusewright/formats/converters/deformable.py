"""DeformConv: each tap is interpolated where its offset points, and a product does the rest."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from fusewright.formats.converters.importer import Importer, converts
from fusewright.formats.converters.window import geometry
from fusewright.ir import dims
from fusewright.ir.graph import Value
from fusewright.ops import compose
from fusewright.ops.window import window_axes


@converts("DeformConv")
def _deform_conv(
    b: Importer,
    x: Value,
    w: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **attrs: Any,
) -> Value:
    (batch, channels, *sizes), rank = x.shape, x.rank - 2
    attrs = geometry(b, sizes, w.shape[2:], **attrs)
    kernel = dims.static(w.shape[2:])
    axes, taps = window_axes(sizes, kernel, **attrs), math.prod(kernel)
    result = [axis.outputs for axis in axes]
    b.equal(channels, w.shape[1] * group, "the number of channels")
    for got, size in zip(offsets.shape, (batch, offset_group * taps * rank, *result), strict=True):
        b.equal(got, size, "an axis of the offsets")
    offsets = compose.reshape(
        b, compose.widen(b, offsets), (batch, offset_group, taps, rank, *result)
    )
    neighbours = []
    for i, (axis, tap) in enumerate(zip(axes, np.indices(kernel).reshape(rank, -1), strict=True)):
        start = b.Mul(compose.positions(b, axis.outputs, 3 + i, 3 + rank), axis.stride)
        reach = compose.along(b, b.constant(tap * axis.dilation), 2, 3 + rank)
        usual = compose.cast(b, b.Sub(b.Add(start, reach), axis.before), offsets.dtype)
        place = b.Add(usual, compose.select(b, offsets, 3, i))
        place = b.Min(b.Max(place, -1), b.sizes(axis.size, place.dtype))
        share = b.Sub(place, low := b.Floor(place))
        padded = b.Add(compose.cast(b, low, np.int64), 1)
        neighbours.append([(padded, b.Sub(1, share)), (b.Add(padded, 1), share)])
    image = compose.pad(b, compose.widen(b, x), [0, 0, *[1] * rank], [0, 0, *[2] * rank])
    split, count = (batch, offset_group, channels // offset_group), taps * dims.prod(result)
    pixels, total = compose.reshape(b, image, (*split, dims.prod(image.shape[2:]))), None
    for (index, weight), *others in itertools.product(*neighbours):
        for (place, share), size in zip(others, image.shape[3:], strict=True):
            index, weight = b.Add(b.Mul(index, size), place), b.Mul(weight, share)
        index, weight = (compose.reshape(b, v, (*split[:2], 1, count)) for v in (index, weight))
        taken = b.GatherElements(pixels, compose.broadcast_to(b, index, (*split, count)), axis=3)
        total = compose.plus(b, b.Mul(taken, weight), total)
    assert total
    if mask:
        total = b.Mul(total, compose.reshape(b, compose.widen(b, mask), (*split[:2], 1, count)))
    columns = compose.reshape(b, total, (batch, group, w.shape[1] * taps, dims.prod(result)))
    filters = compose.reshape(b, w, (group, w.shape[0] // group, w.shape[1] * taps))
    y = compose.matmul(b, compose.widen(b, filters), columns)
    y = compose.reshape(b, y, (batch, w.shape[0], *result))
    y = compose.plus(b, y, bias and compose.along(b, compose.widen(b, bias), 1, x.rank))
    return compose.cast(b, y, x.dtype)
