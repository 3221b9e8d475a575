"""Fourier transforms and linear algebra."""

from __future__ import annotations

import numpy as np

from fusewright.formats.converters.importer import MICROSOFT
from fusewright.formats.onnx.numpy_forms import Lone, implements
from fusewright.ir.op import Array

implements("Det")(lambda x: np.asarray(np.linalg.det(x.astype(float)), x.dtype))
implements("Inverse", MICROSOFT)(lambda x: np.linalg.inv(x.astype(float)).astype(x.dtype))


def _transformed(x: Array, length: int | None, axis: int, inverse: int, onesided: int) -> Array:
    """The last axis of `x` and of the result holds a real part, and perhaps an imaginary one."""
    if x.shape[-1] not in (1, 2) or not -x.ndim <= axis < x.ndim - 1 or axis == -1:
        raise ValueError("its last axis must hold one or two parts, and another the signal")
    axis %= x.ndim
    wide = np.ascontiguousarray(x, np.float64 if x.dtype == np.float64 else np.float32)
    signal = (wide.view(f"c{2 * wide.itemsize}") if x.shape[-1] == 2 else wide)[..., 0]
    if inverse and onesided:
        return np.fft.irfft(signal, length, axis)[..., None]
    y = (np.fft.ifft if inverse else np.fft.fft)(signal, length, axis)
    y = y.take(range(y.shape[axis] // 2 + 1), axis) if onesided else y
    return np.stack([y.real, y.imag], -1)


@implements("DFT")
def _dft(
    x: Array,
    length: Array | None = None,
    along: Array | None = None,
    *,
    node: Lone,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Array:
    axis = axis if node.version < 20 else -2 if along is None else along.item()
    count = None if length is None else length.item()
    return _transformed(x, count, axis, inverse, onesided).astype(x.dtype)


@implements("STFT")
def _stft(signal: Array, step: Array, window: Array, *, onesided: int = 1) -> Array:
    frames = np.lib.stride_tricks.sliding_window_view(signal, len(window), 1)[:, :: step.item()]
    weighted = (frames * window.astype(float)).swapaxes(2, 3)
    return _transformed(weighted, None, 2, 0, onesided).astype(signal.dtype)
