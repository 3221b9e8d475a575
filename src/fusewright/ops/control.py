"""Control flow. A body reads nothing but its inputs, the last of which are captured values."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusewright.errors import InputError
from fusewright.ir import dims
from fusewright.ir.builder import Builder
from fusewright.ir.dims import Atom, Shape, Size
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.guards import Checks
from fusewright.ir.limits import MAX_ROUNDS, LimitError
from fusewright.ir.op import Array, Type, define
from fusewright.ir.rebuild import splice

Body = Callable[..., list[Any]]


def is_control(node: Node) -> bool:
    return node.op.name in ("If", "Loop", "Scan")


def inner_symbols(body: Graph, outside: Sequence[Value] = ()) -> frozenset[Atom]:
    """The symbols of `body` that have no value outside it, given the node's inputs."""
    own = dims.symbols_of(size for value in body.inputs for size in value.shape)
    shared = dims.symbols_of(size for value in outside for size in value.shape)
    return (own - shared).union(*(node.defines for node in body.nodes))


def _visible(c: Checks, shape: Shape, hidden: frozenset[Atom]) -> Shape:
    return tuple(
        size if hidden.isdisjoint(dims.symbols_of([size])) else c.fresh() for size in shape
    )


def _if_type(
    c: Checks, condition: Value, *captures: Value, then_branch: Graph, else_branch: Graph
) -> list[Type]:
    c.require(condition.dtype == bool, "its condition must be bool")
    if condition.ranked:
        c.equal(condition.size, 1, "the number of conditions")
    hidden = inner_symbols(then_branch, captures) | inner_symbols(else_branch, captures)
    c.require(len(then_branch.outputs) == len(else_branch.outputs), "its branches' outputs differ")
    types = []
    for x, y in zip(then_branch.outputs.values(), else_branch.outputs.values(), strict=True):
        c.require(x.dtype == y.dtype, f"one branch gives {x.dtype} and the other {y.dtype}")
        ranked = x.ranked and y.ranked and x.rank == y.rank
        pairs = zip(x.shape, y.shape, strict=True) if ranked else []
        shape = tuple(p if p == q else c.fresh() for p, q in pairs)
        types.append(Type(x.dtype, _visible(c, shape, hidden), ranked))
    return types


def _if(condition: Array, *captures: Any, then_branch: Body, else_branch: Body) -> Any:
    return tuple((then_branch if condition.item() else else_branch)(*captures))


def _resolve_if(
    b: Builder, condition: Value, *captures: Value, then_branch: Graph, else_branch: Graph
) -> list[Value] | None:
    if condition.known is None or condition.known.dtype == object:
        return None
    return splice(b, then_branch if condition.known.item() else else_branch, captures)


define("If", infer=_if_type, reference=_if, resolve=_resolve_if, accepts_unranked=True)


def _stacked(rows: Sequence[Sequence[Array]], shapes: Sequence[Sequence[int]]) -> list[Array]:
    if not rows:
        return [np.zeros((0, *shape)) for shape in shapes]
    try:
        return [np.stack(column) for column in zip(*rows, strict=True)]
    except ValueError as error:
        raise InputError("A loop's results must have the same shape in every round.") from error


def _loop_type(c: Checks, *inputs: Value, body: Graph, states: int, shapes: Any) -> list[Type]:
    """The inputs are the iteration limit, a condition, the states, and captured values.

    The body takes the same, with the iteration's number in place of the limit. It returns a
    condition, the states, and results to stack. `shapes` are the results' shapes if it never runs.
    """
    hidden = inner_symbols(body, inputs)
    carried, results = body.inputs[2 : 2 + states], list(body.outputs.values())[1 + states :]
    count = fixed_rounds(inputs[0], inputs[1], body)

    def stacked(row: Value) -> Shape:
        rows = c.fresh() if count is None or dims.bounds(count)[1] > dims.MAX_SIZE else count
        return (rows, *_visible(c, row.shape, hidden))

    return [Type(v.dtype, _visible(c, v.shape, hidden), v.ranked) for v in carried] + [
        Type(v.dtype, stacked(v) if v.ranked else (), v.ranked) for v in results
    ]


def fixed_rounds(limit: Value, condition: Value, body: Graph) -> Size | None:
    """How many rounds a Loop has, if that is known before it runs."""

    def holds(value: Value) -> bool:
        return value.known is not None and value.known.ravel().tolist() == [True]

    going = next(iter(body.outputs.values()))
    if limit.known is None or not (holds(condition) and (going is body.inputs[1] or holds(going))):
        return None
    return dims.maximum(limit.known.item(), 0)


def _loop(limit: Array, going: Array, *others: Any, body: Body, states: int, shapes: Any) -> Any:
    carried, rows = list(others[:states]), list[list[Array]]()
    while len(rows) < limit and going:
        if len(rows) == MAX_ROUNDS:
            raise LimitError(f"A loop did not end within {MAX_ROUNDS:,} rounds")
        going, *results = body(np.array(len(rows), np.int64), going, *carried, *others[states:])
        carried = results[:states]
        rows.append(results[states:])
    return (*carried, *_stacked(rows, shapes))


define("Loop", infer=_loop_type, reference=_loop, accepts_unranked=True)


def _scan_type(
    c: Checks, *inputs: Value, body: Graph, states: int, sequences: int, shapes: Any
) -> list[Type]:
    """Inputs: the states, sequences that are read along axis 0, captures. The body gives the
    states, which keep their shapes, and results that are stacked."""
    first, *others = inputs[states : states + sequences]
    for other in others:
        c.equal(other.shape[0], first.shape[0], "the length of a sequence")
    hidden = inner_symbols(body, inputs)
    return [value.type for value in inputs[:states]] + [
        Type(v.dtype, (first.shape[0], *_visible(c, v.shape, hidden)) if v.ranked else (), v.ranked)
        for v in list(body.outputs.values())[states:]
    ]


def _scan(*inputs: Any, body: Body, states: int, sequences: int, shapes: Any) -> Any:
    carried, rows = list(inputs[:states]), []
    read, captures = inputs[states : states + sequences], inputs[states + sequences :]
    for position in range(len(read[0])):
        results = body(*carried, *(x[position, ...] for x in read), *captures)
        carried = results[:states]
        rows.append(results[states:])
    return (*carried, *_stacked(rows, shapes))


define("Scan", infer=_scan_type, reference=_scan, accepts_unranked=True)
