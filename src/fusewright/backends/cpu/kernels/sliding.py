"""A band's products for panels that are one vector wide, and for images of few channels.

A tile of that width loads a number for every multiplication, and so waits for its loads. At a
stride of 1, each staged number lies under several taps of a row: here it is loaded once for all.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

from fusewright.backends.cpu.codegen.memory import Pointer
from fusewright.backends.cpu.codegen.vector import fma
from fusewright.backends.cpu.kernels.band import Band, pieces
from fusewright.backends.cpu.kernels.kernel import Kernel
from fusewright.backends.cpu.kernels.tile import Tile
from fusewright.backends.cpu.ops.packed import FEW_CHANNELS
from fusewright.ir import dims
from fusewright.ir.dims import Size
from fusewright.ops.window import Axis

TAPS = range(2, 6)
MOST_TAPS = 3
ANY_RUN = 12
"""The pixels in a run, where the length of a line is not known."""


def slides(across: Axis, group: int, tile: Tile) -> bool:
    return tile.vectors == group == across.stride == across.dilation == 1 and across.taps in TAPS


def convolves(band: Band, tile: Tile) -> bool:
    """With few channels, a tile would spend its time on the table of its rows."""
    few = band.channels < FEW_CHANNELS and band.group == 1 and band.across.taps <= MOST_TAPS
    return tile.micro.cell == 1 and (few or slides(band.across, band.group, tile))


def convolve(
    k: Kernel,
    band: Band,
    tile: Tile,
    panel: Pointer,
    sums: Pointer,
    lines: Size,
    prefetch: Callable[[Size], None],
) -> None:
    """Convolve `lines` lines of the band with one panel, a run of pixels at a time.

    A line's last run may write past its end, into sums that the next line then overwrites.
    `prefetch` asks for what finishing one of the band's pixels will need.
    """
    across, width, vectors = band.across, band.width, range(0, tile.width, tile.lanes)
    # The weights of so many taps are held at once.
    shared = across.taps if tile.vectors == 1 and across.taps in TAPS else 1
    most = (k.target.registers - shared * tile.vectors - 2) // tile.vectors
    (_, run, _), *_ = pieces(max(width, 1) if isinstance(width, int) else min(ANY_RUN, most), most)
    under: dict[int, list[tuple[int, int]]] = {}
    for pixel, j in itertools.product(range(run), range(shared)):
        under.setdefault(pixel * across.stride + j * across.dilation, []).append((pixel, j))
    with k.loop(lines) as line, k.loop(dims.ceildiv(width, run), step=run) as z:
        zero = k.constant(0, tile.dtype, tile.lanes)
        totals = {(pixel, v): k.variable(zero) for pixel in range(run) for v in vectors}
        with k.loop(run, start=line * width + z) as number:
            prefetch(number)
        corner = band.window(line * width) + z * across.stride * band.pitch
        with k.grid([band.down.taps, across.taps // shared, band.channels]) as (i, tap, c):
            place = i * band.down.dilation * band.wide + tap * across.dilation
            numbers = corner + (place * band.pitch + c)
            first = panel + ((i * across.taps + tap) * band.channels + c) * tile.width
            weights = {
                (j, v): (first + (j * band.channels * tile.width + v)).load(tile.lanes)
                for j in range(shared)
                for v in vectors
            }
            for offset, uses in sorted(under.items()):
                a = (numbers + offset * band.pitch).load().splat(tile.lanes)
                for (pixel, j), v in itertools.product(uses, vectors):
                    totals[pixel, v].set(fma(a, weights[j, v], totals[pixel, v].get()))
        start = sums + (line * width + z) * tile.width
        for (pixel, v), total in totals.items():
            (start + (pixel * tile.width + v)).store(total.get())


def correlate(
    k: Kernel, band: Band, tile: Tile, right: Pointer, sums: Pointer, lines: Size
) -> None:
    """Add `lines` lines of the band, times `right`, to the filter gradient in `sums`.

    The lines of `right` are padded with zeros to the band's width, and zeros precede the first.
    """
    taps, channels = band.across.taps, band.channels
    for count, rows, skipped in pieces(channels, (k.target.registers - taps - 1) // taps):
        with k.loop(band.down.taps) as i, k.loop(count, step=rows, start=skipped) as channel:
            zero = k.constant(0, tile.dtype, tile.lanes)
            totals = {(j, r): k.variable(zero) for r in range(rows) for j in range(taps)}
            lower = i * band.down.dilation * band.wide * band.pitch
            with k.loop(lines) as line:
                left = k.cursor(band.window(line * band.width) + (lower + channel))
                other = k.cursor(right + line * band.wide * tile.width)
                with k.loop(band.wide):
                    pixel, here = left.advance(band.pitch), other.advance(tile.width)
                    b = [(here + -j * tile.width).load(tile.lanes) for j in range(taps)]
                    a = [(pixel + r).load().splat(tile.lanes) for r in range(rows)]
                    for (j, r), total in totals.items():
                        total.set(fma(a[r], b[j], total.get()))
            start = sums + (i * taps * channels + channel) * tile.width
            for (j, r), total in totals.items():
                place = start + (j * channels + r) * tile.width
                place.store(place.load(tile.lanes) + total.get())
