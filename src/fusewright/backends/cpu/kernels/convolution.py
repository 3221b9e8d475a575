"""Dense and grouped convolution, for inference and training alike."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from fusewright.backends.cpu.codegen.memory import Pointer
from fusewright.backends.cpu.kernels import sliding
from fusewright.backends.cpu.kernels.band import LONG_TAP
from fusewright.backends.cpu.kernels.banded import banded
from fusewright.backends.cpu.kernels.elements import padding_row
from fusewright.backends.cpu.kernels.kernel import Kernel
from fusewright.backends.cpu.kernels.matmul import PRODUCT_DTYPES, matmul, multiply
from fusewright.backends.cpu.kernels.product import Product, tile_of
from fusewright.backends.cpu.kernels.record import kernel
from fusewright.backends.cpu.ops.packed import (
    PACKED_CONV,
    copies_rows,
    has_thin_panels,
    is_paired,
    is_pointwise_conv,
    is_stem,
    optional_inputs,
    rounds_input,
)
from fusewright.ir import dims
from fusewright.ir.dims import Size
from fusewright.ir.expr import flatten, unflatten
from fusewright.ir.graph import Node
from fusewright.ops.window import window_axes
from fusewright.passes.fusion import loads_left_rows

MOST_UNROLLED_TAPS = 9


def _has_fixed_filters(node: Node) -> bool:
    filters = node.inputs[1].shape
    return dims.is_static(filters) and 0 not in filters


def _loads(anchor: Node, position: int, node: Node) -> bool:
    if is_pointwise_conv(anchor):
        return loads_left_rows(anchor, position, node)
    return position == 0 and _is_stem(anchor)


def _is_stem(conv: Node) -> bool:
    return (
        conv.op is PACKED_CONV
        and not has_thin_panels(conv)
        and is_stem(conv.inputs[0], conv.attrs)
        and not copies_rows(conv)
    )


@kernel(
    "packed_conv",
    lowered_from=("Conv", "ConvTranspose", "conv_nhwc"),
    dtypes=PRODUCT_DTYPES,
    accepts=_has_fixed_filters,
    loads=_loads,
    reads_halves=lambda node: not is_paired(node),
    flops=lambda node: 2 * node.output.size * dims.prod(node.attrs["filters"][1:]),
)
def convolution(k: Kernel) -> None:
    """Choose the method: bands for training, stems and narrow layers, else a matrix product."""
    if len(k.anchors) == 1 and is_pointwise_conv(k.anchor):
        matmul(k)
    elif len(k.anchors) > 1 or _is_stem(k.anchor) or rounds_input(k.anchor) or _is_narrow(k):
        banded(k)
    else:
        _by_pointers(k)


def _is_narrow(k: Kernel) -> bool:
    """Whether sliding along the lines of a band beats a tile that is one vector wide.

    With many input channels, copying the band costs as much as sliding saves.
    """
    x, attrs = k.anchor.inputs[0], k.anchor.attrs
    if (
        copies_rows(k.anchor)
        or has_thin_panels(k.anchor)
        or x.rank != 4
        or x.dtype.kind != "f"
        or x.shape[-1] not in range(LONG_TAP)
    ):
        return False
    across = window_axes(x.shape[1:-1], attrs["filters"][2:], **attrs)[1]
    return sliding.slides(across, attrs["group"], tile_of(k))


def _rows_are_taps(k: Kernel) -> bool:
    """Whether a row of the window is contiguous in memory, and so can be read as one tap."""
    x, attrs = k.anchor.inputs[0], k.anchor.attrs
    unpadded = attrs["pads"][x.rank - 3] == attrs["pads"][-1] == 0
    return bool(unpadded and attrs["dilations"][-1] == 1 and k.pitch(x) == attrs["filters"][1])


def _by_pointers(k: Kernel) -> None:
    """A product in which a group is a batch, and each pixel of the result is a row."""
    x, attrs = k.anchor.inputs[0], k.anchor.attrs
    filters, channels, *window = attrs["filters"]
    axes = window_axes(x.shape[1:-1], window, **attrs)
    pixels, each = k.anchor.output.shape[:-1], filters // attrs["group"]
    joined = window[-1] if _rows_are_taps(k) else 1
    window[-1], depth = window[-1] // joined, joined * channels
    padding = padding_row(k, optional_inputs(k.anchor.inputs[2:])[0], depth)

    def left(group: Size, row: Size, place: Size) -> Iterator[tuple[Size, Pointer]]:
        image, *pixel = unflatten(row, pixels)
        few = math.prod(window) <= MOST_UNROLLED_TAPS
        with k.grid([] if few else window) as looped:
            for tap in itertools.product(*map(range, window)) if few else [looped]:
                source = [axis.source(i, j) for axis, i, j in zip(axes, pixel, tap, strict=True)]
                pointer = k.at(x, image, *source, group * channels)
                for axis, position in zip(axes, source, strict=True):
                    if (axis.before, axis.after) != (0, 0):
                        pointer = pointer.otherwise(k.inside(position, axis.size), padding)
                yield flatten(tap, window), pointer

    sizes = attrs["group"], dims.prod(pixels), math.prod(window), depth, each
    product = Product(*sizes, left, lambda g: g, lambda g: (0, g * each), (joined, channels))
    multiply(k, replace(product, zeros=padding) if "skips_padding" in attrs else product)
