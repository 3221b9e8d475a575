"""Convolutions whose taps often fall on the padding, as with a large dilation on a small image."""

from __future__ import annotations

import numpy as np

from fusewright.ir import dims
from fusewright.ir.graph import Node
from fusewright.ops.window import window_axes
from fusewright.passes.pipeline import Context

MOST_LEFT, FEWEST_CHANNELS = 0.8, 64
"""Skipping multiplies tap by tap, which pays only if taps are long and many can be skipped."""
NEIGHBOURS = 6
"""About so many pixels of a line share a tile, which skips a tap only if all of them can."""


def share_multiplied(context: Context, conv: Node) -> float:
    """What is left of a direct convolution's products if it skips the padding. 1 if it does not."""
    x, w = conv.inputs
    if (
        w.data is None
        or w.dtype != np.float32
        or not dims.proves_at_most(FEWEST_CHANNELS, w.shape[1])
    ):
        return 1
    sizes = [context.estimate(size) for size in x.shape[1:-1]]
    attrs = {**conv.attrs, "pads": [context.estimate(pad) for pad in conv.attrs["pads"]]}
    axes, share = window_axes(sizes, dims.static(w.shape[2:]), **attrs), 1.0
    for axis in axes:
        outputs, size = dims.static([axis.outputs, axis.size])
        starts = np.array([axis.source(0, tap) for tap in range(axis.taps)])
        first, end = (np.clip(-((starts - n) // axis.stride), 0, outputs) for n in (0, size))
        inside = (end - first) + (NEIGHBOURS - 1) * (end > first) * (axis is axes[-1])
        share *= np.minimum(inside, outputs).mean() / outputs if outputs > 0 else 1
    # Zero times an infinite weight is NaN, so that product cannot be left out.
    return share if share <= MOST_LEFT and np.isfinite(w.data).all() else 1
