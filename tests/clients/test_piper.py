"""piper-tts speaks with a published voice, as it does on ONNX Runtime."""

import io
import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
REAL = os.environ.get("REAL_ONNXRUNTIME", "")
"""A folder that holds the package, where it is not installed."""

INSTALL = "from fusewright.compat.onnxruntime import install; install()"
SPEAK = """
import sys, numpy, piper
voice = piper.PiperVoice.load(sys.argv[1])
assert type(voice.session).__module__.startswith(sys.argv[2])
plain = piper.SynthesisConfig(noise_scale=0, noise_w_scale=0)
chunks = voice.synthesize("Good morning. This sentence is rather longer.", plain)
numpy.savez(sys.stdout.buffer, *(chunk.audio_float_array for chunk in chunks))
"""


def spoken(program, voice, engine, **variables):
    command = [sys.executable, "-c", program, voice, engine]
    sound = subprocess.check_output(command, env=os.environ | variables)
    return list(np.load(io.BytesIO(sound)).values())


@pytest.mark.skipif(not find_spec("piper"), reason="piper-tts is not installed")
@pytest.mark.skipif(not (REAL or find_spec("onnxruntime")), reason="onnxruntime is not installed")
def test_it_says_the_same(download):
    voice, _ = (download("rhasspy/piper-voices", VOICE + ending) for ending in ("", ".json"))
    ours = spoken(INSTALL + SPEAK, voice, "fusewright")
    theirs = spoken(SPEAK, voice, "onnxruntime", **{"PYTHONPATH": REAL} if REAL else {})
    assert len(ours) == 2
    for got, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-3)
