"""Computing only the last row of a result, which is all that picking the next token needs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from fusewright.ir.builder import Builder
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.rebuild import copy_node, rebuild
from fusewright.ops import compose


def _row_operands(node: Node) -> int:
    """How many of the first inputs give the last row of the result from their own last rows."""
    if len(node.outputs) != 1 or not node.inputs or not node.output.rank:
        return 0
    name, x = node.op.name, node.inputs[0]
    if node.op.formula:
        return len(node.inputs)
    if name == "MatMul":
        return int(node.inputs[1].rank == 2)
    if name == "Reshape":
        return int(x.shape[-1:] == node.output.shape[-1:])
    if name.startswith("Reduce"):
        return int(node.attrs.get("axes") == (x.rank - 1,))
    is_norm = name in ("LayerNormalization", "RMSNormalization")
    return int(is_norm and all(value.rank <= 1 for value in node.inputs[1:]))


def _tail(graph: Graph, result: Value) -> dict[Value, int]:
    """The values that are read for their last row only, each with its node's `_row_operands`."""
    tail: dict[Value, int] = {}

    def reads_one_row(user: Node | None, value: Value) -> bool:
        if user is None:
            return value is result and graph.users[value].count(None) == 1
        return user.output in tail and value not in user.inputs[tail[user.output] :]

    for node in reversed(graph.nodes):
        users = graph.users[node.output]
        if _row_operands(node) and all(reads_one_row(user, node.output) for user in users):
            tail[node.output] = _row_operands(node)
    return tail


def _last_row(b: Builder, x: Value) -> Value:
    for axis, size in enumerate(x.shape[:-1]):
        x = compose.narrow(b, x, axis, size - 1, 1)
    return x


def with_last_row(graph: Graph, name: str, others: Collection[str]) -> Graph:
    """`graph` with the output `name` as its last row in float32, and only some `others`."""
    graph = graph.with_nodes(graph.nodes, {key: graph.outputs[key] for key in (name, *others)})
    tail = _tail(graph, graph.outputs[name])

    def visit(b: Builder, node: Node) -> Sequence[Value]:
        if node.output not in tail:
            return copy_node(b, node)
        count = tail[node.output]
        rows, whole = [_last_row(b, x) for x in node.inputs[:count]], node.inputs[count:]
        if node.op.name == "Reshape":
            return [compose.reshape(b, rows[0], (*[1] * (node.output.rank - 1), rows[0].size))]
        return b.ops(node.op, *rows, *whole, **node.attrs)

    graph, b = rebuild(graph, visit), Builder()
    row = compose.cast(b, _last_row(b, graph.outputs[name]), np.float32)
    graph = replace(graph, guards=(*graph.guards, *b.guards))
    return graph.with_nodes([*graph.nodes, *b.nodes], {**graph.outputs, name: row})
