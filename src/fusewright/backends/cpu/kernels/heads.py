"""The operands of an attention, as its kernels see them."""

from __future__ import annotations

import math

from fusewright.backends.cpu.codegen.vector import Vec
from fusewright.backends.cpu.kernels.elements import finish, trace
from fusewright.backends.cpu.kernels.kernel import Kernel, Span
from fusewright.ir import dims
from fusewright.ir.dims import Size
from fusewright.ir.expr import Index, Number, broadcast_index, flatten, unflatten, walk
from fusewright.ir.graph import Clone, Graph, Value


class Heads:
    """It makes the score nodes part of the kernel: they turn `product` into `logits`."""

    def __init__(self, k: Kernel) -> None:
        self.k, self.attrs, self.lanes = k, k.anchor.attrs, k.target.lanes
        self.q, self.keys, self.values, *extras = k.anchor.inputs
        scores: Graph = self.attrs["scores"]
        self.product, clone = scores.inputs[0], Clone()
        (self.logits,) = clone.inline(scores, [self.product, *extras])
        k.pointwise.update(clone.nodes)
        *batch_shape, self.queries, self.length = self.product.shape
        self.batches = dims.prod(batch_shape)
        self.depth, self.columns = self.q.shape[-1], self.values.shape[-1]

    def head(self, operand: Value, of: Value, batch: Size) -> Index:
        """The batch index into `operand`, whose batch axes broadcast to those of `of`."""
        shape = of.shape[:-2]
        return broadcast_index(unflatten(batch, shape), shape, operand.shape[:-2])

    def hides_keys(self) -> bool:
        """Whether a mask gives some logits minus infinity, whatever their
        product. That can then be found out with a product of 0."""
        scores: Graph = self.attrs["scores"]
        last = scores.inputs[0]
        for node in scores.nodes:
            others = [x for x in node.inputs if x is not last]
            scales = node.op.name in ("Mul", "Div") and node.inputs[0] is last
            plain = node.op.name in ("Add", "Where", "Tanh", "Reshape") or (
                scales and all(0 < (x.scalar or 0) < math.inf for x in others)
            )
            if not plain or len(others) != len(node.inputs) - 1 or any(x.node for x in others):
                return False
            last = node.output
        at = tuple(dims.fresh() for _ in self.logits.shape)
        parts = list(walk(trace(self.k, self.logits, at)))
        infinite = any(isinstance(part, Number) and part.number == -math.inf for part in parts)
        return infinite and self.k.estimate(self.length) >= 4 * self.lanes

    def finish(self, row: Size, span: Span, mixed: Vec) -> None:
        """Store part of a row, which is counted through all the heads."""
        at, shape = unflatten(row, self.attrs["view"][:-1]), self.k.anchor.output.shape
        finish(self.k, flatten([at[i] for i in self.attrs["perm"][:-1]], shape[:-1]), span, mixed)
