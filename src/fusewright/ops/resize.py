"""Resize. Source coordinates are exact fractions, so a tie rounds the same way everywhere."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from fusewright.ir import dims
from fusewright.ir.builder import Builder
from fusewright.ir.dims import Shape, Size
from fusewright.ir.graph import Value
from fusewright.ir.guards import Checks
from fusewright.ir.op import Array, Type, define
from fusewright.ops import compose
from fusewright.ops.compose import replaced
from fusewright.ops.numpy_math import is_float, precise

PER_AXIS = ("shape", "scales", "regions")
"""The attributes with one entry per axis: the output's length; the scale, or None for the ratio
of the lengths; and the (start, end) that tf_crop_and_resize takes, as shares of the axis."""

COORDINATE_MODES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
NEAREST_MODES = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
_RADIUS = {"nearest": 0, "linear": 1, "cubic": 2}


def fraction(number: float) -> Fraction:
    """A small fraction that rounds to the same float32: 7/10 for the float nearest to 0.7."""
    candidates = (Fraction(number).limit_denominator(1 << bits) for bits in range(0, 24, 2))
    exact = (c for c in candidates if np.float32(float(c)) == np.float32(number))
    return next(exact, Fraction(number).limit_denominator(1 << 24))


@dataclass(frozen=True)
class _Sampling:
    """Output element i of `axis` lies at source coordinate (step * i + start) / unit."""

    axis: int
    size: Size
    count: Size
    step: Size
    start: Size
    unit: Size
    scale: tuple[Size, Size]

    def rounding(self, nearest_mode: str) -> tuple[Size, Size, Size]:
        """(a, b, c) such that the nearest source element is (a * i + b) // c."""
        shifts = (self.unit - 1, self.unit, 0, 2 * self.unit - 1)
        shift = shifts[NEAREST_MODES.index(nearest_mode)]
        return 2 * self.step, 2 * self.start + shift, 2 * self.unit

    def filter(self, mode: str, antialias: int) -> tuple[Size, Size, Size]:
        """The taps on each side, and the fraction by which their distances shrink."""
        p, q = self.scale
        p, q = (dims.minimum(p, q), q) if antialias else (1, 1)
        return dims.ceildiv(_RADIUS[mode] * q, dims.maximum(p, 1)), p, q


