"""Weights of 4 or 8 bits, with a scale and a zero point for each block. This needs no data.

A few input channels of a decoder's layers are far larger than the rest, on any text. A run on
random tokens finds them, and the errors of their weights count for more.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from fusewright.engine.api import compile
from fusewright.engine.models import load
from fusewright.errors import FusewrightError, InputError
from fusewright.generate.decoder import Decoder
from fusewright.ir.builder import Builder
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.op import Array
from fusewright.ir.rebuild import copy_node, inline, rebuild
from fusewright.ops import compose
from fusewright.ops.blockwise import pack_bits
from fusewright.ops.fused import PRODUCTS, is_group
from fusewright.quant.layers import DEQUANTIZING, QUANTIZED, layer_name
from fusewright.quant.report import Choice, QuantReport
from fusewright.quant.samples import Tracker, silently

BLOCKS = (16, 32, 64, 128, 256)
"""Those that ONNX Runtime has kernels for."""
_EXTRA_STEPS = (0, -1, -0.5, 0.33, 0.67, 1, 1.5, 2)
"""A block's range is tried as this many steps more than there are, which clips its ends."""
_RUNS, _TOKENS = 6, 64
_PIECE = 1 << 16
"""So many weights are searched at a time, to stay in the processor's cache."""


@dataclass(frozen=True)
class BlockReport(QuantReport):
    block: int = 0

    def accuracy(self) -> Iterator[str]:
        yield from ["Accuracy was not measured."] * bool(self._quantized)

    def headline(self) -> str:
        return (
            f"{self._quantized} of {len(self.layers)} layers have {self.weight_bits}-bit weights "
            f"in blocks of {self.block}."
        )


def _energies(graph: Graph, products: Iterable[Node], progress: Tracker) -> dict[Node, Array]:
    """For a decoder's products: the mean square of each input channel, on random tokens."""
    b, random, nodes = Builder(), np.random.default_rng(0), list(products)
    watched = {}
    for number, node in enumerate(nodes):
        x = compose.widen(b, node.inputs[0])
        squares = compose.reduce(b, "ReduceMean", b.Mul(x, x), range(x.rank - 1), keep=False)
        watched[f"energy {number}"] = squares
    try:
        decoder = Decoder(graph)
        outputs = watched | {name: graph.outputs[name] for name in decoder.carry}
        probe = graph.with_nodes([*graph.nodes, *b.nodes], outputs)
        engine = compile(probe, backend="reference", passes=())
        runs = [
            engine.stream(carry=decoder.carry).run(decoder.feed(ids, 0))
            for _ in progress(range(_RUNS), "Finding large channels")
            for ids in [random.integers(decoder.vocabulary, size=_TOKENS).tolist()]
        ]
    except FusewrightError:
        return {}
    means = (np.stack([run[name] for run in runs]).mean(0, np.float64) for name in watched)
    return {n: x for n, x in zip(nodes, means, strict=True) if np.isfinite(x).all() and x.any()}


def _search(weights: Array, costs: Array, top: int) -> tuple[Array, Array]:
    """For each column: the scale and zero point with the least sum of squared errors by `costs`."""
    low, high = weights.min(0, initial=0), weights.max(0, initial=0)
    span = np.maximum(high.astype(np.float64) - low, np.finfo(np.float32).tiny)
    unit, middle = (weights / span).astype(np.float32), ((high + low) / span / 2).astype(np.float32)
    least, scales, zeros = np.full_like(low, np.inf), np.zeros_like(low), np.zeros_like(low)
    for extra in _EXTRA_STEPS:
        zero = np.rint(top / 2 - middle * (top + extra)).clip(0, top)
        steps = np.rint(unit * (top + extra))
        np.minimum(np.maximum(steps, -zero, out=steps), top - zero, out=steps)
        weighed = steps * costs
        scale = _dots(weighed, unit) / _dots(weighed, steps).clip(1e-30)
        steps *= scale
        steps -= unit
        better = (error := _dots(steps * costs, steps)) < least
        for best, found in ((least, error), (scales, scale), (zeros, zero)):
            np.copyto(best, found, where=better)
    return scales * span, zeros


def _dots(x: Array, y: Array) -> Any:
    return np.einsum("ij,ij->j", x, y)


