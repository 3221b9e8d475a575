"""GridSample, as a weighted sum of gathers."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import numpy as np

from fusewright.formats.converters.importer import Importer, converts
from fusewright.ir import dims
from fusewright.ir.dims import Size
from fusewright.ir.graph import Value
from fusewright.ops import compose
from fusewright.ops.resize import filter_weights

_OFFSETS = {"nearest": (0,), "linear": (0, 1), "cubic": (-1, 0, 1, 2)}
_REACH = 3
"""This far beyond the last pixel, no tap lies in the image."""


def mirrored(b: Importer, at: Value, low: float, span: Value) -> Value:
    """`at`, folded back at `low` and `low + span` until it lies between them."""
    phase = b.Mod(b.Abs(b.Sub(at, low)), b.Mul(span, 2), fmod=1)
    return b.Add(b.Sub(span, b.Abs(b.Sub(phase, span))), low)


def _reflected(b: Importer, at: Value, size: Size, align_corners: int) -> Value:
    """`at`, folded back at the centres of the end pixels or at their outer edges."""
    span = b.sizes(dims.maximum(size - align_corners, 1), at.dtype)
    return mirrored(b, at, 0 if align_corners else -0.5, span)


def _taps(
    b: Importer, unit: Value, size: Size, mode: str, padding: str, align_corners: int
) -> list[tuple[Value, Value]]:
    """The index and the weight of each source element along one axis."""
    at = b.Mul(b.Mul(b.Add(unit, 1), size - align_corners), 0.5)
    at = at if align_corners else b.Sub(at, 0.5)
    # Far out, floats cannot tell neighbouring taps apart, so move to a near point that reads alike.
    if padding != "reflection":
        at = b.Min(b.Max(at, -_REACH), size - 1 + _REACH)
    elif mode == "nearest":
        at = _reflected(b, at, size, align_corners)
    else:
        at = b.Mod(at, 2 * dims.maximum(size - align_corners, 1), fmod=1)
    base, taps = b.Round(at) if mode == "nearest" else b.Floor(at), []
    for offset in _OFFSETS[mode]:
        tap = b.Add(base, offset)
        weight = b.constant(1, at.dtype)
        if mode != "nearest":
            weight = filter_weights(b, b.Abs(b.Sub(at, tap)), mode, -0.75)
        if padding == "reflection":
            tap = _reflected(b, tap, size, align_corners)
        inside = b.Min(b.Max(tap, 0), size - 1)
        if padding == "zeros":
            weight = b.Where(b.Equal(inside, tap), weight, 0)
        taps.append((compose.cast(b, inside, np.int64), weight))
    return taps


@converts("GridSample")
def _grid_sample(
    b: Importer,
    x: Value,
    grid: Value,
    *,
    mode: str = "linear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Value:
    mode, (batch, channels, *sizes) = mode.removeprefix("bi"), x.shape
    b.require(padding_mode in ("zeros", "border", "reflection"), "its padding_mode is unknown")
    if x.dtype.kind != "f":
        b.require(x.dtype.kind in "iub", "its data must be numbers")
        how: Any = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
        sampled = _grid_sample(b, compose.cast(b, x, np.float64), grid, **how)
        return compose.cast(b, sampled, x.dtype)
    b.equal(grid.shape[-1], len(sizes), "the number of coordinates")
    count = dims.prod(grid.shape[1:-1])
    points = compose.reshape(b, compose.widen(b, grid), (batch, 1, count, len(sizes)))
    pixels = compose.reshape(b, compose.widen(b, x), (batch, channels, dims.prod(sizes)))
    per_axis = []
    for axis, size in enumerate(sizes):  # The grid lists its coordinates from the last axis on.
        unit = compose.select(b, points, 3, len(sizes) - 1 - axis)
        per_axis.append(_taps(b, unit, size, mode, padding_mode, align_corners))
    terms = []
    for (index, weight), *others in itertools.product(*per_axis):
        for size, (position, share) in zip(sizes[1:], others, strict=True):
            index, weight = b.Add(b.Mul(index, size), position), b.Mul(weight, share)
        index = compose.broadcast_to(b, index, (batch, channels, count))
        taken = b.GatherElements(pixels, index, axis=2)
        terms.append(b.Mul(taken, compose.cast(b, weight, taken.dtype)))
    y = compose.reshape(b, functools.reduce(b.Add, terms), (batch, channels, *grid.shape[1:-1]))
    return compose.cast(b, y, x.dtype)
