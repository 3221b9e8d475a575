"""Convolution and pooling on [N, ..., C] data, which suits vector units and GPUs alike."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fusewright.ir import dims
from fusewright.ir.builder import Builder
from fusewright.ir.dims import Shape
from fusewright.ir.graph import Value
from fusewright.ir.op import Op, define
from fusewright.ops import compose
from fusewright.ops import window_gradients as gradients
from fusewright.ops.movement import inverse
from fusewright.ops.window import AVERAGE_POOL, CONV, MAX_POOL


def channels_last(rank: int, moved: int = 1) -> tuple[int, ...]:
    """The permutation from [N, C, ...] to [N, ..., C], where the channels take `moved` axes."""
    return (0, *range(1 + moved, rank), *range(1, 1 + moved))


def _channels_last_form(name: str, op: Op, gradient: Callable[..., Any]) -> Op:
    def expand(b: Builder, x: Value, *others: Value, **attrs: Any) -> Value:
        perm = channels_last(x.rank)
        return b.Transpose(
            b.op(op, b.Transpose(x, perm=inverse(perm)), *others, **attrs), perm=perm
        )

    return define(name, expand=expand, gradient=gradient, family=op.family)


CHANNELS_LAST_FORMS = {
    CONV: _channels_last_form("conv_nhwc", CONV, gradients.conv),
    MAX_POOL: _channels_last_form("max_pool_nhwc", MAX_POOL, gradients.max_pool),
    AVERAGE_POOL: _channels_last_form("average_pool_nhwc", AVERAGE_POOL, gradients.average_pool),
}


def _expand_group_norm(b: Builder, x: Value, *, groups: int, epsilon: float) -> Value:
    """Each image's groups of channels, brought to mean 0 and variance 1."""
    first, length = gradients.to_first(b, x), x.shape[-1] // groups * dims.prod(x.shape[1:-1])
    rows = compose.reshape(b, first, (x.shape[0], groups, length))
    neutral = (compose.full(b, [length], number, x.dtype) for number in (1, 0))
    normal = b.LayerNormalization(rows, *neutral, epsilon=epsilon)
    return gradients.to_last(b, compose.reshape(b, normal, first.shape))


define("group_norm_nhwc", expand=_expand_group_norm)


def summed(b: Builder, x: Value) -> Value:
    """`x` in the dtype that its products are summed in: 32 bits for bytes, int16 and bfloat16."""
    if x.dtype.name == "bfloat16":
        return b.Cast(x, to=np.dtype(np.float32))
    narrow = x.dtype.kind in "iu" and x.dtype.itemsize < 4
    return b.Cast(x, to=np.dtype(np.int32)) if narrow else x


def is_depthwise(filters: Shape, group: int) -> bool:
    return bool(filters[1] == 1 and filters[0] == group > 1)


def _expand_depthwise(b: Builder, x: Value, w: Value, **attrs: Any) -> Value:
    """A convolution with one filter for each channel. `w` is [*kernel, C]."""
    *kernel, channels = w.shape
    first = b.Transpose(w, perm=(w.rank - 1, *range(w.rank - 1)))
    return b.conv_nhwc(x, b.Reshape(first, shape=(channels, 1, *kernel)), group=channels, **attrs)


def depthwise_conv(b: Builder, x: Value, w: Value, attrs: Mapping[str, Any]) -> Value:
    taps_first = b.Transpose(w, perm=(*range(2, w.rank), 0, 1))
    window = {name: value for name, value in attrs.items() if name != "group"}
    return b.depthwise_conv(x, b.Reshape(taps_first, shape=(*w.shape[2:], w.shape[0])), **window)


define("depthwise_conv", expand=_expand_depthwise, family="conv", portable=False)
