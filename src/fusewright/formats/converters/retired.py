"""Ops that ONNX has dropped, and ONNX Runtime's forerunners of standard ones."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.formats.converters import grid_sample, indexing, layout  # noqa: F401
from fusewright.formats.converters.importer import (
    CONVERTERS,
    MICROSOFT,
    Importer,
    Ints,
    converts,
)
from fusewright.ir.graph import Value
from fusewright.ops import compose

converts("DynamicSlice")(CONVERTERS["", "Slice"])
for _name in ("GatherND", "GridSample", "Pad", "Trilu"):
    converts(_name, domain=MICROSOFT)(CONVERTERS["", _name])


@converts("Range", domain=MICROSOFT)
def _range(b: Importer, start: Value, limit: Value, step: Value | None = None) -> Value:
    y: Value = CONVERTERS["", "Range"](b, start, limit, step or b.constant(1, start.dtype))
    return y


@converts("ExpandDims", domain=MICROSOFT)
def _expand_dims(b: Importer, x: Value, axis: Value) -> Value:
    return compose.unsqueeze(b, x, b.axis(b.number(axis), x.rank + 1))


@converts("Affine")
def _affine(b: Importer, x: Value, *, alpha: float = 1, beta: float = 0) -> Value:
    return b.Add(compose.scaled(b, x, alpha), beta)


@converts("Scale")
def _scale(b: Importer, x: Value, *, scale: float = 1) -> Value:
    return compose.scaled(b, x, scale)


@converts("ScaledTanh", "ParametricSoftplus")
def _stretched(b: Importer, x: Value, *, alpha: float, beta: float) -> Value:
    op = "Tanh" if b.op_type == "ScaledTanh" else "Softplus"
    return compose.scaled(b, b.op(op, compose.scaled(b, x, beta)), alpha)


@converts("ImageScaler")
def _image_scaler(b: Importer, x: Value, *, bias: Sequence[float] = (), scale: float = 1) -> Value:
    y = compose.scaled(b, x, scale)
    return b.Add(y, compose.along(b, b.constant(bias, x.dtype), 1, x.rank)) if bias else y


@converts("Crop")
def _crop(b: Importer, x: Value, *, border: Ints, scale: Ints = ()) -> Value:
    """`border` is left, top, right and bottom. `scale` is the result's height and width."""
    left, top, right, bottom = border
    sizes = b.lengths(scale or (x.shape[2] - top - bottom, x.shape[3] - left - right))
    b.lengths([left, top, x.shape[2] - top - sizes[0], x.shape[3] - left - sizes[1]])
    return compose.narrow(b, compose.narrow(b, x, 2, top, sizes[0]), 3, left, sizes[1])
