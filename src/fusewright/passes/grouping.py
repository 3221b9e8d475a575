"""Deciding which nodes share a kernel.

A group has at most one anchor: a product, a convolution, a pooling, a row op or a reduction. The
elementwise nodes after it are its epilogue. Other elementwise nodes and data movement are folded
into the loads of the group that reads them, or form groups with no anchor.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from fusewright.ir import dims
from fusewright.ir.builder import Builder
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.rebuild import splice
from fusewright.ops.fused import FAMILIES, GROUPS, is_group
from fusewright.ops.packed import is_pointwise_conv
from fusewright.passes.pipeline import Context, Pass

MAX_NODES = 48
LONG_ROW = 512
"""A longer row that is scattered in memory is better transposed by a kernel of its own."""
MAX_MOVES = 12
"""How many movement nodes one index map may compose. Each can add divisions to every load."""
MAX_READS = 8
"""How many different elements of one tensor a group may need for each element of its result."""

Path = tuple[tuple[Node, int], ...]
"""The data movement between a value and the element that a group is computing."""


def is_pointwise(node: Node) -> bool:
    """Whether the node's result can be written as an expression, element by element."""
    return bool(node.op.formula or node.op.index)


def _make_group(b: Builder, nodes: Sequence[Node], results: Sequence[Value]) -> Node:
    """One node for `nodes`, which are in execution order. It reads the same outer values."""
    made = {value for node in nodes for value in node.outputs}
    read = dict.fromkeys(value for node in nodes for value in node.inputs if value not in made)
    outer = [value for value in read if value.scalar is None]
    inner = Builder()
    local = {v: inner.input(f"x{i}", v.dtype, v.shape) for i, v in enumerate(outer)}
    for node in nodes:
        inner.nodes.append(node.with_inputs(local.get(value, value) for value in node.inputs))
        local.update(zip(node.outputs, inner.nodes[-1].outputs, strict=True))
    anchors = [node for node in nodes if node.op.name in FAMILIES]
    b.names = tuple(dict.fromkeys(name for node in (*anchors, *nodes) for name in node.names))
    family = FAMILIES[anchors[0].op.name] if anchors else "elementwise"
    b.ops(GROUPS[family], *outer, body=inner.finish([local[value] for value in results]))
    return b.nodes[-1]


def _merge(graph: Graph, groups: Iterable[tuple[Sequence[Node], Sequence[Value]]]) -> Graph:
    """`graph` with each group of nodes made one, in the place of its last node."""
    by_last = {nodes[-1]: (nodes, results) for nodes, results in groups if len(nodes) > 1}
    current: dict[Value, Value] = {}
    placed = []
    for original in graph.nodes:
        nodes, results = by_last.get(original, ((), original.outputs))
        node = _make_group(Builder(), nodes, results) if nodes else original
        placed.append(node.with_inputs(current.get(value, value) for value in node.inputs))
        for old, new in zip(results, placed[-1].outputs, strict=True):
            current[old], new.name = new, old.name
    return graph.with_nodes(placed, {name: current.get(v, v) for name, v in graph.outputs.items()})


def keeps_rows(node: Node, operand: Value) -> bool:
    """Whether `node` makes one element from each of `operand`'s, in the same row and column."""
    if node.op.name == "Reshape":
        return node.output.shape[-1:] == operand.shape[-1:]
    return bool(node.op.formula) and operand.shape == node.output.shape


def _epilogue(graph: Graph, anchor: Node, order: dict[Node, int], free: set[Node]) -> list[Node]:
    """The longest run of nodes from `anchor` on, of which only the last result is used outside."""
    nodes, inside, length = [anchor], {anchor.output}, 1
    waiting = [order.get(user, len(order)) for user in graph.users[anchor.output]]  # type: ignore[arg-type]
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
        # Bytes are better stored as they are, and widened by whoever reads them.
        widened = _is_widening(node) and None not in graph.users[node.output]
        if not waiting and node.op.formula and not widened:
            length = len(nodes)
        for user in graph.users[node.output]:
            heapq.heappush(waiting, order[user] if user else len(order))
    return nodes[:length]


