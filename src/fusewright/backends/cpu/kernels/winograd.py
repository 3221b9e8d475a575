"""3x3 convolution by Winograd's method, with output patches 1, 2 or 4 pixels to a side.

A task transforms a block of input patches, multiplies them with the filters at each point of the
domain, and transforms the sums back, all in scratch. The transforms would smear one infinity over
a whole patch, so a patch whose result is not finite is computed again directly.

With patches of 2 the method is exact in integers: 9-bit operands stay within 16 bits.
"""

from __future__ import annotations

from fusewright.backends.cpu.calling import THREADS
from fusewright.backends.cpu.codegen.vector import BOOL, F32, I64, Vec, fma
from fusewright.backends.cpu.kernels.elements import prefetch_row
from fusewright.backends.cpu.kernels.kernel import Kernel, Span
from fusewright.backends.cpu.kernels.product import finish_tile, panel_spans, tile_of
from fusewright.backends.cpu.kernels.record import kernel
from fusewright.backends.cpu.kernels.tile import Tile
from fusewright.backends.cpu.kernels.winograd_transforms import (
    both_axes,
    into_domain,
    out_of_domain,
)
from fusewright.backends.cpu.ops.winograd import integer_scale
from fusewright.backends.cpu.targets import Target
from fusewright.ir import dims
from fusewright.ir.dims import Size
from fusewright.ir.expr import Index, unflatten
from fusewright.passes.fusion import loads_nothing


def block_patches(target: Target, tile: Tile, points: int, channels: int, filters: int) -> int:
    """How many patches a task takes: what fits in cache, or more if filters must be streamed."""
    fitting = target.cache_bytes * 5 // 8 // (4 * points * (channels + tile.width))
    streamed = 4 * points * channels * filters > target.cache_bytes
    return dims.round_up(min(max(fitting, 30 if streamed else 16), 60), tile.rows)


