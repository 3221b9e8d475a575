"""From a row of logits to a token."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from fusewright.errors import InputError, ModelError
from fusewright.ir.op import Array


def whole_number(name: str, given: Any, least: int) -> int:
    if not isinstance(given, Integral) or int(given) < least:
        raise InputError(f"{name} must be a whole number from {least} up, not {given!r}.")
    return int(given)


class Sampler:
    """Scales by the temperature, keeps the `top_k` likeliest, and of those a share `top_p`."""

    def __init__(self, temperature: Any, top_k: Any, top_p: Any, seed: Any) -> None:
        if not isinstance(temperature, Real) or not 0 <= float(temperature) < math.inf:
            raise InputError(f"temperature must be a number from 0 up, not {temperature!r}.")
        if top_p is not None and not (isinstance(top_p, Real) and 0 < float(top_p) <= 1):
            raise InputError(f"top_p must be a number above 0 and at most 1, not {top_p!r}.")
        self._temperature, self._top_p = float(temperature), float(top_p or 1)
        self._top_k = None if top_k is None else whole_number("top_k", top_k, 1)
        self._random = np.random.default_rng(
            seed if seed is None else whole_number("seed", seed, 0)
        )

    def __call__(self, logits: Array) -> int:
        best = int(logits.argmax())
        if not math.isfinite(peak := logits[best]):
            raise ModelError(
                f"The model's logits hold {peak}. If it computes in 16 bits, try it in float32."
            )
        if not self._temperature:
            return best
        tokens = np.arange(len(logits))
        if self._top_k and self._top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self._top_k)[-self._top_k])
            logits = logits[tokens]
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits.astype(np.float64) - peak) / self._temperature)
        if self._top_p < 1:
            kept = _nucleus(weights, self._top_p)
            tokens, weights = tokens[kept], weights[kept]
        sums = weights.cumsum()
        return int(tokens[sums.searchsorted((1 - self._random.random()) * sums[-1])])


def _nucleus(weights: Array, share: float) -> Array:
    """The places of the fewest weights that make up `share` of the sum.

    Sorting is the slow part. Those too light to make up the rest together need none.
    """
    total = weights.sum()
    heavy = np.flatnonzero(weights >= min((1 - share) * total / len(weights), weights.max()))
    heavy = heavy[np.argsort(-weights[heavy], kind="stable")]
    return heavy[: weights[heavy].cumsum().searchsorted(share * total) + 1]
