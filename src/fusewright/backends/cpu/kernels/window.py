"""Pooling, and convolution with tiny groups: a window slides over each vector of channels.

A vector holds neighbouring channels. A few neighbouring pixels are computed together, so that an
input pixel is loaded once for all the windows that cover it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any

from fusewright.backends.cpu.codegen import vector_math
from fusewright.backends.cpu.codegen.memory import Register
from fusewright.backends.cpu.codegen.vector import I32, Vec, fma
from fusewright.backends.cpu.kernels.elements import element, finish
from fusewright.backends.cpu.kernels.kernel import Kernel, Span, per_task
from fusewright.backends.cpu.kernels.record import kernel
from fusewright.ir import dims
from fusewright.ir.dims import Size
from fusewright.ir.expr import Index, unflatten
from fusewright.ops.reduction import extreme
from fusewright.ops.window import Axis, window_axes
from fusewright.passes.fusion import loads_bytes

TASK_READS = 1 << 16
MOST_UNROLLED_TAPS = 9
STRIP = 6
"""A tall window goes down so many lines with one vector of channels, which stays in first-level
cache meanwhile."""

Combine = Callable[[Vec, Vec, Any], Vec]
"""(total, input, what `weight` gave for the tap) to the new total."""


def _slide(
    k: Kernel,
    axes: Sequence[Axis],
    neutral: float,
    combine: Combine,
    weight: Callable[[Index, Span], Any] = lambda tap, span: None,
    conclude: Callable[[Vec, Index], Vec] = lambda total, pixel: total,
) -> None:
    x = k.anchor.inputs[0]
    *line_shape, width, channels = k.anchor.output.shape
    *outer, inner = axes
    pixels = _pixels_together(k, inner, width)
    unrolled = inner.taps if inner.taps <= MOST_UNROLLED_TAPS else 1
    reach = (pixels - 1) * inner.stride + inner.span
    bytes_only = x.dtype.itemsize == 1 and k.results[0].dtype.itemsize == 1
    lanes = k.lanes_for(channels, 4 if bytes_only else 1)
    staged = k.stack(x.dtype, pixels, lanes)

    def accumulate(
        totals: list[Register], at: Index, tap: Index, start: Size, span: Span, edge: bool
    ) -> None:
        """One row of taps. `at` is the input line, and `start` the first position on it."""
        with k.loop(inner.taps // unrolled) as first:
            weights = [weight((*tap, first + j), span) for j in range(unrolled)]
            under: dict[int, list[tuple[int, int]]] = {}
            for i in range(pixels):
                for j in range(unrolled):
                    under.setdefault(i * inner.stride + j * inner.dilation, []).append((i, j))
            origin = start + first * inner.dilation
            for offset, uses in sorted(under.items()):
                with k.when(k.inside(origin + offset, inner.size)) if edge else nullcontext():
                    loaded = element(k, x, (*at, origin + offset, span.position), span)
                    for i, j in uses:
                        totals[i].set(combine(totals[i].get(), loaded, weights[j]))

    def compute(line: Size, first_pixel: Size, span: Span) -> None:
        (image, *place), start = unflatten(line, line_shape), inner.source(first_pixel, 0)
        totals = [k.variable(k.constant(neutral, x.dtype, lanes)) for _ in range(pixels)]
        for interior in k.branches(k.less(-1, start) & k.less(start + reach - 1, inner.size)):
            with k.grid([axis.taps for axis in outer]) as tap, ExitStack() as checks:
                source = [axis.source(i, j) for axis, i, j in zip(outer, place, tap, strict=True)]
                for axis, position in zip(outer, source, strict=True):
                    checks.enter_context(k.when(k.inside(position, axis.size)))
                accumulate(totals, (image, *source), tap, start, span, not interior)
        for i, total in enumerate(totals):
            (staged + i * lanes).store(total.get())
        count = pixels if width % pixels == 0 else dims.minimum(pixels, width - first_pixel)
        with k.loop(count) as n:
            result = conclude((staged + n * lanes).load(lanes), (*place, first_pixel + n))
            finish(k, line * width + first_pixel + n, span, result)

    work = pixels * channels * math.prod(axis.taps for axis in axes)
    groups = dims.ceildiv(width, pixels)
    tall = outer and outer[-1].taps > 3 and k.estimate(line_shape[-1]) >= 2 * STRIP
    strip = STRIP if tall else 1
    most_groups = per_task(TASK_READS, work * strip)
    most_lines = per_task(most_groups, groups) * strip
    grid = [dims.prod(line_shape), groups]
    if k.lines:  # With three spatial axes, a chain's line is a whole plane.
        first, count = (k.settle(n * dims.prod(line_shape[2:])) for n in k.lines)
        blocks: Sequence[tuple[Size, Size]] = [(first, count), (0, groups)]
    else:
        blocks = k.blocks(grid, [most_lines, most_groups])
    lines, run = blocks
    with (
        k.loop(dims.ceildiv(lines[1], strip), step=strip) as top,
        k.loop(run[1], start=run[0]) as group,
    ):
        height = dims.minimum(strip, lines[1] - top) if tall else 1
        for span in k.spans(channels, lanes=lanes):
            with k.loop(height, start=lines[0] + top) as line:
                compute(line, group * pixels, span)


def _pixels_together(k: Kernel, inner: Axis, width: Size) -> int:
    """How many output pixels to compute at once: many, but with few wasted at the end of a line."""
    most = min(8, k.target.registers - min(inner.taps, MOST_UNROLLED_TAPS) - 3)
    typical = max(k.estimate(width), 1)
    return min(range(1, most + 1), key=lambda n: math.ceil(typical / n) * (n + 3))


def _pool_axes(k: Kernel) -> list[Axis]:
    return window_axes(k.anchor.inputs[0].shape[1:-1], **k.anchor.attrs)


@kernel(
    "max_pool_nhwc", lowered_from=("MaxPool",), dtypes=("float", "int", "uint"), loads=loads_bytes
)
def max_pool(k: Kernel) -> None:
    lowest = extreme(k.anchor.output.dtype, highest=False)
    _slide(k, _pool_axes(k), lowest, lambda best, x, _: vector_math.maximum(best, x))


@kernel("average_pool_nhwc", lowered_from=("AveragePool",), loads=loads_bytes)
def average_pool(k: Kernel) -> None:
    axes = _pool_axes(k)

    def counted(axis: Axis, output: Size) -> Size:
        """How many taps of one window count along one axis."""
        padded: tuple[Size, Size] = -axis.before, axis.size + axis.after
        low, high = padded if k.anchor.attrs["count_include_pad"] else (0, axis.size)
        if not axis.ceil_mode and (low, high) == padded:
            return axis.taps
        start = axis.source(output, 0)
        first, end = (
            dims.clamp(dims.ceildiv(n - start, axis.dilation), 0, axis.taps) for n in (low, high)
        )
        return end - first

    def divide(total: Vec, pixel: Index) -> Vec:
        count = dims.prod(counted(axis, i) for axis, i in zip(axes, pixel, strict=True))
        return total / k.index(count).to(I32).to(total.dtype)

    _slide(k, axes, 0, lambda total, x, _: total + x, conclude=divide)


@kernel(
    "depthwise_conv",
    dtypes=("float", "int32", "int64"),
    loads=loads_bytes,
    flops=lambda node: 2 * node.output.size * dims.prod(node.inputs[1].shape[:-1]),
)
def depthwise(k: Kernel) -> None:
    x, w = k.anchor.inputs
    _slide(
        k,
        window_axes(x.shape[1:-1], dims.static(w.shape[:-1]), **k.anchor.attrs),
        0,
        lambda total, x, weight: fma(x, weight, total),
        lambda tap, span: span.load(k.at(w, *tap, span.start)),
    )


@kernel(
    "small_group_conv",
    dtypes=("float32",),
    loads=loads_bytes,
    flops=lambda node: 2 * node.output.size * dims.prod(node.inputs[1].shape[:-1]),
)
def small_groups(k: Kernel) -> None:
    """Each channel of a group is spread over the group's lanes in turn."""
    x, w = k.anchor.inputs
    *taps, each = dims.static(w.shape[:-1])

    def combine(total: Vec, x: Vec, weights: list[Vec]) -> Vec:
        for i, weight in enumerate(weights):
            spread = x.splat(weight.lanes).shuffle([n - n % each + i for n in range(weight.lanes)])
            total = fma(spread, weight, total)
        return total

    _slide(
        k,
        window_axes(x.shape[1:-1], taps, **k.anchor.attrs),
        0,
        combine,
        lambda tap, span: [span.load(k.at(w, *tap, i, span.start)) for i in range(each)],
    )
