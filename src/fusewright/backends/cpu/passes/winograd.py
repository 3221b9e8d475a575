"""Winograd's methods: for each 3x3 layer the best patch size, and then his inner product."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from fusewright.backends.common.integers import as_bytes
from fusewright.backends.cpu.codegen.dot import I8, I16
from fusewright.backends.cpu.codegen.vector import F32, I32
from fusewright.backends.cpu.kernels.micro import micro_kernel
from fusewright.backends.cpu.kernels.tile import Tile
from fusewright.backends.cpu.kernels.winograd import block_patches
from fusewright.backends.cpu.ops.winograd import winograd_conv
from fusewright.backends.cpu.passes import bfloat
from fusewright.backends.cpu.passes.pairs import pair_rules
from fusewright.backends.cpu.passes.resunit import RESUNIT
from fusewright.backends.cpu.targets import Target
from fusewright.ir import dims
from fusewright.ir.builder import Builder
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ops.batch_norm import MOMENTS
from fusewright.passes.patterns import constant, op
from fusewright.passes.pipeline import Context, Pass
from fusewright.passes.rewrite import require, rewrite_pass, rule
from fusewright.passes.sensitivity import magnifiers

DIRECT = (1, 1)
PATCHES = (DIRECT, (2, 1), (4, 1), (2, 2), (4, 2), (2, 4), (4, 4))

MEMORY_BYTES_PER_CYCLE = 5
CACHE_BYTES_PER_CYCLE = 8
"""What one core can stream from memory, and from the shared cache."""
TRANSFORM_CYCLES = 4
"""For each vector that enters or leaves the domain, cache misses included."""


def cycles(target: Target, patch: tuple[int, int], shape: tuple[int, ...], channels: int) -> float:
    """The estimated cycles of a 3x3 convolution with a result of `shape`, using `patch`.

    A larger patch saves arithmetic, but its filters are larger, and a layer with few pixels waits
    for them. The number of threads plays no part, as results must not depend on it.
    """
    (images, height, width, filters), (tall, wide) = shape, patch
    tile = Tile.best(target, F32, filters)
    vectors = math.ceil(filters / tile.width) * tile.vectors
    points = (tall + 2) * (wide + 2)
    patches = images * math.ceil(height / tall) * math.ceil(width / wide)
    weight_bytes = 4 * points * channels * vectors * tile.lanes
    overhead = 0 if patch == DIRECT else 6  # Starting and storing a tile, in channels' worth.
    arithmetic = patches * points * (channels + overhead) * vectors / 2
    streaming = weight_bytes / MEMORY_BYTES_PER_CYCLE
    if patch == DIRECT:
        return max(arithmetic, streaming)
    if weight_bytes > target.cache_bytes:
        blocks = math.ceil(patches / block_patches(target, tile, points, channels, filters))
        streaming += max(blocks - 2, 0) * weight_bytes / CACHE_BYTES_PER_CYCLE
    transforms = patches * points * (math.ceil(channels / tile.lanes) + vectors) * TRANSFORM_CYCLES
    return max(arithmetic, streaming) + transforms


def _is_plain(conv: Node) -> bool:
    attrs, w = conv.attrs, conv.inputs[1]
    dense = attrs["strides"] == attrs["dilations"] == (1, 1) and attrs["group"] == 1
    return bool(dense and w.shape[2:] == (3, 3) and w.size != 0)


def _costs(target: Target, context: Context, conv: Node) -> dict[tuple[int, int], float]:
    shape = tuple(max(context.estimate(size), 1) for size in conv.output.shape)
    (channels,) = dims.static(conv.inputs[1].shape[1:2])
    return {patch: cycles(target, patch, shape, channels) for patch in PATCHES}


def beats_winograd(target: Target, context: Context, conv: Node, speed_up: float) -> bool:
    """Whether a direct method is the best for `conv`, if it has this `speed_up` over float32."""
    costs = _costs(target, context, conv) if _is_plain(conv) else {DIRECT: 1}
    return costs[DIRECT] / speed_up <= min(costs.values())


def _rules(target: Target, magnifier: Callable[[Node], Node | None]) -> Pass:
    """`magnifier` gives a node that cannot bear noise in a convolution's result, if any."""

    @rule(op("conv_nhwc", "x", constant("w")))
    def in_integers(b: Builder, context: Context, root: Node, x: Value, w: Value) -> Value | None:
        """Winograd on int16. It is exact, and pays unless one instruction can multiply bytes."""
        for_bytes = micro_kernel(target, I8)
        if not _is_plain(root) or w.dtype != I32 or (for_bytes and for_bytes.instructions == 1):
            return None
        assert w.data is not None
        filters, channels = dims.static(w.shape[:2])
        require(
            as_bytes(b, x) and abs(w.data.astype(np.int64)).max() < 256,
            "an operand has more than 9 bits",
        )
        require(4 * 255 * abs(w.data).sum((1, 2, 3)).max() < 2**31, "a sum could overflow 32 bits")
        pixels = context.estimate(dims.prod(root.output.shape[:-1]))
        require(
            channels % 2 == 0 and min(channels, filters, pixels) >= 32,
            "direct convolution is cheaper here",
        )
        x, w, tile = b.Cast(x, to=I16), b.Cast(w, to=I16), Tile.best(target, I16, filters)
        return winograd_conv(b, x, w, (2, 2), tile.width, root.attrs["pads"])

    @rule(op("conv_nhwc", "x", constant("w")))
    def cheaper(b: Builder, context: Context, root: Node, x: Value, w: Value) -> Value | None:
        attrs = root.attrs
        if not _is_plain(root) or w.dtype != F32:
            return None
        (filters,), costs = dims.static(w.shape[:1]), _costs(target, context, root)
        speed_up = bfloat.speed_up(target, context, w)
        patch = min(costs, key=lambda patch: costs[patch] / (speed_up if patch == DIRECT else 1))
        require(patch != DIRECT, "direct convolution is cheaper here")
        require(w.data is not None and np.isfinite(w.data).all(), "a weight is not finite")
        if reader := magnifier(root):
            require(False, f"its rounding noise would reach {reader.label}")
        return winograd_conv(b, x, w, patch, Tile.best(target, F32, filters).width, attrs["pads"])

    return rewrite_pass("winograd", [cheaper, in_integers])


@cache
def winograd(target: Target) -> Pass:
    def run(graph: Graph, context: Context) -> Graph:
        """Skip what `resunit` will fuse: only direct convolutions gather batch statistics."""
        measured = RESUNIT in context.passes and any(n.op is MOMENTS for n in graph.nodes)
        if measured:
            return graph
        graph = _rules(target, magnifiers(graph)).run(graph, context)
        if not target.adders or context.precision != "fp32" or os.environ.get("NOP"):
            return graph
        rules = pair_rules(target, magnifiers(graph, keeps_zeros=True))
        return rewrite_pass("winograd", rules).run(graph, context)

    return replace(_rules(target, lambda conv: None), run=run)
