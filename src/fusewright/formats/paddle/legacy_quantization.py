"""Paddle's frozen quantized layers, in the Q/DQ form that the integer kernels take.

By default its quantizers multiply whole numbers in float tensors, and dequantize the product.
Dequantizing both operands gives the same.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from fusewright.formats.paddle.program import Block, Declared, Operation, Variable

_PER_TENSOR, _PER_CHANNEL = "fake_dequantize_max_abs", "fake_channel_wise_dequantize_max_abs"
_CONVOLUTIONS = ("conv2d", "conv3d", "depthwise_conv2d")
_PRODUCTS = ("matmul", "legacy_matmul", "matmul_with_flatten")


def dequantize_first(
    body: Block, declared: Mapping[str, Declared], parameters: Collection[str]
) -> list[Operation]:
    """The operations of `body`, with each layer's dequantizer moved to its two operands."""
    readers, writers = Counter(body.reads()), defaultdict[str, list[int]](list)
    for place, op in enumerate(body.operations):
        for name in Block([op]).writes():
            writers[name].append(place)
    steps = [[op] for op in body.operations]
    for place, after in enumerate(body.operations):
        product = after.keywords.get("x")
        if after.kind not in (_PER_TENSOR, _PER_CHANNEL) or not isinstance(product, Variable):
            continue
        if readers[product.name] != 1 or len(writers[product.name]) != 1:
            continue
        (source,) = writers[product.name]
        layer = body.operations[source]
        late = (p for name in after.reads() + after.writes() for p in writers[name] if p > source)
        if list(late) == [place] and (ops := _rewritten(layer, after, declared, parameters)):
            steps[source], steps[place] = ops, []
    return [op for step in steps for op in step]


def _rewritten(
    layer: Operation, after: Operation, declared: Mapping[str, Declared], weights: Collection[str]
) -> list[Operation] | None:
    slot = "filter" if layer.kind in _CONVOLUTIONS else "y"
    x, w, product = layer.keywords.get("x"), layer.keywords.get(slot), after.keywords["x"].name
    if layer.kind not in _CONVOLUTIONS + _PRODUCTS or layer.keywords.get("bias"):
        return None
    if not (x and isinstance(w, Variable) and w.name in weights and product in declared):
        return None
    one, new_x, new_w = (Variable(f"{product}@{part}") for part in ("one", "x", "w"))

    def op(kind: str, result: Variable, **keywords: Any) -> Operation:
        return Operation(kind, after.name, keywords=keywords, results=(result.name,))

    given = after.keywords
    if after.kind == _PER_TENSOR:
        before = [
            op("full", one, value=1, dtype=declared[product].dtype),
            op(_PER_TENSOR, new_x, x=x, scale=given["scale"], max_range=127),
            op(_PER_TENSOR, new_w, x=w, scale=one, max_range=given["max_range"] / 127),
        ]
    else:
        scales, bits = given["scales"], given["quant_bits"]
        axes = _channel_axes(layer, len(declared[w.name].shape), len(declared[product].shape))
        axis = axes.get(given.get("x_num_col_dims", 1))
        if axis is None or not isinstance(scales, tuple) or not len(scales) == len(bits) == 2:
            return None
        before = [
            op(_PER_CHANNEL, new_x, x=x, scales=scales[1], quant_bits=bits[1:]),
            op(_PER_CHANNEL, new_w, x=w, scales=scales[0], quant_bits=bits[:1], quant_axis=axis),
        ]
    operands = {"x": new_x, slot: new_w}
    return [*before, replace(layer, keywords=layer.keywords | operands, results=after.results)]


def _channel_axes(layer: Operation, weight_rank: int, rank: int) -> dict[int, int]:
    """The axis of the layer's result that holds its channels, and that of its weights."""
    if layer.kind in _CONVOLUTIONS:
        return {rank - 1 if layer.keywords.get("data_format", "").endswith("C") else 1: 0}
    return {rank - 1: 0 if layer.keywords.get("transpose_y") else 1} if weight_rank == 2 else {}
