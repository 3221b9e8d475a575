"""Convolutions and their filter gradients, band by band.

One staged band feeds a convolution, a filter gradient, or both. Each line of the convolution's
result is finished, stored and, in training, measured for BatchNorm while it is in cache.
"""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.backends.cpu.calling import THREADS
from fusewright.backends.cpu.codegen.memory import Pointer
from fusewright.backends.cpu.codegen.vector import I64
from fusewright.backends.cpu.kernels import sliding
from fusewright.backends.cpu.kernels.band import Band
from fusewright.backends.cpu.kernels.elements import element, finish, prefetch_row
from fusewright.backends.cpu.kernels.filter_gradient import FilterGradient
from fusewright.backends.cpu.kernels.kernel import Kernel, Span
from fusewright.backends.cpu.kernels.product import panel_spans
from fusewright.backends.cpu.kernels.record import kernel
from fusewright.backends.cpu.kernels.statistics import LineTotals, Pixel
from fusewright.backends.cpu.kernels.tile import Tile
from fusewright.backends.cpu.ops.packed import PACKED_CONV, PACKED_FILTER_GRADIENT, rounds_input
from fusewright.ir import dims
from fusewright.ir.dims import Size
from fusewright.ir.expr import unflatten
from fusewright.ir.graph import Node
from fusewright.ops.batch_norm import LINE_MOMENTS, LINE_SUMS
from fusewright.ops.window import window_axes


class _Convolution:
    def __init__(self, k: Kernel, node: Node, band: Band, measured: Sequence[Node]) -> None:
        self.k, self.node, self.band, self.measured = k, node, band, measured
        self.weights, self.result = node.inputs[1], k.results[0]
        self.panels, _, width = dims.static(self.weights.shape[1:])
        self.tile = Tile.of_panels(
            k.target, self.weights.dtype, width, k.buffer(self.weights).dtype
        )
        self.table = k.scratch(I64, len(band.taps) * self.tile.rows)
        self.sums = k.scratch(self.tile.dtype, (band.most_pixels + k.target.registers) * width)

    def multiply(self, panel: Size, first_line: Size, lines: Size) -> None:
        """Multiply the band by one panel: a window row at a time, if it overflows the cache."""
        k, band, tile = self.k, self.band, self.tile

        def prefetch(pixel: Size) -> None:
            if len(k.anchors) == 1:
                prefetch_row(k, first_line * band.width + pixel, panel * tile.width, tile.width)

        if sliding.convolves(band, tile):
            sliding.convolve(
                k, band, tile, k.at(self.weights, 0, panel, 0, 0), self.sums, lines, prefetch
            )
            return
        small = len(band.taps) * band.depth * tile.row_bytes <= k.target.cache_bytes // 4
        chunks = 1 if small else band.down.taps
        taps, pixels = len(band.taps) // chunks, lines * band.width
        cells = band.depth // tile.micro.cell
        depth, tiles = taps * cells, k.settle(dims.ceildiv(pixels, tile.rows))
        with k.loop(chunks) as chunk:
            right = k.at(self.weights, 0, panel, chunk * depth, 0)
            lower = chunk * band.down.dilation * band.wide * band.pitch
            for t, first, rows in k.shares(pixels, tiles):
                with k.loop(rows) as r:
                    window = band.window(first + r) + lower
                    for tap, offset in enumerate(band.taps[:taps]):
                        (self.table + (tap * tile.rows + r)).store_pointer(window + offset)
                tile.multiply(
                    k,
                    self.sums + first * tile.width,
                    self.table,
                    right,
                    rows=rows,
                    depth=cells,
                    taps=taps,
                    resume=chunk,
                    ahead=tile.spread(right + depth * tile.row_length, depth, t, tiles),
                )

    def finish(self, panel: Size, first_line: Size, lines: Size) -> None:
        k, tile, width = self.k, self.tile, self.band.width
        start, lanes = panel * tile.width, tile.lanes * (2 - tile.vectors % 2)
        with k.loop(lines) as i:
            for span in panel_spans(k, tile, start, self.result.shape[-1], lanes):
                sums = self.sums + (i * width * tile.width + span.start - start)
                self._finish_line(first_line + i, span, sums)

    def _finish_line(self, line: Size, span: Span, sums: Pointer) -> None:
        k, width = self.k, self.band.width
        if len(k.anchors) == 1:
            with k.loop(width) as z:
                finish(k, line * width + z, span, (sums + z * self.tile.width).load(span.lanes))
            return
        place = unflatten(line, self.result.shape[:2])

        def pixel(z: Size) -> Pixel:
            at, raw = (*place, z, span.position), (sums + z * self.tile.width).load(span.lanes)
            value = element(k, self.result, at, span, {self.node.output: raw})
            return lambda x: value if x is self.result else element(k, x, at, span)

        totals = [LineTotals(k, node, span, pixel(0)) for node in self.measured]
        with k.loop(self.band.width) as z:
            read = pixel(z)
            span.store(k.at(self.result, *place, z, span.start), read(self.result))
            for total in totals:
                total.add(read)
        for total in totals:
            total.store(line)


def _has_fixed_filters(node: Node) -> bool:
    filters = node.attrs["filters"]
    return len(filters) <= 4 and dims.is_static(filters) and 0 not in filters


@kernel(
    "packed_filter_gradient",
    lowered_from=("conv_filter_gradient",),
    accepts=_has_fixed_filters,
    finishes=False,
    flops=lambda node: 2 * node.inputs[1].size * node.output.shape[3],
    half_result=False,
)
def banded(k: Kernel) -> None:
    """A task takes some lines and some panels. Its lines are one part of any filter gradient."""
    by_op = {node.op: node for node in k.anchors}
    convolved, summed = by_op.get(PACKED_CONV), by_op.get(PACKED_FILTER_GRADIENT)
    measured = [node for node in k.anchors if node.op in (LINE_MOMENTS, LINE_SUMS)]
    node = convolved or by_op[PACKED_FILTER_GRADIENT]
    x, attrs = node.inputs[0], node.attrs
    rounded = convolved is not None and rounds_input(convolved)
    band = Band(
        k,
        x,
        window_axes(x.shape[1:-1], attrs["filters"][2:], **attrs),
        attrs["group"],
        rounded=rounded,
    )
    conv = _Convolution(k, convolved, band, measured) if convolved else None
    gradient = FilterGradient(k, summed, band) if summed else None

    panels = dims.prod(summed.output.shape[1:3]) if summed else node.inputs[1].shape[1]
    parts = summed.attrs["parts"] if summed else dims.ceildiv(band.lines, band.most_lines)
    slices = dims.clamp(dims.ceildiv(2 * THREADS, dims.maximum(parts, 1)), 1, panels)
    part, piece = (0, 0) if k.lines else k.task(parts, slices)
    top, lines = k.lines or k.share(band.lines, parts, part)
    first_panel, own_panels = k.share(panels, 1 if k.lines else slices, piece)
    if gradient:
        with k.loop(own_panels, start=first_panel) as panel:
            gradient.clear(part, panel)
    for _, offset, count in k.shares(lines, k.settle(dims.ceildiv(lines, band.most_lines))):
        band.stage(top + offset, count)
        with k.loop(own_panels, start=first_panel) as panel:
            if conv:
                conv.multiply(panel, top + offset, count)
                conv.finish(panel, top + offset, count)
            if gradient:
                gradient.add(part, panel, top + offset, count)
