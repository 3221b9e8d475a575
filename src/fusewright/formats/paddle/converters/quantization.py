"""Paddle's quantization ops, as QuantizeLinear and DequantizeLinear.

Paddle's scale is the largest magnitude, and ONNX's is the step. Paddle also keeps the integers in
float tensors, so a quantizer ends in a Cast that its dequantizer looks through.
"""

from __future__ import annotations

import numpy as np

from fusewright.formats.converters.importer import NoCoreForm
from fusewright.formats.paddle.converters.registry import PaddleImporter, converts
from fusewright.ir.graph import Value
from fusewright.ops import compose

_TINY = 1e-30


def _highest(b: PaddleImporter, bits: int, qmax: int | None = None) -> int:
    """The highest level. Paddle 3 states it as `qmax`, and then pays no heed to the bits."""
    if qmax is None:
        b.require(1 < bits <= 16, f"it cannot quantize to {bits} bits")
        return (1 << bits - 1) - 1
    if qmax in (448, 57344):
        raise NoCoreForm("float8")
    if not 0 < qmax < 1 << 15:
        raise NoCoreForm(f"a qmax of {qmax}")
    return qmax


def _step(b: PaddleImporter, x: Value, scale: Value, axis: int, highest: float) -> Value:
    """The size of one level, shaped to broadcast against `x`."""
    if scale.data is None:
        step = b.Div(b.Where(b.Greater(scale, _TINY), scale, 1e-6), highest)
    else:
        step = b.constant(np.where(scale.data > _TINY, scale.data, 1e-6) / highest, scale.dtype)
    if step.size == 1:
        return compose.reshape(b, step, ())
    b.require(axis >= 0, "it has several scales and no axis for them")
    b.equal(x.shape[b.axis(axis, x.rank)], step.size, "the number of channels")
    return compose.along(b, b.flat(step), axis, x.rank)


def _quantize(b: PaddleImporter, x: Value, step: Value, highest: int, round_type: int) -> Value:
    """`x / step`, rounded: ties to even for `round_type` 0, else away from 0 within ±`highest`.

    Dividing by the next number below the step moves just the ties away from 0.
    """
    storage, lowest = np.int8 if highest < 128 else np.int16, -highest - (round_type == 0)
    source = compose.widen(b, x) if round_type else x
    step = compose.cast(b, step, source.dtype)
    if round_type:
        step = b.Mul(step, 1 - float(np.finfo(step.dtype).epsneg))
    if lowest != np.iinfo(storage).min:
        source = b.Clip(source, b.Mul(step, lowest), b.Mul(step, highest))
    return compose.cast(b, b.QuantizeLinear(source, step, np.zeros((), storage)), x.dtype)


def _as_integers(b: PaddleImporter, x: Value) -> Value | None:
    """The integer tensor that `x` stands for, if there is one."""
    if x.node and x.node.op.name == "Cast":
        x = x.node.inputs[0]
    if x.data is not None and x.dtype.kind == "f":
        fits_int8 = np.array_equal(x.data, np.clip(np.rint(x.data), -128, 127))
        return b.constant(x.data.astype(np.int8), name=x.name) if fits_int8 else None
    return x if x.dtype in (np.int8, np.uint8, np.int16) else None


def _dequantize(b: PaddleImporter, x: Value, step: Value) -> Value:
    if whole := _as_integers(b, x):
        return b.DequantizeLinear(whole, step, np.zeros((), whole.dtype))
    return b.Mul(compose.cast(b, x, step.dtype), step)


@converts("quantize_linear", "dequantize_linear")
def _linear(
    b: PaddleImporter,
    x: Value,
    scale: Value,
    *,
    quant_axis: int = 0,
    bit_length: int = 8,
    qmax: int | None = None,
    round_type: int = 0,
    only_observer: bool = False,
) -> Value:
    if only_observer:
        return x
    highest = _highest(b, bit_length, qmax)
    step = _step(b, x, scale, quant_axis, highest)
    if b.op_type == "dequantize_linear":
        return _dequantize(b, x, step)
    return _quantize(b, x, step, highest, round_type)


@converts(
    "fake_quantize_abs_max",
    "fake_quantize_range_abs_max",
    "fake_quantize_moving_average_abs_max",
    "fake_channel_wise_quantize_abs_max",
    "fake_quantize_dequantize_abs_max",
    "fake_quantize_dequantize_moving_average_abs_max",
    "fake_channel_wise_quantize_dequantize_abs_max",
)
def _fake_quantize(
    b: PaddleImporter,
    x: Value,
    in_scale: Value | None = None,
    *,
    bit_length: int = 8,
    round_type: int = 1,
    quant_axis: int = 0,
) -> tuple[Value, Value]:
    """Without a stored scale, the largest magnitude in the tensor or in each channel is taken."""
    others = [a for a in range(x.rank) if a != quant_axis or "channel_wise" not in b.op_type]
    if in_scale is None and x.data is not None:
        in_scale = b.constant(np.abs(x.data).max(tuple(others)).reshape(-1))
    scale = in_scale or b.flat(compose.reduce(b, "ReduceMax", b.Abs(x), others))
    highest = _highest(b, bit_length)
    step = _step(b, x, scale, quant_axis, highest)
    y = _quantize(b, x, step, highest, round_type)
    return _dequantize(b, y, step) if "dequantize" in b.op_type else y, scale


@converts("fake_dequantize_max_abs")
def _fake_dequantize(b: PaddleImporter, x: Value, scale: Value, *, max_range: float) -> Value:
    return _dequantize(b, x, _step(b, x, scale, -1, max_range))


@converts("fake_channel_wise_dequantize_max_abs")
def _fake_dequantize_channels(
    b: PaddleImporter,
    x: Value,
    scales: list[Value],
    *,
    quant_bits: tuple[int, ...],
    quant_axis: int = 0,
    x_num_col_dims: int = 1,
) -> Value:
    """Dequantize by channel. After a matmul or convolution, a second scale is its input's."""
    per_channel, *per_tensor = scales
    axis = x_num_col_dims if per_tensor or x_num_col_dims > 1 else quant_axis
    y = _dequantize(b, x, _step(b, x, per_channel, axis, _highest(b, quant_bits[0])))
    for scale, bits in zip(per_tensor, quant_bits[1:], strict=False):
        y = b.Mul(y, _step(b, x, scale, -1, _highest(b, bits)))
    return y
