"""Channels-last layout.

Each windowed op is wrapped in a pair of transposes. The second of each pair then sinks through
whatever follows, until it meets the first of the next pair and the two cancel.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from fusewright.backends.common.conv_transpose import by_phases
from fusewright.backends.common.ops import CHANNELS_LAST_FORMS, channels_last
from fusewright.ir import dims
from fusewright.ir.builder import Builder, expand
from fusewright.ir.graph import Node, Value
from fusewright.ir.op import define
from fusewright.ops import compose
from fusewright.ops.movement import inverse
from fusewright.ops.resize import PER_AXIS
from fusewright.passes.patterns import Leaf, either, filled, op
from fusewright.passes.pipeline import in_turn
from fusewright.passes.rewrite import producer, rewrite_pass, rule
from fusewright.passes.simplify import merge_transposes

MANY_CHANNELS = 8
_PER_AXIS = {"Slice": ("starts", "steps", "shape"), "Pad": ("before", "after"), "Resize": PER_AXIS}


def _restore(moved: int, b: Builder, x: Value) -> Value:
    return b.Transpose(x, perm=inverse(channels_last(x.rank, moved)))


_FIRST = {
    moved: define(name, expand=partial(_restore, moved))
    for moved, name in ((1, "to_channels_first"), (2, "to_groups_first"))
}
"""The transposes back to [N, C, ...], and to [N, groups, C / groups, ...], by the axes they move.
As ops of their own they only move later, so the pass ends."""


def _moved(value: Value) -> int:
    """How many axes of channels were last just before, if any."""
    return next((n for n, back in _FIRST.items() if value.node and value.node.op is back), 0)


_IMAGES = Leaf("x", lambda x: _moved(x) == 1)
_IN_GROUPS_OR_NOT = Leaf("x", lambda x: _moved(x) > 0)


def _last(b: Builder, x: Value, rank: int, moved: int = 1) -> Value:
    """`x`, as broadcast to `rank` axes, with its channels last."""
    if _moved(x) == moved and x.rank == rank:
        return producer(x).inputs[0]
    if x.rank < rank:
        x = b.Reshape(x, shape=(*[1] * (rank - x.rank), *x.shape))
    return b.Transpose(x, perm=channels_last(rank, moved))


def _permuted(items: Sequence[Any]) -> list[Any]:
    return [items[axis] for axis in channels_last(len(items))]


@rule(op(lambda candidate: candidate in CHANNELS_LAST_FORMS, "x", ...))
def windowed(b: Builder, root: Node, x: Value) -> Value:
    """Use the op's channels-last form. A bias becomes an Add, which later joins the epilogue."""
    y = b.op(CHANNELS_LAST_FORMS[root.op], _last(b, x, x.rank), *root.inputs[1:2], **root.attrs)
    return b.to_channels_first(b.Add(y, root.inputs[2]) if root.inputs[2:] else y)


@rule(op("batch_norm_training", ...))
def batch_statistics(b: Builder, root: Node) -> Value:
    """Expand a training BatchNorm, whose expansion works channels-last and transposes back."""
    (y,) = expand(b, root, root.inputs)
    return b.to_channels_first(y.node.inputs[0]) if y.node and y.node.op.name == "Transpose" else y


@rule(op(lambda candidate: candidate.formula or candidate.name == "Concat", ...))
def through_elementwise(b: Builder, root: Node) -> Value | None:
    rank = root.output.rank
    if not (moved := max((_moved(x) for x in root.inputs if x.rank == rank), default=0)):
        return None
    inputs = [x if x.rank == 0 else _last(b, x, rank, moved) for x in root.inputs]
    attrs = {**root.attrs}
    if not root.op.formula:
        attrs["axis"] = channels_last(rank, moved).index(attrs["axis"])
    return b.op(_FIRST[moved], b.op(root.op, *inputs, **attrs))


@rule(op("ReduceSum ReduceMean ReduceProd ReduceMax ReduceMin", _IN_GROUPS_OR_NOT))
def through_reduction(b: Builder, root: Node, x: Value) -> Value:
    back = producer(x)
    axes = sorted(channels_last(x.rank, _moved(x)).index(axis) for axis in root.attrs["axes"])
    return b.op(back.op, b.op(root.op, back.inputs[0], axes=axes))


@rule(op("Reshape", _IN_GROUPS_OR_NOT))
def through_grouping(b: Builder, root: Node, x: Value) -> Value | None:
    """A reshape that splits the channels into groups, or joins them again."""
    shape, moved = root.output.shape, 3 - _moved(x)
    pixels = x.shape[1 + _moved(x) :]
    if shape[:1] != x.shape[:1] or shape[1 + moved :] != pixels or dims.prod(pixels) == 1:
        return None
    regrouped = b.Reshape(producer(x).inputs[0], shape=(shape[0], *pixels, *shape[1 : 1 + moved]))
    return b.op(_FIRST[moved], regrouped)


@rule(op(" ".join(_PER_AXIS), _IMAGES, ...))
def through_axis_op(b: Builder, root: Node, x: Value) -> Value:
    attrs = {**root.attrs} | {name: _permuted(root.attrs[name]) for name in _PER_AXIS[root.op.name]}
    return b.to_channels_first(b.op(root.op, _last(b, x, x.rank), *root.inputs[1:], **attrs))


_NEUTRAL = [either(filled(n), op("Expand", n, shared=True)) for n in (1, 0)]


@rule(op("LayerNormalization", either(_IMAGES, op("Reshape", _IMAGES)), *_NEUTRAL))
def through_group_norm(b: Builder, root: Node, x: Value) -> Value | None:
    """Group and instance norm are read as a layer norm whose rows are whole channels."""
    rows, channels = root.output.shape, x.shape[1]
    groups = dims.prod(rows[1:-1])
    if not (len(rows) > 1 and rows[0] == x.shape[0] and isinstance(groups, int) and groups):
        return None
    if not isinstance(channels, int) or channels < MANY_CHANNELS or channels % groups:
        return None
    y = b.group_norm_nhwc(_last(b, x, x.rank), groups=groups, epsilon=root.attrs["epsilon"])
    return compose.reshape(b, b.to_channels_first(y), rows)


@rule(op("Reshape", op("Reshape", _IMAGES)))
def reshaped_back(b: Builder, root: Node, x: Value) -> Value | None:
    return x if x.shape == root.output.shape else None


@rule(op("Resize", "x"))
def resized_images(b: Builder, root: Node, x: Value) -> Value | None:
    """Resize images of many channels in channels-last form, so vectors run along channels."""
    shape = root.output.shape
    images = x.rank >= 4 and x.shape[:2] == shape[:2] and x.shape[-1] != shape[-1]
    if not images or not dims.proves_at_most(MANY_CHANNELS, x.shape[1]):
        return None
    return through_axis_op.replace(b, root, x)


@rule(op("to_channels_first to_groups_first", "x"))
def come_to_rest(b: Builder, root: Node, x: Value) -> Value:
    return _restore(_moved(root.output), b, x)


CHANNELS_LAST = in_turn(
    rewrite_pass(
        "channels_last",
        [
            windowed,
            by_phases,
            batch_statistics,
            through_elementwise,
            through_reduction,
            through_axis_op,
            through_group_norm,
            reshaped_back,
            through_grouping,
            resized_images,
        ],
    ),
    rewrite_pass("channels_last", [come_to_rest, merge_transposes]),
)
