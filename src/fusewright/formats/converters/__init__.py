"""From ONNX's ops to core ops, a file per family. Importing this package registers them all."""

from fusewright.formats.converters import (
    arithmetic,
    control,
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
