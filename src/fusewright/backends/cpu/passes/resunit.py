"""The residual-unit pass, for the cpu back end's ops."""

from __future__ import annotations

from fusewright.backends.common.resunit import resunit
from fusewright.backends.cpu.ops.packed import rounds_input
from fusewright.ir.graph import Node


def _same_panels(conv: Node, gradient: Node) -> bool:
    return gradient.attrs["width"] == conv.inputs[1].shape[-1] and not rounds_input(conv)


RESUNIT = resunit("packed_conv", "packed_filter_gradient", _same_panels)
