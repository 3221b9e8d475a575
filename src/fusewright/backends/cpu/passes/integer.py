"""Choosing the narrowest exact arithmetic for an int32 product of 8-bit numbers.

Bytes go four to a lane where the target can multiply them without saturating. Otherwise both
sides are widened to 16 bits, two to a lane, which is exact everywhere.
"""

from __future__ import annotations

import numpy as np

from fusewright.backends.common.integers import (
    Bytes,
    as_bytes,
    less_zero_point,
    narrowed,
    with_sign,
)
from fusewright.backends.common.ops import is_depthwise
from fusewright.backends.cpu.codegen.dot import I8, I16
from fusewright.backends.cpu.codegen.vector import I32
from fusewright.backends.cpu.kernels.micro import micro_kernel
from fusewright.backends.cpu.passes.packing import packed_conv, packed_matmul
from fusewright.backends.cpu.passes.saturation import mostly_safe
from fusewright.backends.cpu.support import is_native
from fusewright.backends.cpu.targets import Target
from fusewright.ir import dims
from fusewright.ir.builder import Builder
from fusewright.ir.graph import Node, Value
from fusewright.passes.patterns import op
from fusewright.passes.pipeline import Context
from fusewright.passes.rewrite import Rule, rule


def multiplies_bytes(target: Target, weights: Value | None, summed: int) -> bool:
    if (micro := micro_kernel(target, I8)) is None or weights is None or weights.data is None:
        return False
    return not micro.saturates or mostly_safe(weights.data, summed)


def _wider_groups(b: Builder, w: Value, group: int, lanes: int) -> tuple[Value, int]:
    """Filters for fewer groups, each of which fills a vector. They are 0 off the diagonal.

    Floats cannot do this, as a NaN would reach the neighbouring groups.
    """
    filters, channels, *window = dims.static(w.shape)
    each = filters // group
    joined = max((n for n in range(1, lanes // max(each, 1) + 1) if group % n == 0), default=1)
    if joined == 1 or w.data is None:
        return w, group
    blocks = w.data.reshape(group // joined, joined, each, channels, *window)
    wide = np.einsum("gafc...,ab->gafbc...", blocks, np.eye(joined, dtype=w.dtype))
    return b.constant(wide.reshape(filters, joined * channels, *window)), group // joined


def integer_rules(target: Target) -> list[Rule]:
    def operand(b: Builder, found: Bytes) -> Bytes:
        micro = micro_kernel(target, I8)
        assert micro
        return Bytes(*(with_sign(b, v, micro.activations) for v in (found.x, found.zero)))

    @rule(op("MatMul", "a", "w"))
    def narrow_matmul(b: Builder, context: Context, root: Node, a: Value, w: Value) -> Value | None:
        found = as_bytes(b, a) if a.dtype == I32 and is_native(root) else None
        if found is None:
            return None
        columns, summed = context.estimate(w.shape[-1]), w.rank - 2
        narrow, excess = narrowed(b, w, I8), None
        if narrow is None and w.data is not None and w.data.size:
            # Subtracting a zero point left columns outside int8. Shift each back, and correct the
            # sums.
            excess = b.Add(b.ReduceMin(w, axes=[summed]), 128)
            narrow = narrowed(b, b.Sub(w, excess), I8)
        if (
            narrow
            and found.zero.shape[-1:] in ((), (1,))
            and multiplies_bytes(target, narrow, summed)
        ):
            left = operand(b, found)
            total = packed_matmul(b, target, left.x, narrow, columns)
            sums = b.ReduceSum(b.Cast(narrow, to=I32), axes=[summed])
            total = less_zero_point(b, total, left.zero, sums)
            if excess:
                total = b.Add(total, b.Mul(b.ReduceSum(a, axes=[a.rank - 1]), excess))
            return total
        wide = narrowed(b, w, I16)
        return wide and packed_matmul(b, target, b.Cast(a, to=I16), wide, columns)

    @rule(op("conv_nhwc", "x", "w"))
    def narrow_conv(b: Builder, root: Node, x: Value, w: Value) -> Value | None:
        found = as_bytes(b, x) if x.dtype == I32 and is_native(root) else None
        if found is None or is_depthwise(w.shape, root.attrs["group"]):
            return None
        w, group = _wider_groups(b, w, root.attrs["group"], target.lanes)
        narrow, attrs = narrowed(b, w, I8), {**root.attrs, "group": group}
        if narrow and found.zero.size == 1 and multiplies_bytes(target, narrow, 1):
            left = operand(b, found)
            zero = b.Reshape(left.zero, shape=())
            total = packed_conv(
                b, target, left.x, narrow, attrs, None if zero.scalar == 0 else zero
            )
            sums = b.Reshape(b.ReduceSum(w, axes=range(1, w.rank)), shape=w.shape[:1])
            return less_zero_point(b, total, zero, sums)
        wide = narrowed(b, w, I16)
        return wide and packed_conv(b, target, b.Cast(x, to=I16), wide, attrs)

    return [narrow_matmul, narrow_conv]
