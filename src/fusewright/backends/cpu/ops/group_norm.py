"""Group and instance norm in two parts: measuring the groups, and then an elementwise formula."""

from __future__ import annotations

import numpy as np

from fusewright.ir import dims
from fusewright.ir.builder import Builder
from fusewright.ir.graph import Value
from fusewright.ir.op import define
from fusewright.ops import compose


def _group_factors(b: Builder, x: Value, *, groups: int, epsilon: float) -> Value:
    """[N, ..., C] to [3, N, C]: for each channel, its group's mean and inverse deviation.

    The mean takes two numbers, as one would round away a spread that is small beside it.
    """
    images, *pixels, channels = x.shape
    shape = images, dims.prod(pixels), groups, channels // groups
    wide = compose.reshape(b, compose.cast(b, x, np.float64), shape)
    mean = b.ReduceMean(wide, axes=[1, 3])
    centered = b.Sub(wide, mean)
    variance = b.ReduceMean(b.Mul(centered, centered), axes=[1, 3])
    rest = b.Sub(mean, compose.cast(b, compose.cast(b, mean, x.dtype), np.float64))
    factors = compose.stack(b, [mean, rest, b.Reciprocal(b.Sqrt(b.Add(variance, epsilon)))], 0)
    spread = b.Expand(compose.cast(b, factors, x.dtype), shape=(3, images, 1, *shape[2:]))
    return b.Reshape(spread, shape=(3, images, channels))


define("group_factors", expand=_group_factors, portable=False)


def group_norm(b: Builder, x: Value, *, groups: int, epsilon: float) -> Value:
    wide = compose.widen(b, x)
    factors = b.group_factors(wide, groups=groups, epsilon=epsilon)
    shape = x.shape[0], *[1] * (x.rank - 2), x.shape[-1]
    mean, rest, inverse = (
        compose.reshape(b, part, shape) for part in compose.split(b, factors, 0, [1] * 3)
    )
    return compose.cast(b, b.Mul(b.Sub(b.Sub(wide, mean), rest), inverse), x.dtype)
