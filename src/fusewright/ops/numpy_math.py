"""The functions that an elementwise formula may call, as NumPy computes them.

A kernel passes the formula a namespace of the same names that emits vector code. A formula that
uses a name which only this one has runs in NumPy.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fusewright.ir.op import Array, DType


def is_float(dtype: DType) -> bool:
    """Whether `dtype` holds floating-point numbers, counting bfloat16 and the 8-bit kinds."""
    return "float" in dtype.name


def precise(x: Array) -> Array:
    """References compute in float64 and round once, so they are more exact than any kernel."""
    return x.astype(np.float64) if is_float(x.dtype) else x


class NumpyMath:
    """NumPy itself, plus the functions that it lacks."""

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)

    @staticmethod
    def erf(x: Array) -> Array:
        return np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)

    @staticmethod
    def sigmoid(x: Array) -> Any:
        return 1 / (1 + np.exp(-x))

    @staticmethod
    def cast(x: Array, dtype: DType) -> Any:
        """Floats are truncated towards zero and saturate at 64 bits; NaN becomes 0."""
        if not is_float(x.dtype) or is_float(dtype) or dtype.kind in "bOU":
            return x.astype(dtype)
        wide = np.iinfo(np.uint64 if dtype == np.uint64 else np.int64)
        inside = np.where((x > wide.min) & (x < float(wide.max)), x, 0).astype(wide.dtype)
        top, bottom = (np.array(limit, wide.dtype) for limit in (wide.max, wide.min))
        limited = np.where(x >= float(wide.max), top, np.where(x <= wide.min, bottom, inside))
        return limited.astype(dtype)

    @staticmethod
    def saturate(x: Array, dtype: DType) -> Any:
        """A whole number as the nearest one that `dtype` holds. NaN becomes the lowest."""
        limits = np.iinfo(dtype)
        return np.fmin(np.fmax(precise(x), limits.min), limits.max).astype(dtype)

    @staticmethod
    def rint(x: Array) -> Any:
        return np.rint(x) if is_float(x.dtype) else x

    @staticmethod
    def divide(x: Array, y: Array) -> Any:
        """Integers are divided exactly and rounded towards zero. Dividing one by 0 gives 0."""
        return x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y

    @staticmethod
    def power(x: Array, y: Array) -> Any:
        if x.dtype.kind == "f" or y.dtype.kind == "f":
            return np.power(x.astype(np.float64), y)
        whole = np.power(x, np.abs(y).astype(x.dtype))
        return np.where((y < 0) & (np.abs(x) != 1), 0, whole)
