"""Converters for ops that run in NumPy, and whose types ONNX does not infer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from fusewright.formats.converters import spectra
from fusewright.formats.converters.importer import MICROSOFT, ML, OBJECT, Importer, converts
from fusewright.formats.element_types import dtype_of, elem_type_of
from fusewright.formats.onnx.numpy_forms import DOMAINS
from fusewright.formats.onnx.opaque import IN_NUMPY, add_opaque, type_proto
from fusewright.ir.graph import Value
from fusewright.ir.op import DType
from fusewright.ops import compose


def _evaluated(
    b: Importer, inputs: Sequence[Value], dtype: DType, shape: Sequence[Any], /, **attrs: Any
) -> Value:
    """The result of the node's NumPy form. `shape` has None where only running tells."""
    named, domain = {f"x{i}": x for i, x in enumerate(inputs)}, DOMAINS[b.op_type]
    node = helper.make_node(b.op_type, list(named), ["y"], domain=domain, **attrs)
    declared = [helper.make_value_info(name, type_proto(b, x)) for name, x in named.items()]
    fixed = [size if isinstance(size, int) else None for size in shape]
    result = helper.make_tensor_value_info("y", elem_type_of(dtype), fixed)
    graph = helper.make_graph([node], "node", declared, [result])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid(domain, b.version)])
    (y,) = add_opaque(b, IN_NUMPY.name, inputs, model)
    sizes = [found if size is None else size for size, found in zip(shape, y.shape, strict=True)]
    return compose.reshape(b, y, sizes)


@converts("STFT")
def _stft(b: Importer, *inputs: Any, onesided: int = 1) -> Value:
    def by_fft(shape: Sequence[Any], *operands: Value) -> Value:
        return _evaluated(b, operands, operands[0].dtype, shape, onesided=onesided)

    return spectra.stft(b, *inputs, onesided=onesided, when_long=by_fft)


@converts("Inverse", domain=MICROSOFT)
def _inverse(b: Importer, x: Value) -> Value:
    return _evaluated(b, [x], x.dtype, x.shape)


@converts("MurmurHash3", domain=MICROSOFT)
def _hashes(b: Importer, x: Value, **attrs: Any) -> Value:
    dtype = np.dtype(np.uint32 if attrs.get("positive", 1) else np.int32)
    return _evaluated(b, [x], dtype, x.shape, **attrs)


@converts("Tokenizer", domain=MICROSOFT)
def _tokenizer(b: Importer, x: Value, **attrs: Any) -> Value:
    b.require(x.dtype == object and x.rank in (1, 2), "it takes strings, along one or two axes")
    b.require(attrs["mincharnum"] > 0, "its mincharnum must be positive")
    return _evaluated(b, [x], OBJECT, [*x.shape, None], **attrs)


@converts("DictVectorizer", domain=ML, unranked=True)
def _dict_vectorizer(b: Importer, x: Value, **attrs: Any) -> Value:
    (names,) = attrs.values()
    kind = b.containers[x].map_type.value_type.tensor_type.elem_type
    return _evaluated(b, [x], dtype_of(kind), [1, len(names)], **attrs)


@converts("CastMap", domain=ML, unranked=True)
def _cast_map(b: Importer, x: Value, **attrs: Any) -> Value:
    kind = TensorProto.DataType.Value(attrs.get("cast_to", "TO_FLOAT").removeprefix("TO_"))
    length = attrs.get("max_map", 1) if attrs.get("map_form") == "SPARSE" else None
    return _evaluated(b, [x], dtype_of(kind), [1, length], **attrs)
