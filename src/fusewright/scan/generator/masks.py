"""Masks and empty regions, where an exact zero decides the result."""

from __future__ import annotations

import numpy as np

from fusewright.data.samples import zero_region
from fusewright.scan.generator.draft import Draft, Free, Length, Traced
from fusewright.scan.generator.operands import reduced
from fusewright.scan.generator.plants import plant


def _mask(d: Draft, *shape: Length) -> Traced:
    mask = d.input(*shape, low=0, high=1)
    for array in mask.arrays:
        array[...] = (array > d.pick(0, 0.5)) & ~zero_region(array.shape[-2:])
    return mask


@plant(weight=2, float32_only=True)
def partial_convolution(d: Draft) -> None:
    """A convolution of a mask counts pixels, with enough channels for Winograd to pay."""
    channels, side = d.pick(1, 16, 32, 48), Free(12, 33)
    mask = _mask(d, 1, channels, *d.shape(side, side))
    ones = np.ones((d.pick(1, 16, 32), channels, 3, 3), d.dtype)
    count = d.Conv(mask, ones, pads=[d.between(0, 1)] * 4)
    match d.between(0, 4):
        case 0:
            d.op(d.pick("Greater", "Equal"), count, 0)
        case 1:
            d.Cast(d.Sign(count), to=6)
        case 2:
            d.Div(count, d.Add(count, 1e-8))
        case 3:
            d.Div(count, d.Max(reduced(d, "ReduceL2", count, [1]), 1e-12))
        case _:
            d.Log(d.Add(count, 1e-10))


@plant()
def masked_rows(d: Draft) -> None:
    """Means and norms over padded rows, some of which hold nothing."""
    x = d.input(Free(1, 3), Free(1, 20), Free(1, 40))
    mask = d.Unsqueeze(_mask(d, *x.shape[:2]), [2])
    kept = d.Mul(x, mask) if d.chance(0.5) else d.Where(d.Cast(mask, to=9), x, 0)
    tiny = 1e-4 if d.dtype == np.float16 else d.pick(1e-9, 1e-12, 1e-38)
    if d.chance(0.5):
        total, count = (reduced(d, "ReduceSum", each, [1]) for each in (kept, mask))
        d.Div(total, d.Max(count, tiny))
    else:
        d.Div(kept, d.Add(reduced(d, "ReduceL2", kept, [2]), tiny))
