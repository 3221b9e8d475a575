"""Layers that follow each other within one kernel, a band of lines at a time.

Axis 0 of each layer's result counts images, and axis 1 lines.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fusewright.ir import dims
from fusewright.ir.dims import Size
from fusewright.ir.expr import Read, tracer, walk
from fusewright.ir.graph import Node, Value
from fusewright.ir.op import define
from fusewright.ops.window import Axis, window_axes
from fusewright.passes.groups import is_pointwise

IN_CACHE = define("in_cache", expand=lambda b, x, lines: x, portable=False)
"""In a group, it ends one link of a chain. Only a band of its operand ever exists. At the
typical width, a band has so many `lines` of the chain's result."""
ANCHORS = ("packed_conv", "packed_matmul", "depthwise_conv", "max_pool_nhwc", "average_pool_nhwc")
MOST_REPEATS = 8


@dataclass(frozen=True)
class Link:
    """The nodes of one layer, with one anchor at most, that make `result`."""

    nodes: Sequence[Node]
    result: Value

    @property
    def anchor(self) -> Node | None:
        return next((node for node in self.nodes if not is_pointwise(node)), None)

    @property
    def window(self) -> Axis | None:
        """How the anchor's lines follow from its operand's."""
        anchor = self.anchor
        if anchor is None or anchor.op.name == "packed_matmul":
            return None
        (x, *others), attrs = anchor.inputs, anchor.attrs
        if "kernel_shape" not in attrs:
            taps = attrs["filters"][2:] if "filters" in attrs else others[0].shape[:-1]
            attrs = {**attrs, "kernel_shape": taps}
        return window_axes(x.shape[1:-1], **attrs)[0]

    def repeats(self, source: Value) -> int | None:
        """How many lines of the operand a line of `source` makes, if that is all its use."""
        anchor = self.anchor
        operand = anchor.inputs[0] if anchor else self.result
        if operand.rank < 3 or operand.shape[0] != source.shape[0]:
            return None
        trace = tracer({node for node in self.nodes if is_pointwise(node)})

        def reads(value: Value) -> tuple[Sequence[Size], list[Read]]:
            at = [
                dims.fresh(0, max(dims.bounds(n)[1] - 1, 0)) if n != 1 else 0 for n in value.shape
            ]
            parts = walk(trace(value, tuple(at)))
            return at, [part for part in parts if isinstance(part, Read) and part.value is source]

        if anchor and any(reads(value)[1] for value in (self.result, *anchor.inputs[1:])):
            return None
        (image, line, *_), found = reads(operand)
        places = {read.at[:2] for read in found}
        fitting = (n for n in range(1, MOST_REPEATS + 1) if places == {(image, line // n)})
        return next((n for n in fitting if operand.shape[1] == n * source.shape[1]), None)

    def needs(self, source: Value, first: Size, end: Size) -> tuple[Size, Size]:
        """The first and the end of the lines of `source` that some lines of the result read."""
        if window := self.window:
            first, end = window.source(first, 0), window.source(end - 1, window.taps - 1) + 1
            first, end = (dims.clamp(n, 0, window.size) for n in (first, end))
        repeats = self.repeats(source) or 1
        return first // repeats, dims.ceildiv(end, repeats)

    def most_needed(self, source: Value, lines: Size) -> Size:
        """How many lines `needs` gives at most."""
        if window := self.window:
            lines = (lines - 1) * window.stride + window.span
        repeats = self.repeats(source) or 1
        return dims.minimum(dims.ceildiv(lines + repeats - 1, repeats), source.shape[1])


def line_bytes(value: Value) -> Size:
    return dims.prod(value.shape[2:]) * value.dtype.itemsize
