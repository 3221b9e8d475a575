"""Folding elementwise nodes and data movement into the loads of the group that reads them.

What no anchor takes in forms groups of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from fusewright.ir import dims
from fusewright.ir.graph import Graph, Node, Value
from fusewright.passes.fusion import Fusion, is_widening
from fusewright.passes.groups import MAX_NODES, is_pointwise, merge, open_groups
from fusewright.passes.pipeline import Context, Pass

MAX_MOVES = 12
"""How many movement nodes one index map may compose. Each can add divisions to every load."""
MAX_READS = 8
"""How many different elements of one tensor a group may need for each element of its result."""

SPREAD, MOST_STEPS = 8, 12
_QUICK = frozenset(
    {"Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal", "And", "Or", "Not", "Where"}
    | {"Add", "Sub", "Mul", "Cast", "Reshape", "Expand", "Slice"}
)

Path = tuple[tuple[Node, int], ...]
"""The data movement between a value and the element that a group is computing."""


@dataclass(eq=False)
class _GrowingGroup:
    """A group that is growing towards its inputs."""

    nodes: list[Node]
    results: list[Value]
    anchor: Node | None = None
    paths: dict[Value, set[Path]] = field(default_factory=dict)
    operands: dict[Value, set[int]] = field(default_factory=dict)
    """For each value before the anchor: the positions of the anchor's operands that it feeds."""

    def note_reads(self, node: Node, paths: set[Path]) -> None:
        for position, value in enumerate(node.inputs):
            moved = {(*path, (node, position)) for path in paths} if node.op.index else paths
            self.paths.setdefault(value, set()).update(moved)

    def note_anchor(self, node: Node) -> None:
        self.anchor = node
        for position, value in enumerate(node.inputs):
            self.paths.setdefault(value, set()).add(((node, position),))
            self.operands.setdefault(value, set()).add(position)

    def masks_with(self, value: Value) -> bool:
        """Whether the group is an attention, and `value` only goes into its scores."""
        attends = self.anchor is not None and self.anchor.op.family == "attention"
        return attends and min(self.operands.get(value) or [0]) > 2

    def accepts(self, node: Node, fusion: Fusion, *, cheap: bool) -> bool:
        value, anchor = node.output, self.anchor
        if len(self.nodes) >= MAX_NODES:
            return False
        if anchor and not all(fusion.loads(anchor, i, node) for i in self.operands.get(value, ())):
            return False
        if node.op.index:
            if max(map(len, self.paths[value])) >= MAX_MOVES:
                return False
            return len(self.paths[value]) * len(node.inputs) <= max(MAX_READS, len(node.inputs))
        sizes = [x.size for x in self.anchor.inputs[:3]] if self.anchor else []
        reread = (
            not dims.proves_at_most(self.results[0].size, value.size) and value.size not in sizes
        )
        return len(self.paths[value]) == 1 and (cheap or not (reread and _is_costly(node)))

    def absorb(self, node: Node) -> None:
        self.nodes.append(node)
        self.note_reads(node, self.paths[node.output])
        for value in node.inputs:
            self.operands.setdefault(value, set()).update(self.operands.get(node.output, ()))


def _is_costly(node: Node) -> bool:
    """Whether a node is not worth computing again for each element that it is broadcast to."""
    return node.op.name not in ("Cast", "Not", "Neg")


def _is_view(node: Node) -> bool:
    """Whether the node is free to repeat in every group that reads it."""
    views = ("Reshape", "Transpose", "Slice", "Expand", "Iota", "Sizes")
    return node.op.name in views or is_widening(node)


def _spread_out(graph: Graph, context: Context) -> set[Node]:
    """The nodes that quickly make a large tensor of far smaller ones, as those of a mask do."""
    found: dict[Value, int] = {}
    for node in graph.nodes:
        if node.op.name in _QUICK and node.output.rank > 1:
            size = context.estimate(node.output.size)
            large = [x for x in node.inputs if SPREAD * context.estimate(x.size) > size]
            steps = bool(node.op.formula) + sum(found.get(x, MOST_STEPS + 1) for x in large)
            if steps <= MOST_STEPS:
                found[node.output] = steps
    return {value.node for value in found if value.node}


def _seed(nodes: Sequence[Node]) -> _GrowingGroup:
    group = _GrowingGroup(list(reversed(nodes)), list(nodes[-1].outputs))
    group.paths[nodes[-1].output] = {()}
    for node in group.nodes:
        if node.op.family:
            group.note_anchor(node)
        else:
            group.note_reads(node, group.paths.get(node.output, {()}))
    return group


def _fuse_elementwise(graph: Graph, context: Context) -> Graph:
    graph, opened = open_groups(graph)
    order = {node: position for position, node in enumerate(graph.nodes)}
    groups = [_seed(nodes) for nodes in opened]
    attends = any(node.op.family == "attention" for node in graph.nodes)
    spread = _spread_out(graph, context) if attends else set()
    homes: dict[Node | None, list[_GrowingGroup]] = {
        n: [group] for group in groups for n in group.nodes
    }

    def start(node: Node) -> None:
        groups.append(_seed([node]))
        homes.setdefault(node, []).append(groups[-1])

    for node in reversed(graph.nodes):
        if node in homes or not context.can_fuse(node):
            continue
        if context.fusion.is_anchor(node):
            start(node)
        elif is_pointwise(node):
            users = graph.users[node.output]
            readers = list(dict.fromkeys(group for user in users for group in homes.get(user, ())))
            mask = node in spread and all(group.masks_with(node.output) for group in readers)
            takers = [group for group in readers if group.accepts(node, context.fusion, cheap=mask)]
            complete = takers == readers and all(user in homes for user in users)
            if complete and (len(takers) == 1 or mask or _is_view(node)):
                homes[node] = takers
            elif exporter := _exporter(node, users, takers, order, context.fusion):
                exporter.results.append(node.output)
                homes[node] = [exporter]
            for group in homes.get(node, ()):
                group.absorb(node)
                context.fired["fuse_elementwise.absorb"] += 1
            if node not in homes and node.op.name != "Reshape":
                start(node)
    return merge(graph, ((sorted(g.nodes, key=order.__getitem__), g.results) for g in groups))


def _exporter(
    node: Node,
    users: Sequence[Node | None],
    takers: Sequence[_GrowingGroup],
    order: dict[Node, int],
    fusion: Fusion,
) -> _GrowingGroup | None:
    """A group that can compute `node` as its input, and also store it for later readers."""
    for group in takers if node.op.formula else ():
        anchor = group.anchor
        if anchor and fusion.stores_input(anchor) and anchor.inputs[0] is node.output:
            last = order[group.nodes[0]]
            if all(user is None or user is anchor or order[user] > last for user in users):
                return group
    return None


FUSE_ELEMENTWISE = Pass(
    "fuse_elementwise", _fuse_elementwise, rewrites=("fuse_elementwise.absorb",)
)
