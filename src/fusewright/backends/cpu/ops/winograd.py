"""A convolution of stride 1 that carries its filters in Winograd's domain as well.

The transforms are for 3 taps. A longer window is cut into such pieces, which add to the channels.
Of three axes the first is not transformed, and each of its taps is a piece.
Groups follow from the shapes, and the panels of one come after those of another.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fusewright.backends.common.ops import summed
from fusewright.backends.cpu.ops.packed import pack, padded_with
from fusewright.ir import dims
from fusewright.ir.builder import Builder
from fusewright.ir.dims import Shape, Size
from fusewright.ir.graph import Node, Value
from fusewright.ir.op import Array, define
from fusewright.runtime.memory import allocate

_COLUMNS = 1 << 12
"""So many filters' worth of float64 stay in cache as they are transformed."""


@dataclass(frozen=True)
class Transform:
    """Along one axis, for output patches of `length`. With a length of 1 it does nothing."""

    length: int
    whole: bool = False
    """Whether it is for integers. Bytes stay within 16 bits in its domain."""

    @property
    def taps(self) -> int:
        return 3 if self.length > 1 else 1

    @property
    def points(self) -> int:
        return self.length + self.taps - 1

    @property
    def roots(self) -> Sequence[float]:
        """The polynomials are evaluated at 0, at plus and minus each of these, and at infinity.
        Roots that are nearly reciprocal keep rounding errors lowest."""
        return {1: (), 2: (1,), 4: (1, 2) if self.whole else (0.625, 1.5)}[self.length]

    @property
    def scale(self) -> int:
        """What results come out multiplied by, so that the transformed filters are whole."""
        return {1: 1, 2: 2, 4: 24}[self.length] if self.whole else 1

    @property
    def last_weight(self) -> int:
        """The part of `scale` that the last point gets only on its way out of the domain."""
        return 2 if self.scale > 2 else 1

    def of_filters(self) -> Array:
        if self.length == 1:
            return np.eye(1)
        finite = [0.0, *(sign * root for root in self.roots for sign in (1, -1))]
        rows = [p ** np.arange(3) / math.prod(p - q for q in finite if q != p) for p in finite]
        return np.array([*rows, [0, 0, 1 / self.last_weight]], np.float64) * np.float64(self.scale)

    def pieces(self, taps: int) -> int:
        return -(-taps // self.taps)

    def patches(self, outputs: Size, dilation: int) -> Size:
        """With a dilation, a patch's pixels lie that far apart, and so many patches interleave."""
        return dims.ceildiv(outputs, self.length * dilation) * dilation


def transforms_of(conv: Node) -> list[Transform]:
    return [Transform(length, conv.output.dtype.kind == "i") for length in conv.attrs["patch"]]


def as_three(along_axes: Sequence[int]) -> list[int]:
    """A convolution along fewer axes is taken as one of volumes with one slice, or one line."""
    return [1, 1, *along_axes][-3:]


def _in_domain(taps: Array, transforms: Sequence[Transform]) -> Array:
    """[slices, height, width, C, O] as [points * pieces * C, O]."""
    (down, across), (_, height, width, *others) = transforms, taps.shape
    spare = [(0, 0), (0, -height % down.taps), (0, -width % across.taps), (0, 0), (0, 0)]
    padded = np.pad(taps, spare) if spare != [(0, 0)] * 5 else taps
    cut = padded.reshape(-1, down.taps, across.pieces(width), across.taps, *others)
    flat = cut.transpose(1, 3, 0, 2, 4, 5).reshape(down.taps * across.taps, -1)
    both_axes = np.kron(down.of_filters(), across.of_filters())
    both_axes = both_axes.round() if down.whole else both_axes
    memory = allocate(len(both_axes) * flat[0].nbytes)
    result = memory.view(taps.dtype).reshape(len(both_axes), -1)
    for start in range(0, flat.shape[1], _COLUMNS):
        result[:, start : start + _COLUMNS] = both_axes @ flat[:, start : start + _COLUMNS]
    return result.reshape(-1, others[-1])


def winograd_conv(
    b: Builder, conv: Node, x: Value, w: Value, patch: tuple[int, int], width: int, *fill: Value
) -> Value:
    """The op for `conv`, of `x` and `w`, with output patches of `patch` and panels of `width`.

    `fill` is what the padding holds, if not 0.
    """
    assert w.data is not None
    taps = np.ascontiguousarray(np.moveaxis(w.data, (0, 1), (-1, -2)))
    transforms = [Transform(length, w.dtype.kind == "i") for length in patch]
    transformed = _in_domain(taps.reshape(*as_three(taps.shape[:-2]), *taps.shape[-2:]), transforms)
    by_group = transformed.reshape(len(transformed), conv.attrs["group"], -1).swapaxes(0, 1)
    packed = pack(b, b.constant(by_group), width)
    panels = b.Reshape(packed, shape=(dims.prod(packed.shape[:2]), *packed.shape[2:]))
    attrs = {name: conv.attrs[name] for name in ("pads", "dilations")}
    return b.winograd_conv(x, panels, b.constant(taps), *fill, patch=patch, **attrs)


def _expand(
    b: Builder,
    x: Value,
    panels: Value,
    taps: Value,
    *fill: Value,
    patch: Shape,
    pads: Shape,
    dilations: Shape,
) -> Value:
    """A direct convolution with `taps`, [*window, C, O], which the kernel uses too for patches that
    are not finite."""
    rank, group = x.rank - 2, x.shape[-1] // taps.shape[-2]
    w = summed(b, b.Transpose(taps, perm=(rank + 1, rank, *range(rank))))
    if fill:
        x, pads = padded_with(b, x, fill[0], pads), (0,) * len(pads)
    return b.conv_nhwc(
        summed(b, x), w, group=group, strides=(1,) * rank, dilations=dilations, pads=pads
    )


define("winograd_conv", expand=_expand, family="conv", portable=False)
