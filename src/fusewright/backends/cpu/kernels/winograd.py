"""Convolution by Winograd's method, with output patches 1, 2 or 4 pixels to a side.

A task transforms a block of input patches, multiplies them with the filters at each point of the
domain, and transforms the sums back, all in scratch. The transforms would smear one infinity over
a whole patch, so a patch whose result is not finite is computed again directly.

Bytes are transformed in 16 bits, and their sums are exact.
"""

from __future__ import annotations

import math
from functools import reduce
from operator import and_

from fusewright.backends.cpu.calling import THREADS
from fusewright.backends.cpu.codegen.memory import Pointer
from fusewright.backends.cpu.codegen.vector import BOOL, F32, I64, Vec, fma
from fusewright.backends.cpu.kernels.elements import padding_row, prefetch_row
from fusewright.backends.cpu.kernels.kernel import Kernel, Span
from fusewright.backends.cpu.kernels.product import finish_tile, panel_spans, tile_of
from fusewright.backends.cpu.kernels.record import kernel
from fusewright.backends.cpu.kernels.tile import Tile
from fusewright.backends.cpu.kernels.winograd_transforms import (
    both_axes,
    into_domain,
    out_of_domain,
    unscaled,
)
from fusewright.backends.cpu.ops.winograd import Transform, as_three, transforms_of
from fusewright.backends.cpu.targets import Target
from fusewright.ir import dims
from fusewright.ir.dims import Size
from fusewright.ir.expr import Index, flatten, unflatten
from fusewright.ops.window import Axis, window_axes
from fusewright.passes.fusion import loads_nothing


def block_patches(target: Target, tile: Tile, points: int, cells: int, filters: int) -> int:
    """How many patches a task takes: what fits in cache, or more if filters must be streamed."""
    fitting = target.cache_bytes * 5 // 8 // (4 * points * (cells + tile.width))
    streamed = 4 * points * cells * filters > target.cache_bytes
    return dims.round_up(min(max(fitting, 30 if streamed else 16), 60), tile.rows)


