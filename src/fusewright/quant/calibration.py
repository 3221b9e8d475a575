"""From sample data to the way that each activation is held in 8 bits."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fusewright.ir import dims
from fusewright.ir.graph import Graph, Value
from fusewright.ir.op import Array
from fusewright.quant.balance import balancing_factors
from fusewright.quant.layers import Layer, readers
from fusewright.quant.pairs import LEVELS, SMALLEST_STEP
from fusewright.quant.ranges import METHODS, squared_error
from fusewright.quant.samples import Progress, Sample
from fusewright.quant.statistics import Channels, Histogram, Watcher, require_finite

ROWS_WORTHWHILE = 2
"""How many times smaller the squared error must get, to pay for finding each row's step."""


@dataclass(frozen=True)
class Encoding:
    """How an activation becomes uint8. Without a `step`, each row gets its own at run time."""

    step: float | None = None
    zero: int = 128
    factors: Array | None = None
    """What each channel is divided by first."""
    mean: Array | None = None
    """The mean of each channel, after that division."""


def calibrate(
    graph: Graph,
    layers: Sequence[Layer],
    samples: Sequence[Sample],
    method: str,
    threads: int | None,
    progress: Progress,
) -> dict[Value, Encoding]:
    """Two passes over `samples`: one for the channels, then one for the balanced values."""
    by_input = readers(layers)
    watch = Watcher(graph, {x: group[0].x_axis for x, group in by_input.items()}, threads)
    channels = {x: Channels(_channel_count(group[0])) for x, group in by_input.items()}
    for x, rows in watch(progress(samples, "Measuring channels")):
        channels[x].add(rows)
        require_finite(x, channels[x].low, channels[x].high, channels[x].power)

    uses = Counter(layer.w for layer in layers)
    factors = {
        x: balancing_factors(group, channels[x])
        for x, group in by_input.items()
        if all(uses[layer.w] == 1 for layer in group)
    }
    histograms = {x: Histogram() for x in by_input}
    row_error = {x: 0.0 for x, group in by_input.items() if not any(y.is_conv for y in group)}
    for x, rows in watch(progress(samples, "Measuring ranges")):
        if (divisors := factors.get(x)) is not None:
            rows /= divisors
        histograms[x].add(rows)
        if x in row_error:
            steps = np.maximum(rows.max(1), -rows.min(1)).astype(float) / LEVELS
            row_error[x] += steps @ steps / 12 / channels[x].rows

    return {
        x: _encoding(channels[x], factors.get(x), histograms[x], row_error.get(x), method)
        for x in by_input
        if channels[x].rows
    }


def _channel_count(layer: Layer) -> int:
    group, _, channels, _ = dims.static(layer.filters.shape)
    return group * channels


def _encoding(
    seen: Channels,
    factors: Array | None,
    histogram: Histogram,
    row_error: float | None,
    method: str,
) -> Encoding:
    divisors = 1 if factors is None else factors
    low, high = METHODS[method](
        histogram, (seen.low / divisors).min(), (seen.high / divisors).max()
    )
    mean = seen.mean / divisors
    if row_error is not None and row_error * ROWS_WORTHWHILE < squared_error(histogram, low, high):
        return Encoding(factors=factors, mean=mean)
    step = float(np.float32(max((high - low) / 255, SMALLEST_STEP)))
    return Encoding(step, round(-low / step), factors, mean)
