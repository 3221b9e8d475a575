"""Giving products and convolutions their weights in the layout of a tile."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from fusewright.backends.common.ops import is_depthwise
from fusewright.backends.cpu.codegen.dot import I8
from fusewright.backends.cpu.codegen.tiles import ROW_BYTES
from fusewright.backends.cpu.codegen.vector import BF16, F32, computed
from fusewright.backends.cpu.kernels.micro import micro_kernel
from fusewright.backends.cpu.kernels.tile import Tile
from fusewright.backends.cpu.ops import packed
from fusewright.backends.cpu.ops.packed import FEW_CHANNELS, SQUARE, cell_length, pack
from fusewright.backends.cpu.passes.saturation import split_excess
from fusewright.backends.cpu.targets import Target
from fusewright.ir import dims
from fusewright.ir.builder import Builder
from fusewright.ir.dims import Size
from fusewright.ir.graph import Value
from fusewright.ops import compose
from fusewright.ops.compose import replaced

PART_PIXELS, MOST_PARTS = 1024, 32


def _whole_cells(b: Builder, x: Value, axis: int, cell: int, groups: int = 1) -> Value:
    """`x` with each of `groups` runs along `axis` extended to a multiple of `cell`."""
    length = x.shape[axis] // groups
    if (spare := dims.mod(-length, cell)) == 0:
        return x
    if groups > 1:
        split = b.Reshape(x, shape=replaced(x.shape, axis, groups, length))
        shape = replaced(x.shape, axis, groups * (length + spare))
        return b.Reshape(_whole_cells(b, split, axis + 1, cell), shape=shape)
    zeros = [0] * x.rank
    return b.Pad(x, 0, before=zeros, after=replaced(zeros, axis, spare), mode="constant")


def suits_matrix_unit(target: Target, terms: Size, columns: Size) -> bool:
    """Below these sizes most of a square would be padding."""
    fixed = isinstance(terms, int) and dims.proves_at_most(2 * SQUARE, terms)
    return target.tiles and fixed and dims.proves_at_most(SQUARE * 3 // 4, columns)


def _panels(
    b: Builder, target: Target, matrices: Sequence[Value], typical_columns: int, taps: int = 1
) -> tuple[list[Value], dict[str, int]]:
    """The inputs and the attributes of a packed op whose weights are the sum of `matrices`."""
    first = matrices[0]
    if first.dtype in (I8, BF16) and suits_matrix_unit(target, *first.shape[-2:]):
        step = ROW_BYTES // first.dtype.itemsize
        padded = [_whole_cells(b, each, each.rank - 2, step) for each in matrices]
        return [pack(b, compose.concat(b, padded, -2), SQUARE)], {"parts": len(matrices)}
    terms, columns = first.shape[-2:]
    few = columns in range(1, target.lanes // 4 + 1) and dims.proves_at_most(
        taps * target.lanes, terms
    )
    if few and first.dtype == F32 and first.data is not None:
        return [pack(b, first, 1)], {}
    panels = pack(b, first, Tile.best(target, first.dtype, typical_columns).width)
    micro = micro_kernel(target, first.dtype)
    return split_excess(b, panels, taps) if micro and micro.saturates else [panels], {}


def cut_in_two(b: Builder, w: Value) -> list[Value]:
    """A constant as a high and a low bfloat16, or as one if that holds it."""
    high = b.Cast(w, to=BF16)
    low = b.Cast(b.Sub(w, b.Cast(high, to=w.dtype)), to=BF16)
    return [high, low] if low.data is None or low.data.any() else [high]


def packed_matmul(
    b: Builder, target: Target, a: Value, w: Value, typical_columns: int, *, split: bool = False
) -> Value:
    cell = cell_length(w.dtype)
    matrix = _whole_cells(b, w, w.rank - 2, cell)
    panels, attrs = _panels(
        b, target, cut_in_two(b, matrix) if split else [matrix], typical_columns
    )
    return b.packed_matmul(
        _whole_cells(b, a, a.rank - 1, cell), *panels, columns=w.shape[-1], **attrs
    )


def packed_conv(
    b: Builder,
    target: Target,
    x: Value,
    w: Value,
    attrs: Mapping[str, Any],
    fill: Value | None = None,
    *,
    split: bool = False,
) -> Value:
    """A `packed_conv` node for `conv_nhwc(x, w)`. `fill` is what the padding holds, if not 0."""
    attrs, cell, group = dict(attrs), cell_length(w.dtype), attrs["group"]
    x, w = _whole_cells(b, x, x.rank - 1, cell, group), _whole_cells(b, w, 1, cell)
    filters, channels, *kernel = dims.static(w.shape)
    pads = attrs["pads"]
    few = group == 1 and channels < FEW_CHANNELS and (split or not packed.is_stem(x, attrs))
    if few and any(pad != 0 for pad in pads):  # A row of the window is then one long tap.
        x, attrs["pads"] = packed.padded_with(b, x, fill or 0, pads), [0] * len(pads)
    extra = [fill] if fill and any(pad != 0 for pad in attrs["pads"]) else []
    matrix = packed.filter_matrices(b, w, group)
    matrices = cut_in_two(b, matrix) if split else [matrix]
    (panels, *excess), more = _panels(b, target, matrices, filters // group, math.prod(kernel))
    return b.packed_conv(x, panels, *extra, *excess, filters=w.shape, **attrs | more)


def filter_gradient(
    b: Builder, target: Target, x: Value, dy: Value, attrs: Mapping[str, Any], typical_pixels: int
) -> Value:
    """A filter gradient as the sum of a few parts, which threads compute separately.

    The number of parts does not depend on the number of threads, so neither does the result.
    """
    filters = attrs["filters"]
    if x.rank == 3:
        x, dy = (compose.unsqueeze(b, value, 1) for value in (x, dy))
        flat = {name: (1, *attrs[name]) for name in ("strides", "dilations")}
        flat["pads"] = (0, attrs["pads"][0], 0, attrs["pads"][1])
        attrs = {**attrs, **flat, "filters": (*filters[:2], 1, filters[2])}
    each = filters[0] // (1 if is_depthwise(filters, attrs["group"]) else attrs["group"])
    worth = typical_pixels * min(
        1 / PART_PIXELS, (filters[0] + filters[1]) / math.prod(filters) / 4
    )
    parts = 1 << int(math.log2(min(max(worth, 1), MOST_PARTS)))
    width = Tile.best(target, computed(x.dtype), each).width
    sums = b.packed_filter_gradient(x, dy, parts=parts, width=width, **attrs)
    total = compose.select(b, b.ReduceSum(sums, axes=[0]) if parts > 1 else sums, 0, 0)
    return compose.cast(b, packed.as_filters(b, packed.unpack(b, total, each), filters), x.dtype)
