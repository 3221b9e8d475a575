"""Winograd's methods: for each convolution the best patch size, and then his inner product."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from fusewright.backends.common.integers import as_bytes, less_zero_point, narrowed
from fusewright.backends.cpu.codegen.dot import I8, I16
from fusewright.backends.cpu.codegen.vector import F32, I32
from fusewright.backends.cpu.kernels.tile import Tile
from fusewright.backends.cpu.kernels.winograd import block_patches
from fusewright.backends.cpu.ops.winograd import Transform, as_three, winograd_conv
from fusewright.backends.cpu.passes import bfloat
from fusewright.backends.cpu.passes.integer import multiplies_bytes
from fusewright.backends.cpu.passes.padding import share_multiplied
from fusewright.backends.cpu.passes.pairs import may_pair, pair_rules
from fusewright.backends.cpu.passes.resunit import RESUNIT
from fusewright.backends.cpu.targets import Target
from fusewright.ir import dims
from fusewright.ir.builder import Builder
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.op import Array, DType
from fusewright.ops.batch_norm import MOMENTS
from fusewright.passes.patterns import constant, op
from fusewright.passes.pipeline import Context, Pass
from fusewright.passes.rewrite import require, rewrite_pass, rule
from fusewright.passes.sensitivity import magnifiers

DIRECT = (1, 1)
PATCHES = (DIRECT, (2, 1), (4, 1), (2, 2), (4, 2), (2, 4), (4, 4), (1, 2), (1, 4))

SMALLEST_GROUP = 16
"""Groups of fewer channels have kernels of their own, which the costs here do not describe."""

MEMORY_BYTES_PER_CYCLE = 5
CACHE_BYTES_PER_CYCLE = 8
"""What one core can stream from memory, and from the shared cache."""
TRANSFORM_CYCLES = 4
"""For each vector that enters or leaves the domain, cache misses included."""
UNHIDDEN = 0.25
"""The share of streaming or of arithmetic, whichever is shorter, that the other does not hide."""


def cycles(
    target: Target, context: Context, conv: Node, patch: tuple[int, int], weights: DType
) -> float:
    """The estimated cycles for one group of `conv`, with `patch` and `weights` of that dtype.

    A larger patch saves arithmetic, but its filters are larger, and a layer with few pixels waits
    for them. The number of threads plays no part, as results must not depend on it.
    """
    images, *size, filters = (max(context.estimate(n), 1) for n in conv.output.shape)
    channels, *window = dims.static(conv.inputs[1].shape[1:])
    filters = max(filters // conv.attrs["group"], 1)
    tile, transforms = Tile.best(target, weights, filters), [Transform(n) for n in (1, *patch)]
    vectors = math.ceil(filters / tile.width) * tile.vectors
    points = math.prod(t.points for t in transforms)
    pieces = math.prod(map(Transform.pieces, transforms, as_three(window)))
    apart = [1, *as_three(conv.attrs["dilations"] if patch != DIRECT else [1])[1:]]
    patches = images * math.prod(
        dims.static(map(Transform.patches, transforms, as_three(size), apart))
    )
    cells = pieces * channels // tile.micro.cell
    weight_bytes = 4 * points * cells * vectors * tile.lanes
    overhead = 0 if patch == DIRECT else 6  # Starting and storing a tile, in cells' worth.
    # A product that takes several instructions has three pipes for them, and not two.
    fused = weights == F32 or "unsigned_bytes" in target.micro_kernels
    each = 1 if fused else max(tile.micro.instructions * 2 / 3, 1)
    arithmetic = patches * points * (cells + overhead) * vectors / 2 * each
    streaming = weight_bytes / MEMORY_BYTES_PER_CYCLE
    if patch == DIRECT:
        return max(arithmetic * share_multiplied(context, conv), streaming)
    if weight_bytes > target.cache_bytes:
        blocks = math.ceil(patches / block_patches(target, tile, points, cells, filters))
        streaming += max(blocks - 2, 0) * weight_bytes / CACHE_BYTES_PER_CYCLE
    moved = pieces * math.ceil(channels / tile.micro.cell / tile.lanes) + vectors
    products = max(arithmetic, streaming) + UNHIDDEN * min(arithmetic, streaming)
    return products + patches * points * moved * TRANSFORM_CYCLES


def _patches(conv: Node) -> list[tuple[int, int]]:
    """Those that could serve `conv`."""
    attrs, w = conv.attrs, conv.inputs[1]
    if {*attrs["strides"]} != {1} or w.rank > 5 or w.size == 0:
        return []
    if attrs["group"] > 1 and not dims.proves_at_most(SMALLEST_GROUP, w.shape[1]):
        return []
    window = as_three(dims.static(w.shape[2:]))[1:]
    fitting = (
        p for p in PATCHES if all(n == 1 or taps > 1 for n, taps in zip(p, window, strict=True))
    )
    return [patch for patch in fitting if patch != DIRECT]


def _costs(target: Target, context: Context, conv: Node) -> dict[tuple[int, int], float]:
    return {patch: cycles(target, context, conv, patch, F32) for patch in _patches(conv)}


def _direct(target: Target, context: Context, conv: Node, weights: DType = F32) -> float:
    return cycles(target, context, conv, DIRECT, weights) if DIRECT in PATCHES else math.inf


def _stays_exact(w: Array, patch: tuple[int, int]) -> bool:
    """Whether the transformed filters fit 16 bits, and the scaled sums of bytes 32."""
    transforms = [Transform(length, whole=True) for length in patch]
    growth = math.prod(abs(t.of_filters()).sum(1).max() for t in transforms)
    scale, sizes = math.prod(t.scale for t in transforms), abs(w.astype(np.int64))
    largest_sum = 255 * sizes.reshape(len(w), -1).sum(1).max()
    return bool(growth * sizes.max() < 2**15 and (scale & -scale) * largest_sum < 2**31)


def beats_winograd(target: Target, context: Context, conv: Node, speed_up: float) -> bool:
    """Whether a direct method is the best for `conv`, if it has this `speed_up` over float32."""
    costs = _costs(target, context, conv).values()
    return not costs or _direct(target, context, conv) / speed_up <= min(costs)


def _rules(target: Target, magnifier: Callable[[Node], Node | None]) -> Pass:
    """`magnifier` gives a node that cannot bear noise in a convolution's result, if any."""

    @rule(op("conv_nhwc", "x", constant("w")))
    def in_integers(b: Builder, context: Context, root: Node, x: Value, w: Value) -> Value | None:
        """Half as many products fit an instruction as of bytes, and there are a quarter as many."""
        if w.dtype != I32 or w.data is None or target.tiles or not (patches := _patches(root)):
            return None
        (filters, channels), found = dims.static(w.shape[:2]), as_bytes(b, x)
        require(found and found.zero.size == 1, "its input is not bytes with one zero point")
        assert found
        plain = I8 if multiplies_bytes(target, narrowed(b, w, I8), 1) else I16
        costs = {patch: cycles(target, context, root, patch, I16) for patch in patches}
        direct = _direct(target, context, root, plain)
        cheaper = sorted((p for p in patches if costs[p] < direct), key=costs.__getitem__)
        require(cheaper and channels % 2 == 0, "direct convolution is cheaper here")
        patch = next((patch for patch in cheaper if _stays_exact(np.asarray(w.data), patch)), None)
        require(patch, "a sum could overflow")
        assert patch
        zero = b.Reshape(found.zero, shape=())
        width = Tile.best(target, I16, filters // root.attrs["group"]).width
        fill = [] if zero.scalar == 0 else [zero]
        total = winograd_conv(b, root, found.x, b.Cast(w, to=I16), patch, width, *fill)
        sums = b.Reshape(b.ReduceSum(w, axes=range(1, w.rank)), shape=w.shape[:1])
        return less_zero_point(b, total, zero, sums)

    @rule(op("conv_nhwc", "x", constant("w")))
    def cheaper(b: Builder, context: Context, root: Node, x: Value, w: Value) -> Value | None:
        if w.dtype != F32 or not (costs := _costs(target, context, root)):
            return None
        (filters,), patch = dims.static(w.shape[:1]), min(costs, key=costs.__getitem__)
        direct = _direct(target, context, root) / bfloat.speed_up(target, context, w)
        require(costs[patch] < direct, "direct convolution is cheaper here")
        require(w.data is not None and np.isfinite(w.data).all(), "a weight is not finite")
        if reader := magnifier(root):
            require(False, f"its rounding noise would reach {reader.label}")
        width = Tile.best(target, F32, filters // root.attrs["group"]).width
        return winograd_conv(b, root, x, w, patch, width)

    return rewrite_pass("winograd", [cheaper, in_integers])


@cache
def winograd(target: Target) -> Pass:
    def run(graph: Graph, context: Context) -> Graph:
        """Skip what `resunit` will fuse: only direct convolutions gather batch statistics."""
        measured = RESUNIT in context.passes and any(n.op is MOMENTS for n in graph.nodes)
        if measured:
            return graph
        graph = _rules(target, magnifiers(graph)).run(graph, context)
        if not may_pair(target, graph, context):
            return graph
        rules = pair_rules(target, magnifiers(graph, keeps_zeros=True))
        return rewrite_pass("winograd", rules).run(graph, context)

    return replace(_rules(target, lambda conv: None), run=run)