def round_blocks(matrix: Array, bits: int, block: int, energy: Array | None = None) -> list[Array]:
    """The operands of `dequantize_blocks` that come nearest to `matrix`.

    `energy` is that of the input channel for each row. No row is left out of account.
    """
    (depth, columns), top = matrix.shape, (1 << bits) - 1
    parts, count = [], max(_PIECE // depth, 1)
    energy = np.ones(depth) if energy is None else energy + np.median(energy) / 10
    energy = np.pad((energy / energy.max()).clip(1e-12), (0, -depth % block)).reshape(-1, block)
    costs = np.tile(np.ascontiguousarray(energy.T, np.float32), min(count, columns))
    for start in range(0, columns, count):
        rows = np.pad(matrix[:, start : start + count].T, [(0, 0), (0, -depth % block)])
        weights = np.ascontiguousarray(rows.reshape(-1, block).T, np.float32)
        scales, zeros = _search(weights, costs[:, : weights.shape[1]], top)
        scales = scales.astype(matrix.dtype)
        steps = np.rint(weights / np.where(scales, scales, 1)) + zeros
        packed = pack_bits(steps.clip(0, top).astype(np.uint8).T, bits)
        parts.append((packed, scales, zeros.astype(np.uint8)))
    whole = map(np.concatenate, zip(*parts, strict=True))
    return [array.reshape(columns, -1, *array.shape[1:]) for array in whole]


def _weights(node: Node) -> Value:
    """The second operand, as a view of the stored constant if it is one that was transposed."""
    w = node.inputs[1]
    if w.node and w.node.op.name == "Transpose" and w.node.inputs[0].data is not None:
        return compose.transpose(Builder(), w.node.inputs[0], w.node.attrs["perm"])
    return w


def _obstacle(node: Node) -> str | None:
    w = _weights(node)
    if node.op.name != "MatMul":
        return "only matrix products take blocks"
    if w.dtype.kind in "iu" or (w.node and w.node.op.name in DEQUANTIZING):
        return QUANTIZED
    if w.data is None:
        return "its second operand is not constant"
    if w.dtype not in (np.float32, np.float16):
        return f"it computes in {w.dtype}"
    if not w.data.size or w.rank != 2:
        return "its weights are empty, or a stack of matrices"
    return None if np.isfinite(w.data).all() else "its weights are not all finite"


def _identity(w: Value) -> Hashable:
    assert w.data is not None
    return w.data.ctypes.data, w.data.shape, w.data.strides


def quantize_blocks(
    model: Any, bits: Any, block: Any, progress: Tracker = silently
) -> tuple[Graph, BlockReport]:
    """Products in the bodies of branches and loops too. Those that share weights still do."""
    if not isinstance(bits, Integral) or bits not in (4, 8):
        raise InputError(f"Weights in blocks have 4 or 8 bits, not {bits!r}.")
    if not isinstance(block, Integral) or block not in BLOCKS:
        raise InputError(f"block must be one of {', '.join(map(str, BLOCKS))}, not {block!r}.")
    bits, block = int(bits), int(block)
    graph = inline(load(model), is_group)
    reasons = {node: _obstacle(node) for node in graph.walk() if node.op.name in PRODUCTS}
    chosen = {node.output: _weights(node) for node, why in reasons.items() if not why}
    operands: dict[Hashable, list[Value]] = {}
    energies = _energies(graph, (node for node in graph.nodes if node.output in chosen), progress)
    for node in progress([node for node, why in reasons.items() if not why], "Rounding weights"):
        w = chosen[node.output]
        if w.data is not None and _identity(w) not in operands:
            names = (f"{w.name or 'weight'}.{part}" for part in ("packed", "scales", "zeros"))
            arrays = zip(round_blocks(w.data, bits, block, energies.get(node)), names, strict=True)
            operands[_identity(w)] = [Builder().constant(x, name=name) for x, name in arrays]

    def visit(b: Builder, node: Node) -> Sequence[Value]:
        if w := chosen.get(node.output):
            sizes = {"bits": bits, "block": block, "depth": w.shape[0]}
            matrix = b.dequantize_blocks(*operands[_identity(w)], **sizes)
            node = replace(node, inputs=(node.inputs[0], matrix))
        return copy_node(b, node.with_bodies(lambda body: rebuild(body, visit)))

    done = f"int{bits}", "a scale and a zero point for each block"
    choices = [
        Choice(layer_name(node), node.op.name, *(("float", why) if why else done))
        for node, why in reasons.items()
        if why is not QUANTIZED
    ]
    return rebuild(graph, visit), BlockReport(choices, None, 0, None, bits, block=block)
