"""The gpu back end's passes, and the lowering that puts ops in the form of its kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fusewright.backends.common.conv_transpose import by_phases
from fusewright.backends.common.integers import as_bytes, narrowed, with_sign
from fusewright.backends.common.layout import CHANNELS_LAST, come_to_rest, windowed
from fusewright.backends.common.ops import depthwise_conv, is_depthwise
from fusewright.backends.common.quantized import DEQUANTIZE_WEIGHTS, INTEGER
from fusewright.backends.common.resunit import resunit
from fusewright.backends.gpu.codegen.tensor import I8, I32
from fusewright.backends.gpu.support import SUPPORT
from fusewright.ir import dims
from fusewright.ir.builder import Builder
from fusewright.ir.graph import Node, Value
from fusewright.ops import compose
from fusewright.ops.blockwise import DEQUANTIZE_BLOCKS
from fusewright.passes.folding import COMMON_SUBEXPRESSIONS
from fusewright.passes.patterns import Leaf, constant, op
from fusewright.passes.pipeline import Pass, in_turn
from fusewright.passes.rewrite import producer, rewrite_pass, rule
from fusewright.passes.simplify import MERGE_MOVEMENT, merge_transposes
from fusewright.passes.standard import CLEAN_UP, GROUPING, UNGROUP

ROW_MULTIPLE = 16
"""Rows of weights are filled up to this, which aligns them in any dtype."""


def _filled_up(b: Builder, x: Value, axis: int, multiple: int) -> Value:
    if not isinstance(length := x.shape[axis], int):
        return x
    none = [0] * x.rank
    return compose.pad(b, x, none, compose.replaced(none, axis % x.rank, -length % multiple))


def _matmul(b: Builder, a: Value, w: Value) -> Value:
    return b.matmul_by_rows(a, _filled_up(b, compose.move_axis(b, w, -1, -2), -1, ROW_MULTIPLE))


def _conv(b: Builder, x: Value, w: Value, attrs: Mapping[str, Any], *fill: Value) -> Value:
    """An image that is transposed anyway gets zero channels on the way, so that loads are wide."""
    if (
        attrs["group"] == 1
        and x.node
        and x.node.op.name == "Transpose"
        and x.shape[-1] == w.shape[1]
    ):
        multiple = max(8, 16 // x.dtype.itemsize)
        x, w = _filled_up(b, x, -1, multiple), _filled_up(b, w, 1, multiple)
    rows = compose.reshape(b, compose.move_axis(b, w, 1, -1), (w.shape[0], dims.prod(w.shape[1:])))
    return b.conv_by_rows(x, _filled_up(b, rows, 1, ROW_MULTIPLE), *fill, filters=w.shape, **attrs)


@rule(op("MatMul", "a", constant("w")))
def float_matmul(b: Builder, root: Node, a: Value, w: Value) -> Value | None:
    return _matmul(b, a, w) if SUPPORT.is_native(root) else None


@rule(op("MatMul", "a", Leaf("w", lambda w: w.node and w.node.op is DEQUANTIZE_BLOCKS)))
def keep_blocks(b: Builder, root: Node, a: Value, w: Value) -> Value | None:
    weights = producer(w)
    kept = SUPPORT.is_native(root) and w.size != 0
    return b.matmul_by_blocks(a, *weights.inputs, **weights.attrs) if kept else None


@rule(op("conv_nhwc", "x", "w"))
def float_conv(b: Builder, root: Node, x: Value, w: Value) -> Value | None:
    depthwise = is_depthwise(w.shape, root.attrs["group"]) and dims.is_static(w.shape)
    if depthwise and x.dtype.name.startswith(("float", "bfloat", "int32", "int64")):
        return depthwise_conv(b, x, w, root.attrs)
    return _conv(b, x, w, root.attrs) if SUPPORT.is_native(root) else None


def _signed(b: Builder, value: Value, summed: Sequence[int]) -> tuple[Value, Value] | None:
    """An int32 tensor as int8 less an int32 zero point, which does not vary along `summed`."""
    if value.data is not None and value.data.size:
        if fitting := narrowed(b, value, I8):
            return fitting, b.constant(0, I32)
        zero = b.Sub(-128, b.ReduceMin(value, axes=summed))
        moved = narrowed(b, b.Add(value, zero), I8)
        return (moved, zero) if moved else None
    found = as_bytes(b, value)
    if not found or any(
        found.zero.rank >= value.rank - a and found.zero.shape[a - value.rank] != 1 for a in summed
    ):
        return None
    return with_sign(b, found.x, I8), b.Cast(with_sign(b, found.zero, I8), to=I32)


def _less(b: Builder, total: Value, zero: Value, sums: Value) -> Value:
    return total if zero.scalar == 0 else b.Sub(total, b.Mul(zero, sums))


@rule(op("MatMul", "a", "w"))
def byte_matmul(b: Builder, a: Value, w: Value) -> Value | None:
    """With a = x - p and w = y - q, a w is x y - q sum(x) - p sum(w). All of it is exact."""
    left, right = (
        _signed(b, v, [v.rank - n]) if v.dtype == I32 else None for v, n in ((a, 1), (w, 2))
    )
    if not left or not right:
        return None
    (x, p), (y, q) = left, right
    total = _less(b, _matmul(b, x, y), q, b.ReduceSum(b.Cast(x, to=I32), axes=[x.rank - 1]))
    return _less(b, total, p, b.ReduceSum(w, axes=[w.rank - 2]))


@rule(op("conv_nhwc", "x", "w"))
def byte_conv(b: Builder, root: Node, x: Value, w: Value) -> Value | None:
    """As `byte_matmul`. The padding holds the zero point, and filters of ones sum the windows."""
    if x.dtype != I32 or not dims.is_static(w.shape) or w.size == 0:
        return None
    left, right = _signed(b, x, range(x.rank)), _signed(b, w, range(1, w.rank))
    if not left or not right:
        return None
    (x, p), (y, q), group = left, right, root.attrs["group"]
    p = compose.reshape(b, p, ())
    fill = [] if p.scalar == 0 else [b.Cast(p, to=I8)]
    total = _conv(b, x, y, root.attrs, *fill)
    if q.scalar != 0:
        windows = _conv(b, x, compose.full(b, (group, *w.shape[1:]), 1, I8), root.attrs, *fill)
        each = compose.replaced([1] * x.rank, x.rank - 1, w.shape[0] // group)
        total = _less(b, total, compose.reshape(b, q, [q.size]), compose.repeat(b, windows, each))
    return _less(b, total, p, compose.reduce(b, "ReduceSum", w, range(1, w.rank), keep=False))


_RULES = [
    by_phases,
    windowed,
    come_to_rest,
    merge_transposes,
    float_matmul,
    float_conv,
    byte_matmul,
    byte_conv,
]
LOWER = in_turn(
    replace(rewrite_pass("lower", [keep_blocks]), rewrites=()),
    Pass("lower", lambda graph, context: SUPPORT.expand_others(graph)),
    rewrite_pass("lower", _RULES),
    Pass("lower", COMMON_SUBEXPRESSIONS.run),
)
_LATE = (resunit("conv_by_rows", "conv_filter_gradient"), *GROUPING)
DEFAULT = (*CLEAN_UP, INTEGER, DEQUANTIZE_WEIGHTS, CHANNELS_LAST, MERGE_MOVEMENT, *_LATE)


def pipeline(chosen: Sequence[Pass]) -> Sequence[Pass]:
    """The CPU's own passes can be named too. They have no kernels here, and are left out."""
    foreign = ("winograd", "split_products", "chain_layers")
    early = (each for each in chosen if each not in _LATE and each.name not in foreign)
    return (UNGROUP, *early, LOWER, *(each for each in _LATE if each in chosen))
