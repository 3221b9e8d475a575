"""Joining elementwise nodes to the anchor before them, to be applied as it stores its result."""

from __future__ import annotations

import heapq

from fusewright.ir.graph import Graph, Node
from fusewright.passes.fusion import is_widening
from fusewright.passes.groups import MAX_NODES, keeps_rows, merge
from fusewright.passes.pipeline import Context, Pass


def _epilogue(graph: Graph, anchor: Node, order: dict[Node, int], free: set[Node]) -> list[Node]:
    """The longest run of nodes from `anchor` on, of which only the last result is used outside."""
    nodes, inside, length = [anchor], {anchor.output}, 1
    waiting = [order[user] if user else len(order) for user in graph.users[anchor.output]]
    heapq.heapify(waiting)
    while waiting[0] < len(order) and len(nodes) < MAX_NODES:
        position = waiting[0]
        node = graph.nodes[position]
        if node not in free or not all(keeps_rows(node, x) for x in node.inputs if x in inside):
            break
        while waiting and waiting[0] == position:
            heapq.heappop(waiting)
        nodes.append(node)
        inside.add(node.output)
        # Do not end on a widening: bytes are cheaper to store, and their reader can widen them.
        widened = is_widening(node) and None not in graph.users[node.output]
        if not waiting and node.op.formula and not widened:
            length = len(nodes)
        for user in graph.users[node.output]:
            heapq.heappush(waiting, order[user] if user else len(order))
    return nodes[:length]


def _fuse_epilogues(graph: Graph, context: Context) -> Graph:
    order = {node: position for position, node in enumerate(graph.nodes)}
    candidates = (node for node in graph.nodes if node.op.formula or node.op.name == "Reshape")
    free = set(filter(context.can_fuse, candidates))
    fusion, groups = context.fusion, []
    for node in reversed(graph.nodes):
        if fusion.is_anchor(node) and fusion.finishes(node) and context.can_fuse(node):
            groups.append(_epilogue(graph, node, order, free))
            free.difference_update(groups[-1])
    context.fired["fuse_epilogues.epilogue"] += sum(len(nodes) > 1 for nodes in groups)
    return merge(graph, ((nodes, nodes[-1].outputs) for nodes in groups))


FUSE_EPILOGUES = Pass("fuse_epilogues", _fuse_epilogues, rewrites=("fuse_epilogues.epilogue",))
