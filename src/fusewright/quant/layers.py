"""The layers that can be quantized: convolutions and matrix products with constant weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fusewright.engine.models import load
from fusewright.ir import dims
from fusewright.ir.builder import Builder
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.op import Array
from fusewright.ir.rebuild import copy_node, inline, rebuild
from fusewright.ops.fused import PRODUCTS, is_group
from fusewright.passes.folding import FOLD_CONSTANTS
from fusewright.passes.pipeline import Context, Pass, run_passes
from fusewright.train.weights import Names

QUANTIZED = "it is quantized already"
DEQUANTIZING = ("DequantizeLinear", "dequantize_blocks")


@dataclass(frozen=True, eq=False)
class Layer:
    node: Node
    biased: Node | None
    """The node that adds a constant bias: a Conv itself, or the Add after a MatMul."""

    @property
    def x(self) -> Value:
        return self.node.inputs[0]

    @property
    def w(self) -> Value:
        return self.node.inputs[1]

    @property
    def bias(self) -> Value | None:
        if self.biased is None:
            return None
        return next(v for v in reversed(self.biased.inputs) if v.data is not None)

    @property
    def is_conv(self) -> bool:
        return self.node.op.name == "Conv"

    @property
    def x_axis(self) -> int:
        """Where the activation has its channels."""
        return 1 if self.is_conv else self.x.rank - 1

    @property
    def w_axis(self) -> int:
        """Where the weights have their output channels."""
        return 0 if self.is_conv else 1

    @property
    def filters(self) -> Array:
        """A view of the weights as [group, output channel, input channel, tap]."""
        assert self.w.data is not None
        data, group = self.w.data.swapaxes(0, self.w_axis), self.node.attrs.get("group", 1)
        return data.reshape(group, len(data) // group, data.shape[1], math.prod(data.shape[2:]))

    def as_weights(self, filters: Array) -> Array:
        """The inverse of `filters`."""
        return filters.reshape(dims.static(self.w.shape)) if self.is_conv else filters[0, ..., 0].T


def obstacle(node: Node) -> str | None:
    """Why one of the `PRODUCTS` cannot be quantized, or None if it can."""
    x, w = node.inputs[:2]
    if node.op.name == "ConvTranspose":
        return "a transposed convolution has no integer kernel"
    if (w.node and w.node.op.name in DEQUANTIZING) or w.dtype.kind in "iu":
        return QUANTIZED
    if w.data is None or x.data is not None:
        return "its second operand is not constant"
    if w.dtype != np.float32:
        return f"it computes in {w.dtype}"
    if not w.data.size or (node.op.name == "MatMul" and w.rank != 2):
        return "its weights are empty, or a stack of matrices"
    return None if np.isfinite(w.data).all() else "its weights are not all finite"


def find_layers(graph: Graph) -> list[Layer]:
    products = (node for node in graph.nodes if node.op.name in PRODUCTS)
    return [Layer(node, _biased(graph, node)) for node in products if not obstacle(node)]


def _biased(graph: Graph, node: Node) -> Node | None:
    if node.op.name == "Conv":
        return node if node.inputs[2:] and node.inputs[2].data is not None else None
    user, *others = graph.users[node.output]
    if others or user is None or user.op.name != "Add":
        return None
    columns = node.output.shape[-1:]
    return user if any(v.data is not None and v.shape == columns for v in user.inputs) else None


def readers(layers: Iterable[Layer]) -> dict[Value, list[Layer]]:
    """The layers that read each activation."""
    found: dict[Value, list[Layer]] = {}
    for layer in layers:
        found.setdefault(layer.x, []).append(layer)
    return found


def layer_name(node: Node) -> str:
    return node.names[0] if node.names else node.output.name


def with_operands(graph: Graph, change: Callable[[Builder, Layer], Iterable[Value]]) -> Graph:
    """`graph` with each layer reading what `change` makes of its activation and its weights."""
    results = {layer.node.output for layer in find_layers(graph)}

    def visit(b: Builder, node: Node) -> Sequence[Value]:
        if node.output in results:
            node = replace(node, inputs=(*change(b, Layer(node, None)), *node.inputs[2:]))
        return copy_node(b, node)

    return rebuild(graph, visit)


def prepare(model: Any, passes: Sequence[Pass] = (FOLD_CONSTANTS,)) -> Graph:
    """`model` in core ops, after `passes`, with names of their own for all that layers touch."""
    graph = inline(load(model), lambda node: is_group(node) or node.op.family)
    weight_names = {
        name: node.inputs[1].name
        for node in graph.nodes
        if node.op.name in PRODUCTS
        for name in node.names
    }
    graph = run_passes(graph, passes, Context())
    claim = Names(value.name for value in graph.inputs).claim
    renamed: dict[Value, Value] = {}

    def visit(b: Builder, node: Node) -> Sequence[Value]:
        if node.op.name in PRODUCTS and node.inputs[1].data is not None:
            x, w, *bias = node.inputs
            if w not in renamed:
                before = (weight_names.get(name) for name in node.names)
                name = w.name or next(filter(None, before), f"{node.op.name}.weight")
                renamed[w] = replace(w, name=claim(name))
            node = replace(node, inputs=(x, renamed[w], *bias))
        results = copy_node(b, node)
        for old, new in zip(node.outputs, results, strict=True):
            new.name = claim(old.name or f"{node.op.name}.output")
        return results

    return rebuild(graph, visit)
