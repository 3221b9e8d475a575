"""Converters for ops that run in NumPy, and whose types ONNX does not infer."""

from __future__ import annotations

from typing import Any

from onnx import NodeProto, TensorProto, ValueInfoProto, helper

from fusewright.formats.converters.importer import MICROSOFT, ML, Importer, converts
from fusewright.formats.onnx import opaque as onnx_opaque
from fusewright.ir.graph import Value
from fusewright.ops import compose


def _evaluated(b: Importer, node: NodeProto, x: Value, result: ValueInfoProto) -> Value:
    """`node` reads "x"."""
    declared = helper.make_value_info("x", onnx_opaque.type_proto(b, x))
    graph = helper.make_graph([node], "node", [declared], [result])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, b.version)])
    return onnx_opaque.add_opaque(b, onnx_opaque.IN_NUMPY.name, [x], model)[0]


@converts("Tokenizer", domain=MICROSOFT)
def _tokenizer(b: Importer, x: Value, **attrs: Any) -> Value:
    b.require(x.dtype == object and x.rank in (1, 2), "it takes strings, along one or two axes")
    b.require(attrs["mincharnum"] > 0, "its mincharnum must be positive")
    node = helper.make_node("Tokenizer", ["x"], ["y"], domain=MICROSOFT, **attrs)
    result = helper.make_tensor_value_info("y", TensorProto.STRING, [None] * (x.rank + 1))
    tokens = _evaluated(b, node, x, result)
    return compose.reshape(b, tokens, (*x.shape, tokens.shape[-1]))


@converts("DictVectorizer", domain=ML, unranked=True)
def _dict_vectorizer(b: Importer, x: Value, **attrs: Any) -> Value:
    """ONNX infers no shape for it."""
    (names,) = attrs.values()
    kind = b.containers[x].map_type.value_type.tensor_type.elem_type
    node = helper.make_node("DictVectorizer", ["x"], ["y"], domain=ML, **attrs)
    return _evaluated(b, node, x, helper.make_tensor_value_info("y", kind, [1, len(names)]))


@converts("CastMap", domain=ML, unranked=True)
def _cast_map(b: Importer, x: Value, **attrs: Any) -> Value:
    kind = TensorProto.DataType.Value(attrs.get("cast_to", "TO_FLOAT").removeprefix("TO_"))
    length = attrs.get("max_map", 1) if attrs.get("map_form") == "SPARSE" else None
    node = helper.make_node("CastMap", ["x"], ["y"], domain=ML, **attrs)
    return _evaluated(b, node, x, helper.make_tensor_value_info("y", kind, [1, length]))