class _Winograd:
    def __init__(self, k: Kernel) -> None:
        self.k, self.tile = k, tile_of(k)
        self.x, self.panels, self.taps = k.anchor.inputs
        self.stored = k.buffer(self.x).dtype
        self.tall, self.wide = k.anchor.attrs["patch"]
        self.channels, self.filters = dims.static(self.taps.shape[1:])
        self.side, self.points = self.wide + 2, (self.tall + 2) * (self.wide + 2)
        lanes, width = self.tile.lanes, self.tile.width
        self.most = block_patches(k.target, self.tile, self.points, self.channels, self.filters)
        self.cell = self.tile.micro.cell
        self.deep = dims.round_up(self.channels, lanes * self.cell) // self.cell
        # Strides of an odd number of vectors spread over all sets of the cache.
        self.plane, self.sum_pitch = self.most * self.deep | lanes, self.points * width | lanes
        self.domain = k.scratch(self.tile.dtype, self.points * self.plane)
        self.sums = k.scratch(self.tile.dtype, self.most * self.sum_pitch)
        self.results = k.scratch(self.tile.dtype, self.tall * self.wide * width)
        self.pixels, self.table = k.scratch(I64, self.points), k.scratch(I64, self.tile.rows)

    def run(self) -> None:
        k, panels = self.k, self.panels.shape[0]
        images, height, width, _ = k.anchor.output.shape
        patch_grid = (images, dims.ceildiv(height, self.tall), dims.ceildiv(width, self.wide))
        patches = dims.prod(patch_grid)

        # With too few patches, threads also split the filters, and each transforms the patches.
        needed = dims.ceildiv(patches, self.most)
        parts = dims.clamp(THREADS // dims.maximum(needed, 1), 1, panels)
        teams = dims.maximum(THREADS // parts, 1)
        even = dims.minimum(dims.round_up(needed, teams), patches // self.tile.rows)
        blocks = dims.maximum(needed, even)
        block, part = k.task(blocks, parts)
        first, count = k.share(patches, blocks, block)
        first_panel, own_panels = k.share(panels, parts, part)

        def corner(patch: Size) -> Index:
            image, row, column = unflatten(first + patch, patch_grid)
            return image, row * self.tall, column * self.wide

        with k.loop(count) as patch:
            self.point_at_pixels(*corner(patch))
            self.transform_in(patch)
        with k.loop(own_panels, start=first_panel) as panel:
            self.multiply(panel, count)
            with k.loop(count) as patch:
                self.finish(patch, panel * self.tile.width, *corner(patch))

    def point_at_pixels(self, image: Size, y: Size, z: Size) -> None:
        k, x, (top, left, *_) = self.k, self.x, self.k.anchor.attrs["pads"]
        with k.loop(self.tall + 2) as i:
            line = k.at(x, image, y + i - top, z - left, 0)
            within = k.inside(y + i - top, x.shape[1])
            for j in range(self.side):
                valid = within & k.inside(z + j - left, x.shape[2])
                pixel = (line + j * k.pitch(x)).otherwise(
                    valid, k.zeros(self.stored, self.channels)
                )
                (self.pixels + (i * self.side + j)).store_pointer(pixel)

    def transform_in(self, patch: Size) -> None:
        for span in self.k.spans(self.channels, lanes=self.tile.lanes * self.cell):
            rows = ([self.pixel(n, span) for n in row] for row in self.point_rows())
            for point, value in both_axes(into_domain, rows):
                row = self.domain + (patch * self.deep + point * self.plane)
                (row.of(value.dtype) + span.start).store(value)

    def pixel(self, n: int, span: Span) -> Vec:
        """Some channels of a pixel. A large image is far away, so ask for the next patch's too."""
        k, source = self.k, (self.pixels + n).load_pointer(self.stored) + span.start
        far = k.estimate(self.x.size) * self.stored.itemsize > k.target.cache_bytes
        if far and n % self.side >= 2:
            (source + self.wide * k.pitch(self.x)).prefetch()
        return span.load(source)

    def point_rows(self) -> list[range]:
        return [range(start, start + self.side) for start in range(0, self.points, self.side)]

    def multiply(self, panel: Size, count: Size) -> None:
        k, tile, depth = self.k, self.tile, self.channels // self.cell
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
        k, tile = self.k, self.tile
        _, height, width, _ = k.anchor.output.shape
        first_row = (image * height + y) * width + z
        with k.grid([self.tall, self.wide]) as (i, j):
            prefetch_row(k, first_row + i * width + j, column, tile.width)
        broken = self.transform_out(patch)
        if tile.dtype == F32:
            with k.when(broken):
                self.point_at_pixels(image, y, z)
                self.directly(column)
        with k.loop(dims.minimum(self.tall, height - y)) as i:
            line = self.results + i * self.wide * tile.width
            across = dims.minimum(self.wide, width - z)
            finish_tile(k, tile, line, first_row + i * width, across, 0, column, self.filters)

    def transform_out(self, patch: Size) -> Vec:
        """Transform a patch's sums into `results`. Returns whether any is not finite."""
        k, width, lanes = self.k, self.tile.width, self.tile.lanes
        scale = integer_scale(self.tile.dtype, (self.tall, self.wide))
        broken = k.variable(k.constant(False, BOOL))
        with k.loop(self.tile.vectors, step=lanes) as v:
            source = self.sums + (patch * self.sum_pitch + v)
            rows = ([(source + n * width).load(lanes) for n in row] for row in self.point_rows())
            values = {}
            for place, value in both_axes(out_of_domain, rows):
                values[place] = value >> scale.bit_length() - 1 if scale > 1 else value
                (self.results + (v + place * width)).store(values[place])
            # An infinity or NaN anywhere in the domain shows in a corner, so test only those.
            last = len(values) - 1
            probe = (
                values[0] + values[self.wide - 1] + (values[last + 1 - self.wide] + values[last])
            ) * 0
            broken.set(broken.get() | (probe != probe).any())
        return broken.get()

    def directly(self, column: Size) -> None:
        k, tile = self.k, self.tile
        with k.grid([self.tall, self.wide]) as (i, j):
            for span in panel_spans(k, tile, column, self.filters):
                total = k.variable(k.constant(0, F32, tile.lanes))
                with k.grid([3, 3, self.channels]) as (a, b, c):
                    pixel = (self.pixels + ((i + a) * self.side + j + b)).load_pointer(self.stored)
                    weights = span.load(k.at(self.taps, a * 3 + b, c, span.start))
                    total.set(fma((pixel + c).load(), weights, total.get()))
                place = (i * self.wide + j) * tile.width + span.start - column
                (self.results + place).store(total.get())


@kernel(
    "winograd_conv",
    dtypes=("float32", "int32"),
    loads=loads_nothing,
    flops=lambda node: 2 * node.output.size * 9 * node.inputs[0].shape[-1],
    half_operands="as_made",  # The transform would amplify the rounding of the filters.
)
def winograd(k: Kernel) -> None:
    _Winograd(k).run()
