"""The short-time Fourier transform, as a convolution with its basis."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fusewright.formats.converters.importer import Importer, NeedsData
from fusewright.formats.converters.window import conv
from fusewright.ir.graph import Value
from fusewright.ir.op import Array
from fusewright.ops import compose

LONGEST_FRAME = 4096
"""The basis grows with the square of this."""


def _basis(bins: int, length: int) -> Array:
    """[bins, result's part, signal's part, length], where the real part comes first."""
    angles = np.outer(np.arange(bins), np.arange(length)) % length * (2 * np.pi / length)
    cos, sin = (np.where(abs(v) < 1e-12, 0, v) for v in (np.cos(angles), np.sin(angles)))
    return np.array([[cos, sin], [-sin, cos]]).transpose(2, 0, 1, 3)


def stft(
    b: Importer,
    signal: Value,
    step: Value,
    window: Value | None = None,
    frame: Value | None = None,
    *,
    onesided: int = 1,
    when_long: Callable[..., Value],
) -> Value:
    """PyTorch exports a real signal without the last axis of 1.

    `when_long` is given the result's shape and the operands, where the basis would be too large.
    """
    signal = compose.unsqueeze(b, signal, 2) if signal.rank == 2 else signal
    b.require(signal.rank == 3, "its signal must be [batch, length] or [batch, length, 1 or 2]")
    length = b.number(frame) if frame else window.size if window else signal.shape[1]
    parts = signal.shape[2]
    if not (isinstance(length, int) and isinstance(parts, int)):
        raise NeedsData
    b.require(length > 0 and parts in (1, 2), "it needs frames of real or complex numbers")
    if window:
        b.equal(window.size, length, "the length of its window")
    b.require((stride := b.number(step)) > 0, "its step must be positive")
    bins, wide = length // 2 + 1 if onesided else length, compose.widen(b, signal)
    if length > LONGEST_FRAME:
        window = b.flat(window) if window else compose.full(b, [length], 1, signal.dtype)
        return when_long((signal.shape[0], None, bins, 2), signal, b.constant(stride), window)
    basis = b.constant(_basis(bins, length)[:, :, :parts].reshape(-1, parts, length), wide.dtype)
    if window:
        basis = b.Mul(basis, compose.widen(b, b.flat(window)))
    y = conv(b, compose.move_axis(b, wide, 2, 1), basis, strides=(stride,))
    y = compose.move_axis(b, y, 1, 2)
    return compose.cast(b, compose.reshape(b, y, (*y.shape[:2], bins, 2)), signal.dtype)