def _epilogues(graph: Graph, context: Context) -> list[list[Node]]:
    order = {node: position for position, node in enumerate(graph.nodes)}
    free = {node for node in graph.nodes if is_pointwise(node) and context.can_fuse(node)}
    groups = []
    for node in reversed(graph.nodes):
        if node.op.name in FAMILIES and context.can_fuse(node):
            groups.append(_epilogue(graph, node, order, free))
            free.difference_update(groups[-1])
    return groups


def _fuse_epilogues(graph: Graph, context: Context) -> Graph:
    groups = _epilogues(graph, context)
    context.fired["fuse_epilogues.epilogue"] += sum(len(nodes) > 1 for nodes in groups)
    return _merge(graph, ((nodes, nodes[-1].outputs) for nodes in groups))


@dataclass(eq=False)
class _Group:
    """A group that is growing towards its inputs."""

    nodes: list[Node]
    results: list[Value]
    anchor: Node | None = None
    paths: dict[Value, set[Path]] = field(default_factory=dict)
    limits: dict[Value, set[Callable[[Node], bool]]] = field(default_factory=dict)
    """For values that the anchor reads many times: which nodes are cheap enough to repeat."""

    def note_reads(self, node: Node, paths: set[Path]) -> None:
        for position, value in enumerate(node.inputs):
            moved = {(*path, (node, position)) for path in paths} if node.op.index else paths
            self.paths.setdefault(value, set()).update(moved)

    def note_anchor(self, node: Node) -> None:
        self.anchor, family = node, FAMILIES[node.op.name]
        for position, value in enumerate(node.inputs):
            self.paths.setdefault(value, set()).add(((node, position),))
            if position == 0 and (family == "matmul" or is_pointwise_conv(node)):
                self.limit(value, _is_row_view_or_scaling)
            elif position == 0 and (family == "pool" or node.op.name == "depthwise_conv"):
                self.limit(value, _is_widening)
            elif family in ("matmul", "conv", "pool"):
                self.limit(value, lambda node: False)
            elif family in ("norm", "softmax") and not dims.proves_at_most(
                value.shape[-1], LONG_ROW
            ):
                self.limit(value, _keeps_last_axis)

    def limit(self, value: Value, *tests: Callable[[Node], bool]) -> None:
        self.limits.setdefault(value, set()).update(tests)

    def accepts(self, node: Node) -> bool:
        value = node.output
        if len(self.nodes) >= MAX_NODES or not all(ok(node) for ok in self.limits.get(value, ())):
            return False
        if node.op.index:
            if max(map(len, self.paths[value])) >= MAX_MOVES:
                return False
            return len(self.paths[value]) * len(node.inputs) <= max(MAX_READS, len(node.inputs))
        sizes = [x.size for x in self.anchor.inputs[:3]] if self.anchor else []
        reread = (
            not dims.proves_at_most(self.results[0].size, value.size) and value.size not in sizes
        )
        return len(self.paths[value]) == 1 and not (reread and _is_costly(node))

    def absorb(self, node: Node) -> None:
        self.nodes.append(node)
        self.note_reads(node, self.paths[node.output])
        for value in node.inputs:
            self.limit(value, *self.limits.get(node.output, ()))


def _keeps_last_axis(node: Node) -> bool:
    return node.op.name != "Transpose" or _is_row_view(node)


def _is_widening(node: Node) -> bool:
    """Whether the node is part of turning bytes into the numbers that they stand for."""
    if node.op.name == "Sub":
        return node.output.dtype.kind == "i" and node.inputs[1].size == 1
    narrow = node.op.name in ("Cast", "DequantizeLinear") and node.inputs[0].dtype.itemsize == 1
    return narrow and node.inputs[0].data is None


def _is_row_view_or_scaling(node: Node) -> bool:
    """The second is squeeze-and-excite: a computed gate for each image and channel."""
    if node.op.name != "Mul" or node.output.rank < 3:
        return _is_row_view(node)
    return any(
        x.data is None and x.size == x.shape[0] * x.shape[-1] for x in node.inputs if x.rank > 2
    )


