"""The ops that only the gpu back end has: products whose weights have their summed axis last.

Tensor cores read both operands fastest along that axis, and bytes only so. A row of weights may be
filled up with zeros, so that each starts on a boundary.
"""

from __future__ import annotations

from typing import Any

from fusewright.backends.common.ops import summed
from fusewright.ir.builder import Builder
from fusewright.ir.dims import Shape, prod
from fusewright.ir.graph import Value
from fusewright.ir.op import define
from fusewright.ops import compose


def _expand_matmul(b: Builder, a: Value, rows: Value) -> Value:
    w = compose.move_axis(b, compose.narrow(b, rows, rows.rank - 1, 0, a.shape[-1]), -1, -2)
    return b.MatMul(summed(b, a), summed(b, w))


def _expand_conv(
    b: Builder, x: Value, rows: Value, *fill: Value, filters: Shape, **attrs: Any
) -> Value:
    """`rows` is [O, taps * C], for `filters` of [O, C, *kernel]. The padding holds `fill`, or 0."""
    if fill:
        pads, rank = attrs["pads"], x.rank - 2
        x = b.Pad(
            x, *fill, before=(0, *pads[:rank], 0), after=(0, *pads[rank:], 0), mode="constant"
        )
        attrs["pads"] = [0] * len(pads)
    w = compose.narrow(b, rows, 1, 0, prod(filters[1:]))
    w = compose.move_axis(b, b.Reshape(w, shape=(filters[0], *filters[2:], filters[1])), -1, 1)
    return b.conv_nhwc(summed(b, x), summed(b, w), **attrs)


define(
    "matmul_by_blocks",  # Its weights are the operands of a `dequantize_blocks`.
    expand=lambda b, a, *weights, **attrs: b.MatMul(a, b.dequantize_blocks(*weights, **attrs)),
    family="matmul",
    portable=False,
)
BY_ROWS = (
    define("matmul_by_rows", expand=_expand_matmul, family="matmul", portable=False),
    define("conv_by_rows", expand=_expand_conv, family="conv", portable=False),
)
