"""A Scan whose body is one region runs all its steps in one native call."""

import numpy as np
import pytest
from onnx import parser

import fusewright as fw

MODEL = """
<ir_version: 10, opset_import: ["": 21]>
scan (float[n, 5] a, float[n, 5] b, float[t, n, 5] xs, float[5, 5] w)
    => (float[n, 5] last_a, float[n, 5] last_b, float[t, n, 5] ys) {
  last_a, last_b, ys = Scan <num_scan_inputs = 1, body = step (
      float[n, 5] p, float[n, 5] q, float[n, 5] x)
      => (float[n, 5] p2, float[n, 5] q2, float[n, 5] y) {
    product = MatMul(q, w)
    total = Add(product, x)
    p2 = Tanh(total)
    q2 = %s
    y = %s
  }> (a, b, xs)
}
"""


@pytest.mark.parametrize(
    ("second_state", "stacked", "native"),
    [
        ("Sub(p, q)", "Identity(p2)", True),
        ("Mul(p, p2)", "Neg(q)", True),
        ("Identity(p)", "Identity(p2)", True),
    ],
)
def test_states_and_stacked_results(second_state, stacked, native):
    model, rng = parser.parse_model(MODEL % (second_state, stacked)), np.random.default_rng(0)
    engine, reference = fw.compile(model), fw.compile(model, backend="reference")
    for steps, rows in [(0, 2), (1, 1), (2, 0), (2, 3), (7, 3)]:
        shapes = {"a": (rows, 5), "b": (rows, 5), "xs": (steps, rows, 5), "w": (5, 5)}
        feed = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        for got, expected in zip(
            engine.run(feed).values(), reference.run(feed).values(), strict=True
        ):
            np.testing.assert_allclose(got, expected, atol=2e-5, strict=True)
    timings = []
    engine._executable(list(feed.values()), None, timings)
    assert all(timing.native for timing in timings) == native
