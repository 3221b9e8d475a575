"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from fusewright.formats.converters.importer import Importer, NeedsData, Subgraph, converts
from fusewright.ir import dims
from fusewright.ir.dims import Shape
from fusewright.ir.graph import Graph, Value
from fusewright.ir.limits import MAX_ROUNDS, LimitError
from fusewright.ir.op import Type
from fusewright.ops import compose
from fusewright.ops.control import fixed_rounds, inner_symbols

Build = Callable[[Importer, Sequence[Value], Sequence[Value]], Sequence[Value]]
"""Adds a body's nodes, given its own inputs and its captures, and returns its outputs."""


def _passed(captures: Sequence[Value]) -> list[Value]:
    """The captures that become inputs. The others are constants inside the body."""
    return [v for v in dict.fromkeys(captures) if v.known is None or v.known.dtype == object]


def _body(
    b: Importer, own: Sequence[tuple[Value | None, Type]], captures: Sequence[Value], build: Build
) -> Graph:
    """A body's graph. `own` holds the initial value, if any, and the type of each input."""
    inner = type(b)(b)
    passed = _passed(captures)
    for number, (start, t) in enumerate([*own, *((v, v.type) for v in passed)]):
        value = inner.input(f"x{number}", t.dtype, t.shape if t.ranked else None)
        if start in b.containers:
            b.containers[value] = b.containers[start]
    inside = dict(zip(passed, inner.inputs[len(own) :], strict=True))
    for value in captures:
        if value.known is not None and value.known.dtype == value.dtype:
            inside[value] = value if value.data is not None else inner.constant(value.known)
        elif value.known is not None and dims.symbols_of(value.known.flat) <= _sized(inner):
            inside[value] = inner.sizes(value.known, value.dtype)
    return inner.finish(build(inner, inner.inputs[: len(own)], [inside[v] for v in captures]))


def _sized(b: Importer) -> frozenset[dims.Atom]:
    return dims.symbols_of(size for value in b.inputs for size in value.shape)


def _like(b: Importer, results: Sequence[Value], sources: Sequence[Value]) -> Sequence[Value]:
    """`results`, each marked as a sequence or an optional if its counterpart in `sources` is."""
    pairs = zip(results, sources, strict=False)
    b.containers.update({new: b.containers[old] for new, old in pairs if old in b.containers})
    return results


def _empty_shapes(body: Graph, inputs: Sequence[Value], skipped: int) -> list[Shape]:
    nothing = dict.fromkeys(inner_symbols(body, inputs), 0)
    results = list(body.outputs.values())[skipped:]
    return [tuple(dims.substitute(size, nothing) for size in v.shape) for v in results]


@converts("If", unranked=True)
def _if(
    b: Importer, condition: Value, *, then_branch: Subgraph, else_branch: Subgraph
) -> Sequence[Value]:
    if condition.known is not None and condition.known.dtype != object:
        taken = then_branch if b.number(condition) else else_branch
        return taken(b, [], taken.captures)
    captures, cut = then_branch.captures + else_branch.captures, len(then_branch.captures)
    yes = _body(b, [], captures, lambda inner, _, seen: then_branch(inner, [], seen[:cut]))
    no = _body(b, [], captures, lambda inner, _, seen: else_branch(inner, [], seen[cut:]))
    results = b.ops("If", condition, *_passed(captures), then_branch=yes, else_branch=no)
    return _like(b, results, list(yes.outputs.values()))


def _covering(assumed: Type, found: Value, free: set[dims.Size]) -> Type:
    """A type that fits a loop state both before a round (`assumed`) and after it (`found`)."""
    if not (assumed.ranked and found.ranked and len(assumed.shape) == found.rank):
        return Type(assumed.dtype, (), ranked=False)
    pairs = zip(assumed.shape, found.shape, strict=True)
    shape = tuple(p if p == q or p in free else dims.fresh() for p, q in pairs)
    free.update(set(shape) - set(assumed.shape))
    return Type(assumed.dtype, shape)


