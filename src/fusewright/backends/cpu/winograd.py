"""Choosing, layer by layer, between direct convolution and Winograd's two sizes."""

from __future__ import annotations

import math
from functools import cache

import numpy as np

from fusewright.codegen.targets import Target
from fusewright.codegen.vector import F32
from fusewright.ir import dims
from fusewright.ir.builder import Builder
from fusewright.ir.graph import Node, Value
from fusewright.kernels.tile import Tile
from fusewright.kernels.winograd import block_patches
from fusewright.ops.winograd import POINTS, winograd_conv
from fusewright.passes.patterns import constant, op
from fusewright.passes.pipeline import Context, Pass
from fusewright.passes.rewrite import require, rewrite_pass, rule

MEMORY_BYTES_PER_CYCLE = 6
CACHE_BYTES_PER_CYCLE = 12
"""What one core can stream from memory, and from the shared cache."""
TRANSFORM_CYCLES = 5
"""For each vector that enters or leaves the domain, cache misses included."""


def cycles(target: Target, size: int, shape: tuple[int, ...], channels: int) -> float:
    """An estimate for a result of `shape`. A `size` of 1 stands for direct convolution.

    It does not depend on the number of threads, as results must not.
    """
    images, height, width, filters = shape
    tile = Tile.best(target, F32, filters)
    vectors = math.ceil(filters / tile.width) * tile.vectors
    points, patches = (size + 2) ** 2, images * math.ceil(height / size) * math.ceil(width / size)
    weight_bytes = 4 * points * channels * vectors * tile.lanes
    overhead = 0 if size == 1 else 6  # Starting and storing a tile, in steps of its inner loop.
    arithmetic = patches * points * (channels + overhead) * vectors / 2
    streaming = weight_bytes / MEMORY_BYTES_PER_CYCLE
    if size == 1:
        return max(arithmetic, streaming)
    if 2 * weight_bytes > target.cache_bytes:
        blocks = math.ceil(patches / block_patches(target, tile, size, channels))
        streaming += (blocks - 1) * weight_bytes / CACHE_BYTES_PER_CYCLE
    transforms = patches * points * (math.ceil(channels / tile.lanes) + vectors) * TRANSFORM_CYCLES
    return max(arithmetic, streaming) + transforms


@cache
def winograd(target: Target) -> Pass:
    @rule(op("conv_nhwc", "x", constant("w")))
    def cheaper(b: Builder, context: Context, root: Node, x: Value, w: Value) -> Value | None:
        attrs = root.attrs
        plain = attrs["strides"] == attrs["dilations"] == (1, 1) and attrs["group"] == 1
        if not plain or w.shape[2:] != (3, 3) or w.dtype != F32 or w.size == 0:
            return None
        filters, channels = dims.static(w.shape[:2])
        shape = tuple(max(context.estimate(size), 1) for size in root.output.shape)
        size = min((1, *POINTS), key=lambda size: cycles(target, size, shape, channels))
        require(size > 1, "direct convolution is cheaper here")
        require(w.data is not None and np.isfinite(w.data).all(), "a weight is not finite")
        return winograd_conv(b, x, w, size, Tile.best(target, F32, filters).width, attrs["pads"])

    return rewrite_pass("winograd", [cheaper], written_for="conv_nhwc winograd_conv")
