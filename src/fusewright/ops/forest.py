"""Decision trees as tables, which a sample walks a few trees at a time."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright.ir import dims
from fusewright.ir.builder import Builder
from fusewright.ir.graph import Value
from fusewright.ir.guards import Checks
from fusewright.ir.op import Array, Type, define
from fusewright.ops import compose
from fusewright.ops.elementwise import same_dtype

TREES_AT_ONCE = 8
AGGREGATES: dict[str, tuple[Any, float]] = {
    "ReduceSum": (np.add, 0),
    "ReduceMin": (np.minimum, np.inf),
    "ReduceMax": (np.maximum, -np.inf),
}
"""Each with the weight that changes nothing."""


def _forest_type(
    c: Checks,
    x: Value,
    columns: Value,
    limits: Value,
    children: Value,
    weights: Value,
    roots: Value,
    depths: Value,
    *,
    aggregate: str,
) -> Type:
    """[samples, targets]: the aggregate of the `weights` of the leaves that each sample reaches.

    Row i of the table leads to `children[i, 1]` if column `columns[i]` is at most `limits[i]`, and
    else to `children[i, 0]`. The columns are those of `x`, and then their negatives. Leaves come
    first, and lead to themselves. `depths` says for how many steps each row of `roots` is walked.
    """
    tables = (columns, children, roots, depths)
    c.require(all(table.dtype == np.int32 for table in tables), "its tables must be int32")
    c.require(x.rank == weights.rank == 2 and aggregate in AGGREGATES, "it aggregates rows")
    shapes = limits.shape, children.shape, roots.shape
    fitting = columns.shape, (*columns.shape, 2), (*depths.shape, TREES_AT_ONCE)
    c.require(shapes == fitting and columns.rank == depths.rank == 1, "its tables do not fit")
    return Type(same_dtype(c, x, limits, weights), (x.shape[0], weights.shape[1]))


def _forest(x: Array, *tables: Array, aggregate: str) -> Any:
    columns, limits, children, weights, roots, depths = tables
    signed, (combine, neutral) = np.concatenate([x, -x], 1), AGGREGATES[aggregate]
    total = np.full((len(x), weights.shape[1]), neutral, np.float64)
    for group, depth in zip(roots, depths, strict=True):
        at = np.tile(group, (len(x), 1))
        for _ in range(depth):
            at = children[at, (np.take_along_axis(signed, columns[at], 1) <= limits[at]) * 1]
        total = combine(total, combine.reduce(weights[at].astype(np.float64), 1))
    return total


def _expand_forest(b: Builder, x: Value, *tables: Value, aggregate: str) -> Value:
    """A Scan that takes every sample down all the trees at once, as far as the deepest goes."""
    columns, limits, children, weights, roots, depths = tables
    assert depths.data is not None, "only constant trees have another form"
    start = compose.broadcast_to(
        b, compose.reshape(b, roots, [roots.size]), (x.shape[0], roots.size)
    )
    levels = b.constant(np.zeros(max(depths.data.max(), 1), np.int32))
    flat = compose.reshape(b, children, [children.size])
    seen = [b.Concat(x, b.Neg(x), axis=1), columns, limits, flat]

    inner = Builder()
    at, _ = inner.input("at", np.int32, start.shape), inner.input("level", np.int32, ())
    signed, columns, limits, flat = (
        inner.input(f"x{i}", v.dtype, v.shape) for i, v in enumerate(seen)
    )
    value = inner.GatherElements(signed, inner.Gather(columns, at, axis=0), axis=1)
    yes = compose.cast(inner, inner.LessOrEqual(value, inner.Gather(limits, at, axis=0)), np.int32)
    body = inner.finish([inner.Gather(flat, inner.Add(inner.Add(at, at), yes), axis=0)])
    reached = b.Scan(start, levels, *seen, body=body, states=1, sequences=1, shapes=())
    return compose.reduce(b, aggregate, b.Gather(weights, reached, axis=0), [1], keep=False)


def stays_inside(x: Value, *tables: Value) -> bool:
    """Whether the tables are constants that lead to nothing but rows and columns that exist."""
    columns, _, children, weights, roots, _ = tables

    def below(table: Value, limit: dims.Size) -> bool:
        data = table.data
        return data is not None and bool(((data >= 0) & (data < dims.bounds(limit)[0])).all())

    rows = columns.size
    inside = below(columns, 2 * x.shape[1]) and below(children, rows) and below(roots, rows)
    return inside and dims.is_static((x.shape[1], *weights.shape)) and weights.shape[0] != 0


define("forest", infer=_forest_type, reference=_forest, expand=_expand_forest)
