"""A scalar operand may have the shape [1], and an optional input may be named ""."""

import numpy as np
import pytest

import fusewright as fw
from tests.formats.models import Fixed, assert_same, floats, in_onnxruntime, single

X = floats(np.random.default_rng(0), 2, 8, 1)
HALF, TWO = np.float32(0.5), np.int64(2)
SCALARS = [
    ("Clip", [X, -HALF, HALF]),
    ("CumSum", [X, np.int64(1)]),
    ("Pad", [X, Fixed([0, 1, 0, 0, 1, 0]), HALF]),
    ("Trilu", [X, -TWO]),
    ("Range", [TWO, np.int64(9), TWO]),
    ("OneHot", [np.int64([0, 1]), TWO, Fixed([0, 1])]),
    ("QuantizeLinear", [X, HALF, np.int8(1)]),
    ("Dropout", [X, HALF, np.False_]),
    ("DFT", [X, np.int64(4), np.int64(1)]),
    ("STFT", [X, TWO, None, np.int64(4)]),
    ("HannWindow", [np.int64(6)]),
    ("MelWeightMatrix", [TWO, np.int64(16), np.int64(8000), HALF, np.float32(4000)]),
]


@pytest.mark.parametrize("kind", [Fixed, np.array])
@pytest.mark.parametrize(("op", "operands"), SCALARS, ids=[case[0] for case in SCALARS])
def test_a_scalar_may_have_one_axis(op, operands, kind):
    def use(shape):
        given = [kind(x.reshape(shape)) if isinstance(x, np.generic) else x for x in operands]
        return single(op, given)

    model, feed = use([1])
    assert_same(fw.compile(model).run(feed).values(), in_onnxruntime(*use([])))


@pytest.mark.parametrize(
    ("op", "given", "omitted"),
    [
        ("Clip", [X], 2),
        ("DFT", [X], 2),
        ("Dropout", [X], 2),
        ("Trilu", [X], 1),
        ("ReduceSum", [X], 1),
        ("Squeeze", [X], 1),
        ("SplitToSequence", [X], 1),
        ("Conv", [X, X], 1),
        ("Slice", [X, Fixed([1]), Fixed([2])], 2),
        ("LayerNormalization", [X.reshape(2, 8), X[0, :, 0]], 1),
    ],
)
def test_an_optional_input_may_have_no_name(op, given, omitted):
    model, feed = single(op, given + [None] * omitted)
    assert_same(fw.compile(model).run(feed).values(), in_onnxruntime(*single(op, given)))
