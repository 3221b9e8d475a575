"""Products and convolutions whose weights are laid out for a kernel.

Packing is ordinary data movement, so it folds away when the weights are constant and runs as a
copy when they are not. Each op here is defined by unpacking them again.
"""

from __future__ import annotations

from typing import Any

from fusewright.ir import dims
from fusewright.ir.builder import Builder
from fusewright.ir.dims import Size
from fusewright.ir.graph import Value
from fusewright.ir.op import define


def _swap(b: Builder, x: Value) -> Value:
    """Exchange the two axes before the last."""
    return b.Transpose(x, perm=(*range(x.rank - 3), x.rank - 2, x.rank - 3, x.rank - 1))


def pack(b: Builder, matrix: Value, width: int) -> Value:
    """[..., K, N] as panels [..., ceil(N / width), K, width]; the last is filled with zeros."""
    *outer, columns = matrix.shape
    panels = dims.ceildiv(columns, width)
    if panels * width != columns:
        zeros = [0] * len(outer)
        spare = dims.within(panels * width - columns, 0, width - 1)
        matrix = b.Pad(matrix, 0, before=[*zeros, 0], after=[*zeros, spare], mode="constant")
    return _swap(b, b.Reshape(matrix, shape=(*outer, panels, width)))


def unpack(b: Builder, panels: Value, columns: Size) -> Value:
    *batch, count, depth, width = panels.shape
    wide = b.Reshape(_swap(b, panels), shape=(*batch, depth, count * width))
    return b.Slice(
        wide, starts=[0] * wide.rank, steps=[1] * wide.rank, shape=(*batch, depth, columns)
    )


def pack_filters(b: Builder, w: Value, group: int, width: int) -> Value:
    """[O, C, *kernel] as [group, panels, taps * C, width]."""
    each, taps = w.shape[0] // group, dims.prod(w.shape[2:])
    grouped = b.Transpose(b.Reshape(w, shape=(group, each, w.shape[1], taps)), perm=(0, 3, 2, 1))
    return pack(b, b.Reshape(grouped, shape=(group, taps * w.shape[1], each)), width)


def _expand_conv(b: Builder, x: Value, panels: Value, *, filters: Any, **attrs: Any) -> Value:
    group, each = attrs["group"], filters[0] // attrs["group"]
    shape = (group, dims.prod(filters[2:]), filters[1], each)
    grouped = b.Transpose(b.Reshape(unpack(b, panels, each), shape=shape), perm=(0, 3, 2, 1))
    return b.conv_nhwc(x, b.Reshape(grouped, shape=filters), **attrs)


def _expand_depthwise(b: Builder, x: Value, w: Value, **attrs: Any) -> Value:
    """`w` is [*kernel, C]."""
    *kernel, channels = w.shape
    first = b.Transpose(w, perm=(w.rank - 1, *range(w.rank - 1)))
    return b.conv_nhwc(x, b.Reshape(first, shape=(channels, 1, *kernel)), group=channels, **attrs)


def _expand_matmul(b: Builder, a: Value, panels: Value, *, columns: Size) -> Value:
    return b.MatMul(a, unpack(b, panels, columns))


PACKED = {
    define("packed_matmul", expand=_expand_matmul),
    define("packed_conv", expand=_expand_conv),
    define("depthwise_conv", expand=_expand_depthwise),
}
