"""The core ops, a file per family. Importing this package registers them all."""

from fusewright.ops import (
    elementwise,
    fused,
    linear,
    movement,
    normalization,
    packed,
    quantization,
    reduction,
    resize,
    window,
)

__all__ = [
    "elementwise",
    "fused",
    "linear",
    "movement",
    "normalization",
    "packed",
    "quantization",
    "reduction",
    "resize",
    "window",
]
