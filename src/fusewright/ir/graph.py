"""Values, nodes and graphs. None changes once built: a pass makes a new graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from fusewright.ir import dims
from fusewright.ir.dims import Atom, Dim, Shape, Size
from fusewright.ir.guards import Guard
from fusewright.ir.op import Array, DType, Op, Type
from fusewright.ir.text import printable, show_shape

COMPARED_ELEMENTS = 256
"""`identity` compares arrays up to this size by their contents, and larger ones by `id`."""


@dataclass(eq=False, repr=False)
class Value:
    """A graph input, a constant (it has `data`), or an output of `node`."""

    name: str
    dtype: DType
    shape: Shape
    ranked: bool = True
    data: Array | None = None
    known: Array | None = None
    """The elements, where they follow from constants and shapes. Object dtype if symbolic."""
    node: Node | None = None
    origin: int | None = None
    """For a folded constant: the number of elements of the largest stored one behind it."""
    made_by: Node | None = None
    """For a reshaped or transposed view of a stored constant: the node that would compute it."""
    literal: bool = False
    """Whether a constant is part of the model's program, and not one of its stored weights."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return dims.prod(self.shape)

    @property
    def type(self) -> Type:
        return Type(self.dtype, self.shape, self.ranked)

    @property
    def scalar(self) -> Any:
        """The Python number in a one-element constant, or None."""
        return self.data.item() if self.data is not None and self.data.size == 1 else None

    def __repr__(self) -> str:
        shape = show_shape(self.shape) if self.ranked else "[...]"
        return f"{printable(self.name)}: {self.dtype}{shape}"


@dataclass(eq=False, repr=False)
class Node:
    op: Op
    inputs: tuple[Value, ...]
    attrs: Mapping[str, Any]
    names: tuple[str, ...] = ()
    """The nodes of the user's model that this one stands for."""
    outputs: tuple[Value, ...] = ()
    defines: tuple[Atom, ...] = ()
    """The symbols whose values are read off this node's results."""

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def label(self) -> str:
        return describe(self.op, self.names)

    @property
    def bodies(self) -> list[Graph]:
        """The graphs among its attributes, such as the branches of an If."""
        return [attr for attr in self.attrs.values() if isinstance(attr, Graph)]

    @cached_property
    def symbols(self) -> frozenset[Atom]:
        """The symbols that must have values before this node can run."""
        sizes = [size for value in self.outputs for size in value.shape]
        return dims.symbols_of([*sizes, *sizes_in(self.attrs.values())]) - set(self.defines)

    def with_inputs(self, inputs: Iterable[Value]) -> Node:
        """A copy that reads other values of the same types."""
        copy = Node(self.op, tuple(inputs), self.attrs, self.names, (), self.defines)
        copy.outputs = tuple(
            [Value(v.name, v.dtype, v.shape, v.ranked, v.data, v.known, copy) for v in self.outputs]
        )
        return copy

    def with_bodies(self, change: Callable[[Graph], Graph]) -> Node:
        """This node with its bodies changed. The outputs are shared, so add it to a `Clone`."""
        return replace(self, attrs=map_attrs(self.attrs, lambda size: size, change))

    def __repr__(self) -> str:
        return self.label


