"""The random ops: their distributions against ONNX Runtime's, and their streams."""

import numpy as np
import pytest

import fusewright as fw
from tests.formats.models import in_onnxruntime, parse, single

COUNT = 20_000
LIKE = np.full((2, COUNT), [[0.1], [0.7]], np.float32)
CASES = [
    ("RandomUniform", [], {"shape": [2, COUNT], "low": -1.0, "high": 3.0}),
    ("RandomNormal", [], {"shape": [2, COUNT], "mean": 2.0, "scale": 0.5, "dtype": 11}),
    ("RandomUniformLike", [np.int64(LIKE)], {"dtype": 1}),
    ("RandomNormalLike", [LIKE], {"scale": 3.0}),
    ("Bernoulli", [LIKE], {"dtype": 6}),
    ("Multinomial", [np.float32([[0, 1, -np.inf, 2], [3, 0, 0, 1]])], {"sample_size": COUNT}),
]


def models():
    return [single(op, operands, seed=1.0, **attrs) for op, operands, attrs in CASES]


@pytest.mark.parametrize(("model", "feed"), models(), ids=[case[0] for case in CASES])
def test_the_distribution_is_that_of_onnxruntime(model, feed):
    (got,), (expected,) = fw.compile(model).run(feed).values(), in_onnxruntime(model, feed)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    for ours, theirs in zip(np.sort(got), np.sort(expected), strict=True):
        below = [np.searchsorted(each, theirs, "right") / COUNT for each in (ours, theirs)]
        assert abs(below[0] - below[1]).max() < 0.02


@pytest.mark.parametrize(
    "draw",
    [
        "RandomUniform<shape = [1, 40], seed = 1.0>()",
        "RandomNormal<shape = [1, 40], seed = 1.0>()",
        "RandomUniformLike<seed = 1.0>(x)",
        "RandomNormalLike<seed = 1.0>(x)",
        "Bernoulli<seed = 1.0>(x)",
        "Multinomial<sample_size = 40, seed = 1.0>(x)",
        "Dropout<seed = 1>(x, rate, yes)",
    ],
)
def test_a_seed_starts_a_stream_for_each_engine(draw):
    model = parse(f"""g (float[1, 40] x) => (float[3, 1, 40] y) {{
        three = Constant<value_int = 3>()  rate = Constant<value_float = 0.5>()
        yes = Constant<value = bool {{1}}>()
        y = Loop(three, yes) <body = b (int64 i, bool c) => (bool d, float[1, 40] e) {{
            d = Identity(c)  drawn = {draw}  e = Cast<to = 1>(drawn) }}> }}""")
    feed = {"x": np.full((1, 40), 0.5, np.float32)}
    first, second = (
        np.concatenate([engine.run(feed)["y"] for _ in range(2)])
        for engine in (fw.compile(model), fw.compile(model))
    )
    assert len(np.unique(first, axis=0)) == 6
    np.testing.assert_array_equal(first, second)
    assert fw.verify(model, [feed, feed]).ok
