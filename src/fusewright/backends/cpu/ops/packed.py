"""Products and convolutions whose weights are laid out for a kernel.

Packing is ordinary data movement, so it folds away when the weights are constant and runs as a
copy when they are not. Each op here is defined by unpacking them again.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fusewright.backends.common.ops import is_depthwise, summed
from fusewright.backends.cpu.ops import pairs
from fusewright.ir import dims
from fusewright.ir.builder import Builder
from fusewright.ir.dims import Shape, Size
from fusewright.ir.graph import Node, Value
from fusewright.ir.guards import Checks
from fusewright.ir.op import DType, Type, define
from fusewright.ops import compose

FEW_CHANNELS = 8
SQUARE = 32
"""The rows and columns that a matrix unit makes at once. Its panels are that wide, and hold `parts`
matrices below each other, which add up to the weights. Each is padded to whole steps."""


def cell_length(dtype: DType) -> int:
    """How many neighbours along the summed axis share one lane."""
    narrow = dtype.name in ("int8", "uint8", "int16", "bfloat16")
    return 4 // dtype.itemsize if narrow else 1


def pack(b: Builder, matrix: Value, width: int) -> Value:
    """[..., K, N] as panels [..., ceil(N / width), K / cell, width * cell], padded with zeros."""
    *batch, depth, columns = matrix.shape
    panels, cell, n = dims.ceildiv(columns, width), cell_length(matrix.dtype), len(batch)
    if panels * width != columns:
        zeros = [0] * (n + 1)
        spare = dims.within(panels * width - columns, 0, width - 1)
        matrix = b.Pad(matrix, 0, before=[*zeros, 0], after=[*zeros, spare], mode="constant")
    split = b.Reshape(matrix, shape=(*batch, depth // cell, cell, panels, width))
    moved = b.Transpose(split, perm=(*range(n), n + 2, n, n + 3, n + 1))
    return b.Reshape(moved, shape=(*batch, panels, depth // cell, width * cell))


def unpack(b: Builder, panels: Value, columns: Size) -> Value:
    *batch, count, cells, length = panels.shape
    cell, n = cell_length(panels.dtype), len(batch)
    split = b.Reshape(panels, shape=(*batch, count, cells, length // cell, cell))
    moved = b.Transpose(split, perm=(*range(n), n + 1, n + 3, n, n + 2))
    wide = b.Reshape(moved, shape=(*batch, cells * cell, count * (length // cell)))
    shape = (*wide.shape[:-1], columns)
    return b.Slice(wide, starts=[0] * wide.rank, steps=[1] * wide.rank, shape=shape)


def is_pointwise_conv(node: Node) -> bool:
    """Whether the node is a convolution that is just a matrix product over its pixels."""
    attrs = node.attrs
    if node.op is not PACKED_CONV or attrs["group"] != 1 or rounds_input(node):
        return False
    return {*attrs["filters"][2:], *attrs["strides"]} == {1} and set(attrs["pads"]) == {0}


def rounds_input(conv: Node) -> bool:
    """Whether a packed convolution on vectors has bfloat16 weights, and an input that is wider."""
    x, panels, *_ = conv.inputs
    return panels.dtype.name == "bfloat16" and x.dtype != panels.dtype and "parts" not in conv.attrs


def is_paired(product: Node) -> bool:
    """Whether a packed op is computed by Winograd's inner product."""
    return "paired" in product.attrs


def copies_rows(product: Node) -> bool:
    """Whether a packed op's kernel first copies each row of its left operand, taps and all."""
    return "parts" in product.attrs or is_paired(product)


def has_thin_panels(product: Node) -> bool:
    return product.inputs[1].shape[-1] == 1


def is_stem(x: Value, attrs: Mapping[str, Any]) -> bool:
    """Whether a convolution reads images of so few channels that it stages them as it goes."""
    few = x.rank == 4 and x.shape[-1] in range(FEW_CHANNELS)
    return few and x.dtype.kind == "f" and attrs["group"] == 1


def filter_matrices(b: Builder, w: Value, group: int) -> Value:
    """[O, C, *kernel] as [group, taps * C, O / group]."""
    each, taps = w.shape[0] // group, dims.prod(w.shape[2:])
    grouped = b.Transpose(b.Reshape(w, shape=(group, each, w.shape[1], taps)), perm=(0, 3, 2, 1))
    return b.Reshape(grouped, shape=(group, taps * w.shape[1], each))


def pack_filters(b: Builder, w: Value, group: int, width: int) -> Value:
    return pack(b, filter_matrices(b, w, group), width)


def as_filters(b: Builder, unpacked: Value, filters: Shape) -> Value:
    """[group, taps * C, O / group] as `filters`, which is [O, C, *kernel]."""
    group, _, each = unpacked.shape
    split = b.Reshape(unpacked, shape=(group, dims.prod(filters[2:]), filters[1], each))
    return b.Reshape(b.Transpose(split, perm=(0, 3, 2, 1)), shape=filters)


