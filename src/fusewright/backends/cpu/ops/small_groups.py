"""A convolution whose groups are so small that one vector holds several of them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fusewright.ir.builder import Builder
from fusewright.ir.dims import Shape
from fusewright.ir.graph import Value
from fusewright.ir.op import define


def has_small_groups(filters: Shape, group: int, lanes: int) -> bool:
    square = group > 1 and filters[0] == group * filters[1]
    return square and filters[1] in [n for n in (2, 4, 8) if n < lanes]


def small_group_conv(b: Builder, x: Value, w: Value, attrs: Mapping[str, Any]) -> Value:
    window = {name: value for name, value in attrs.items() if name != "group"}
    return b.small_group_conv(x, b.Transpose(w, perm=(*range(2, w.rank), 1, 0)), **window)


def _expand(b: Builder, x: Value, w: Value, **attrs: Any) -> Value:
    """`w` is [*kernel, channels of a group, C]."""
    filters = b.Transpose(w, perm=(w.rank - 1, w.rank - 2, *range(w.rank - 2)))
    return b.conv_nhwc(x, filters, group=w.shape[-1] // w.shape[-2], **attrs)


define("small_group_conv", expand=_expand, family="conv", portable=False)
