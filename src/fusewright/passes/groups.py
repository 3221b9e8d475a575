"""Groups: sets of nodes that share a kernel.

Unless a pass names it, a group has at most one anchor: a product, a convolution, a pooling, a row
op or a reduction. All its other nodes are elementwise or data movement.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fusewright.ir.builder import Builder
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.op import Op
from fusewright.ir.rebuild import splice
from fusewright.ops.fused import FAMILIES, GROUPS

MAX_NODES = 48


def is_pointwise(node: Node) -> bool:
    """Whether the node's result can be written as an expression, element by element."""
    return bool(node.op.formula or node.op.index)


def keeps_rows(node: Node, operand: Value) -> bool:
    """Whether `node` makes one element from each of `operand`'s, in the same row and column."""
    if node.op.name == "Reshape":
        return node.output.shape[-1:] == operand.shape[-1:]
    return bool(node.op.formula) and operand.shape == node.output.shape


def is_widening(node: Node) -> bool:
    """Whether the node is part of turning bytes into the numbers that they stand for."""
    if node.op.name == "Sub":
        return node.output.dtype.kind == "i" and node.inputs[1].size == 1
    narrow = node.op.name in ("Cast", "DequantizeLinear") and node.inputs[0].dtype.itemsize == 1
    return narrow and node.inputs[0].data is None


def _make_group(nodes: Sequence[Node], results: Sequence[Value], op: Op | None = None) -> Node:
    """One node for `nodes`, which are in execution order. It reads the same outer values."""
    made = {value for node in nodes for value in node.outputs}
    read = dict.fromkeys(value for node in nodes for value in node.inputs if value not in made)
    outer = [value for value in read if value.scalar is None]
    b, inner = Builder(), Builder()
    local = {v: inner.input(f"x{i}", v.dtype, v.shape) for i, v in enumerate(outer)}
    for node in nodes:
        inner.nodes.append(node.with_inputs(local.get(value, value) for value in node.inputs))
        local.update(zip(node.outputs, inner.nodes[-1].outputs, strict=True))
    anchors = [node for node in nodes if node.op.name in FAMILIES]
    b.names = tuple(dict.fromkeys(name for node in (*anchors, *nodes) for name in node.names))
    family = FAMILIES[anchors[0].op.name] if anchors else "elementwise"
    b.ops(op or GROUPS[family], *outer, body=inner.finish([local[value] for value in results]))
    return b.nodes[-1]


def merge(graph: Graph, groups: Iterable[tuple[Sequence[Node], Sequence[Value]]]) -> Graph:
    """`graph` with each group of nodes made one, in the place of its last node."""
    by_last = {nodes[-1]: (nodes, results) for nodes, results in groups if len(nodes) > 1}
    current: dict[Value, Value] = {}
    placed = []
    for original in graph.nodes:
        nodes, results = by_last.get(original, ((), original.outputs))
        node = _make_group(nodes, results) if nodes else original
        placed.append(node.with_inputs(current.get(value, value) for value in node.inputs))
        for old, new in zip(results, placed[-1].outputs, strict=True):
            current[old], new.name = new, old.name
    return graph.with_nodes(placed, {name: current.get(v, v) for name, v in graph.outputs.items()})


@dataclass(frozen=True, eq=False)
class Group:
    """Nodes, in any order, that are to become one node of `op`."""

    op: Op
    nodes: Sequence[Node]
    results: Sequence[Value]


def merge_named(graph: Graph, groups: Iterable[Group]) -> Graph:
    """`graph` with each group made one node, as soon as any of its results is due."""
    order = {node: position for position, node in enumerate(graph.nodes)}
    makers: dict[Value, tuple[Node, Sequence[Value]]] = {}
    for group in groups:
        node = _make_group(sorted(set(group.nodes), key=order.__getitem__), group.results, group.op)
        makers |= dict.fromkeys(group.results, (node, group.results))
    current: dict[Value, Value] = {}
    placed = []
    pending = [node.output for node in reversed(graph.nodes)]
    while pending:
        value = pending.pop()
        if value in current or value.node is None:
            continue
        node, results = makers.get(value, (value.node, value.node.outputs))
        if missing := [x for x in node.inputs if x.node and x not in current]:
            pending += [value, *reversed(missing)]
            continue
        placed.append(node.with_inputs(current.get(x, x) for x in node.inputs))
        for old, new in zip(results, placed[-1].outputs, strict=True):
            current[old], new.name = new, old.name
    return graph.with_nodes(placed, {name: current.get(v, v) for name, v in graph.outputs.items()})


def open_groups(graph: Graph) -> tuple[Graph, list[list[Node]]]:
    """`graph` with its groups taken apart again, and the nodes of each."""
    b = Builder()
    current: dict[Value, Value] = {}
    opened = []
    for node in graph.nodes:
        inputs = [current.get(value, value) for value in node.inputs]
        start = len(b.nodes)
        if node.op in GROUPS.values() and len(node.outputs) == 1:
            results: Sequence[Value] = splice(b, node.attrs["body"], inputs, _clone)
            opened.append(b.nodes[start:])
        else:
            b.nodes.append(node.with_inputs(inputs))
            results = b.nodes[-1].outputs
        current.update(zip(node.outputs, results, strict=True))
    outputs = {name: current.get(value, value) for name, value in graph.outputs.items()}
    return graph.with_nodes(b.nodes, outputs), opened


def _clone(b: Builder, node: Node) -> Sequence[Value]:
    b.nodes.append(node.with_inputs(node.inputs))
    return b.nodes[-1].outputs
