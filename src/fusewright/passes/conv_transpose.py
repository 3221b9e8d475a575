"""A transposed convolution as an ordinary one.

With stride s, each of the s phases of the output is a convolution of the input with every s-th
tap. One convolution computes all phases as extra channels, and data movement interleaves them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from fusewright.ir import dims
from fusewright.ir.builder import Builder
from fusewright.ir.dims import Size
from fusewright.ir.graph import Node, Value
from fusewright.ops.window import channels_last
from fusewright.passes.patterns import op
from fusewright.passes.pipeline import Context
from fusewright.passes.rewrite import require, rule


def _interleaved(first: Sequence[Size], second: Sequence[Size]) -> list[Size]:
    return [item for pair in zip(first, second, strict=True) for item in pair]


def _extended(b: Builder, x: Value, before: Sequence[Size], after: Sequence[Size]) -> Value:
    if all(amount == 0 for amount in (*before, *after)):
        return x
    return b.Pad(x, 0, before=before, after=after, mode="constant")


def _window(b: Builder, x: Value, starts: Sequence[Size], shape: Sequence[Size]) -> Value:
    """The part of `x` from `starts` on, with zeros wherever that lies outside it."""
    before = [dims.maximum(-start, 0) for start in starts]
    after = [
        dims.maximum(s + n - size, 0) for s, n, size in zip(starts, shape, x.shape, strict=True)
    ]
    x = _extended(b, x, before, after)
    if x.shape == tuple(shape):
        return x
    return b.Slice(x, starts=[dims.maximum(s, 0) for s in starts], steps=[1] * x.rank, shape=shape)


def _phase_filters(
    b: Builder, w: Value, group: int, strides: Sequence[int], dilations: Sequence[int]
) -> Value:
    """[C, O / group, *kernel] as [group * phases * O / group, C / group, *taps]."""
    inputs, each, *kernel = dims.static(w.shape)
    rank = len(kernel)
    spread = b.Reshape(w, shape=(inputs, each, *_interleaved(kernel, [1] * rank)))
    gaps = [0, 0, *_interleaved([0] * rank, [d - 1 for d in dilations])]
    spread = _extended(b, spread, [0] * len(gaps), gaps)
    dense = b.Reshape(
        spread, shape=(inputs, each, *(k * d for k, d in zip(kernel, dilations, strict=True)))
    )
    taps = [(k - 1) * d // s + 1 for k, d, s in zip(kernel, dilations, strides, strict=True)]
    whole = _window(
        b, dense, [0] * w.rank, [inputs, each, *(t * s for t, s in zip(taps, strides, strict=True))]
    )
    split = b.Reshape(whole, shape=(group, inputs // group, each, *_interleaved(taps, strides)))
    order = (0, *range(4, split.rank, 2), 2, 1, *range(3, split.rank, 2))
    shape = (group * math.prod(strides) * each, inputs // group, *taps)
    forwards = b.Reshape(b.Transpose(split, perm=order), shape=shape)
    return b.Slice(
        forwards, starts=[0, 0, *(t - 1 for t in taps)], steps=[1, 1, *[-1] * rank], shape=shape
    )


@rule(op("ConvTranspose", "x", "w", ...))
def by_phases(b: Builder, context: Context, root: Node, x: Value, w: Value) -> Value:
    require(context.can_fuse(root), "the back end has no kernel for it")
    group, strides, rank = root.attrs["group"], root.attrs["strides"], x.rank - 2
    filters = _phase_filters(b, w, group, strides, root.attrs["dilations"])
    perm, ones = channels_last(x.rank), [1] * rank
    pads = [taps - 1 for taps in filters.shape[2:]] * 2
    y = b.conv_nhwc(
        b.Transpose(x, perm=perm), filters, group=group, strides=ones, dilations=ones, pads=pads
    )

    batch, *coarse, _ = y.shape
    y = b.Reshape(y, shape=(batch, *coarse, group, *strides, w.shape[1]))
    spatial = _interleaved(range(1, rank + 1), range(rank + 2, 2 * rank + 2))
    y = b.Transpose(y, perm=(0, *spatial, rank + 1, 2 * rank + 2))
    shape = [root.output.shape[axis] for axis in perm]
    y = b.Reshape(
        y, shape=(batch, *(n * s for n, s in zip(coarse, strides, strict=True)), shape[-1])
    )
    y = _window(b, y, [0, *root.attrs["pads"][:rank], 0], shape)
    return b.to_channels_first(b.Add(y, root.inputs[2]) if root.inputs[2:] else y)
