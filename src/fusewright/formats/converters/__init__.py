"""From ONNX's ops to core ops, a file per family. Importing this package registers them all."""

from fusewright.formats.converters import (
    arithmetic,
    layout,
    linear,
    normalization,
    quantization,
    reduction,
    resampling,
    window,
)

__all__ = [
    "arithmetic",
    "layout",
    "linear",
    "normalization",
    "quantization",
    "reduction",
    "resampling",
    "window",
]
