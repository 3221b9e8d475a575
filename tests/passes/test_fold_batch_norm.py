"""BatchNormalization with constant statistics becomes a scale and a shift."""

import numpy as np
from hypothesis import strategies as st

from fusewright import scan
from tests.passes.strategies import SIZES, convolved, image, rewritten, shapes


def normalized(draw, b, x, flaw=None):
    channels = x.shape[1:2]
    scale, bias = (b.weights(channels, dtype=x.dtype) for _ in range(2))
    mean = (b.data if flaw == "run-time mean" else b.weights)(channels, dtype=x.dtype)
    epsilon = 0.0 if flaw == "no variance" else draw(st.sampled_from([1e-5, 0.1]))
    variance = b.weights(channels, *(0, 0) if flaw == "no variance" else (0.2, 2), x.dtype)
    return b.BatchNormalization(x, scale, bias, mean, variance, epsilon=epsilon)


@st.composite
def batch_norms(draw, flaw=None):
    b, dtype = scan.ProgramBuilder(), np.float16 if flaw == "float16" else np.float32
    y = normalized(draw, b, b.data(draw(shapes(2, 5)), dtype=dtype), flaw)
    return b.program(y, SIZES, ops=None if flaw else ["Mul", "Add"])


@st.composite
def after_convolutions(draw):
    b, op = scan.ProgramBuilder(), draw(st.sampled_from(["Conv", "ConvTranspose"]))
    return b.program(normalized(draw, b, convolved(draw, b, image(draw, b), op)), SIZES, op=op)


def test_it_becomes_a_scale_and_a_shift():
    scan.run(batch_norms(), rewritten("fold_batch_norm"), under_test="fold_batch_norm", examples=30)


def test_it_vanishes_into_a_convolution():
    passes = ["fold_batch_norm", "fold_scales"]
    scan.run(
        after_convolutions(),
        lambda p: scan.Config(backend="reference", passes=passes, ops=[p.facts["op"]]),
        under_test=passes,
    )


def test_near_misses_stay_as_they_are():
    flaws = st.sampled_from(["run-time mean", "float16", "no variance"])
    scan.run(flaws.flatmap(batch_norms), rewritten("fold_batch_norm"), examples=30)
