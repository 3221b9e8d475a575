"""Optimum's part of `onnxruntime.transformers.io_binding_helper`: types by their other names."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from fusewright.compat.onnxruntime import errors
from fusewright.compat.onnxruntime.interface import NodeArg, element_name
from fusewright.compat.onnxruntime.session import InferenceSession

_ELEMENTS = {f"tensor({element_name(n)})": n for n in onnx.helper.get_all_tensor_dtypes()}


class TypeHelper:
    """An `ort_type` is a text such as "tensor(float)"."""

    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(name, ort_session.get_inputs())

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(name, ort_session.get_outputs())

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        if ort_type not in _ELEMENTS:
            raise errors.InvalidArgument(f"{ort_type!r} is not the type of a tensor.")
        return _ELEMENTS[ort_type]

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(TypeHelper.ort_type_to_onnx_type(ort_type))
        return bool if dtype.kind == "b" else dtype.type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return TypeHelper.numpy_type_to_torch_type(TypeHelper.ort_type_to_numpy_type(ort_type))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        name = np.dtype(numpy_type).name
        if (dtype := getattr(importlib.import_module("torch"), name, None)) is None:
            raise errors.InvalidArgument(f"PyTorch has no type {name}.")
        return dtype

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> type:
        try:
            dtype = np.dtype(str(torch_type).removeprefix("torch."))
        except TypeError:
            raise errors.InvalidArgument(f"NumPy has no type for {torch_type}.") from None
        return bool if dtype.kind == "b" else dtype.type

    @staticmethod
    def get_io_onnx_type_map(ort_session: InferenceSession) -> dict[str, int]:
        return {a.name: TypeHelper.ort_type_to_onnx_type(a.type) for a in _both(ort_session)}

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, type]:
        return {a.name: TypeHelper.ort_type_to_numpy_type(a.type) for a in _both(ort_session)}

    @staticmethod
    def get_io_torch_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return {a.name: TypeHelper.ort_type_to_torch_type(a.type) for a in _both(ort_session)}


def _both(session: InferenceSession) -> list[NodeArg]:
    return [*session.get_inputs(), *session.get_outputs()]


def _type_of(name: str, arguments: list[NodeArg]) -> str:
    types = {argument.name: argument.type for argument in arguments}
    if name not in types:
        raise errors.InvalidArgument(f"{name!r} is not among {list(types)}.")
    return types[name]


if not TYPE_CHECKING:

    def __getattr__(name):
        raise errors.absent("onnxruntime.transformers.io_binding_helper", name)
