"""Which branches and loops can be part of a region, and the form that their bodies then take."""

from __future__ import annotations

from collections.abc import Callable

from fusewright.ir.builder import Builder
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ops.control import is_control


def fits_in_region(node: Node, is_native: Callable[[Node], bool], *, nested: bool = False) -> bool:
    """Whether `node` is all kernels, on tensors whose shapes are known before it starts.

    An outermost Loop may leave open how many rows it stacks. It then ends its region.
    """
    if not is_control(node):
        return is_native(node)
    values = [*node.inputs, *node.outputs, *(v for g in node.bodies for v in g.outputs.values())]
    if not all(value.ranked and _can_copy(value, is_native) for value in values):
        return False
    states, is_loop = node.attrs.get("states", 0), node.op.name == "Loop"
    counts = {value.shape[0] for value in node.outputs[states:]} if is_loop and not nested else ()
    if any(atom.dim not in counts for atom in node.defines):
        return False
    rows = range(states, states + node.attrs.get("sequences", 0))
    operands = node.inputs[node.op.name == "If" :]
    types = [(value.dtype, value.shape[i in rows :]) for i, value in enumerate(operands)]
    if is_loop and [(d.name, shape) for d, shape in types[:2]] != [("int64", ()), ("bool", ())]:
        return False
    return all(
        [(value.dtype, value.shape) for value in body.inputs] == types
        and _gives_what_is_declared(node, body)
        and all(fits_in_region(inner, is_native, nested=True) for inner in body.nodes)
        for body in node.bodies
    )


def _can_copy(value: Value, is_native: Callable[[Node], bool]) -> bool:
    b = Builder()
    b.Reshape(b.input("", value.dtype, ()), shape=())
    return is_native(b.nodes[0])


def _carried(node: Node, body: Graph) -> tuple[Value, ...]:
    """The inputs of `body` that its first outputs become in the next round."""
    is_loop = node.op.name == "Loop"
    return body.inputs[is_loop:][: is_loop + node.attrs.get("states", 0)]


def _gives_what_is_declared(node: Node, body: Graph) -> bool:
    """The axes of a state need not be provably the same: that is checked for each input shape."""
    results, carried = list(body.outputs.values()), _carried(node, body)
    for old, new in zip(carried, results, strict=False):
        apart = (
            p != q and type(p) is type(q) is int for p, q in zip(old.shape, new.shape, strict=False)
        )
        if (old.dtype, old.rank) != (new.dtype, new.rank) or any(apart):
            return False
    outer = node.outputs[node.attrs.get("states", 0) :]
    declared = [(value.dtype, value.shape[node.op.name != "If" :]) for value in outer]
    return declared == [(value.dtype, value.shape) for value in results[len(carried) :]]


def with_own_results(node: Node, body: Graph) -> Graph:
    """`body` with a copy for each result that it does not make, or gives twice.

    Each result can then be written where it belongs. A state that stays as it is needs none.
    """
    b, outputs, carried = Builder(), dict[str, Value](), _carried(node, body)
    b.names = node.names
    for position, (name, value) in enumerate(body.outputs.items()):
        own = value.node and value not in outputs.values()
        stays = value in carried[position : position + 1]
        outputs[name] = value if own or stays else b.Reshape(value, shape=value.shape)
    return body.with_nodes([*body.nodes, *b.nodes], outputs)
