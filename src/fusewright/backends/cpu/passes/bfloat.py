"""bfloat16: models that are written in it, and layers whose operands `precision` rounds to it."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.backends.common.precision import is_exact_in
from fusewright.backends.cpu.codegen.vector import BF16, F32
from fusewright.backends.cpu.kernels import KERNELS
from fusewright.backends.cpu.kernels.micro import micro_kernel
from fusewright.backends.cpu.targets import Target
from fusewright.ir import dims
from fusewright.ir.builder import Builder
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.rebuild import copy_node, rebuild
from fusewright.ops import compose
from fusewright.passes.pipeline import Context, Pass

FEWEST_TERMS = 32
"""Of a product, or of one tap of a convolution. Fewer gain little, and may be angles or pixels."""
FEWEST_ROWS = 8
"""A layer of fewer waits for its weights, and the error of one row may scale a whole image."""


def _widen_layers(graph: Graph, context: Context) -> Graph:
    """Only elementwise ops and movement stay in bfloat16. The casts fuse into their neighbours."""

    def is_narrow(node: Node) -> bool:
        return node.op.name in KERNELS and node.op.portable and node.output.dtype == BF16

    def visit(b: Builder, node: Node) -> Sequence[Value]:
        if not is_narrow(node):
            return copy_node(b, node)
        wide = (compose.widen(b, x) if x.dtype == BF16 else x for x in node.inputs)
        return [compose.cast(b, b.op(node.op, *wide, **node.attrs), BF16)]

    return rebuild(graph, visit, fold=True) if any(map(is_narrow, graph.nodes)) else graph


WIDEN_LAYERS = Pass("lower", _widen_layers)


def _multiplies_pairs(target: Target, w: Value, axis: int) -> bool:
    deep = dims.proves_at_most(FEWEST_TERMS, w.shape[axis])
    return deep and w.dtype == F32 and micro_kernel(target, BF16) is not None


def speed_up(target: Target, context: Context, filters: Value) -> float:
    """What a direct convolution gains from the precision."""
    gains = context.precision == "bf16" and _multiplies_pairs(target, filters, 1)
    return 1 if not gains else 6 if target.tiles else 2


def operands(
    b: Builder, target: Target, context: Context, x: Value, w: Value, summed_axis: int
) -> list[Value]:
    """A layer's operands, in bfloat16 if that is faster, and either allowed or no loss."""

    def source(value: Value) -> Value:
        before = value.node.inputs[0] if value.node and value.node.op.name == "Cast" else value
        return before if before.dtype == BF16 else value

    def is_exact(value: Value) -> bool:
        return source(value).dtype == BF16 if value.data is None else is_exact_in(value.data, BF16)

    if not _multiplies_pairs(target, w, summed_axis):
        return [x, w]
    rounds = (
        context.precision == "bf16" and context.estimate(dims.prod(x.shape[:-1])) >= FEWEST_ROWS
    )
    if not rounds and not (is_exact(x) and is_exact(w)):
        return [x, w]
    return [compose.cast(b, source(value), BF16) for value in (x, w)]