def onnx_loop(
    b: Importer,
    limit: Value | None = None,
    condition: Value | None = None,
    *states: Value,
    body: Subgraph,
) -> Sequence[Value]:
    if not all(value.ranked for value in (limit, condition) if value):
        raise NeedsData
    heads = [
        compose.reshape(b, limit, ()) if limit else b.constant(np.iinfo(np.int64).max),
        compose.reshape(b, condition, ()) if condition else b.constant(True),
    ]

    def build(inner: Importer, own: Sequence[Value], captures: Sequence[Value]) -> list[Value]:
        going, *results = body(inner, own, captures)
        going = compose.reshape(inner, going, ()) if going.ranked else going
        return [going if condition else own[1], *results]

    return loop(b, heads, states, body.captures, build)


def loop(
    b: Importer,
    heads: Sequence[Value],
    states: Sequence[Value],
    captures: Sequence[Value],
    build: Build,
) -> Sequence[Value]:
    """The final states and the stacked results of `build`. `heads` are a limit and a condition."""
    types, free = [state.type for state in states], set[dims.Size]()
    while True:
        own = zip([*heads, *states], [*(head.type for head in heads), *types], strict=True)
        graph = _body(b, list(own), captures, build)
        found = list(graph.outputs.values())[1:]
        kept = [v.dtype for v in found[: len(states)]] == [t.dtype for t in types]
        b.require(kept, "its body must give back each state with the same dtype")
        covering = [_covering(t, value, free) for t, value in zip(types, found, strict=False)]
        if covering == types:
            break
        types = covering
    if dims.bounds(fixed_rounds(heads[0], heads[1], graph) or 0)[0] > MAX_ROUNDS:
        raise LimitError(f"{b.check.where} does not end within {MAX_ROUNDS:,} rounds")
    return add_loop(b, [*heads, *states, *_passed(captures)], graph, len(states))


def add_loop(b: Importer, inputs: Sequence[Value], body: Graph, states: int) -> Sequence[Value]:
    shapes = _empty_shapes(body, inputs, 1 + states)
    results = b.ops("Loop", *inputs, body=body, states=states, shapes=shapes)
    return _like(b, results, list(body.outputs.values())[1:])


def scan(
    b: Importer,
    states: Sequence[Value],
    sequences: Sequence[Value],
    captures: Sequence[Value],
    build: Build,
) -> Sequence[Value]:
    """The final states and the stacked results of `build`, run along axis 0 of `sequences`."""
    if not all(value.ranked for value in (*states, *sequences)):
        raise NeedsData
    b.require(sequences and all(x.rank for x in sequences), "it needs an axis to scan")

    def checked(inner: Importer, own: Sequence[Value], seen: Sequence[Value]) -> Sequence[Value]:
        results = build(inner, own, seen)
        for old, new in zip(states, results[: len(states)], strict=True):
            inner.require(old.dtype == new.dtype, "a state changes its dtype")
            if new.ranked:
                for got, expected in zip(new.shape, old.shape, strict=True):
                    inner.equal(got, expected, "an axis of a state")
        return results

    own = [(v, v.type) for v in states] + [(x, Type(x.dtype, x.shape[1:])) for x in sequences]
    graph = _body(b, own, captures, checked)
    inputs = [*states, *sequences, *_passed(captures)]
    shapes = _empty_shapes(graph, inputs, len(states))
    return b.ops(
        "Scan", *inputs, body=graph, states=len(states), sequences=len(sequences), shapes=shapes
    )


@converts("Scan", unranked=True)
def _scan(
    b: Importer,
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> Sequence[Value]:
    def run(b: Importer, inputs: Sequence[Value], captures: Sequence[Value]) -> list[Value]:
        count = len(inputs) - num_scan_inputs
        sequences = list(inputs[count:])
        if not all(x.ranked for x in sequences):
            raise NeedsData
        for i, axis in enumerate(scan_input_axes):
            sequences[i] = compose.move_axis(b, sequences[i], b.axis(axis, sequences[i].rank), 0)
        for i in np.flatnonzero(directions or scan_input_directions).tolist():
            sequences[i] = compose.flip(b, sequences[i], 0)
        results = list(scan(b, inputs[:count], sequences, captures, body))
        for i in (count + np.flatnonzero(scan_output_directions)).tolist():
            results[i] = compose.flip(b, results[i], 0)
        for i, axis in enumerate(scan_output_axes, count):
            results[i] = compose.move_axis(b, results[i], 0, b.axis(axis, results[i].rank))
        return results

    if b.version >= 9:
        return run(b, inputs, body.captures)
    b.require(inputs[0] is None, "sequence lengths are not supported. Export with opset 9 or later")
    return scan(b, [], inputs[1:], body.captures, run)
