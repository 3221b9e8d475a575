"""A 16-bit `precision`: which float32 tensors of a region are kept in 16 bits.

Kernels widen what they load, and accumulate in float32.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from fusewright.backends.common.records import KernelRecords
from fusewright.backends.common.storage import Storage
from fusewright.backends.native import Stretch
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.op import Array, DType
from fusewright.ops.fused import is_group
from fusewright.passes.sensitivity import ROUNDINGS, casts_to_integers, is_layer

SMALL_WEIGHTS = 4096
"""Biases, scales and the like take no time to load, and are kept as they are."""
SHALLOW_PRODUCT = 4
"""A product of up to this many terms makes angles of positions and frequencies, and is no layer
whose operands are worth narrowing."""
_PIECE = 1 << 16
_PERIODIC = ("Sin", "Cos", "Tan")
_STEEP_AT_ZERO = {"Log": 0, "Sqrt": 0, "Reciprocal": 0, "Div": 1}
"""Each with the operand that is meant."""

HALF_FORMATS: dict[str, DType] = {
    "fp16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
}


def fits(data: Array, dtype: DType) -> bool:
    with np.errstate(over="ignore"):
        return bool(np.isfinite(np.array(abs(data).max(initial=0)).astype(dtype)))


def is_exact_in(data: Array, dtype: DType) -> bool:
    """Whether `dtype` holds all of `data`, which is float32. Most fail in their first numbers."""
    pieces: Any = np.nditer(data, ["external_loop", "buffered", "zerosize_ok"], buffersize=_PIECE)
    with np.errstate(all="ignore"):
        return all((piece.astype(dtype).astype(data.dtype) == piece).all() for piece in pieces)


def _trace_exact(nodes: Sequence[Node], exact: set[Value], root: Callable[[Value], Value]) -> None:
    """Add to `exact` the values that become angles or are rounded to whole numbers.

    Their absolute error counts: float16 holds an angle of 3,000 only to the nearest 2 radians.
    So too what a logarithm or a root is taken of, and divisors: float16 holds neither the epsilon
    that guards them, nor its reciprocal, nor a sum of squares.
    """
    for node in reversed(nodes):
        operands: Sequence[Value] = node.inputs
        if is_group(node):
            body: Graph = node.attrs["body"]
            results = list(zip(body.outputs.values(), node.outputs, strict=True))
            inner = {own for own, value in results if root(value) in exact}
            _trace_exact(body.nodes, inner, lambda value: value)
            exact.update(root(value) for own, value in results if own in inner)
            operands = [x for own, x in zip(body.inputs, operands, strict=True) if own in inner]
        elif not (node.op.name in (*_PERIODIC, *ROUNDINGS) or casts_to_integers(node)):
            passes_on = not is_layer(node) or _is_shallow(node)
            if not passes_on or exact.isdisjoint(map(root, node.outputs)):
                operands = _steep_operands(node)
                if operands and node.op.name in ("Reciprocal", "Pow"):
                    exact.add(root(node.output))
        exact.update(map(root, operands))


def _steep_operands(node: Node) -> Sequence[Value]:
    if node.op.name == "Pow":
        power = node.inputs[1].scalar
        return node.inputs[:1] if power is None or power < 1 else ()
    return [node.inputs[_STEEP_AT_ZERO[node.op.name]]] if node.op.name in _STEEP_AT_ZERO else ()


def _is_shallow(layer: Node) -> bool:
    return layer.op.family == "matmul" and layer.inputs[0].shape[-1] in range(SHALLOW_PRODUCT + 1)


def half_precision(
    storage: Storage, exported: Collection[Value], kernels: KernelRecords, dtype: DType | None
) -> set[Value]:
    """Large weights, the results of layers, and what is computed from those element by element.

    Masks and sizes, which come from inputs alone, often exceed float16's range. Each kernel's
    record tells of its own exceptions.
    """
    if dtype is None:
        return set()
    half: set[Value] = set()
    full: set[Value] = set()
    _trace_exact(storage.work, full, lambda value: storage[value].root)
    full.update(exported)
    for node in storage.work:
        body: Graph | None = node.attrs["body"] if is_group(node) else None
        parts = body.nodes if body else [node]
        records = kernels.of(parts)
        operands = [storage[value].root for value in node.inputs]
        follows = any(root in half and root.data is None for root in operands)
        narrow = any(record.half_result for record in records) if records else follows
        for value, made in zip(
            node.outputs, body.outputs.values() if body else node.outputs, strict=True
        ):
            suits = narrow and all(record.half_result for record in kernels.of([made.node]))
            (half if suits else full).add(storage[value].root)
        rules = {record.half_operands for record in records}
        if "never" in rules or not all(r.reads_halves(p) for p in parts for r in kernels.of([p])):
            full.update(operands)
        elif "as_made" not in rules:
            weights = (
                (x, x.data) for x in operands if x.data is not None and x.dtype == np.float32
            )
            half.update(x for x, data in weights if data.size > SMALL_WEIGHTS and fits(data, dtype))
    return {value for value in half - full if value.dtype == np.float32}


def half_weights(stretch: Stretch, kernels: KernelRecords, precision: str) -> dict[Value, DType]:
    if (dtype := HALF_FORMATS.get(precision)) is None:
        return {}
    whole = stretch.whole
    half = half_precision(Storage(stretch.nodes, whole), whole, kernels, dtype)
    return {value: dtype for value in half if value.data is not None}
