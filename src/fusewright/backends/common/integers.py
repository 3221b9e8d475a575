"""Finding the bytes behind the int32 operands of a product."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fusewright.backends.common.quantized import is_byte
from fusewright.ir.builder import Builder
from fusewright.ir.graph import Value
from fusewright.ir.op import DType


@dataclass(frozen=True)
class Bytes:
    """An int32 tensor as `x - zero`, both of one 8-bit dtype."""

    x: Value
    zero: Value


def as_bytes(b: Builder, value: Value) -> Bytes | None:
    node = value.node
    match node and node.op.name, node.inputs if node else ():
        case "Cast", [x] if is_byte(x):
            return Bytes(x, b.constant(0, x.dtype))
        case "Sub", [left, right] if left.shape == value.shape:
            found = as_bytes(b, left)
            zero = found and found.zero.scalar == 0 and narrowed(b, right, found.x.dtype)
            return Bytes(found.x, zero) if found and zero else None
        case "Transpose" | "Reshape", [x] if node:
            found = as_bytes(b, x)
            if found and found.zero.size == 1:
                return Bytes(b.op(node.op, found.x, **node.attrs), b.Reshape(found.zero, shape=()))
    return None


def narrowed(b: Builder, value: Value, dtype: DType) -> Value | None:
    """`value` in `dtype`, if that is sure to hold it."""
    if value.data is not None:
        narrow = value.data.astype(dtype)
        return b.constant(narrow) if np.array_equal(narrow, value.data) else None
    found = as_bytes(b, value)
    if found and dtype == np.int16:
        return b.Cast(value, to=dtype)
    return found.x if found and found.zero.scalar == 0 and found.x.dtype == dtype else None


def less_zero_point(b: Builder, total: Value, zero: Value, sums: Value) -> Value:
    """sum((x - zero) * w) is sum(x * w) - zero * sum(w)."""
    return total if zero.scalar == 0 else b.Sub(total, b.Mul(b.Cast(zero, to=total.dtype), sums))


def with_sign(b: Builder, x: Value, dtype: DType) -> Value:
    """`x` moved by 128 into the other 8-bit type. Differences stay as they were."""
    if x.dtype == dtype:
        return x
    return b.BitwiseXor(b.Cast(x, to=dtype), np.array(128, np.uint8).view(dtype))
