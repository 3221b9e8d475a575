"""Tensors and bindings. All live in the process's own memory."""

from __future__ import annotations

import copy
import ctypes
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import onnx

from fusewright.compat.onnxruntime import errors
from fusewright.compat.onnxruntime.interface import element_name
from fusewright.ir.op import Array, DType
from fusewright.runtime.lending import Lent

_NOTHING: Any = None


class OrtDevice:
    """The CPU. ONNX Runtime's numbers for its kind, its vendor and its memory are all 0."""

    @staticmethod
    def make(ort_device_name: str, device_id: int = 0, vendor_id: int = -1) -> OrtDevice:
        _require_cpu(ort_device_name)
        return OrtDevice()

    def device_id(self) -> int:
        return 0

    device_type = device_vendor_id = device_mem_type = device_id


class OrtValue(errors.Partial):
    """A tensor that shares its memory with a NumPy array, or a sequence that a run gave."""

    def __init__(self, array: Array) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        _require_cpu(device_type)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: Array, onnx_element_type: int) -> OrtValue:
        """The bits of `data`, as another type of the same width."""
        if (dtype := _dtype(onnx_element_type)).itemsize != data.itemsize or _is_packed(dtype):
            raise errors.InvalidArgument(f"{data.dtype} and {dtype} differ in width.")
        return cls.ortvalue_from_numpy(data.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.zeros(shape, _dtype(element_type)), device_type)

    @classmethod
    def from_dlpack(cls, data: Any) -> OrtValue:
        """From a tensor of another library, or from a capsule."""
        offer: Any = data if hasattr(data, "__dlpack__") else _Capsule(data)
        try:
            return cls(np.from_dlpack(offer))
        except (BufferError, RuntimeError, ValueError) as error:
            raise errors.InvalidArgument(
                f"Cannot share this tensor ({error}). It must be on the CPU, in a type of NumPy's."
            ) from error

    @classmethod
    def ort_value_from_sparse_tensor(cls, sparse_tensor: object) -> NoReturn:
        raise errors.absent("OrtValue", "ort_value_from_sparse_tensor")

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)

    def numpy(self) -> Array:
        return self._array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def element_type(self) -> int:
        return int(onnx.helper.np_dtype_to_tensor_dtype(self._array.dtype))

    def data_type(self) -> str:
        return f"tensor({element_name(self.element_type())})"

    def data_ptr(self) -> int:
        return int(self._array.ctypes.data)

    def device_name(self) -> str:
        return "cpu"

    def is_tensor(self) -> bool:
        return isinstance(self._array, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._array, list)

    def is_sparse_tensor(self) -> bool:
        return False

    def has_value(self) -> bool:
        return self._array is not None

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def update_inplace(self, array: Array | OrtValue) -> None:
        """Only the type and the number of elements must agree."""
        array = np.asarray(array)
        array = array.reshape(self._array.shape) if array.size == self._array.size else array
        self._require_room_for(array)
        self._array[...] = array

    def _has_room_for(self, array: object) -> bool:
        if not (self.is_tensor() and isinstance(array, np.ndarray)):
            return False
        return (array.dtype, array.shape) == (self._array.dtype, self._array.shape)

    def _require_room_for(self, array: Array) -> None:
        if not self._has_room_for(array):
            given = f"{array.dtype}{list(array.shape)}" if hasattr(array, "dtype") else "a sequence"
            raise errors.InvalidArgument(
                f"The buffer holds {self._array.dtype}{self.shape()}, and cannot take {given}."
            )
        if not self._array.flags.writeable:
            raise errors.InvalidArgument("The buffer is read-only. Pass one that can be written.")


class _Capsule:
    """NumPy takes a capsule only from an object that offers one."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: Any) -> object:
        return self._capsule


def copy_tensors(src: Sequence[OrtValue], dst: Sequence[OrtValue], stream: object = None) -> None:
    if len(src) != len(dst):
        raise errors.InvalidArgument(f"Cannot copy {len(src)} tensors into {len(dst)}.")
    for source, target in zip(src, dst, strict=True):
        target.update_inplace(source)


class IOBinding(errors.Partial):
    """Named inputs, and places for the outputs.

    An output without a buffer gets a new array, which later runs fill while it has their shape.
    """

    def __init__(self, session: object = None) -> None:
        self._inputs: dict[str, OrtValue] = {}
        self._buffers: dict[str, OrtValue | None] = {}
        self._results: dict[str, OrtValue] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self._inputs[name] = OrtValue(arr_on_cpu)

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self._inputs[name] = ortvalue

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        _require_cpu(device_type)
        self._inputs[name] = _at_address(buffer_ptr, element_type, shape)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._buffers[name] = self._results[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _require_cpu(device_type)
        if buffer_ptr is None:
            self._buffers[name] = None
            self._results[name] = OrtValue(_NOTHING)
        elif element_type is None or shape is None:
            raise errors.InvalidArgument("A buffer needs its element_type and its shape.")
        else:
            self.bind_ortvalue_output(name, _at_address(buffer_ptr, element_type, shape))

    def get_outputs(self) -> list[OrtValue]:
        return list(self._results.values())

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [copy.deepcopy(value.numpy()) for value in self._results.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._buffers.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """A run is finished when it returns, so there is nothing to wait for."""

    synchronize_outputs = synchronize_inputs

    def _feed(self, lendable: Mapping[str, str]) -> dict[str, Any]:
        """A cache whose buffer is also bound as its result is lent, and so updated in place."""
        feed: dict[str, Any] = dict(self._inputs)
        for name, output in lendable.items():
            past, present = self._inputs.get(name), self._buffers.get(output)
            if past and present and past.is_tensor() and present._array.flags.carray:
                places = (x._array.__array_interface__ for x in (past, present))
                if operator.eq(*places):
                    feed[name] = Lent(past._array)
        return feed

    def _deliver(self, results: Sequence[Any]) -> None:
        """If any buffer does not fit, none is written."""
        arrays = [np.asarray(x) if type(x) is Lent else x for x in results]
        for buffer, array in zip(self._buffers.values(), arrays, strict=True):
            if buffer:
                buffer._require_room_for(array)
        for name, array in zip(self._buffers, arrays, strict=True):
            if self._results[name]._has_room_for(array):
                self._results[name]._array[...] = array  # NumPy skips this for the same memory.
            else:
                self._results[name] = OrtValue(array)


def _require_cpu(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise errors.NotImplemented(f"There is no device {device_type!r} here. Use 'cpu'.")


def _dtype(element_type: Any) -> DType:
    """The dtype for a NumPy type, or for ONNX's number of one."""
    if isinstance(element_type, int):
        return onnx.helper.tensor_dtype_to_np_dtype(element_type)
    dtype: DType = np.dtype(element_type)
    return dtype


def _is_packed(dtype: DType) -> bool:
    """ONNX Runtime keeps several such elements in a byte, and NumPy one."""
    return dtype.name.startswith(("int2", "uint2", "int4", "uint4", "float4", "float6"))


def _at_address(address: int, element_type: Any, shape: Sequence[int]) -> OrtValue:
    """A tensor over the memory at `address`, which the caller keeps alive."""
    dtype = _dtype(element_type)
    size = math.prod(shape) * dtype.itemsize
    if dtype.hasobject or _is_packed(dtype) or min(shape, default=0) < 0 or (size and not address):
        raise errors.InvalidArgument(f"Cannot bind {dtype}{list(shape)} at address {address}.")
    memory: Any = (ctypes.c_char * size).from_address(address) if size else bytearray()
    return OrtValue(np.ndarray(shape, dtype, memory))
