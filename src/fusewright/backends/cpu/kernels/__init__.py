"""The kernels, written once in the notation of `codegen` for every target.

Importing this package registers the record of each.
"""

from fusewright.backends.cpu.kernels import (  # noqa: F401
    attention,
    convolution,
    elementwise,
    forest,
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

__all__ = ["KERNELS", "generate"]


def generate(k: Kernel) -> None:
    """Write the kernel that the group's first anchor calls for."""
    (KERNELS[k.anchors[0].op.name].generate if k.anchors else elementwise.elementwise)(k)
