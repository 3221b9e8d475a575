"""The form of an engine file's model that every later release reads: standard ONNX.

Large weights are external tensors that lie in the file's own blocks. What ONNX cannot say, the
range and the typical length of each dynamic axis, goes beside it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from fusewright.engine.store.container import Blocks
from fusewright.formats.element_types import dtype_of
from fusewright.formats.onnx import files as onnx_file
from fusewright.formats.onnx import reader as onnx_reader
from fusewright.formats.onnx import writer as onnx_writer
from fusewright.ir import dims
from fusewright.ir.dims import Atom, Size
from fusewright.ir.graph import Graph
from fusewright.ir.op import Array
from fusewright.ir.rebuild import rebuild

LARGE = 256
"""A weight of fewer bytes stays inside the ONNX model."""


def write(graph: Graph, blocks: Blocks) -> tuple[bytes, list[list[Any]]]:
    """The model, and [input, axis, least, greatest, typical] for each dynamic axis."""
    model, weights = onnx_writer.without_weights(graph)
    defaults = {name: given for name, given in graph.defaults.items() if given is not None}
    for name, given in {**weights, **defaults}.items():
        data = np.asarray(given)
        if data.nbytes >= LARGE and data.dtype.isbuiltin == 1 and data.dtype != object:
            offset, _, start = blocks.add(data)
            onnx_writer.add_external(model, name, data, offset=offset + start, length=data.nbytes)
        else:
            model.graph.initializer.append(numpy_helper.from_array(data, name))
    axes = [
        [value.name, axis, *atom.bounds, graph.hints.get(atom.name)]
        for value in graph.inputs
        for axis, size in enumerate(value.shape)
        if (atom := dims.symbol_in(size))
    ]
    return model.SerializeToString(), axes


class _Stored(onnx_file.Stored):
    block: Callable[[int, int], Array]

    def array(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Array:
        if not isinstance(tensor, onnx.TensorProto) or tensor.data_location != tensor.EXTERNAL:
            return super().array(tensor)
        where = {entry.key: entry.value for entry in tensor.external_data}
        raw = self.block(int(where["offset"]), int(where["length"]))
        data = raw.view(dtype_of(tensor.data_type)).reshape(tuple(tensor.dims))
        return data if data.flags.aligned else data.copy()


def read(data: bytes, axes: Any, block: Callable[[int, int], Array], name: str) -> Graph:
    stored = _Stored(onnx_file.parse(data, name))
    stored.block, initializers = block, stored.model.graph.initializer
    inputs, defaults = {info.name for info in stored.model.graph.input}, {}
    for number in reversed(range(len(initializers))):
        if (tensor := initializers[number]).name in inputs:
            defaults[tensor.name] = stored.array(tensor)
            del initializers[number]
    graph = onnx_reader.read_model(stored)
    return _with_axes(replace(graph, defaults={**graph.defaults, **defaults}), axes)


def _with_axes(graph: Graph, axes: Any) -> Graph:
    shapes: Mapping[str, Any] = {value.name: value.shape for value in graph.inputs}
    narrowed: dict[Atom, Size] = {}
    hints = {}
    for name, axis, low, high, typical in axes:
        numbers = [low, high, low if typical is None else typical]
        atom = dims.symbol_in(shapes[name][axis])
        if not (
            atom and all(type(n) is int for n in numbers) and 0 <= low <= high <= dims.MAX_SIZE
        ):
            raise ValueError(f"axis {axis} of {name!r} cannot be {low} to {high} long")
        if atom.bounds != (low, high):
            narrowed[atom] = dims.symbol(atom.name, low, high)
        if typical is not None:
            hints[atom.name] = typical
    return replace(rebuild(graph, sizes=narrowed) if narrowed else graph, hints=hints)
