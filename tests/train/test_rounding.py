"""Training through Q/DQ pairs."""

import numpy as np
import pytest

import fusewright as fw
from fusewright.extend import Builder
from tests.quant.support import error, mlp, run, run_in_onnxruntime, vectors


def rounded(x, step):
    return np.clip(np.rint(x / step), -128, 127) * step


@pytest.mark.parametrize("moving", [True, False])
def test_one_step_by_hand(moving):
    """x is w1's rows, so w1's gradient shows what passes back through the activation's pair."""
    random, b = np.random.default_rng(0), Builder()
    w1, w2, target = (np.float32(random.normal(size=s)) for s in ((4, 4), (4, 3), (4, 3)))
    hidden = b.Mul(b.input("x", np.float32, [4, 4]), b.constant(w1, name="w1"))
    hidden.name = "hidden"
    model = fw.quant.insert_qdq(
        b.finish(b.MatMul(hidden, b.constant(w2, name="w2"))), weight_bits=4
    )
    frozen = [] if moving else ["hidden@scale"]
    trainer = fw.train.Trainer(model, loss="mse", optimizer=fw.train.SGD(1), frozen=frozen)
    loss = trainer.step({"x": np.ones((4, 4), np.float32)}, target)

    step = ((0.9 + abs(w1).max()) / 1.9 if moving else 1) / 127
    x, w = rounded(w1, step), rounded(w2, abs(w2).max(0) / 7)
    dy, passes = 2 * (x @ w - target) / target.size, abs(w1 / step + 0.5) <= 128
    assert passes.any() and not passes.all()
    assert loss == pytest.approx(np.mean((x @ w - target) ** 2), rel=1e-5)
    np.testing.assert_allclose(trainer.parameters["w1"], w1 - passes * (dy @ w.T), atol=1e-5)
    np.testing.assert_allclose(new := trainer.parameters["w2"], w2 - x.T @ dy, atol=1e-5)
    steps = fw.quant.scales(trainer.export())
    assert steps["hidden"] == pytest.approx(step)
    np.testing.assert_allclose(steps["w2"], abs(new).max(0) / 7, 1e-6)


def test_stored_integers_train_and_stay_integers():
    (feed,) = data = vectors(1, rows=64)
    model, target = fw.quantize(mlp(), data, weight_bits=4, quiet=True), feed["x"]
    trainer = fw.train.Trainer(model, loss="mse", optimizer=fw.train.AdamW(0.02))
    first, *_, last = (trainer.step(feed, target) for _ in range(60))
    exported = trainer.export()
    assert last < first / 3
    assert np.mean((run(exported, feed) - target) ** 2) == pytest.approx(last, rel=0.1)
    stored = [{x.name: x for x in graph.constants} for graph in (model, exported)]
    assert stored[0].keys() == stored[1].keys()
    assert abs(stored[1]["first.w@quantized"].data).max() == 7
    assert error(run_in_onnxruntime(exported, feed), run(exported, feed)) < 0.02
