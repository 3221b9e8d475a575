"""Choosing the float32 products that a matrix unit computes from bfloat16 parts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from fusewright.backends.cpu.codegen.vector import F32
from fusewright.backends.cpu.passes import packing
from fusewright.backends.cpu.passes.winograd import beats_winograd
from fusewright.backends.cpu.targets import Target
from fusewright.ir import dims
from fusewright.ir.builder import Builder
from fusewright.ir.dims import Size
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ops.batch_norm import MOMENTS
from fusewright.passes.patterns import constant, op
from fusewright.passes.pipeline import Context, Pass
from fusewright.passes.rewrite import require, rewrite_pass, rule
from fusewright.passes.sensitivity import magnifiers

FEWEST_TERMS, FEWEST_COLUMNS, FEWEST_ROWS = 128, 32, 16
"""Smaller layers gain little, and the networks that are made of them are the least forgiving."""
SPEED_UP = 2.5
"""Over vectors, with the cutting."""
WEIGHT_RANGE = 2.0**-64, 2.0**127
"""Of the largest weight, such that no high part is infinite and no low part that counts is 0."""


def _rules(target: Target, magnifier: Callable[[Node], Node | None]) -> Pass:
    def require_fit(context: Context, root: Node, w: Value, terms: Size, columns: Size) -> None:
        rows = context.estimate(dims.prod(root.output.shape[:-1]))
        large = dims.proves_at_most(FEWEST_TERMS, terms) and dims.proves_at_most(
            FEWEST_COLUMNS, columns
        )
        require(large and rows >= FEWEST_ROWS, "vectors are cheaper here")
        largest = abs(w.data).max() if w.data is not None and w.data.size else 0
        require(WEIGHT_RANGE[0] < largest < WEIGHT_RANGE[1], "its weights are of extreme size")
        require_calm(root)

    def require_calm(root: Node) -> None:
        if reader := magnifier(root):
            require(False, f"its rounding noise would reach {reader.label}")

    @rule(op("MatMul", "a", constant("w")))
    def matmul(b: Builder, context: Context, root: Node, a: Value, w: Value) -> Value | None:
        if w.dtype != F32:
            return None
        require_fit(context, root, w, *w.shape[-2:])
        return packing.packed_matmul(b, target, a, w, context.estimate(w.shape[-1]), split=True)

    @rule(op("conv_nhwc", "x", constant("w")))
    def convolution(b: Builder, context: Context, root: Node, x: Value, w: Value) -> Value | None:
        if w.dtype != F32:
            return None
        require_fit(context, root, w, dims.prod(w.shape[1:]), w.shape[0] // root.attrs["group"])
        require(beats_winograd(target, context, root, SPEED_UP), "Winograd is cheaper here")
        return packing.packed_conv(b, target, x, w, root.attrs, split=True)

    @rule(op("attention", "q", "k", "v", ...))
    def attention(b: Builder, context: Context, root: Node, q: Value, v: Value) -> Value:
        smallest = min(map(context.estimate, (*q.shape[-2:], *v.shape[-2:])))
        require(smallest >= FEWEST_COLUMNS, "vectors are cheaper here")
        require_calm(root)
        return b.split_attention(*root.inputs, **root.attrs)

    return rewrite_pass("split_products", [matmul, convolution, attention])


@cache
def split_products(target: Target) -> Pass:
    if not target.tiles:
        return Pass("split_products", lambda graph, context: graph)

    def run(graph: Graph, context: Context) -> Graph:
        """In bfloat16 one product serves, and training gathers statistics in its own kernels."""
        if context.precision == "bf16" or any(node.op is MOMENTS for node in graph.nodes):
            return graph
        return _rules(target, magnifiers(graph, keeps_zeros=True)).run(graph, context)

    return replace(_rules(target, lambda layer: None), run=run)
