"""The policy by which a back end tells the grouping passes what it can fuse.

An anchor is the node that a kernel is built around. Nodes before it may be computed as it loads
its operands, and nodes after it as it stores its result.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from fusewright.ir import dims
from fusewright.ir.graph import Node
from fusewright.ir.op import DType

LONG_ROW = 512
"""A longer row that is scattered in memory is better transposed by a kernel of its own."""

Loads: TypeAlias = Callable[[Node, int, Node], bool]
"""Whether an anchor can compute a node as part of loading its operand at a position."""


def loads_anything(anchor: Node, position: int, node: Node) -> bool:
    return True


def loads_nothing(anchor: Node, position: int, node: Node) -> bool:
    return False


def loads_left_rows(anchor: Node, position: int, node: Node) -> bool:
    """The `Loads` of a matrix product: views of its left operand's rows, and channel gates.

    A product reads each row many times, so other nodes would be computed again and again. A
    squeeze-and-excite gate, one number for each image and channel, is cheap enough for that.
    """
    if position == 0 and node.op.name == "Mul" and node.output.rank > 2:
        gates = (x for x in node.inputs if x.rank > 2 and x.data is None)
        return any(x.size == x.shape[0] * x.shape[-1] for x in gates)
    return position == 0 and _is_row_view(node)


def loads_bytes(anchor: Node, position: int, node: Node) -> bool:
    """The `Loads` of a sliding window. It rereads each pixel, so only widening bytes pays off."""
    return position == 0 and is_widening(node)


def loads_whole_rows(anchor: Node, position: int, node: Node) -> bool:
    """The `Loads` of a softmax or norm: anything but a transpose that scatters long rows."""
    short = dims.bounds(anchor.inputs[position].shape[-1])[1] <= LONG_ROW
    return short or node.op.name != "Transpose" or _is_row_view(node)


_BY_FAMILY: dict[str | None, Loads] = {
    "matmul": loads_left_rows,
    "conv": loads_nothing,
    "pool": loads_bytes,
    "norm": loads_whole_rows,
    "softmax": loads_whole_rows,
}


class Fusion:
    """The choices that suit most hardware. A back end overrides those that do not suit it."""

    def admits(self, node: Node) -> bool:
        """Whether `node` may be part of a group at all."""
        return True

    def fuses_attention(self, dtype: DType) -> bool:
        return dtype.name == "float32"

    def is_anchor(self, node: Node) -> bool:
        """Whether `node` can take in the nodes around it."""
        return node.op.family is not None

    def finishes(self, anchor: Node) -> bool:
        """Whether `anchor` can apply elementwise nodes to its result as it stores it."""
        return anchor.op.name != "write_cache"

    def loads(self, anchor: Node, position: int, node: Node) -> bool:
        """Whether `anchor` can compute `node` as it loads its operand at `position`."""
        return _BY_FAMILY.get(anchor.op.family, loads_anything)(anchor, position, node)

    def stores_input(self, anchor: Node) -> bool:
        """Whether `anchor` can compute its first operand and also store it for other readers."""
        return anchor.op.family == "norm"


def is_widening(node: Node) -> bool:
    """Whether the node is part of turning bytes into the numbers that they stand for."""
    if node.op.name == "Sub":
        return node.output.dtype.kind == "i" and node.inputs[1].size == 1
    narrow = node.op.name in ("Cast", "DequantizeLinear") and node.inputs[0].dtype.itemsize == 1
    return narrow and node.inputs[0].data is None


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