@dataclass(eq=False, repr=False)
class Graph:
    """A model: nodes in execution order, between named inputs and outputs."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: Mapping[str, Value]
    guards: tuple[Guard, ...] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, Array] = field(default_factory=dict)
    """Values for the inputs that a caller may leave out. That of an optional is None."""
    hints: Mapping[str, int] = field(default_factory=dict)
    """The sizes that the model's file suggests for dynamic axes, by the names of their symbols."""

    def op_types(self) -> list[str]:
        """The op of each node, in execution order."""
        return [node.op.name for node in self.nodes]

    def walk(self, enters: Callable[[Node], object] = lambda node: True) -> Iterator[Node]:
        """Each node, followed by those nested in it if it is one that the walk `enters`."""
        for node in self.nodes:
            yield node
            for body in node.bodies if enters(node) else ():
                yield from body.walk(enters)

    @cached_property
    def users(self) -> Mapping[Value, Sequence[Node | None]]:
        """The readers of each value, once per use. None stands for a graph output."""
        users: defaultdict[Value, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for value in node.inputs:
                users[value].append(node)
        for value in self.outputs.values():
            users[value].append(None)
        return users

    @property
    def constants(self) -> list[Value]:
        return [value for value, users in self.users.items() if users and value.data is not None]

    @cached_property
    def symbols(self) -> frozenset[Atom]:
        """The symbols that the graph uses and none of its nodes defines."""
        shapes = dims.symbols_of(size for value in self.inputs for size in value.shape)
        used = shapes.union(*(n.symbols for n in self.nodes), *(g.symbols for g in self.guards))
        return used.difference(*(node.defines for node in self.nodes))

    def with_nodes(self, nodes: Iterable[Node], outputs: Mapping[str, Value]) -> Graph:
        """A graph with the same interface, of those `nodes` that `outputs` need."""
        nodes = list(nodes)
        needed = _schedule(nodes, outputs.values())
        lost = {atom for node in set(nodes).difference(needed) for atom in node.defines}
        guards = tuple(g for g in self.guards if not lost or lost.isdisjoint(g.symbols))
        return replace(self, nodes=needed, outputs=outputs, guards=guards)

    def reading(self, others: Mapping[Value, Value]) -> Graph:
        """A copy whose nodes read `others` in place of some constants, of the same types."""
        clone = Clone(others)
        clone.extend(self.nodes)
        return clone.finish(self)

    def with_bodies(
        self, chosen: Callable[[Node], object], change: Callable[[Node, Graph], Graph]
    ) -> Graph:
        """This graph with the bodies of the `chosen` nodes changed, to others of the same types."""
        if not (nodes := {node for node in self.nodes if chosen(node)}):
            return self
        clone = Clone()
        clone.extend(n.with_bodies(partial(change, n)) if n in nodes else n for n in self.nodes)
        return clone.finish(self)

    def with_guards(self, guards: Iterable[Guard]) -> Graph:
        return replace(self, guards=tuple(guards))

    def sources(self, value: Value) -> list[str]:
        """The names of the graph inputs behind `value`, which may lie inside a node's body."""
        reached = self._behind(value)
        return [source.name for source in self.inputs if source in reached]

    def _behind(self, value: Value) -> set[Value]:
        nodes = (*self.nodes, value.node) if value.node else ()
        reached = {value}.union(*(node.inputs for node in _schedule(nodes, [value])))
        found = reached.intersection(self.inputs)
        for node in () if found else self.nodes:
            for body in node.bodies:
                inner, pairs = (
                    body._behind(value),
                    zip(body.inputs[::-1], node.inputs[::-1], strict=False),
                )
                found.update(*(self._behind(outer) for own, outer in pairs if own in inner))
        return found

    def __str__(self) -> str:
        return "\n".join(_listing(self))

    def __repr__(self) -> str:
        return f"<Graph of {len(self.nodes)} nodes, inputs {list(self.inputs)}>"


class Clone:
    """Copies nodes in execution order. Each copy reads the copies of what the original read.

    Types stay as they are; `ir.rebuild` is for changes that alter them. `values` starts with
    any stand-ins for inputs and constants, and a value that is not in it stands for itself.
    """

    def __init__(self, values: Mapping[Value, Value] | Iterable[tuple[Value, Value]] = ()) -> None:
        self.values = dict(values)
        self.nodes: list[Node] = []

    def __getitem__(self, value: Value) -> Value:
        return self.values.get(value, value)

    def of(self, values: Iterable[Value]) -> list[Value]:
        return [self.values.get(value, value) for value in values]

    def add(self, node: Node, replacing: Sequence[Value] | None = None) -> Node:
        """A copy of `node`. Its outputs stand for `replacing`, by default the node's own."""
        self.nodes.append(copy := node.with_inputs(self.of(node.inputs)))
        for old, new in zip(replacing or node.outputs, copy.outputs, strict=True):
            self.values[old], new.name = new, old.name
        return copy

    def extend(self, nodes: Iterable[Node]) -> list[Node]:
        return [self.add(node) for node in nodes]

    def inline(self, body: Graph, inputs: Iterable[Value]) -> list[Value]:
        """Copy the nodes of `body`, reading `inputs` as they are. Returns its outputs."""
        inner = Clone(zip(body.inputs, inputs, strict=True))
        self.nodes += inner.extend(body.nodes)
        return inner.of(body.outputs.values())

    def finish(self, graph: Graph) -> Graph:
        """The copies, with the interface of `graph`."""
        return graph.with_nodes(self.nodes, {name: self[v] for name, v in graph.outputs.items()})


def enclose(
    nodes: Iterable[Node],
    inputs: Sequence[Value],
    results: Sequence[Value],
    names: tuple[str, str] = ("x", "y"),
) -> Graph:
    """Copies of `nodes` as a graph of their own. Its inputs and outputs are `names`, numbered."""
    own = tuple(Value(f"{names[0]}{i}", v.dtype, v.shape, v.ranked) for i, v in enumerate(inputs))
    clone = Clone(zip(inputs, own, strict=True))
    copies = tuple(clone.extend(nodes))
    return Graph(own, copies, {f"{names[1]}{i}": clone[v] for i, v in enumerate(results)})


def describe(op: Op, names: Sequence[str]) -> str:
    return f"{op.name} node {names[0]!r}" if names else f"{op.name} node"


def sizes_in(attrs: Iterable[Any]) -> Iterator[Dim]:
    """The symbolic sizes that attribute values mention."""
    for attr in attrs:
        if isinstance(attr, Dim):
            yield attr
        elif isinstance(attr, tuple):
            yield from sizes_in(attr)
        elif isinstance(attr, Graph):
            own = {atom for value in attr.inputs for atom in dims.symbols_of(value.shape)}
            yield from (atom.dim for atom in attr.symbols - own)


def map_attrs(
    attrs: Mapping[str, Any], on_size: Callable[[Dim], Any], on_graph: Callable[[Graph], Any]
) -> dict[str, Any]:
    """`attrs` with each symbolic size and each nested graph replaced."""

    def convert(attr: Any) -> Any:
        if isinstance(attr, Dim):
            return on_size(attr)
        if isinstance(attr, Graph):
            return on_graph(attr)
        return tuple(map(convert, attr)) if isinstance(attr, tuple) else attr

    return {name: convert(attr) for name, attr in attrs.items()}


def identity(thing: Any) -> Hashable:
    """A key that is equal only for attributes or operands that are interchangeable."""
    if isinstance(thing, Value) and thing.data is not None:
        thing = thing.data
    if isinstance(thing, np.ndarray):
        small = thing.size <= COMPARED_ELEMENTS and thing.dtype != object
        return (thing.dtype, thing.shape, thing.tobytes()) if small else id(thing)
    if isinstance(thing, tuple):
        return tuple(map(identity, thing))
    if isinstance(thing, float):
        return thing.hex()
    return thing if isinstance(thing, Hashable) else id(thing)


def dependencies(nodes: Iterable[Node]) -> Callable[[Node], list[Node]]:
    """A function that lists the nodes that make a node's inputs or define the sizes it uses."""
    definers = {atom: node for node in nodes for atom in node.defines}

    def needs(node: Node) -> list[Node]:
        producers = [value.node for value in node.inputs if value.node]
        if definers:
            producers += [definers[atom] for atom in sorted(node.symbols) if atom in definers]
        return producers

    return needs


def _schedule(nodes: Sequence[Node], results: Iterable[Value]) -> tuple[Node, ...]:
    """The nodes that `results` need, in the given order as far as their dependencies allow."""
    needs = dependencies(nodes)
    live: dict[Node, list[Node]] = {}
    pending = [value.node for value in results if value.node]
    while pending:
        if (node := pending.pop()) not in live:
            live[node] = needs(node)
            pending += live[node]

    placed: dict[Node, None] = {}
    for root in filter(live.__contains__, nodes):
        stack = [(root, iter(live[root]))]
        while stack:
            for source in stack[-1][1]:
                if source not in placed:
                    stack.append((source, iter(live[source])))
                    break
            else:
                placed[stack.pop()[0]] = None
    return tuple(placed)


def _listing(graph: Graph) -> Iterator[str]:
    labels = {value: printable(value.name) for value in graph.inputs}

    def operand(value: Value) -> str:
        if value.data is None:
            return labels[value]
        if value.data.size == 1:
            return printable(str(value.data.reshape(())[()]))
        return f"{value.dtype}{show_shape(value.shape)}"

    def attribute(attr: Any) -> str:
        text = f"array{list(attr.shape)}" if isinstance(attr, np.ndarray) else str(attr)
        return printable(text if len(text) <= 80 else text[:77] + "...")

    for value in graph.inputs:
        yield f"input {value!r}"
    for node in graph.nodes:
        for value in node.outputs:
            labels[value] = f"%{len(labels) - len(graph.inputs)}"
        results = ", ".join(repr(replace(value, name=labels[value])) for value in node.outputs)
        plain = [f"{k}={attribute(v)}" for k, v in node.attrs.items() if not isinstance(v, Graph)]
        call = f"{printable(node.op.name)}({', '.join([*map(operand, node.inputs), *plain])})"
        origin = f"  # {printable(node.names[0])}" if node.names else ""
        yield f"{results} = {call}{origin}"
        for body in node.bodies:
            yield from (f"    {line}" for line in _listing(body))
    for name, value in graph.outputs.items():
        yield f"output {printable(name)} = {operand(value)}"
