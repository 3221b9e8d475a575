"""From Paddle's ops to core ops, a file per family. Importing this package registers them all."""

from fusewright.formats.paddle.converters import (
    arithmetic,
    control,
    creation,
    detection,
    indexing,
    layout,
    linear,
    normalization,
    quantization,
    recurrent,
    reduction,
    resampling,
    window,
)

__all__ = [
    "arithmetic",
    "control",
    "creation",
    "detection",
    "indexing",
    "layout",
    "linear",
    "normalization",
    "quantization",
    "recurrent",
    "reduction",
    "resampling",
    "window",
]