class _Winograd:
    def __init__(self, k: Kernel) -> None:
        self.k, self.tile, attrs = k, tile_of(k), k.anchor.attrs
        self.x, self.panels, self.taps, *fill = k.anchor.inputs
        *window, self.channels, filters = dims.static(self.taps.shape)
        (self.groups,) = dims.static([self.x.shape[-1] // self.channels])
        self.filters = filters // self.groups
        axes = window_axes(self.x.shape[1:-1], window, strides=(1,) * len(window), **attrs)
        self.through, self.down, self.across = [*[Axis(1, 1, 1, 1, 0, 0)] * 2, *axes][-3:]
        self.transforms, (self.tall, self.wide) = transforms_of(k.anchor), attrs["patch"]
        slices, *sides = as_three(window)
        self.pieces = [slices, *map(Transform.pieces, self.transforms, sides)]
        self.side, self.points = (
            self.transforms[1].points,
            math.prod(t.points for t in self.transforms),
        )

        lanes, width, self.cell = self.tile.lanes, self.tile.width, self.tile.micro.cell
        self.depth = math.prod(self.pieces) * self.channels // self.cell
        self.most = block_patches(k.target, self.tile, self.points, self.depth, self.filters)
        # The last vector of a piece may overrun into the next, or past the end.
        self.deep = dims.round_up(self.depth + -(self.channels // self.cell) % lanes, lanes)
        # Strides of an odd number of vectors spread over all sets of the cache.
        self.plane, self.sum_pitch = self.most * self.deep | lanes, self.points * width | lanes
        self.domain = k.scratch(self.tile.dtype, self.points * self.plane)
        self.sums = k.scratch(self.tile.dtype, self.most * self.sum_pitch)
        self.results = k.scratch(self.tile.dtype, self.tall * self.wide * width)
        self.pixels, self.table = k.scratch(I64, self.points), k.scratch(I64, self.tile.rows)
        self.padding = padding_row(k, fill, self.channels)

    def run(self) -> None:
        k, panels = self.k, self.panels.shape[0] // self.groups
        sides = list(zip(self.transforms, (self.down, self.across), strict=True))
        images = self.x.shape[0] * self.through.outputs
        patch_grid = images, *(t.patches(axis.outputs, axis.dilation) for t, axis in sides)
        patches = dims.prod(patch_grid)

        # With too few patches, threads also split the filters, and each transforms the patches.
        needed = dims.ceildiv(patches, self.most)
        parts = dims.clamp(THREADS // dims.maximum(needed * self.groups, 1), 1, panels)
        teams = dims.maximum(THREADS // (parts * self.groups), 1)
        even = dims.minimum(dims.round_up(needed, teams), patches // self.tile.rows)
        blocks = dims.maximum(needed, even)
        block, self.group, part = k.task(blocks, self.groups, parts)
        first, count = k.share(patches, blocks, block)
        first_panel, own_panels = k.share(panels, parts, part)

        def corner(patch: Size) -> Index:
            image, *place = unflatten(first + patch, patch_grid)
            steps = (
                (n, t.length, axis.dilation) for n, (t, axis) in zip(place, sides, strict=True)
            )
            return image, *(n // apart * length * apart + n % apart for n, length, apart in steps)

        with k.loop(count) as patch:
            self.transform_in(patch, *corner(patch))
        with k.loop(own_panels, start=first_panel) as panel:
            self.multiply(self.group * panels + panel, count)
            with k.loop(count) as patch:
                self.finish(patch, panel * self.tile.width, *corner(patch))

    def pointer(self, image: Size, tap: Size, y: Size, z: Size) -> Pointer:
        """To a pixel of the padded input. Each slice of a volume's result counts as an `image`,
        and `tap` is along that axis."""
        k, axes = self.k, (self.through, self.down, self.across)[5 - self.x.rank :]
        sample, first = unflatten(image, (self.x.shape[0], self.through.outputs))
        padded = (first + tap * self.through.dilation, y, z)[-len(axes) :]
        place = [n - axis.before for n, axis in zip(padded, axes, strict=True)]
        inside = reduce(and_, map(k.inside, place, (axis.size for axis in axes)))
        pixel = k.at(self.x, sample, *place, self.group * self.channels)
        return pixel.otherwise(inside, self.padding)

    def transform_in(self, patch: Size, image: Size, y: Size, z: Size) -> None:
        k, (down, across) = self.k, self.transforms
        with k.grid(self.pieces) as (tap, a, b):
            with k.loop(down.points) as i:
                line = y + (a * down.taps + i) * self.down.dilation
                for j in range(self.side):
                    pixel = self.pointer(
                        image, tap, line, z + (b * across.taps + j) * self.across.dilation
                    )
                    (self.pixels + (i * self.side + j)).store_pointer(pixel)
            for span in k.spans(self.channels, lanes=self.tile.lanes * self.cell):
                rows = ([self.pixel(n, span) for n in row] for row in self.point_rows())
                start = flatten((tap, a, b), self.pieces) * self.channels + span.start
                for point, value in both_axes(into_domain, self.transforms, rows):
                    row = self.domain + (patch * self.deep + point * self.plane)
                    (row.of(value.dtype) + start).store(value)

    def pixel(self, n: int, span: Span) -> Vec:
        """Some channels of a pixel. A large image is far away, so ask for the next patch's too."""
        k, stored = self.k, self.padding.dtype
        source = (self.pixels + n).load_pointer(stored) + span.start
        far = k.estimate(self.x.size) * stored.itemsize > k.target.cache_bytes
        if far and n % self.side >= self.side - self.wide:
            (source + self.wide * self.across.dilation * k.pitch(self.x)).prefetch()
        return span.load(source).to(self.tile.micro.activations)

    def point_rows(self) -> list[range]:
        return [range(start, start + self.side) for start in range(0, self.points, self.side)]

    def multiply(self, panel: Size, count: Size) -> None:
        k, tile, depth = self.k, self.tile, self.depth
        tiles = k.settle(dims.ceildiv(count, tile.rows))
        with k.loop(self.points) as point:
            right = k.at(self.panels, panel, point * depth, 0)
            for t, row, rows in k.shares(count, tiles):
                for r in range(tile.rows):
                    left = self.domain + (point * self.plane + (row + r) * self.deep)
                    (self.table + r).store_pointer(left)
                tile.multiply(
                    k,
                    self.sums + (row * self.sum_pitch + point * tile.width),
                    self.table,
                    right,
                    rows=rows,
                    depth=depth,
                    out_pitch=self.sum_pitch,
                    ahead=tile.spread(right + depth * tile.row_length, depth, t, tiles),
                )

    def finish(self, patch: Size, column: Size, image: Size, y: Size, z: Size) -> None:
        k, tile, down, across = self.k, self.tile, self.down, self.across
        first_row = (image * down.outputs + y) * across.outputs + z
        line, left = across.outputs * down.dilation, self.group * self.filters
        with k.grid([self.tall, self.wide]) as (i, j):
            prefetch_row(k, first_row + i * line + j * across.dilation, left + column, tile.width)
        broken = self.transform_out(patch)
        if tile.dtype == F32:
            with k.when(broken):
                self.directly(column, image, y, z)
        pixels = dims.minimum(self.wide, dims.ceildiv(across.outputs - z, across.dilation))
        with k.loop(dims.minimum(self.tall, dims.ceildiv(down.outputs - y, down.dilation))) as i:
            sums, top = self.results + i * self.wide * tile.width, first_row + i * line
            finish_tile(k, tile, sums, top, pixels, left, column, self.filters, across.dilation)

    def transform_out(self, patch: Size) -> Vec:
        """Transform a patch's sums into `results`. Returns whether any is not finite."""
        k, width, lanes = self.k, self.tile.width, self.tile.lanes
        scale, last = math.prod(t.scale for t in self.transforms), self.tall * self.wide - 1
        broken = k.variable(k.constant(False, BOOL))
        with k.loop(self.tile.vectors, step=lanes) as v:
            source = self.sums + (patch * self.sum_pitch + v)
            rows = ([(source + n * width).load(lanes) for n in row] for row in self.point_rows())
            values = {}
            for place, value in both_axes(out_of_domain, self.transforms, rows):
                values[place] = unscaled(value, scale)
                (self.results + (v + place * width)).store(values[place])
            # An infinity or NaN anywhere in the domain shows in a corner, so test only those.
            probe = (
                values[0] + values[self.wide - 1] + (values[last + 1 - self.wide] + values[last])
            ) * 0
            broken.set(broken.get() | (probe != probe).any())
        return broken.get()

    def directly(self, column: Size, image: Size, y: Size, z: Size) -> None:
        k, tile, down, across = self.k, self.tile, self.down, self.across
        left = self.group * self.filters
        with k.grid([self.tall, self.wide]) as (i, j):
            for span in panel_spans(k, tile, column, self.filters):
                total = k.variable(k.constant(0, F32, tile.lanes))
                window = [self.through.taps, down.taps, across.taps]
                with k.grid([*window, self.channels]) as (tap, a, b, c):
                    at = tap, y + (i + a) * down.dilation, z + (j + b) * across.dilation
                    row = k.at(self.taps, *(tap, a, b)[5 - self.x.rank :], c, left)
                    weights = span.load(row + span.start)
                    total.set(fma((self.pointer(image, *at) + c).load(), weights, total.get()))
                place = (i * self.wide + j) * tile.width + span.start - column
                (self.results + place).store(total.get())


@kernel(
    "winograd_conv",
    dtypes=("float32", "int32"),
    loads=loads_nothing,
    flops=lambda node: 2 * node.output.size * dims.prod(node.inputs[2].shape[:-1]),
    half_operands="as_made",  # The transform would amplify the rounding of the filters.
)
def winograd(k: Kernel) -> None:
    _Winograd(k).run()
