"""Which constants the cpu back end stores in 16 bits."""

from __future__ import annotations

from fusewright.backends.common.precision import half_weights, is_exact_in
from fusewright.backends.cpu.codegen.vector import BF16, F16
from fusewright.backends.cpu.kernels import KERNELS
from fusewright.backends.cpu.targets import Target
from fusewright.backends.native import Stretch
from fusewright.ir.graph import Value
from fusewright.ir.op import DType

LARGE_WEIGHTS = 1 << 16
"""Smaller ones stay in cache, where widening them would cost more than it saves."""


def narrow_weights(stretch: Stretch, target: Target, precision: str) -> dict[Value, DType]:
    """Those that the precision allows, and those that lose nothing by it."""
    converts = target.arch == "aarch64" or "f16c" in target.features
    constants = dict.fromkeys(x for node in stretch.nodes for x in node.inputs)
    exact = {
        value: dtype
        for dtype in ([F16, BF16] if converts else [BF16])
        for value in constants
        if value.data is not None and value.data.size >= LARGE_WEIGHTS and value.dtype == "float32"
        if is_exact_in(value.data, dtype)
    }
    readable = half_weights(stretch, KERNELS, "bf16") if exact else {}
    lossless = {value: dtype for value, dtype in exact.items() if value in readable}
    return half_weights(stretch, KERNELS, precision) | lossless
