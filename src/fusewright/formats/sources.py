"""From whatever names a model to its graph."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, TypeAlias

from fusewright.errors import InputError, ModelError
from fusewright.formats import hub
from fusewright.formats.folders import files_in
from fusewright.formats.paddle import files as paddle_files
from fusewright.ir.graph import Graph

if TYPE_CHECKING:
    import onnx

    from fusewright.formats.onnx.files import Stored

Source: TypeAlias = "Graph | str | os.PathLike[str] | bytes | onnx.ModelProto"


def load(source: Source, params: str | os.PathLike[str] | bytes | None = None) -> Graph:
    """Read a model: a file, a folder with one model, bytes, a ModelProto or hf://owner/repo/file.

    `params` is a Paddle program's `.pdiparams` file or its bytes, if that does not lie beside it.
    """
    if isinstance(source, Graph):
        return source
    if (program := _paddle_program(source, params)) is not None:
        from fusewright.formats.paddle import loading, reader

        return reader.graph_of(*loading.read_files(program, params))

    from fusewright.formats.onnx import reader as onnx_reader

    if params is not None:
        raise InputError("An ONNX model names its own weight files. Leave out `params`.")
    return onnx_reader.read_model(open_onnx(source))


def is_paddle(source: object) -> bool:
    return _paddle_program(source, None) is not None


def open_onnx(source: object, opening: Callable[[Path], None] = lambda file: None) -> Stored:
    """`opening` is told of each file before it is read."""
    import onnx

    from fusewright.formats.onnx import files as onnx_file

    if isinstance(source, onnx.ModelProto):
        return onnx_file.Stored(source, opening=opening)
    if isinstance(source, bytes | bytearray | memoryview):
        return onnx_file.Stored(onnx_file.parse(bytes(source), "The model's data"), opening=opening)
    if isinstance(source, str) and source.startswith(hub.PREFIX):
        return onnx_file.read(*hub.fetch(source), opening)
    if isinstance(source, str | os.PathLike):
        return onnx_file.read(_model_file(Path(source)), None, opening)
    raise InputError(
        f"Cannot load a model from a {type(source).__name__}. Pass a path, bytes, an "
        f"onnx.ModelProto or '{hub.PREFIX}owner/repo/file'."
    )


def onnx_path(source: str) -> Path | None:
    """The ONNX file that `load` reads for `source`, or None if it is of another format."""
    if source.startswith(hub.PREFIX):
        return hub.fetch(source)[0] if source.endswith(".onnx") else None
    path = Path(source)
    found = files_in(path, ".onnx") if path.is_dir() else [path]
    return found[0] if len(found) == 1 and found[0].suffix.lower() == ".onnx" else None


def _paddle_program(source: object, params: object) -> Path | bytes | None:
    """The program's file or bytes, if `source` is a Paddle model."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source) if paddle_files.is_program(source) else None
    if isinstance(source, str) and source.startswith(hub.PREFIX):
        if not source.endswith(paddle_files.PROGRAM_SUFFIXES):
            return None
        program, download = hub.fetch(source)
        if params is None:
            download(PurePosixPath(program.name).with_suffix(paddle_files.PARAMETER_SUFFIX))
        return program
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source)
    holds_onnx = params is None and os.path.isdir(path) and files_in(path, ".onnx")
    return None if holds_onnx else paddle_files.find_program(path)


def _model_file(path: Path) -> Path:
    if not os.path.isdir(path):
        return path
    found = files_in(path, ".onnx")
    if len(found) != 1:
        held = ", ".join(repr(file.name) for file in found) or "no .onnx file or Paddle model"
        raise ModelError(f"The folder {str(path)!r} holds {held}. Name the model file to load.")
    return found[0]
