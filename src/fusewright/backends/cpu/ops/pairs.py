"""Weights for Winograd's inner product, which trades a multiplication for two additions:

    a * u + b * v = (a + v) * (b + u) - a * b - u * v

Summed over a row and a column, `a * b` is one number for each row, and `u * v` one for each column.
The additions round well only if all four numbers are of a size. So each weight is divided by a
scale for its term and one for its column, and kernels scale each row of the other operand.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from fusewright.ir import dims
from fusewright.ir.builder import Builder
from fusewright.ir.graph import Value
from fusewright.ir.op import Array
from fusewright.ops import compose

RUN = 16
BLOCK = 3 * RUN
"""In so many terms, the first run is paired with the second. The third is multiplied plainly, so
that adders and multipliers are equally busy. So are the terms after the last whole block."""
SMALL = 2.0**-4
"""A balanced weight below this has little say in its sum, though its term adds to the noise."""
SPARSE_COLUMNS = 1 / 16
"""Trained layers have a few columns that have withered to one weight or two."""
_SAMPLED_TERMS = 64


@dataclass(frozen=True)
class Balanced:
    """A matrix as `weights`, in `reading_order`, times scales that are 0 or powers of two."""

    weights: Array
    terms: Array
    columns: Array

    def is_dense(self) -> bool:
        """Whether most terms count in nearly every column. Selections and bands fail this."""
        sample = self.weights[:: max(len(self.weights) // _SAMPLED_TERMS, 1)]
        sparse = ((abs(sample) < SMALL).mean(0) >= 0.5) & (self.columns != 0)
        return bool(sparse.mean() <= SPARSE_COLUMNS)

    def column_table(self) -> Array:
        """[2, columns]: the scales, and the sums of the products of paired weights."""
        terms, columns = self.weights.shape
        runs = self.weights[: terms - terms % BLOCK].reshape(-1, RUN, 3, columns)
        sums = np.einsum("brn,brn->bn", runs[:, :, 0], runs[:, :, 1]).sum(0, np.float64)
        return np.stack([self.columns, sums], dtype=np.float32)


def _inverse(scales: Array) -> Array:
    return np.divide(1, scales, out=np.zeros_like(scales), where=scales != 0)


def _power_of_two(sizes: Array) -> Array:
    """The nearest one among the normal float32 numbers. 0 stays 0."""
    exponents = np.clip(np.frexp(sizes * math.sqrt(0.5))[1], -126, 126)
    return np.asarray(np.ldexp(sizes != 0, exponents, dtype=np.float32))


def balanced(matrix: Array) -> Balanced:
    """Scale the rows and the columns by their largest magnitudes, after which squares are safe, and
    then until the mean square in each is about 1.

    The terms' scales get signs that look random. The products of pairs then cancel as they are
    summed, even after a Relu, and the sums stay small.
    """
    (depth, width), order = matrix.shape, reading_order(len(matrix))
    weights = matrix[order]
    terms = _power_of_two(np.maximum(weights.max(1), -weights.min(1)))
    terms[np.random.PCG64(0).random_raw(depth) % 2 == 1] *= -1
    weights *= _inverse(terms)[:, None]
    columns = _power_of_two(np.maximum(weights.max(0), -weights.min(0)))
    weights *= _inverse(columns)
    for scales, other, length in ((terms[:, None], "k", width), (columns[None], "n", depth)):
        squares = np.einsum(f"kn,kn->{other}", weights, weights).reshape(scales.shape) / length
        refined = _power_of_two(abs(scales) * np.sqrt(squares, dtype=np.float64))
        weights *= abs(scales) * _inverse(refined)
        np.copysign(refined, scales, out=scales)
    return Balanced(weights, terms[np.argsort(order)], columns)


def reading_order(terms: int) -> Array:
    """The terms as the rows of a panel hold them: a block's three runs take turns."""
    order = np.arange(terms)
    whole = order[: terms - terms % BLOCK]
    whole[:] = whole.reshape(-1, 3, RUN).transpose(0, 2, 1).flatten()
    return order


def restored(b: Builder, weights: Value, terms: Value, column_table: Value) -> Value:
    in_order = b.Gather(
        weights, np.argsort(reading_order(*dims.static(terms.shape))), axis=weights.rank - 2
    )
    scaled = b.Mul(in_order, compose.select(b, column_table, 0, 0))
    return b.Mul(scaled, compose.unsqueeze(b, terms, 1))