def _sampling(
    axis: int, size: Size, count: Size, scale: float | None, region: Sequence[float], mode: str
) -> _Sampling:
    p, q = (count, size) if scale is None else fraction(scale).as_integer_ratio()
    if size != 0 and isinstance(whole := count // size, int) and scale is None:
        p, q = (whole, 1) if whole * size == count else (p, q)
    several, gaps = dims.clamp(count - 1, 0, 1), dims.maximum(count - 1, 1)
    line: tuple[Size, Size, Size]
    match mode:
        case "half_pixel":
            line = 2 * q, q - p, 2 * p
        case "half_pixel_symmetric":
            line = 2 * q, q - p + size * p - count * q, 2 * p
        case "pytorch_half_pixel":
            line = 2 * q, (q - p) * several, 2 * p
        case "align_corners":
            line = size - 1, 0, gaps
        case "asymmetric":
            line = q, 0, p
        case "tf_half_pixel_for_nn":
            line = 2 * q, q, 2 * p
        case _:
            (s, u), (e, v) = (fraction(end).as_integer_ratio() for end in region)
            first = 2 * s * v * gaps + (1 - several) * (e * u - s * v)
            line = 2 * (e * u - s * v) * (size - 1), first * (size - 1), 2 * u * v * gaps
    return _Sampling(axis, size, count, line[0], line[1], dims.maximum(line[2], 1), (p, q))


def _samplings(sizes: Shape, attrs: dict[str, Any]) -> list[_Sampling]:
    """One for each axis that changes."""
    per_axis = zip(sizes, *(attrs[name] for name in PER_AXIS), strict=True)
    return [
        _sampling(axis, size, count, scale, region, attrs["coordinate_transformation_mode"])
        for axis, (size, count, scale, region) in enumerate(per_axis)
        if size != count or scale not in (None, 1) or region != (0, 1)
    ]


def _resize_type(c: Checks, x: Value, **attrs: Any) -> Type:
    for name, choices in (
        ("mode", _RADIUS),
        ("coordinate_transformation_mode", COORDINATE_MODES),
        ("nearest_mode", NEAREST_MODES),
    ):
        c.require(attrs[name] in choices, f"its {name} must be one of {', '.join(choices)}")
    c.require(all(len(attrs[name]) == x.rank for name in PER_AXIS), "it needs a size for each axis")
    c.require(attrs["mode"] == "nearest" or is_float(x.dtype), "only floats can be interpolated")
    for size, count in zip(x.shape, attrs["shape"], strict=True):
        c.at_most(dims.minimum(count, 1), size, "the elements that resizing needs")
    return Type(x.dtype, tuple(c.size(count, "an output axis") for count in attrs["shape"]))


def _resize(x: Any, **attrs: Any) -> Any:
    mode, a = attrs["mode"], attrs["cubic_coeff_a"]
    if 0 in attrs["shape"]:
        return np.zeros(attrs["shape"], x.dtype)
    outside: Any = False
    for s in _samplings(x.shape, attrs):
        size, count, step, start, unit = dims.static([s.size, s.count, s.step, s.start, s.unit])
        i, trailing = np.arange(count), [1] * (x.ndim - 1 - s.axis)
        where = step * i + start
        outside = outside | ((where < 0) | (where > (size - 1) * unit)).reshape(-1, *trailing)
        if mode == "nearest":
            slope, offset, divisor = dims.static(s.rounding(attrs["nearest_mode"]))
            x = x.take((slope * i + offset) // divisor, s.axis, mode="clip")
            continue
        reach, p, q = dims.static(s.filter(mode, attrs["antialias"]))
        taps: Array = np.add.outer(where // unit, np.arange(1 - reach, reach + 1))
        d = abs(taps * unit - where[:, None]) / unit * p / q
        weights = np.maximum(1 - d, 0)
        if mode == "cubic":
            near, far = (a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d**3 - 5 * d**2 + 8 * d - 4)
            weights = np.select([d <= 1, d < 2], [near, far])
        if attrs["exclude_outside"]:
            weights = weights * ((taps >= 0) & (taps < size))
        weights = (weights / weights.sum(1, keepdims=True)).reshape(*taps.shape, *trailing)
        x = (precise(x).take(taps, s.axis, mode="clip") * weights).sum(s.axis + 1)
    if attrs["coordinate_transformation_mode"] == "tf_crop_and_resize":
        return np.where(outside, attrs["extrapolation_value"], x)
    return x


def _line(b: Builder, count: Size, slope: Size, offset: Size) -> Value:
    return b.Add(b.Mul(b.Iota(count=count), slope), offset)


def _repetitions(s: _Sampling, nearest_mode: str) -> int | None:
    """How often each element is repeated, if nearest sampling comes to no more than that."""
    times, (slope, offset, divisor) = s.count // s.size, s.rounding(nearest_mode)
    if not isinstance(times, int) or times * s.size != s.count or slope * times != divisor:
        return None
    regular = dims.proves_at_most(0, offset) and dims.proves_at_most(offset + 1, slope)
    return times if regular else None


def _expand_nearest(b: Builder, x: Value, samplings: list[_Sampling], nearest_mode: str) -> Value:
    counts = [1] * x.rank
    for s in samplings:
        if times := _repetitions(s, nearest_mode):
            counts[s.axis] = times
        else:
            slope, offset, divisor = s.rounding(nearest_mode)
            nearest = b.Div(_line(b, s.count, slope, offset), divisor)
            x = b.Gather(x, b.Min(b.Max(nearest, 0), s.size - 1), axis=s.axis)
    return compose.repeat(b, x, counts)


def filter_weights(b: Builder, d: Value, mode: str, a: float) -> Value:
    """The weight of a tap at distance `d`, for linear or cubic interpolation."""
    if mode == "linear":
        return b.Max(b.Sub(1, d), 0)
    near = b.Add(b.Mul(b.Mul(b.Sub(b.Mul(d, a + 2), a + 3), d), d), 1)
    far = b.Mul(b.Sub(b.Mul(b.Add(b.Mul(b.Sub(d, 5), d), 8), d), 4), a)
    return b.Where(b.Less(d, 1), near, b.Where(b.Less(d, 2), far, 0))


def _interpolate(b: Builder, x: Value, s: _Sampling, attrs: dict[str, Any]) -> Value:
    reach, p, q = s.filter(attrs["mode"], attrs["antialias"])
    where = compose.reshape(b, _line(b, s.count, s.step, s.start), (s.count, 1))
    below = b.Div(b.Sub(where, b.Mod(where, s.unit, fmod=0)), s.unit)
    taps = b.Add(below, _line(b, 2 * reach, 1, 1 - reach))
    apart = compose.cast(b, b.Abs(b.Sub(b.Mul(taps, s.unit), where)), x.dtype)
    distance = b.Div(apart, s.unit) if p == q else b.Div(b.Mul(apart, p), s.unit * q)
    weights = filter_weights(b, distance, attrs["mode"], attrs["cubic_coeff_a"])
    inside = b.Min(b.Max(taps, 0), s.size - 1)
    if attrs["exclude_outside"]:
        weights = b.Where(b.Equal(inside, taps), weights, 0)
    if attrs["exclude_outside"] or p != q:
        weights = b.Div(weights, b.ReduceSum(weights, axes=(1,)))
    if not isinstance(reach, int) or reach > 2:
        weights = compose.reshape(b, weights, (*weights.shape, *[1] * (x.rank - 1 - s.axis)))
        total = b.ReduceSum(b.Mul(b.Gather(x, inside, axis=s.axis), weights), axes=(s.axis + 1,))
        return compose.reshape(b, total, replaced(x.shape, s.axis, s.count))
    terms = [
        b.Mul(
            b.Gather(x, compose.select(b, inside, 1, tap), axis=s.axis),
            compose.along(b, compose.narrow(b, weights, 1, tap, 1), s.axis, x.rank),
        )
        for tap in range(2 * reach)
    ]
    return functools.reduce(b.Add, terms)


def _expand_resize(b: Builder, x: Value, **attrs: Any) -> Value:
    samplings = _samplings(x.shape, attrs)
    if attrs["mode"] == "nearest":
        y = _expand_nearest(b, x, samplings, attrs["nearest_mode"])
    else:
        y = compose.widen(b, x)
        # The last axis is gathered an element at a time, so it goes before the others grow.
        grows = all(dims.proves_at_most(s.size, s.count) for s in samplings[:-1])
        last_first = grows and any(s.axis == x.rank - 1 for s in samplings)
        for s in reversed(samplings) if last_first else samplings:
            y = _interpolate(b, y, s, attrs)
        y = compose.cast(b, y, x.dtype)
    if attrs["coordinate_transformation_mode"] == "tf_crop_and_resize":
        for s in samplings:
            where = compose.along(b, _line(b, s.count, s.step, s.start), s.axis, x.rank)
            outside = b.Or(b.Less(where, 0), b.Greater(where, (s.size - 1) * s.unit))
            y = b.Where(outside, attrs["extrapolation_value"], y)
    return y


define("Resize", infer=_resize_type, reference=_resize, expand=_expand_resize)
