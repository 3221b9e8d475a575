"""The kernels, written once in the notation of `codegen` for every target.

Importing this package registers the record of each.
"""

from fusewright.backends.cpu.kernels import (  # noqa: F401
    attention,
    blockwise,
    cache,
    chain,
    convolution,
    elementwise,
    forest,
    group_norm,
    matmul,
    reduction,
    rows,
    running,
    scatter,
    split_attention,
    statistics,
    window,
    winograd,
)
from fusewright.backends.cpu.kernels.kernel import Kernel
from fusewright.backends.cpu.kernels.record import KERNELS
from fusewright.backends.cpu.ops.chains import IN_CACHE

__all__ = ["KERNELS", "generate"]


def generate(k: Kernel) -> None:
    """Write the kernel that the group's first anchor calls for."""
    if any(node.op is IN_CACHE for node in k.anchors):
        chain.generate(k, generate)
    elif k.anchors:
        KERNELS[k.anchors[0].op.name].generate(k)
    else:
        elementwise.elementwise(k)
