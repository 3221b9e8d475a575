"""The handles through which a predictor takes its inputs and gives its outputs."""

from __future__ import annotations

import enum
import itertools
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from fusewright.compat.paddle.absent import refusal
from fusewright.errors import InputError
from fusewright.ir.op import Array, DType


class DataType(enum.IntEnum):
    FLOAT32 = 0
    INT64 = 1
    INT32 = 2
    UINT8 = 3
    INT8 = 4
    FLOAT16 = 5
    BOOL = 6
    FLOAT64 = 7
    BFLOAT16 = 8
    INT16 = 9


class PlaceType(enum.IntEnum):
    UNK = -1
    CPU = 0
    GPU = 1
    XPU = 2
    CUSTOM = 4


def get_num_bytes_of_data_type(dtype: DataType) -> int:
    return 2 if dtype == DataType.BFLOAT16 else np.dtype(DataType(dtype).name.lower()).itemsize


class Tensor:
    """A handle on an input or output, valid from run to run. LoD is a list of lists of offsets."""

    def __init__(self, name: str, dtype: DType) -> None:
        self._name, self._dtype = name, dtype
        self._shape: list[int] = []
        self._lod: list[list[int]] = []
        self._array: Array | None = None

    def name(self) -> str:
        return self._name

    def type(self) -> DataType:
        return DataType[self._dtype.name.upper()]

    def shape(self) -> list[int]:
        return list(self._shape)

    def reshape(self, shape: Iterable[int]) -> None:
        """Set the shape, keeping held data if it fits. `copy_from_cpu` brings its own shape."""
        self._shape = list(map(operator.index, shape))
        if self._array is not None:
            fits = min(self._shape, default=0) >= 0 and np.prod(self._shape) == self._array.size
            self._array = self._array.reshape(self._shape) if fits else None

    def copy_from_cpu(self, data: Any) -> None:
        self.share_external_data(np.array(self._checked(data), order="C"))

    def share_external_data(self, data: Any) -> None:
        """Use `data` without a copy, so that later changes to it reach later runs."""
        self._array = self._checked(data)
        self._shape = list(self._array.shape)

    share_external_data_by_ptr_name = refusal(
        "share_external_data_by_ptr_name", "Pass an array to share_external_data."
    )

    def copy_to_cpu(self) -> Array:
        return np.array(self.held())

    def set_lod(self, lod: Iterable[Iterable[int]]) -> None:
        try:
            levels = [list(map(operator.index, level)) for level in lod]
        except TypeError:
            levels = [[]]
        ordered = all(level[:1] == [0] and level == sorted(level) for level in levels)
        if not ordered or any(a[-1] != len(b) - 1 for a, b in itertools.pairwise(levels)):
            raise InputError(
                f"{lod!r} is no LoD for {self._name!r}. Give a list of levels, such as "
                "[[0, 2, 5]]. Each holds offsets, not lengths, and ends where the next one does."
            )
        self._lod = levels

    def lod(self) -> list[list[int]]:
        return [list(level) for level in self._lod]

    def held(self) -> Array:
        """The data itself, which must agree with the LoD."""
        if self._array is None:
            raise InputError(
                f"Tensor {self._name!r} holds no data. Give each input its data with "
                "copy_from_cpu, and call run() before you read an output."
            )
        if self._lod and self._shape[:1] != self._lod[-1][-1:]:
            raise InputError(
                f"The LoD of {self._name!r} ends at row {self._lod[-1][-1]}, but its shape is "
                f"{self._shape}. Call set_lod for this data."
            )
        return self._array

    def _checked(self, data: Any) -> Array:
        if not hasattr(data, "__array__"):
            raise InputError(
                f"Tensor {self._name!r} takes a NumPy array, not a {type(data).__name__}."
            )
        return np.asarray(data)