def padded_with(b: Builder, x: Value, fill: Value | int, pads: Shape) -> Value:
    """An image with a convolution's `pads` in place."""
    rank = x.rank - 2
    return b.Pad(x, fill, before=(0, *pads[:rank], 0), after=(0, *pads[rank:], 0), mode="constant")


def optional_inputs(others: Sequence[Value]) -> tuple[Sequence[Value], Sequence[Value]]:
    """The inputs after the panels, as (fill, excess). Either may be absent.

    The fill is what a convolution's padding holds, if not 0. The excess lists weights to be added
    to those in the panels: where each panel's entries start, and the entries, each (place in the
    panels, amount, tap, place in the tap, column). A `paired` op has in its place the scales of the
    terms and the table of the columns, as in `ops.pairs`.
    """
    return others[: len(others) % 2], others[len(others) % 2 :]


def _weights(
    b: Builder, panels: Value, excess: Sequence[Value], shape: Shape, parts: int, *, paired: bool
) -> Value:
    if paired:
        terms, table = excess
        return pairs.restored(b, unpack(b, panels, shape[1]), terms, unpack(b, table, shape[1]))
    if excess:
        places, amounts = (b.Gather(excess[1], np.array(i), axis=1) for i in (0, 1))
        flat = b.Reshape(panels, shape=(panels.size,))
        restored = b.ScatterElements(
            flat, places, b.Cast(amounts, to=flat.dtype), axis=0, reduction="add"
        )
        panels = b.Reshape(restored, shape=panels.shape)
    stacked = summed(b, unpack(b, panels, shape[1]))
    starts = (part * (stacked.shape[-2] // parts) for part in range(parts))
    return functools.reduce(b.Add, [compose.narrow(b, stacked, -2, at, shape[0]) for at in starts])


def _expand_conv(
    b: Builder,
    x: Value,
    panels: Value,
    *others: Value,
    filters: Any,
    parts: int = 1,
    paired: bool = False,
    skips_padding: bool = False,
    **attrs: Any,
) -> Value:
    fill, excess = optional_inputs(others)
    if fill:
        x, attrs["pads"] = padded_with(b, x, fill[0], attrs["pads"]), [0] * len(attrs["pads"])
    shape = dims.prod(filters[1:]), filters[0] // attrs["group"]
    w = as_filters(b, _weights(b, panels, excess, shape, parts, paired=paired), filters)
    return b.conv_nhwc(summed(b, x), w, **attrs)


def _expand_matmul(
    b: Builder,
    a: Value,
    panels: Value,
    *excess: Value,
    columns: Size,
    parts: int = 1,
    paired: bool = False,
) -> Value:
    return b.MatMul(
        summed(b, a), _weights(b, panels, excess, (a.shape[-1], columns), parts, paired=paired)
    )


def _expand_filter_gradient(
    b: Builder, x: Value, dy: Value, *, parts: int, width: int, **attrs: Any
) -> Value:
    """`conv_filter_gradient` for each of `parts` runs of lines, packed, in at least 32 bits."""
    x, dy = compose.widen(b, x), compose.widen(b, dy)
    images, height = dy.shape[:2]
    lines = b.Reshape(b.Iota(count=images * height), shape=(images, height, 1, 1))
    owner = b.Div(b.Sub(b.Mul(b.Add(lines, 1), parts), 1), dims.maximum(images * height, 1))
    group = 1 if is_depthwise(attrs["filters"], attrs["group"]) else attrs["group"]
    shares = (b.Where(b.Equal(owner, part), dy, 0) for part in range(parts))
    gradients = (b.conv_filter_gradient(x, share, **attrs) for share in shares)
    return compose.stack(b, [pack_filters(b, dw, group, width) for dw in gradients], 0)


def _filter_gradient_type(
    c: Checks, x: Value, dy: Value, *, parts: int, width: int, filters: Shape, group: int, **_: Any
) -> Type:
    group = 1 if is_depthwise(filters, group) else group
    shape = (parts, group, dims.ceildiv(filters[0] // group, width), dims.prod(filters[1:]), width)
    return Type(np.promote_types(x.dtype, np.float32), shape)


PACKED_FILTER_GRADIENT = define(
    "packed_filter_gradient",
    infer=_filter_gradient_type,
    expand=_expand_filter_gradient,
    portable=False,
)
PACKED_CONV = define("packed_conv", expand=_expand_conv, family="conv", portable=False)
define("packed_matmul", expand=_expand_matmul, family="matmul", portable=False)
define(
    "split_attention",
    expand=lambda b, *x, **attrs: b.attention(*x, **attrs),
    family="attention",
    portable=False,
)
