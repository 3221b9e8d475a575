"""The default metric: how far outputs are from those of float32, in the channel where it is worst.

A channel's disagreement is its mean squared error over twice its variance in float32. For noise,
that is about one less the correlation of the two. A channel that has collapsed to a constant
scores 0.5 or more, however small its numbers are beside the others.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from fusewright.ir.graph import Graph, Value
from fusewright.ir.op import Array
from fusewright.quant.samples import Sample

ChannelAxis: TypeAlias = tuple[str, int | None]
"""An output, and the axis that tells its channels apart. None takes it as one channel."""

STEADIEST = 1e-6
"""A channel's variance counts as at least this share of its mean square."""


class Agreement:
    def __init__(self, graph: Graph, references: Iterable[Sample], by_channel: bool = True) -> None:
        """Learn each channel's variance from `references`, which are float32 outputs.

        Without `by_channel`, each output is one channel.
        """
        self._channels = [
            (name, axis)
            for name, y in graph.outputs.items()
            for axis in (_channel_axes(y) if by_channel else [None])
        ]
        moments: dict[ChannelAxis, Any] = dict.fromkeys(self._channels, 0)
        for outputs in references:
            for name, axis in self._channels:
                if _is_continuous(outputs[name]):
                    y = np.nan_to_num(_rows(outputs[name], axis), posinf=0, neginf=0)
                    moments[name, axis] += np.array([np.ones_like(y), y, y * y]).sum(1)
        self._variances = {key: _variance(*sums) for key, sums in moments.items() if np.ndim(sums)}

    def drop(
        self, pairs: Iterable[tuple[Sample, Sample]], whole: bool = False
    ) -> tuple[float, str]:
        """The worst channel's disagreement (0 to 1) in pairs of outputs, and where it is.

        With `whole`, the worst output's: the mean over its channels, weighted by their variances.
        """
        totals: dict[ChannelAxis, Any] = dict.fromkeys(self._channels, 0)
        counts = dict.fromkeys(self._channels, 0)
        for expected, actual in pairs:
            for key, errors in self._errors(expected, actual):
                totals[key] = totals[key] + errors.sum(0)
                counts[key] += len(errors)
        drops = {key: np.ravel(totals[key] / max(counts[key], 1)) for key in self._channels}
        if whole:
            drops = {key: _mean(each, self._variances.get(key, 1)) for key, each in drops.items()}
        (name, axis), worst = max(drops.items(), key=lambda item: item[1].max())
        where = "" if axis is None or whole else f", position {worst.argmax()} of axis {axis}"
        return min(float(worst.max()), 1), f"output {name!r}{where}"

    def _errors(self, expected: Sample, actual: Sample) -> Iterator[tuple[ChannelAxis, Array]]:
        """The disagreements as [row, channel]. Anything but floats scores 0 or 1."""
        for key in self._channels:
            name, axis = key
            want, got = expected[name], actual[name]
            if not isinstance(want, np.ndarray) or want.shape != np.shape(got):
                yield key, np.full((max(np.size(want), 1), 1), not _same(want, got), float)
            elif key not in self._variances:
                yield key, _rows(want != got, axis)
            else:
                want, got = _rows(want, axis), _rows(got, axis)
                with np.errstate(all="ignore"):
                    errors = (want - got) ** 2 / (2 * self._variances[key])
                same = (want == got) | (np.isnan(want) & np.isnan(got))
                yield key, np.where(same, 0, np.where(np.isnan(errors), np.inf, errors))


def _channel_axes(y: Value) -> list[int | None]:
    """The axes that may hold channels: the second and the last. A Softmax counts as one channel."""
    if y.node and y.node.op.name == "Softmax":
        return [None]
    axes = sorted({1, y.rank - 1}) if y.rank > 1 else [0] * y.rank
    return [axis for axis in axes if isinstance(y.shape[axis], int) and y.shape[axis]] or [None]


def _mean(drops: Array, variances: Any) -> Array:
    drops, weights = np.broadcast_arrays(drops, np.maximum(variances, np.finfo(float).tiny))
    return np.asarray(np.average(drops, weights=weights, keepdims=True))


def _is_continuous(y: Any) -> bool:
    return isinstance(y, np.ndarray) and y.dtype.kind == "f"


def _rows(y: Array, axis: int | None) -> Array:
    matrix = (
        y.reshape(-1, 1) if axis is None else np.moveaxis(y, axis, -1).reshape(-1, y.shape[axis])
    )
    return matrix.astype(np.float64)


def _variance(count: Array, total: Array, squares: Array) -> Array:
    """Each channel's variance. One that was always 0 gets the mean of all channels'."""
    mean, power = total / np.maximum(count, 1), squares / np.maximum(count, 1)
    variance = np.maximum(power - mean**2, STEADIEST * power)
    return np.where(power > 0, variance, variance.mean())


def _same(want: Any, got: Any) -> bool:
    """Whether two sequences, maps or tensors match, with floats allowed an error of 1%."""
    if isinstance(want, Mapping):
        return want.keys() == got.keys() and all(_same(want[key], got[key]) for key in want)
    if isinstance(want, list):
        return len(want) == len(got) and all(map(_same, want, got))
    want, got = np.asarray(want), np.asarray(got)
    if want.shape != got.shape or not _is_continuous(want):
        return np.array_equal(want, got)
    return np.allclose(got, want, 0, 0.01 * np.abs(want).max(initial=0), equal_nan=True)
