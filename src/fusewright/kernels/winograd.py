"""3x3 convolution by Winograd's F(2x2, 3x3) or F(4x4, 3x3).

A task transforms a block of input patches, multiplies them with the filters at each point of the
domain, and transforms the sums back, all in scratch. The transforms would smear one infinity over
a whole patch, so a patch whose result is not finite is computed again directly.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from fusewright.codegen.memory import Pointer
from fusewright.codegen.targets import Target
from fusewright.codegen.vector import BOOL, F32, I64, Vec, fma
from fusewright.ir import dims
from fusewright.ir.dims import Size
from fusewright.ir.expr import Index, unflatten
from fusewright.kernels.elements import prefetch_row
from fusewright.kernels.kernel import THREADS, Kernel, share
from fusewright.kernels.product import finish_tile, grid, panel_spans, tile_of
from fusewright.kernels.tile import Tile
from fusewright.ops.winograd import POINTS

Transform = Callable[[Sequence[Vec], Sequence[float]], list[Vec]]


def _combination(weights: Sequence[float], vectors: Sequence[Vec]) -> Vec:
    total = vectors[-1] if weights[-1] == 1 else vectors[-1] * weights[-1]
    for weight, vector in zip(weights[:-1], vectors, strict=False):
        total = total + vector if weight == 1 else fma(vector, weight, total)
    return total


def _with_roots(points: Sequence[float]) -> list[float]:
    """The polynomial in x * x that vanishes at `points`, lowest power first."""
    return [float(c) for c in np.atleast_1d(np.poly([p * p for p in points]))[::-1]]


def _into_domain(d: Sequence[Vec], points: Sequence[float]) -> list[Vec]:
    """The results for a point and its negative share their even and odd parts."""
    rows = [_combination(_with_roots(points), d[::2])]
    for point in points:
        others = _with_roots([p for p in points if p != point])
        even, odd = _combination(others, d[2::2]), _combination(others, d[1:-1:2])
        rows += [fma(odd, point, even), fma(odd, -point, even)]
    return [*rows, _combination(_with_roots(points), d[1::2])]


def _out_of_domain(m: Sequence[Vec], points: Sequence[float]) -> list[Vec]:
    pairs = list(zip(m[1:-1:2], m[2:-1:2], strict=True))
    parts = [a + b for a, b in pairs], [a - b for a, b in pairs]
    rows = []
    for power in range(len(m) - 2):
        weights, vectors = [p**power for p in points], parts[power % 2]
        end = [m[0]] if power == 0 else [m[-1]] if power == len(m) - 3 else []
        rows.append(_combination([*weights, *[1] * len(end)], [*vectors, *end]))
    return rows


def _both_axes(
    transform: Transform, size: int, load: Callable[[int], Vec], store: Callable[[int, Vec], None]
) -> None:
    side = size + 2
    rows = [transform([load(i * side + j) for j in range(side)], POINTS[size]) for i in range(side)]
    for j, column in enumerate(zip(*rows, strict=True)):
        for i, value in enumerate(transform(column, POINTS[size])):
            store(i * len(rows[0]) + j, value)


def block_patches(target: Target, tile: Tile, size: int, channels: int) -> int:
    """How many patches a task takes: what fits in cache, but enough to reuse each filter."""
    fitting = target.cache_bytes * 5 // 8 // (4 * (size + 2) ** 2 * (channels + tile.width))
    return min(max(fitting, 3 * tile.rows, 16), 60) // tile.rows * tile.rows


def winograd(k: Kernel) -> None:
    x, panels, taps = k.anchor.inputs
    size, (top, left, *_), tile = k.anchor.attrs["size"], k.anchor.attrs["pads"], tile_of(k)
    images, height, width, _ = k.anchor.output.shape
    (channels, filters), side, lanes = dims.static(taps.shape[1:]), size + 2, tile.lanes
    points, deep = side * side, -(-channels // lanes) * lanes
    patch_grid = (images, dims.ceildiv(height, size), dims.ceildiv(width, size))
    patches, panel_count = dims.prod(patch_grid), panels.shape[0]
    k.flops = 2 * k.anchor.output.size * 9 * channels

    # Too few patches for all threads are shared out by filters, and transformed by each thread.
    most = block_patches(k.target, tile, size, channels)
    needed = dims.ceildiv(patches, most)
    parts = dims.clamp(THREADS // dims.maximum(needed, 1), 1, panel_count)
    teams = dims.maximum(THREADS // parts, 1)
    blocks = dims.maximum(
        needed, dims.minimum(dims.ceildiv(needed, teams) * teams, patches // tile.rows)
    )
    block, part = k.task(blocks, parts)
    first, count = map(k.settle, share(patches, blocks, block))
    plane = most * deep | lanes  # An odd number of vectors spreads the planes over the cache.
    domain, sums = k.scratch(F32, points * plane), k.scratch(F32, most * (points + 1) * tile.width)
    pixels, table = k.scratch(I64, points), k.scratch(I64, tile.rows)
    results, sum_pitch = k.scratch(F32, size * size * tile.width), points * tile.width + lanes

    def locate(patch: Size) -> Index:
        image, row, column = unflatten(first + patch, patch_grid)
        return image, row * size, column * size

    def point_at_pixels(image: Size, y: Size, z: Size) -> None:
        with k.loop(side) as i:
            line, within = (
                k.at(x, image, y + i - top, z - left, 0),
                k.inside(y + i - top, x.shape[1]),
            )
            for j in range(side):
                valid = within & k.inside(z + j - left, x.shape[2])
                pixel = (line + j * k.pitch(x)).otherwise(valid, k.zeros(F32, channels))
                (pixels + (i * side + j)).store_pointer(pixel)

    with k.loop(count) as patch:
        point_at_pixels(*locate(patch))
        for span in k.spans(channels, lanes=lanes):
            corner = domain + (patch * deep + span.start)
            _both_axes(
                _into_domain,
                size,
                lambda n, s=span: s.load((pixels + n).load_pointer(F32) + s.start),  # type: ignore[misc]
                lambda n, value, c=corner: (c + n * plane).store(value),  # type: ignore[misc]
            )

    def directly(column: Size) -> None:
        with grid(k, [size, size]) as (i, j):
            for span in panel_spans(k, tile, column, filters):
                total = k.variable(k.constant(0, F32, lanes))
                with grid(k, [3, 3, channels]) as (a, b, c):
                    pixel = (pixels + ((i + a) * side + j + b)).load_pointer(F32)
                    weights = span.load(k.at(taps, a * 3 + b, c, span.start))
                    total.set(fma((pixel + c).load(), weights, total.get()))
                (results + ((i * size + j) * tile.width + span.start - column)).store(total.get())

    def transform_back(source: Pointer) -> Vec:
        """Returns whether any result is not finite."""
        broken = k.variable(k.constant(False, BOOL))
        with k.loop(tile.vectors, step=lanes) as v:
            values: list[Vec] = []

            def store(n: int, value: Vec) -> None:
                values.append(value)
                (results + v + n * tile.width).store(value)

            _both_axes(
                _out_of_domain, size, lambda n: (source + v + n * tile.width).load(lanes), store
            )
            # Every point of the domain reaches at least one corner of the patch.
            probe = (values[0] + values[size - 1] + (values[-size] + values[-1])) * 0
            broken.set(broken.get() | (probe != probe).any())
        return broken.get()

    tiles = k.settle(dims.ceildiv(count, tile.rows))
    first_panel, own_panels = map(k.settle, share(panel_count, parts, part))
    with k.loop(own_panels, start=first_panel) as panel:
        with grid(k, [points, tiles]) as (point, t):
            row, rows = map(k.settle, share(count, tiles, t))
            for r in range(tile.rows):
                (table + r).store_pointer(domain + (point * plane + row * deep) + r * deep)
            right = k.at(panels, panel, point * channels, 0)
            ahead = tile.spread(right + channels * tile.width, channels, t, tiles)
            out = sums + (row * sum_pitch + point * tile.width)
            tile.multiply(
                k, out, table, right, rows=rows, depth=channels, out_pitch=sum_pitch, ahead=ahead
            )
        with k.loop(count) as patch:
            image, y, z = locate(patch)
            corner_row, column = (image * height + y) * width + z, panel * tile.width
            with grid(k, [size, size]) as (i, j):
                prefetch_row(k, corner_row + i * width + j, column, tile.width)
            with k.when(transform_back(sums + patch * sum_pitch)):
                point_at_pixels(image, y, z)
                directly(column)
            with k.loop(dims.minimum(size, height - y)) as i:
                across = dims.minimum(size, width - z)
                finish_tile(
                    k,
                    tile,
                    results + i * size * tile.width,
                    corner_row + i * width,
                    across,
                    0,
                    column,
                    filters,
                )
