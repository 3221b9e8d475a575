"""What a session's options change in a model before it is read."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from fusewright.compat.onnxruntime import errors
from fusewright.compat.onnxruntime.interface import element_name
from fusewright.compat.onnxruntime.options import SessionOptions
from fusewright.formats.onnx.files import Stored

DATA_FOLDER = "session.model_external_initializers_file_folder_path"


class Amendments:
    """A copy of those options, since a variant reads the model again later."""

    def __init__(self, options: SessionOptions) -> None:
        folder = options._entries.get(DATA_FOLDER)
        self._folder = Path(folder).absolute() if folder else None
        self._lengths, self._required = dict(options._denoted_axes), set(options._required)
        self._arrays = {name: np.array(value) for name, value in options._initializers.items()}

    def apply(self, stored: Stored) -> None:
        stored.folder, graph = self._folder, stored.model.graph
        for axis in (axis for info in graph.input for axis in info.type.tensor_type.shape.dim):
            if (length := self._lengths.get(axis.denotation.lower())) is None:
                continue
            if axis.HasField("dim_value") and axis.dim_value not in (-1, length):
                raise errors.InvalidArgument(
                    f"An axis denoted {axis.denotation!r} is fixed at {axis.dim_value}, "
                    f"and cannot be {length}."
                )
            axis.dim_value = length
        if missing := self._required - {tensor.name for tensor in graph.initializer}:
            raise errors.InvalidArgument(f"The model has no initializer {min(missing)!r}.")
        for tensor in graph.initializer:
            if tensor.name in self._arrays:
                _replace(tensor, numpy_helper.from_array(self._arrays[tensor.name], tensor.name))


def _replace(old: onnx.TensorProto, new: onnx.TensorProto) -> None:
    held, given = (f"{element_name(t.data_type)}{list(t.dims)}" for t in (old, new))
    if held != given:
        raise errors.InvalidArgument(f"Initializer {old.name!r} is {held}, and cannot be {given}.")
    old.CopyFrom(new)
