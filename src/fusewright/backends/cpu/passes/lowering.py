"""The passes that the cpu back end cannot do without: they put ops in the form of its kernels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from fusewright.backends.common.conv_transpose import by_phases
from fusewright.backends.common.layout import come_to_rest, windowed
from fusewright.backends.common.ops import channels_last, depthwise_conv, is_depthwise
from fusewright.backends.cpu.codegen.vector import F32, has_registers_for
from fusewright.backends.cpu.kernels.tile import Tile
from fusewright.backends.cpu.ops.blockwise import CELL_BITS, blockwise_matmul
from fusewright.backends.cpu.ops.group_norm import group_norm
from fusewright.backends.cpu.ops.places import non_zero
from fusewright.backends.cpu.ops.small_groups import has_small_groups, small_group_conv
from fusewright.backends.cpu.passes import bfloat, packing
from fusewright.backends.cpu.passes.integer import integer_rules
from fusewright.backends.cpu.passes.padding import share_multiplied
from fusewright.backends.cpu.support import SUPPORT, is_native
from fusewright.backends.cpu.targets import Target
from fusewright.ir import dims
from fusewright.ir.builder import Builder
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.rebuild import copy_node, rebuild
from fusewright.ops import compose
from fusewright.ops.blockwise import DEQUANTIZE_BLOCKS
from fusewright.ops.movement import inverse
from fusewright.ops.resize import PER_AXIS
from fusewright.passes.denormals import widen_denormals
from fusewright.passes.folding import COMMON_SUBEXPRESSIONS
from fusewright.passes.patterns import Leaf, op
from fusewright.passes.pipeline import Context, Pass, in_turn
from fusewright.passes.rewrite import Rule, producer, rewrite_pass, rule
from fusewright.passes.simplify import merge_transposes

SHARED_REDUCTION = 1 << 14
"""From this many elements on, a reduction to one number is worth sharing among threads."""
SHARED_IMAGE = 1 << 17


@rule(op("ReduceMax ReduceMin", "x"))
def rows_first(b: Builder, context: Context, root: Node, x: Value) -> Value | None:
    whole = root.output.size == 1 and context.estimate(x.size) >= SHARED_REDUCTION
    if not whole or len(root.attrs["axes"]) < 2 or context.estimate(x.shape[-1]) < 64:
        return None
    *others, last = root.attrs["axes"]
    return b.op(root.op, b.op(root.op, x, axes=[last]), axes=others)


@rule(op("ReduceMean ReduceSum ReduceMax", "x"))
def lines_first(b: Builder, context: Context, root: Node, x: Value) -> Value | None:
    """Each line of a large image is reduced by itself, so that threads read memory in order."""
    axes = root.attrs["axes"]
    large = context.estimate(dims.prod(x.shape[1:])) >= SHARED_IMAGE
    exact = root.op.name == "ReduceMax" or x.dtype in (np.float32, np.float64)
    if not (large and exact and x.rank == 4 and axes == (1, 2) and x.shape[1] != 1 != x.shape[2]):
        return None
    return b.op(root.op, b.op(root.op, x, axes=[2]), axes=[1])


@rule(op("Transpose", op("Resize", "x", name="resized")))
def transpose_while_small(b: Builder, root: Node, x: Value, resized: Value) -> Value | None:
    """For a channels-last image that is enlarged, and then has to be channels-first."""
    attrs, perm = producer(resized).attrs, root.attrs["perm"]
    if x.rank < 4 or perm != inverse(channels_last(x.rank)):
        return None
    if not dims.proves_at_most(2 * x.shape[1], resized.shape[1]):
        return None
    per_axis = {name: [attrs[name][axis] for axis in perm] for name in PER_AXIS}
    return b.Resize(b.Transpose(x, perm=perm), **{**attrs} | per_axis)


@rule(op("group_norm_nhwc", "x"))
def measure_groups(b: Builder, root: Node, x: Value) -> Value | None:
    return group_norm(b, x, **root.attrs) if x.dtype.itemsize <= 4 else None


def _is_blockwise(w: Value) -> bool:
    if not (node := w.node) or node.op is not DEQUANTIZE_BLOCKS or w.dtype.itemsize > 4:
        return False
    whole_cells = node.attrs["block"] * node.attrs["bits"] % CELL_BITS == 0
    return whole_cells and w.size != 0 and all(x.data is not None for x in node.inputs)


def _append_to_caches(graph: Graph, context: Context) -> Graph:
    """An input that comes back longer, as an output, is a cache."""

    def appends(node: Node) -> bool:
        if (
            node.op.name != "Concat"
            or len(node.inputs) != 2
            or None not in graph.users[node.output]
        ):
            return False
        past = node.inputs[0]
        along_rows = node.attrs["axis"] == past.rank - 2 > 0
        return (
            past in graph.inputs
            and along_rows
            and isinstance(past.shape[-2], dims.Dim)
            and is_native(node)
        )

    def visit(b: Builder, node: Node) -> Sequence[Value]:
        if node.output not in chosen:
            return copy_node(b, node)
        past, new = node.inputs
        return [
            b.write_cache(
                past, new, b.sizes([past.shape[-2]]), length=past.shape[-2] + new.shape[-2]
            )
        ]

    chosen = {node.output for node in graph.nodes if appends(node)}
    return rebuild(graph, visit) if chosen else graph


def _split_non_zero(graph: Graph, context: Context) -> Graph:
    def is_split(node: Node) -> bool:
        x = node.inputs[0] if node.op.name == "NonZero" else None
        return bool(x and x.rank and has_registers_for(x.dtype))

    def visit(b: Builder, node: Node) -> Sequence[Value]:
        return non_zero(b, *node.inputs) if is_split(node) else copy_node(b, node)

    return rebuild(graph, visit) if any(map(is_split, graph.nodes)) else graph


def _packing_rules(target: Target) -> list[Rule]:
    @rule(op("MatMul", "a", "w"))
    def pack_matmul(b: Builder, context: Context, root: Node, a: Value, w: Value) -> Value | None:
        if not is_native(root):
            return None
        a, w = bfloat.operands(b, target, context, a, w, -2)
        return packing.packed_matmul(b, target, a, w, context.estimate(w.shape[-1]))

    @rule(op("conv_nhwc", "x", "w"))
    def pack_conv(b: Builder, context: Context, root: Node, x: Value, w: Value) -> Value | None:
        if not is_native(root):
            return None
        filters, each = w.shape[0], w.shape[0] // root.attrs["group"]
        if is_depthwise(w.shape, root.attrs["group"]):
            return depthwise_conv(b, x, w, root.attrs)
        if w.shape[1] == 1 < root.attrs["group"] and each in range(target.lanes):
            repeated = compose.repeat(b, x, [*[1] * (x.rank - 1), each])
            return depthwise_conv(b, repeated, w, {**root.attrs, "group": filters})
        fixed = w.data is not None and w.dtype == F32
        if fixed and has_small_groups(w.shape, root.attrs["group"], target.lanes):
            return small_group_conv(b, x, w, root.attrs)
        rounded, narrow = bfloat.operands(b, target, context, x, w, 1)
        if w.data is None and x.rank == 4 and root.attrs["group"] == 1:
            # Training's kernels round their input as they stage it, and have no other unit.
            return packing.packed_conv(b, replace(target, tiles=False), x, narrow, root.attrs)
        skips = {"skips_padding": True} if share_multiplied(context, root) < 1 else {}
        return packing.packed_conv(b, target, rounded, narrow, {**root.attrs, **skips})

    return [*integer_rules(target), pack_matmul, pack_conv]


@cache
def lowering(target: Target) -> Pass:
    @rule(op("conv_filter_gradient", "x", "dy"))
    def in_parts(b: Builder, context: Context, root: Node, x: Value, dy: Value) -> Value | None:
        if not is_native(root):
            return None
        pixels = context.estimate(dims.prod(dy.shape[:-1]))
        return packing.filter_gradient(b, target, x, dy, root.attrs, pixels)

    @rule(op("MatMul", "a", Leaf("w", _is_blockwise)))
    def keep_blocks(b: Builder, a: Value, w: Value) -> Value:
        (columns,) = dims.static(w.shape[1:])
        width = Tile.best(target, F32, columns).width
        return compose.cast(
            b, blockwise_matmul(b, compose.widen(b, a), producer(w), width), a.dtype
        )

    # Only training has filter gradients, so scans of inference must not expect this rule to fire.
    gradients = replace(rewrite_pass("lower", [in_parts]), rewrites=())
    early = [keep_blocks, measure_groups, transpose_while_small]
    rules = [by_phases, windowed, come_to_rest, merge_transposes, rows_first, lines_first]
    return in_turn(
        replace(rewrite_pass("lower", early), rewrites=()),
        Pass("lower", _append_to_caches),
        bfloat.WIDEN_LAYERS,
        Pass("lower", lambda graph, context: SUPPORT.expand_others(graph)),
        Pass("lower", lambda graph, context: widen_denormals(graph)),
        Pass("lower", _split_non_zero),
        gradients,
        rewrite_pass("lower", [*rules, *_packing_rules(target)]),
        Pass("lower", COMMON_SUBEXPRESSIONS.run),
    )
