"""Choosing the float32 products that use Winograd's inner product, where adders would be idle."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fusewright.backends.common.precision import is_exact_in
from fusewright.backends.cpu.codegen.vector import F32, HALVES
from fusewright.backends.cpu.kernels.pair_tile import PairTile
from fusewright.backends.cpu.kernels.tile import Tile
from fusewright.backends.cpu.ops import packed, pairs
from fusewright.backends.cpu.passes.padding import share_multiplied
from fusewright.backends.cpu.targets import Target
from fusewright.ir import dims
from fusewright.ir.builder import Builder
from fusewright.ir.graph import Graph, Node, Value
from fusewright.passes.patterns import constant, op
from fusewright.passes.pipeline import Context
from fusewright.passes.rewrite import Rule, require, rule

FEWEST_ROWS = 32
MOST_BYTES = 1 << 30
"""Of a model's weights. Balancing holds another copy of them while it compiles."""
PAIRED_TERM, PLAIN_TERM, OVERHEAD = 0.8, 1.2, 13
"""In plain multiply-adds: a term in a whole block, one after the last block, and both staging an
element and completing a result."""


def may_pair(target: Target, graph: Graph, context: Context) -> bool:
    weights = (x.data.nbytes for x in graph.constants if x.data is not None)
    return target.adders and context.precision == "fp32" and sum(weights) <= MOST_BYTES


def _pays(target: Target, terms: int, columns: int) -> bool:
    rest = terms % pairs.BLOCK
    each = PAIRED_TERM * (terms - rest) + PLAIN_TERM * rest + OVERHEAD
    paired = each * dims.round_up(columns, PairTile.best(columns).width) + OVERHEAD * terms
    return paired < terms * dims.round_up(columns, Tile.best(target, F32, columns).width)


def pair_rules(target: Target, magnifier: Callable[[Node], Node | None]) -> list[Rule]:
    """`magnifier` gives a node that cannot bear noise in a layer's result, if any."""

    def require_fit(context: Context, root: Node, w: Value, terms: int, columns: int) -> None:
        rows = context.estimate(dims.prod(root.output.shape[:-1]))
        require(rows >= FEWEST_ROWS and _pays(target, terms, columns), "plain products are cheaper")
        assert w.data is not None
        require(np.isfinite(w.data).all(), "a weight is not finite")
        narrow = any(is_exact_in(w.data, dtype) for dtype in HALVES)
        require(not narrow, "its weights fit 16 bits, and widening them keeps the adders busy")
        if reader := magnifier(root):
            require(False, f"its rounding noise would reach {reader.label}")

    def operands(b: Builder, matrix: Value) -> list[Value]:
        """The inputs after the first, for a product with `matrix`, whose leading axes are 1."""
        *batch, terms, columns = dims.static(matrix.shape)
        assert matrix.data is not None
        found = pairs.balanced(matrix.data.reshape(terms, columns))
        require(found.is_dense(), "its weights are sparse")
        weights = found.weights.reshape(*batch, terms, columns)
        width = PairTile.best(columns).width
        panels, table = (
            packed.pack(b, b.constant(x), width) for x in (weights, found.column_table())
        )
        return [panels, b.constant(found.terms), table]

    @rule(op("MatMul", "a", constant("w")))
    def paired_matmul(b: Builder, context: Context, root: Node, a: Value, w: Value) -> Value | None:
        if w.dtype != F32 or dims.prod(w.shape[:-2]) != 1:
            return None
        terms, columns = dims.static(w.shape[-2:])
        require_fit(context, root, w, terms, columns)
        return b.packed_matmul(a, *operands(b, w), columns=columns, paired=True)

    @rule(op("conv_nhwc", "x", constant("w")))
    def paired_conv(b: Builder, context: Context, root: Node, x: Value, w: Value) -> Value | None:
        if w.dtype != F32 or root.attrs["group"] != 1 or w.shape[1] in range(pairs.RUN):
            return None
        filters, terms = dims.static([w.shape[0], dims.prod(w.shape[1:])])
        require(share_multiplied(context, root) == 1, "skipping its padding saves more")
        require_fit(context, root, w, terms, filters)
        others = operands(b, packed.filter_matrices(b, w, 1))
        return b.packed_conv(x, *others, filters=w.shape, paired=True, **root.attrs)

    return [paired_matmul, paired_conv]