def _is_costly(node: Node) -> bool:
    """Whether a node is not worth computing again for each element that it is broadcast to."""
    return node.op.name not in ("Cast", "Not", "Neg")


def _is_row_view(node: Node) -> bool:
    """Whether each row of the result is a contiguous run within one row of the input."""
    match node.op.name:
        case "Transpose":
            return bool(node.attrs["perm"][-1] == node.output.rank - 1)
        case "Slice":
            return bool(node.attrs["steps"][-1] == 1)
        case "Reshape":
            old, new = node.inputs[0].shape[-1:], node.output.shape[-1:]
            static = dims.is_static(old + new) and 0 not in new
            return old == new or bool(old and new and static and old[0] % new[0] == 0)
    return False


def _is_view(node: Node) -> bool:
    """Whether the node is free to repeat in every group that reads it."""
    return node.op.name in (
        "Reshape",
        "Transpose",
        "Slice",
        "Expand",
        "Iota",
        "Sizes",
    ) or _is_widening(node)


def _open_groups(graph: Graph) -> tuple[Graph, list[list[Node]]]:
    """`graph` with its groups taken apart again, and the nodes of each."""
    b = Builder()
    current: dict[Value, Value] = {}
    opened = []
    for node in graph.nodes:
        inputs = [current.get(value, value) for value in node.inputs]
        start = len(b.nodes)
        if is_group(node) and len(node.outputs) == 1:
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


def _seed(nodes: Sequence[Node]) -> _Group:
    group = _Group(list(reversed(nodes)), list(nodes[-1].outputs))
    group.paths[nodes[-1].output] = {()}
    for node in group.nodes:
        if node.op.name in FAMILIES:
            group.note_anchor(node)
        else:
            group.note_reads(node, group.paths.get(node.output, {()}))
    return group


def _fuse_elementwise(graph: Graph, context: Context) -> Graph:
    graph, opened = _open_groups(graph)
    order = {node: position for position, node in enumerate(graph.nodes)}
    groups = [_seed(nodes) for nodes in opened]
    homes: dict[Node | None, list[_Group]] = {n: [group] for group in groups for n in group.nodes}

    def start(node: Node) -> None:
        groups.append(_seed([node]))
        homes.setdefault(node, []).append(groups[-1])

    for node in reversed(graph.nodes):
        if node in homes or not context.can_fuse(node):
            continue
        if node.op.name in FAMILIES:
            start(node)
        elif is_pointwise(node):
            users = graph.users[node.output]
            readers = list(dict.fromkeys(group for user in users for group in homes.get(user, ())))
            takers = [group for group in readers if group.accepts(node)]
            complete = takers == readers and all(user in homes for user in users)
            if complete and (len(takers) == 1 or _is_view(node)):
                homes[node] = takers
            elif exporter := _exporter(node, users, takers, order):
                exporter.results.append(node.output)
                homes[node] = [exporter]
            for group in homes.get(node, ()):
                group.absorb(node)
                context.fired["fuse_elementwise.absorb"] += 1
            if node not in homes and node.op.name != "Reshape":
                start(node)
    return _merge(graph, ((sorted(g.nodes, key=order.__getitem__), g.results) for g in groups))


def _exporter(
    node: Node, users: Sequence[Node | None], takers: Sequence[_Group], order: dict[Node, int]
) -> _Group | None:
    """A normalization that can compute its own input and also store it for later readers."""
    for group in takers if node.op.formula else ():
        anchor = group.anchor
        if anchor and FAMILIES[anchor.op.name] == "norm" and anchor.inputs[0] is node.output:
            last = order[group.nodes[0]]
            if all(user is None or user is anchor or order[user] > last for user in users):
                return group
    return None


FUSE_EPILOGUES = Pass("fuse_epilogues", _fuse_epilogues, "Reshape", ("fuse_epilogues.epilogue",))
FUSE_ELEMENTWISE = Pass(
    "fuse_elementwise",
    _fuse_elementwise,
    "Expand Iota Reshape Sizes Slice Transpose",
    ("fuse_elementwise.absorb",),
)
