"""Groups: sets of nodes that share a kernel.

Unless a pass names it, a group has at most one anchor: a product, a convolution, a pooling, a row
op or a reduction. All its other nodes are elementwise or data movement.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from fusewright.ir.builder import Builder
from fusewright.ir.graph import Clone, Graph, Node, Value, enclose
from fusewright.ir.op import Op
from fusewright.ops.fused import GROUPS

MAX_NODES = 48


def is_pointwise(node: Node) -> bool:
    """Whether the node's result can be written as an expression, element by element."""
    return bool(node.op.formula or node.op.index)


def keeps_rows(node: Node, operand: Value) -> bool:
    """Whether `node` makes one element from each of `operand`'s, in the same row and column."""
    if node.op.name == "Reshape":
        return node.output.shape[-1:] == operand.shape[-1:]
    return bool(node.op.formula) and operand.shape == node.output.shape


def make_group(nodes: Sequence[Node], results: Sequence[Value], op: Op | None = None) -> Node:
    """One node for `nodes`, which are in execution order. It reads the same outer values."""
    made = {value for node in nodes for value in node.outputs}
    read = dict.fromkeys(value for node in nodes for value in node.inputs if value not in made)
    outer = [value for value in read if value.scalar is None]
    anchors = [node for node in nodes if node.op.family]
    b = Builder()
    b.names = tuple(dict.fromkeys(name for node in (*anchors, *nodes) for name in node.names))
    family = next((node.op.family for node in anchors), None) or "elementwise"
    b.ops(op or GROUPS[family], *outer, body=enclose(nodes, outer, results))
    return b.nodes[-1]


def merge(graph: Graph, groups: Iterable[tuple[Sequence[Node], Sequence[Value]]]) -> Graph:
    """`graph` with each group of nodes made one, in the place of its last node."""
    by_last = {nodes[-1]: (nodes, results) for nodes, results in groups if len(nodes) > 1}
    clone = Clone()
    for original in graph.nodes:
        nodes, results = by_last.get(original, ((), original.outputs))
        clone.add(make_group(nodes, results) if nodes else original, results)
    return clone.finish(graph)


@dataclass(frozen=True, eq=False)
class Group:
    """Nodes, in any order, that are to become one node of `op`."""

    op: Op
    nodes: Sequence[Node]
    results: Sequence[Value]


def merge_named(graph: Graph, groups: Iterable[Group]) -> Graph:
    """`graph` with each group made one node, placed where the first of its results was computed."""
    order = {node: position for position, node in enumerate(graph.nodes)}
    makers: dict[Value, tuple[Node, Sequence[Value]]] = {}
    for group in groups:
        node = make_group(sorted(set(group.nodes), key=order.__getitem__), group.results, group.op)
        makers |= dict.fromkeys(group.results, (node, group.results))
    clone = Clone()
    pending = [node.output for node in reversed(graph.nodes)]
    while pending:
        value = pending.pop()
        if value in clone.values or value.node is None:
            continue
        node, results = makers.get(value, (value.node, value.node.outputs))
        if missing := [x for x in node.inputs if x.node and x not in clone.values]:
            pending += [value, *reversed(missing)]
        else:
            clone.add(node, results)
    return clone.finish(graph)


def open_groups(graph: Graph) -> tuple[Graph, list[list[Node]]]:
    """`graph` with its groups taken apart again, and the nodes of each."""
    clone, opened = Clone(), []
    for node in graph.nodes:
        if node.op in GROUPS.values() and len(node.outputs) == 1:
            start = len(clone.nodes)
            (clone.values[node.output],) = clone.inline(node.attrs["body"], clone.of(node.inputs))
            opened.append(clone.nodes[start:])
        else:
            clone.add(node)
    return clone.finish(graph), opened
