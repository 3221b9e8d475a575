"""Dropout in training mode. Its mask is a hash of a counter, so a resumed run draws the same."""

from __future__ import annotations

import numpy as np

from fusewright.ir.builder import Builder
from fusewright.ir.graph import Node, Value
from fusewright.ops import compose

_ROUNDS = ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1))
"""The shifts and factors with which MurmurHash3 ends."""


def rate_of(node: Node) -> float | None:
    """The share that `node` drops, if it is a Dropout with a fixed rate and mode."""
    if node.op.name != "onnx_numpy" or node.attrs["op_type"] != "Dropout":
        return None
    x, *settings = node.inputs
    known = [value.data.item() for value in settings if value.data is not None and value.size == 1]
    if not x.ranked or len(known) < len(settings):
        return None
    rate = float(known[0]) if len(known) == 2 else 0.5
    return rate if 0 <= rate < 1 else None


def _mixed(b: Builder, x: Value) -> Value:
    for shift, factor in _ROUNDS:
        x = b.Mul(b.BitwiseXor(x, b.BitShift(x, shift, direction="RIGHT")), factor)
    return x


def dropped(b: Builder, x: Value, rate: float, draw: Value) -> list[Value]:
    """`x` after dropout, and its mask. Each whole number `draw` gives another mask."""
    key = _mixed(b, compose.cast(b, compose.cast(b, draw, np.int32), np.uint32))
    places = compose.cast(b, compose.reshape(b, b.Iota(count=x.size), x.shape), np.uint32)
    kept = b.GreaterOrEqual(_mixed(b, b.BitwiseXor(places, key)), int(rate * 2**32))
    return [b.Where(kept, b.Mul(x, 1 / (1 - rate)), 0), kept]
