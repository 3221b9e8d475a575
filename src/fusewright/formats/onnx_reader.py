"""From a parsed ONNX model to a graph."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import onnx

from fusewright import ops  # noqa: F401
from fusewright.formats.converters.context import CONVERTERS, Context
from fusewright.formats.onnx_file import Stored, dtype_of
from fusewright.ir.graph import Graph, Value


def read_model(stored: Stored) -> Graph:
    model = stored.model
    b = Context()
    values = {t.name: b.constant(stored.array(t), name=t.name) for t in model.graph.initializer}
    for info in model.graph.input:
        if info.name not in values:
            tensor = info.type.tensor_type
            shape = [
                d.dim_value
                if d.HasField("dim_value") and d.dim_value >= 0
                else d.dim_param.strip("?") or f"{info.name}_dim{i}"
                for i, d in enumerate(tensor.shape.dim)
            ]
            values[info.name] = b.input(info.name, dtype_of(tensor.elem_type), shape)

    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(decode, value))
        if isinstance(value, onnx.TensorProto):
            return stored.array(value)
        return value.decode() if isinstance(value, bytes) else value

    b.version = next(o.version for o in model.opset_import if not o.domain)
    for node in model.graph.node:
        b.op_type, b.wanted = node.op_type, [bool(name) for name in node.output]
        b.names = (node.name or f"{node.op_type}_{node.output[0]}",)
        attrs = {a.name: decode(onnx.helper.get_attribute_value(a)) for a in node.attribute}
        results = CONVERTERS["", node.op_type](b, *map(values.get, node.input), **attrs)
        results = [results] if isinstance(results, Value) else results
        for name, value in zip(node.output, results, strict=False):
            value.name = value.name or name
            values[name] = value
    graph = b.finish({info.name: values[info.name] for info in model.graph.output})
    return replace(graph, metadata={entry.key: entry.value for entry in model.metadata_props})
