"""STFT against NumPy's FFT."""

import numpy as np
import pytest

import fusewright as fw
from tests.formats.models import Fixed, assert_same, floats, single


@pytest.mark.parametrize("length", [12, 15])
@pytest.mark.parametrize("windowed", [False, True])
@pytest.mark.parametrize(("parts", "onesided"), [((), 1), ((1,), 1), ((1,), 0), ((2,), 0)])
def test_stft(parts, onesided, windowed, length):
    rng = np.random.default_rng(0)
    signal, window = floats(rng, 2, 43, *parts), floats(rng, length)
    operands = [signal, Fixed(5), Fixed(window) if windowed else None, Fixed(length)]
    model, feed = single("STFT", operands, onesided=onesided, dynamic=[1])
    numbers = (signal.view(np.complex64) if parts == (2,) else signal).reshape(2, 43)
    frames = np.lib.stride_tricks.sliding_window_view(numbers, length, 1)[:, ::5]
    spectra = (np.fft.rfft if onesided else np.fft.fft)(frames * window if windowed else frames)
    expected = np.stack([spectra.real, spectra.imag], -1)
    assert_same(fw.compile(model).run(feed).values(), [expected])
