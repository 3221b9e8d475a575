"""The cpu back end's passes, in their order."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.backends.common.layout import CHANNELS_LAST
from fusewright.backends.common.quantized import DEQUANTIZE_WEIGHTS, INTEGER
from fusewright.backends.cpu.passes.chains import chain_layers
from fusewright.backends.cpu.passes.lowering import lowering
from fusewright.backends.cpu.passes.resunit import RESUNIT
from fusewright.backends.cpu.passes.split_products import split_products
from fusewright.backends.cpu.passes.winograd import winograd
from fusewright.backends.cpu.targets import Target
from fusewright.passes.pipeline import Pass
from fusewright.passes.simplify import MERGE_MOVEMENT
from fusewright.passes.standard import CLEAN_UP, GROUPING, UNGROUP


def _late(target: Target) -> Sequence[Pass]:
    """The passes that run after lowering."""
    return RESUNIT, *GROUPING, chain_layers(target)


def default_passes(target: Target) -> Sequence[Pass]:
    layout = CHANNELS_LAST, MERGE_MOVEMENT, split_products(target), winograd(target)
    return (*CLEAN_UP, INTEGER, DEQUANTIZE_WEIGHTS, *layout, *_late(target))


def pipeline(target: Target, chosen: Sequence[Pass]) -> Sequence[Pass]:
    late = _late(target)
    early = (each for each in chosen if each not in late)
    return (UNGROUP, *early, lowering(target), *(each for each in late if each in chosen))
