"""Patterns over values, and the search for the ways in which one matches.

In a pattern, a string matches any value and captures it under that name (a name used twice must
be one value), and a number matches a one-element constant that equals it to within rounding.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import TypeAlias

from fusewright.ir.graph import Node, Value
from fusewright.ir.op import Op

Pattern: TypeAlias = "str | float | Leaf | Either | Call | Through | Moved"


@dataclass(frozen=True)
class Leaf:
    name: str
    test: Callable[[Value], object]


@dataclass(frozen=True)
class Either:
    options: tuple[Pattern, ...]


@dataclass(frozen=True)
class Call:
    ops: Mapping[str, str] | Callable[[Op], object]
    """A test on the op, or the accepted names, each mapped to its spelling ("Conv" or "Conv@2")."""
    operands: tuple[Pattern | EllipsisType, ...]
    name: str
    shared: bool

    def accepts(self, op: Op) -> bool:
        return bool(self.ops(op)) if callable(self.ops) else op.name in self.ops


@dataclass(frozen=True)
class Through:
    """`source`, after a chain of up to `most` nodes passing `test(node, operand on the chain)`."""

    test: Callable[[Node, Value], object]
    source: Pattern
    most: int = 8


@dataclass(frozen=True)
class Moved:
    """`source` after any data movement, which may fork and join, to a value matching `result`."""

    source: Pattern
    result: Pattern


def op(
    ops: str | Callable[[Op], object],
    *operands: Pattern | EllipsisType,
    name: str = "",
    shared: bool = False,
) -> Call:
    """The output of a node. `ops` is a test, or names with spaces between them.

    A last operand of `...` allows any further ones. Commutative ops match in either order, and
    Add or Mul with three or more operands matches a chain with any bracketing. A `shared` node may
    have other readers: it stays in the graph for them.
    """
    named = {word.partition("@")[0]: word for word in ops.split()} if isinstance(ops, str) else ops
    return Call(named, operands, name, shared)


def constant(name: str) -> Leaf:
    return Leaf(name, lambda value: value.data is not None)


def scalar(name: str) -> Leaf:
    return Leaf(name, lambda value: value.scalar is not None)


def filled(number: int) -> Leaf:
    """A constant whose elements are all `number`."""

    def test(value: Value) -> bool:
        data = value.data
        if data is None or not data.size or data.flat[0] != number:
            return False
        return bool((data == number).all())

    return Leaf("", test)


def either(*options: Pattern) -> Either:
    return Either(options)


@dataclass(frozen=True)
class Match:
    captures: Mapping[str, Value]
    consumed: tuple[Node, ...] = ()
    """The matched nodes that are not shared, the root first."""


def matches(pattern: Pattern, value: Value, found: Match) -> Iterator[Match]:
    """Each extension of `found` under which `pattern` matches `value`."""
    match pattern:
        case str():
            yield from _capture(pattern, value, found)
        case Leaf(name, test):
            if test(value):
                yield from _capture(name, value, found)
        case Either(options):
            for option in options:
                yield from matches(option, value, found)
        case Call():
            yield from _match_call(pattern, value, found)
        case Through(follows, source, most):
            yield from matches(source, value, found)
            if (node := value.node) and most:
                for operand in dict.fromkeys(x for x in node.inputs if follows(node, x)):
                    longer = Match(found.captures, (*found.consumed, node))
                    yield from matches(replace(pattern, most=most - 1), operand, longer)
        case Moved(source, result):
            for named in matches(result, value, found):
                nodes, sources = _movement_above(value)
                if len(sources) == 1:
                    longer = Match(named.captures, (*named.consumed, *nodes))
                    yield from matches(source, sources[0], longer)
        case _:
            tolerance = 1e-3 if value.dtype.itemsize == 2 else 2e-7
            exact = float(pattern).is_integer()
            if isinstance(value.scalar, int | float) and math.isclose(
                value.scalar, pattern, rel_tol=0 if exact else tolerance
            ):
                yield found


def ops_named(pattern: Pattern | EllipsisType) -> Iterator[str]:
    """The ops that `pattern` names, as they are written in it."""
    parts: Sequence[Pattern | EllipsisType] = ()
    match pattern:
        case Call(ops, parts):
            yield from () if callable(ops) else ops.values()
        case Either(parts):
            pass
        case Through(source=source) | Moved(source=source):
            parts = [source]
    for part in parts:
        yield from ops_named(part)


def root_accepts(pattern: Pattern, root: Op) -> bool:
    if isinstance(pattern, Either):
        return any(root_accepts(option, root) for option in pattern.options)
    return isinstance(pattern, Call) and pattern.accepts(root)


def _movement_above(value: Value, most: int = 32) -> tuple[list[Node], list[Value]]:
    """The movement nodes that lead to `value`, and the tensors that they draw their data from."""
    nodes: list[Node] = []
    sources, reached, seen = [], [value], {value}
    for current in reached:
        node = current.node
        data = node.inputs[: None if node.op.name == "Concat" else 1] if node else ()
        fixed = node and all(x.data is not None for x in node.inputs[len(data) :])
        if node and node.op.index and data and fixed and len(nodes) < most:
            nodes.append(node)
            reached += [x for x in dict.fromkeys(data) if x not in seen]
            seen.update(data)
        else:
            sources.append(current)
    return nodes, sources


def _capture(name: str, value: Value, found: Match) -> Iterator[Match]:
    if not name or found.captures.get(name) is value:
        yield found
    elif name not in found.captures:
        yield Match({**found.captures, name: value}, found.consumed)


def _match_call(pattern: Call, value: Value, found: Match) -> Iterator[Match]:
    node = value.node
    if node is None or value is not node.output or not pattern.accepts(node.op):
        return
    operands = [p for p in pattern.operands if not isinstance(p, EllipsisType)]
    open_ended = len(operands) < len(pattern.operands)
    chain = node.op.name in ("Add", "Mul") and len(operands) > 2
    for named in _capture(pattern.name, value, found):
        for nodes, inputs in _chains(node, len(operands)) if chain else [((node,), node.inputs)]:
            if len(inputs) == len(operands) or (open_ended and len(inputs) > len(operands)):
                consumed = tuple(dict.fromkeys(named.consumed + (() if pattern.shared else nodes)))
                free_order = node.op.commutative and operands
                orders = dict.fromkeys(itertools.permutations(inputs)) if free_order else [inputs]
                for order in orders:
                    yield from _match_all(operands, order, Match(named.captures, consumed))


def _match_all(
    patterns: Sequence[Pattern], values: Sequence[Value], found: Match
) -> Iterator[Match]:
    if not patterns:
        yield found
        return
    for extended in matches(patterns[0], values[0], found):
        yield from _match_all(patterns[1:], values[1:], extended)


def _chains(node: Node, count: int) -> Iterator[tuple[tuple[Node, ...], tuple[Value, ...]]]:
    """The ways to read `node` as a tree of its own op with `count` leaves."""

    def side(value: Value, leaves: int) -> Iterator[tuple[tuple[Node, ...], tuple[Value, ...]]]:
        if leaves == 1:
            yield (), (value,)
        elif value.node and value.node.op is node.op:
            yield from _chains(value.node, leaves)

    left, right = node.inputs
    for split in range(1, count):
        for (a, x), (b, y) in itertools.product(side(left, split), side(right, count - split)):
            yield (node, *a, *b), (*x, *y)
