"""Winograd's transforms of inputs and results."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from fusewright.backends.cpu.codegen.vector import Vec, fma
from fusewright.backends.cpu.ops.winograd import Transform


def _for(vector: Vec, weight: float) -> float:
    return weight if vector.dtype.kind == "f" else int(weight)


def _plus(total: Vec, weight: float, vector: Vec) -> Vec:
    """total + weight * vector."""
    if abs(weight) == 1:
        return total + vector if weight == 1 else total - vector
    return fma(vector, _for(total, weight), total)


def _combination(weights: Sequence[float], vectors: Sequence[Vec]) -> Vec:
    total = vectors[-1] if weights[-1] == 1 else vectors[-1] * _for(vectors[-1], weights[-1])
    for weight, vector in zip(weights[:-1], vectors, strict=False):
        total = _plus(total, weight, vector)
    return total


def _with_roots(points: Sequence[float]) -> list[float]:
    """The polynomial in x * x that vanishes at `points`, lowest power first."""
    return [float(c) for c in np.atleast_1d(np.poly([p * p for p in points]))[::-1]]


def into_domain(transform: Transform, d: Sequence[Vec]) -> list[Vec]:
    """The input transform along one axis. A root and its negative share their partial sums."""
    if not (roots := transform.roots):
        return list(d)
    rows = [_combination(_with_roots(roots), d[::2])]
    for root in roots:
        others = _with_roots([p for p in roots if p != root])
        even, odd = _combination(others, d[2::2]), _combination(others, d[1:-1:2])
        rows += [_plus(even, root, odd), _plus(even, -root, odd)]
    return [*rows, _combination(_with_roots(roots), d[1::2])]


def out_of_domain(transform: Transform, m: Sequence[Vec]) -> list[Vec]:
    if not transform.roots:
        return list(m)
    pairs = list(zip(m[1:-1:2], m[2:-1:2], strict=True))
    parts = [a + b for a, b in pairs], [a - b for a, b in pairs]
    ends = {0: (1, m[0]), transform.length - 1: (transform.last_weight, m[-1])}
    rows = []
    for power in range(transform.length):
        terms = [*zip((p**power for p in transform.roots), parts[power % 2], strict=True)]
        weights, vectors = zip(*terms, *[ends[power]] if power in ends else [], strict=True)
        rows.append(_combination(weights, vectors))
    return rows


def unscaled(value: Vec, scale: int) -> Vec:
    """A multiple of `scale` divided by it. It may have wrapped round, if the quotient times the
    even part of `scale` would not."""
    twos = (scale & -scale).bit_length() - 1
    inverse = (pow(scale >> twos, -1, 2**32) + 2**31) % 2**32 - 2**31
    return value if scale == 1 else value * inverse >> twos


def both_axes(
    apply: Callable[[Transform, Sequence[Vec]], list[Vec]],
    transforms: Sequence[Transform],
    grid: Iterator[Sequence[Vec]],
) -> Iterator[tuple[int, Vec]]:
    """Transform the rows of `grid`, then its columns. Yields results by row-major place."""
    down, across = transforms
    rows = [apply(across, row) for row in grid]
    for j, column in enumerate(zip(*rows, strict=True)):
        for i, value in enumerate(apply(down, column)):
            yield i * len(rows[0]) + j, value
