"""Casts to and from strings and the narrow number types."""

from __future__ import annotations

from decimal import Decimal
from typing import Any

import numpy as np
from onnx import numpy_helper

from fusewright.formats.element_types import dtype_of
from fusewright.formats.onnx.numpy_forms import implements
from fusewright.ir.op import Array, DType

_SPECIAL = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}


def _is_whole(dtype: DType) -> bool:
    return dtype.kind == "b" or "int" in dtype.name


def _spelled(x: Array) -> list[str]:
    """Floats get eight digits, as in ONNX Runtime."""
    if _is_whole(x.dtype):
        return [str(int(number)) for number in x.flat]
    return [_SPECIAL.get(text := f"{float(number):.8g}", text) for number in x.flat]


def _cast(x: Array, dtype: DType, saturate: int = 1, round_mode: str = "up") -> Array:
    if x.dtype == dtype:
        return x
    if dtype.kind == "O":
        return np.array(_spelled(x), object).reshape(x.shape)
    if x.dtype.kind == "O" and _is_whole(dtype):
        wrapped = [int(Decimal(text)) % 2**64 for text in x.flat]
        x = np.array(wrapped, np.uint64).reshape(x.shape)
    elif x.dtype.kind == "O" or x.dtype.isbuiltin != 1:
        x = x.astype(np.float64 if x.dtype.kind == "O" else np.float32)
    with np.errstate(all="ignore"):
        if _is_whole(dtype) and dtype.isbuiltin != 1 and x.dtype.kind == "f":
            x = np.asarray(np.trunc(x + np.copysign(0.5, x, dtype=float)))  # As in ONNX Runtime.
        if "e8m0" in dtype.name:
            return numpy_helper.to_float8e8m0(x, bool(saturate), round_mode).astype(dtype)
        if saturate and dtype.name.startswith("float8"):
            return np.asarray(numpy_helper.saturate_cast(x.astype(np.float64), dtype))
        return x.astype(dtype)


@implements("Cast")
def _cast_to(x: Array, *, to: int, **attrs: Any) -> Array:
    return _cast(x, dtype_of(to), **attrs)


implements("CastLike")(lambda x, like, **attrs: _cast(x, like.dtype, **attrs))
implements("BitCast")(lambda x, to: x.view(dtype_of(to)))
