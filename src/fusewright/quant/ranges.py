"""The calibration methods: each chooses the range that 8 bits should cover. It includes zero."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from fusewright.ir.op import Array
from fusewright.quant.statistics import Histogram

TAIL = 1e-5
"""The share of the values that the percentile method gives up at each end."""
_FRACTIONS = np.geomspace(1, 1 / 32, 81)


def squared_error(histogram: Histogram, low: ArrayLike, high: ArrayLike) -> Array:
    """The mean squared error of 256 levels from `low` to `high`, which broadcast."""
    values, shares = histogram.bins()
    low, high = np.expand_dims(low, -1), np.expand_dims(high, -1)
    rounding = np.minimum(values**2, ((high - low) / 255) ** 2 / 12)
    return np.asarray((rounding + (values - np.clip(values, low, high)) ** 2) @ shares)


def _min_max(histogram: Histogram, low: float, high: float) -> tuple[float, float]:
    return low, high


def _percentile(histogram: Histogram, low: float, high: float) -> tuple[float, float]:
    values, shares = histogram.bins()
    bottom, top = values[np.searchsorted(np.cumsum(shares), [TAIL, 1 - TAIL])]
    return float(np.clip(bottom, low, 0)), float(np.clip(top, 0, high))


def _least_error(histogram: Histogram, low: float, high: float) -> tuple[float, float]:
    lows, highs = low * _FRACTIONS, high * _FRACTIONS
    for _ in range(2):
        high = highs[squared_error(histogram, low, highs).argmin()]
        low = lows[squared_error(histogram, lows, high).argmin()]
    return float(low), float(high)


METHODS: dict[str, Callable[[Histogram, float, float], tuple[float, float]]] = {
    "minmax": _min_max,
    "percentile": _percentile,
    "mse": _least_error,
}
DEFAULT_METHOD = "mse"
