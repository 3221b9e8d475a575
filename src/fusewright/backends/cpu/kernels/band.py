"""A band: some lines of a convolution's result, with the input under them staged in scratch.

The input is computed as it is staged, once for each pixel, so whatever comes before the
convolution costs no pass over memory. The padding is staged too. All the images of a batch are
taken as one tall image, so a band of small ones holds several.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from fusewright.backends.cpu.codegen.memory import Pointer
from fusewright.backends.cpu.codegen.vector import BF16, I64, computed, interleaved
from fusewright.backends.cpu.kernels.elements import element, is_contiguous
from fusewright.backends.cpu.kernels.kernel import Kernel
from fusewright.backends.cpu.ops.packed import FEW_CHANNELS
from fusewright.ir import dims
from fusewright.ir.dims import Size
from fusewright.ir.expr import unflatten
from fusewright.ir.graph import Value
from fusewright.ops.window import Axis

FEWEST_PIXELS, MOST_PIXELS = 96, 512
LONG_TAP = 64


class Band:
    def __init__(
        self, k: Kernel, x: Value, axes: Sequence[Axis], group: int, *, rounded: bool = False
    ) -> None:
        self.k, self.x, (self.down, self.across), self.group = k, x, axes, group
        self.dtype, self.channels = (
            BF16 if rounded else computed(x.dtype),
            dims.static(x.shape[-1:])[0],
        )
        self.height, self.width = self.down.outputs, self.across.outputs
        self.lines = x.shape[0] * self.height * dims.minimum(self.width, 1)
        self.tall, self.wide = map(_reach, axes)

        joined = self.across.dilation == group == 1 and self.channels < LONG_TAP
        line = 32 if rounded else 16
        # Pixels an odd number of cache lines apart spread over all sets of the cache.
        self.pitch = self.channels + line * (not joined and self.channels % (2 * line) == 0)
        self.depth = self.channels // group * (self.across.taps if joined else 1)
        self.taps = [
            (i * self.down.dilation * self.wide + j * self.across.dilation) * self.pitch
            for i, j in itertools.product(
                range(self.down.taps), range(1 if joined else self.across.taps)
            )
        ]
        """Where in a window each run of `depth` numbers starts."""

        pixel_bytes = self.pitch * self.dtype.itemsize * self.down.stride * self.across.stride
        pixels = min(max(k.target.cache_bytes // 4 // pixel_bytes, FEWEST_PIXELS), MOST_PIXELS)
        self.most_lines = dims.ceildiv(pixels, dims.maximum(self.width, 1))
        self.most_pixels = self.most_lines * self.width
        seams = dims.ceildiv(self.most_lines - 1, dims.maximum(self.height, 1))
        span, stride = self.down.span, self.down.stride
        staged = (self.most_lines - 1) * stride + span + seams * max(span - stride, 0)
        spare = k.target.registers * self.across.stride * self.pitch + 4 * k.target.lanes
        self.pixels = k.scratch(self.dtype, staged * self.wide * self.pitch + spare).of(self.dtype)
        self._corners = k.scratch(I64, self.most_pixels)

    def top_of(self, line: Size) -> Size:
        """The first line of the tall, padded input that a line of the result reads."""
        image, y = unflatten(line, (self.x.shape[0], self.height))
        return self.k.settle(image * self.tall + y * self.down.stride)

    def window(self, pixel: Size) -> Pointer:
        """The corner of the window for one of the band's pixels."""
        return (self._corners + pixel).load_pointer(self.dtype)

    def stage(self, first: Size, count: Size) -> None:
        k, top = self.k, self.top_of(first)
        line_length = self.wide * self.pitch
        with k.loop(self.top_of(first + count - 1) + self.down.span - top) as i:
            image, y = unflatten(top + i, (self.x.shape[0], self.tall))
            y -= self.down.before
            for inside in k.branches(k.inside(y, self.down.size)):
                if inside:
                    self._stage_line(self.pixels + i * line_length, image, dims.within(y, 0))
                else:
                    self._clear(self.pixels + i * line_length, self.wide)
        with k.loop(count) as i:
            line = self.pixels + (self.top_of(first + i) - top) * line_length
            with k.loop(self.width) as z:
                corner = line + z * self.across.stride * self.pitch
                (self._corners + (i * self.width + z)).store_pointer(corner)

    def _stage_line(self, line: Pointer, image: Size, y: Size) -> None:
        """Stage one padded input line. A store may overrun: the next overwrites the excess."""
        k, left = self.k, dims.minimum(self.across.before, self.wide)
        count = dims.minimum(self.across.size, self.wide - left)
        self._clear(line, left)
        shape, start = self.x.shape, line + left * self.pitch
        few = self.pitch == self.channels < FEW_CHANNELS
        if few and is_contiguous(k, self.x, shape[:2], shape[2:3], shape[3:]):
            for span in k.spans(count, lanes=k.target.lanes):
                at = [(image, y, span.position, c) for c in range(self.channels)]
                pixels = interleaved([element(k, self.x, each, span) for each in at])
                for i, vector in enumerate(pixels):
                    (start + (span.start * self.pitch + i * span.lanes)).store(vector)
        else:
            with k.loop(count) as z:
                for span in k.spans(self.channels, lanes=k.lanes_for(self.channels, 2)):
                    value = element(k, self.x, (image, y, z, span.position), span)
                    (start + (z * self.pitch + span.start)).store(value)
        self._clear(line + (left + count) * self.pitch, self.wide - left - count)

    def _clear(self, start: Pointer, pixels: Size) -> None:
        lanes = self.k.target.lanes
        if pixels != 0:
            with self.k.loop(dims.ceildiv(pixels * self.pitch, lanes), step=lanes) as i:
                (start + i).store(self.k.constant(0, self.dtype, lanes))


def pieces(length: int, most: int) -> list[tuple[int, int, int]]:
    """`length` cut into the fewest pieces of at most `most`, all but the last of one size.

    For each size: how many there are, the size, and where the first of them starts.
    """
    size = math.ceil(length / math.ceil(length / most))
    whole, rest = divmod(length, size)
    return [(whole, size, 0), (1, rest, length - rest)][: 1 + (rest > 0)]


def _reach(axis: Axis) -> Size:
    """How much of the padded input the windows cover."""
    return dims.within((axis.outputs - 1) * axis.stride + axis.span, 0)
