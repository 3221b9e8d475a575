"""From the branches and leaves of decision trees to the tables of the op `forest`."""

from __future__ import annotations

import graphlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fusewright.formats.converters.importer import Importer
from fusewright.ir.graph import Value
from fusewright.ir.op import Array, DType
from fusewright.ops import compose
from fusewright.ops.forest import AGGREGATES, TREES_AT_ONCE

COMPARISONS = ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ", "MEMBER")
"""In the order in which TreeEnsemble numbers them."""
_OPPOSITES = {"LEQ": "GT", "LT": "GTE", "GTE": "LT", "GT": "LEQ"}


@dataclass(frozen=True)
class Branch:
    comparison: str
    feature: int
    values: Sequence[float]
    """The threshold, or the members of the set."""
    yes: Hashable
    no: Hashable
    missing_is_yes: bool


Leaf = Sequence[tuple[int, float]]
"""The weight that it gives each of some targets."""


class _Table:
    """Rows that all ask one thing, whether a column is at most a limit, and answer no for NaN.

    Column `~f` is the negative of feature f. A leaf's row leads to itself.
    """

    def __init__(self, dtype: DType) -> None:
        self.number = dtype.type
        self.columns: list[int] = []
        self.limits: list[float] = []
        self.children: list[tuple[int, int]] = []
        self.depths: list[int] = []

    def _row(self, column: int, limit: float, yes: int, no: int, depth: int) -> int:
        self.columns.append(column)
        self.limits.append(limit)
        self.children.append((no, yes))
        self.depths.append(depth)
        return len(self.depths) - 1

    def leaf(self) -> int:
        return self._row(0, 0, len(self.depths), len(self.depths), 0)

    def _ordered(self, how: str, feature: int, value: float, yes: int, no: int, nan: bool) -> int:
        if nan:
            how, yes, no = _OPPOSITES[how], no, yes
        negated = how.startswith("G")
        limit = self.number(-value if negated else value)
        if how in ("LT", "GT"):
            limit = np.nextafter(limit, self.number(-np.inf)) if limit > -np.inf else np.nan
        if 0 < abs(limit) < (tiny := np.finfo(self.number).tiny):  # Kernels would take it for 0.
            limit = -tiny if limit < 0 else 0
        depth = 1 + max(self.depths[yes], self.depths[no])
        return self._row(~feature if negated else feature, limit, yes, no, depth)

    def _among(self, feature: int, members: Sequence[float], yes: int, no: int, nan: bool) -> int:
        """A binary search of the sorted `members`."""
        if len(members) > 1:
            half = len(members) // 2
            low, high = (
                self._among(feature, part, yes, no, nan)
                for part in (members[:half], members[half:])
            )
            return self._ordered("LT", feature, members[half], low, high, False)
        at_least = self._ordered("GTE", feature, members[0], yes, no, nan)
        return self._ordered("LEQ", feature, members[0], at_least, no, nan)

    def branch(self, node: Branch, yes: int, no: int) -> int:
        how, nan = node.comparison, node.missing_is_yes
        if how == "NEQ":  # NaN differs from everything.
            how, yes, no, nan = "EQ", no, yes, False
        values = sorted(value for value in node.values if not np.isnan(value))
        if not values:
            return self._ordered("GTE", node.feature, -np.inf, no, yes if nan else no, False)
        if how in _OPPOSITES:
            return self._ordered(how, node.feature, values[0], yes, no, nan)
        return self._among(node.feature, values, yes, no, nan)


def _leaves_first(b: Importer, nodes: Mapping[Hashable, Branch | Leaf]) -> list[Hashable]:
    below = {k: (v.yes, v.no) if isinstance(v, Branch) else () for k, v in nodes.items()}
    try:
        order = list(graphlib.TopologicalSorter(below).static_order())
    except graphlib.CycleError:
        order = []
    b.require(len(order) == len(nodes), "its branches must lead to nodes, and never in a circle")
    return order


def _walk(
    b: Importer, x: Value, table: _Table, weights: Array, roots: Sequence[int], aggregate: str
) -> Value:
    """`weights` has a row for each leaf. Trees of like depth are walked together."""
    columns = np.array(table.columns)
    features = max(columns.max(), ~columns.min()) + 1
    checks = b.check
    checks.at_most(int(features), x.shape[1], "the number of features that it reads")
    b.keep(checks)
    depths = np.array(table.depths)
    by_depth = np.array([0] * (-len(roots) % TREES_AT_ONCE) + sorted(roots, key=depths.item))
    groups = by_depth.reshape(-1, TREES_AT_ONCE)
    return b.forest(
        compose.narrow(b, x, 1, 0, int(features)),
        b.constant(np.where(columns < 0, features + ~columns, columns), np.int32),
        b.constant(table.limits, x.dtype),
        b.constant(table.children, np.int32),
        b.constant(weights),
        b.constant(groups, np.int32),
        b.constant(depths[groups].max(1), np.int32),
        aggregate=aggregate,
    )


def predict(
    b: Importer,
    x: Value,
    nodes: Mapping[Hashable, Branch | Leaf],
    roots: Sequence[Hashable],
    targets: int,
    aggregate: str = "SUM",
) -> Value:
    """[samples, targets], from the leaves that each row of `x` reaches. With no weight it is 0."""
    b.require(aggregate in ("SUM", "AVERAGE", "MIN", "MAX"), f"{aggregate!r} is no aggregate")
    b.require(roots and nodes.keys() >= set(roots), "each of its trees needs a root")
    table, order = _Table(x.dtype), _leaves_first(b, nodes)
    table.leaf()  # It has no weights, and fills up a group of trees.
    rows = {key: table.leaf() for key in order if not isinstance(nodes[key], Branch)}
    leaves = len(table.depths)
    given: list[tuple[int, int, float]] = []
    for key in order:
        if isinstance(node := nodes[key], Branch):
            b.require(node.feature >= 0, "a branch reads a negative feature")
            rows[key] = table.branch(node, rows[node.yes], rows[node.no])
        else:
            given += [(target, rows[key], weight) for target, weight in node]
    b.require(given and all(0 <= it[0] < targets for it in given), "its leaves must name targets")
    op = {"MIN": "ReduceMin", "MAX": "ReduceMax"}.get(aggregate, "ReduceSum")
    combine, absent = AGGREGATES[op]
    weights = np.full((leaves, targets), absent, x.dtype)
    target, row, weight = zip(*given, strict=True)
    combine.at(weights, (row, target), np.array(weight, x.dtype))
    y = _walk(b, x, table, weights, [rows[root] for root in roots], op)
    if aggregate == "AVERAGE":
        return b.Div(y, len(roots))
    return b.Where(b.Equal(y, absent), 0, y) if absent else y
