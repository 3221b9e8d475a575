"""The ops whose form or meaning has changed since opset 7."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright.scan.generator.draft import Draft, Free, Traced, least
from fusewright.scan.generator.plants import plant


def _moved(d: Draft, op_type: str, since: int, x: Traced, count: int = 1, **given: Any) -> Traced:
    """An op whose attributes became inputs, in their order here, at opset `since`."""
    if d.opset < since:
        return d.ops(op_type, count, x, **given)[0]
    return d.ops(op_type, count, x, *given.values())[0]


def _resized(d: Draft, x: Traced) -> Traced:
    mode = d.pick("nearest", "linear")
    scales = [1.0, 1.0, *(d.pick(1.0, 2.0, 1.5, 3.0) for _ in range(2))]
    if d.opset < 9:
        return d.op("Upsample", x, scales=scales, mode=mode)
    region = [np.zeros(0, np.float32)] * (d.opset > 10)
    op_type = "Upsample" if d.opset == 9 else "Resize"
    mode = "linear" if region else mode
    return d.op(op_type, x, *region, np.array(scales, np.float32), mode=mode)


def _step(d: Draft, x: Traced) -> Traced:
    """One op from a tensor of rank 4 that is not empty to another."""
    axis = d.between(0, 3)
    size, signed = least(x.shape[axis]), axis - 4 * (d.opset >= 11 and d.chance(0.3))
    match d.between(0, 10):
        case 0:
            return d.op(d.pick("Softmax", "LogSoftmax"), x, axis=d.pick(None, signed))
        case 1:
            return _moved(d, "Clip", 11, x, min=-0.5, max=d.pick(0.75, 6.0))
        case 2:
            start, end = d.between(-size, size - 1), d.pick(99, 2**62)
            return _moved(d, "Slice", 10, x, starts=[start], ends=[end], axes=[signed])
        case 3 if x.size < 3000:
            pads = [d.between(0, 2) for _ in range(8)]
            return _moved(d, "Pad", 11, x, pads=pads, value=d.pick(0.0, 1.5))
        case 4:
            wider = _moved(d, "Unsqueeze", 13, x, axes=[axis])
            return _moved(d, "Squeeze", 13, d.Tanh(wider), axes=[axis])
        case 5:
            return d.op("Sub", x, d.Tanh(_moved(d, "ReduceSum", 13, x, axes=[signed])))
        case 6 if isinstance(x.shape[0], int) and (rows := x.fixed(0)) > 1:
            return _moved(d, "Split", 13, x, 2, split=[1, rows - 1])
        case 7 if x.size < 2000:
            return _resized(d, x)
        case 8 if isinstance(x.shape[1], int):
            terms = (d.weights(x.shape[1], low=0.3, high=2) for _ in range(4))
            return d.op("BatchNormalization", x, *terms)
        case 9:
            op_type = d.pick("MaxPool", "AveragePool")
            return d.op(op_type, x, kernel_shape=[2, 3], pads=[1] * 4, strides=[d.pick(1, 2)] * 2)
    return d.op("Dropout", d.Add(x, d.weights(*x.shape[2:])))


@plant(opset=7, last_opset=16, weight=3, float32_only=True)
def old_opsets(d: Draft) -> None:
    x = d.input(Free(1, 3), *[Free(1, 9)] * 3)
    for _ in range(d.between(1, 4)):
        x = _step(d, x)
