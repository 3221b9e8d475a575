"""Reading and writing models. The onnx package is imported on first use."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from fusewright.formats.sources import Source, load

if TYPE_CHECKING:
    import onnx

__all__ = ["load", "save", "to_onnx"]


def to_onnx(graph: Source) -> onnx.ModelProto:
    """`graph` as a standard ONNX model, with its weights inside."""
    from fusewright.formats import onnx_writer

    return onnx_writer.to_onnx(load(graph))


def save(graph: Source, path: str | os.PathLike[str]) -> None:
    """Write `graph` as standard ONNX. Weights past 2 GB go into `path` + ".data"."""
    from fusewright.formats import onnx_writer

    onnx_writer.save(load(graph), path)
