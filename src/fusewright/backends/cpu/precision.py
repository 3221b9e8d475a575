"""Which constants the cpu back end stores in 16 bits."""

from __future__ import annotations

import numpy as np

from fusewright.backends.common.precision import SMALL_WEIGHTS, half_weights, is_exact_in
from fusewright.backends.cpu.codegen.vector import BF16, F16
from fusewright.backends.cpu.kernels import KERNELS
from fusewright.backends.cpu.targets import Target
from fusewright.backends.native import Stretch
from fusewright.ir.graph import Value
from fusewright.ir.op import DType


def narrow_weights(stretch: Stretch, target: Target, precision: str) -> dict[Value, DType]:
    """Those that the precision allows, and those that lose nothing by it."""
    converts = target.arch == "aarch64" or "f16c" in target.features
    constants = dict.fromkeys(x for node in stretch.nodes for x in node.inputs)
    exact = {
        value: dtype
        for dtype in ([F16, BF16] if converts else [BF16])
        for value in constants
        if value.data is not None and value.data.size > SMALL_WEIGHTS and value.dtype == "float32"
        if is_exact_in(value.data, dtype)
    }
    # Weights that stay in cache cost more to widen than that saves.
    large = sum(np.asarray(value.data).nbytes for value in exact) > target.cache_bytes
    readable = half_weights(stretch, KERNELS, "bf16") if large else {}
    lossless = {value: dtype for value, dtype in exact.items() if value in readable}
    return half_weights(stretch, KERNELS, precision) | lossless
