"""`NonZero` in two parts: a search with a result of fixed size, and what its count decides."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusewright.ir import dims
from fusewright.ir.builder import Builder
from fusewright.ir.graph import Value
from fusewright.ir.op import define
from fusewright.ops import compose


def _true_places(b: Builder, mask: Value) -> Value:
    """For a vector of booleans: how many are true, their positions, and zeros for the others."""
    ones, size = b.Cast(mask, to=np.dtype(np.int64)), mask.size
    ranks = b.Mul(b.CumSum(ones, axis=0), ones)
    none = b.Expand(b.constant(0, np.int64), shape=(size + 1,))
    places = b.ScatterElements(none, ranks, b.Iota(count=size), axis=0, reduction="none")
    return b.Concat(b.ReduceSum(ones, axes=[0]), compose.narrow(b, places, 0, 1, size), axis=0)


define("true_places", expand=_true_places, portable=False)


def non_zero(b: Builder, x: Value) -> Sequence[Value]:
    found = b.true_places(compose.reshape(b, compose.cast(b, x, bool), [x.size]))
    known = b.Bind(compose.narrow(b, found, 0, 0, 1)).known
    assert known is not None
    count = dims.minimum(dims.clamp(known.item(), 0, dims.MAX_SIZE), x.size)
    rest, rows = compose.narrow(b, found, 0, 1, count), list[Value]()
    for size in x.shape[:0:-1]:
        rows.insert(0, b.Mod(rest, size, fmod=1))
        rest = b.Div(rest, size)
    return [compose.stack(b, [rest, *rows], 0)]
