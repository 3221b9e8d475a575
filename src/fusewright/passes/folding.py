"""Constant folding, shape folding and common subexpressions.

Dead code needs no pass: a graph never holds a node that its outputs do not need.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

from fusewright.errors import MALFORMED, misfit
from fusewright.ir.builder import Builder
from fusewright.ir.graph import Clone, Graph, Node, Value, identity
from fusewright.ir.rebuild import copy_node, rebuild
from fusewright.ops.control import is_control
from fusewright.passes.pipeline import Context, Pass


def _with_constants_inside(node: Node) -> Node:
    """A branch or loop whose bodies hold the constants that it captured, to be packed once."""
    heads = {"If": 1, "Loop": 2, "Scan": node.attrs.get("sequences", 0)}[node.op.name]
    captures = node.inputs[heads + node.attrs.get("states", 0) :]
    numbered = enumerate(captures, -len(captures))
    moved = {i: v for i, v in numbered if v.data is not None and v.dtype != object}

    def others(values: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(v for i, v in enumerate(values, -len(values)) if i not in moved)

    def holding(body: Graph) -> Graph:
        body = body.reading({body.inputs[i]: value for i, value in moved.items()})
        return replace(body, inputs=others(body.inputs))

    if any(body.inputs[i].type != v.type for body in node.bodies for i, v in moved.items()):
        return node
    return replace(node.with_bodies(holding), inputs=others(node.inputs)) if moved else node


def _fold_constants(graph: Graph, context: Context) -> Graph:
    def settle(b: Builder, value: Value) -> Value:
        """Arithmetic on shapes becomes a single node that holds its symbolic result."""
        if value.known is None or not value.node or value.node.defines:
            return value
        if value.known.dtype != object:
            return b.constant(value.known)
        if value.node.op.name == "Sizes":
            return value
        context.fired["fold_constants.shape"] += 1
        return b.sizes(value.known, value.dtype)

    def visit(b: Builder, node: Node) -> Sequence[Value]:
        try:
            results = node.op.resolve(b, *node.inputs, **node.attrs) if node.op.resolve else None
        except MALFORMED as error:
            raise misfit(node.label, error) from error
        if results is None:
            results = copy_node(b, _with_constants_inside(node) if is_control(node) else node)
        else:
            resolved.append(node)
        results = [
            settle(b, value) for value in ([results] if isinstance(results, Value) else results)
        ]
        context.fired["fold_constants.constant"] += all(v.data is not None for v in results)
        return results

    while True:
        resolved: list[Node] = []
        graph = rebuild(graph, visit, fold=True)
        if not resolved:
            return graph


def is_random(node: Node) -> bool:
    nested = (inner for body in node.bodies for inner in body.walk())
    return any(each.op.folding == "random" for each in (node, *nested))


def _common_subexpressions(graph: Graph, context: Context) -> Graph:
    first: dict[Hashable, Node] = {}
    clone = Clone()
    for node in graph.nodes:
        attrs = frozenset((name, identity(attr)) for name, attr in node.attrs.items())
        key = (node.op, identity(tuple(clone.of(node.inputs))), attrs, len(node.outputs))
        kept = node if node.defines or is_random(node) else first.setdefault(key, node)
        if kept is node:
            clone.add(node)
        else:
            context.fired["common_subexpressions.merge"] += 1
            clone.values.update(zip(node.outputs, clone.of(kept.outputs), strict=True))
    return graph if len(clone.nodes) == len(graph.nodes) else clone.finish(graph)


FOLD_CONSTANTS = Pass(
    "fold_constants", _fold_constants, rewrites=("fold_constants.constant", "fold_constants.shape")
)
COMMON_SUBEXPRESSIONS = Pass(
    "common_subexpressions", _common_subexpressions, rewrites=("common_subexpressions.merge",)
)
