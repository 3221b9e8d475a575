"""`insert_qdq`, `scales` and `simulate`."""

import numpy as np
import pytest

import fusewright as fw
from fusewright.extend import Builder
from tests.quant.support import conv, linear, mlp, run, run_in_onnxruntime, vectors, weights


def conv_model():
    b = Builder()
    x = b.input("x", np.float32, ["n", 1, 28, 28])
    return b.finish(conv(b, "layer", x, weights(b, "layer.w", 4, 1, 3, 3)))


def linear_model():
    b = Builder()
    return b.finish(linear(b, "layer", b.input("x", np.float32, ["n", 128]), 10))


def with_weights(model, w):
    """A one-layer model without its bias, as a function."""
    b, node = Builder(), model.nodes[0]
    x = b.input("x", np.float32, model.inputs[0].shape)
    graph = b.finish(b.op(node.op, x, w.astype(np.float32), **node.attrs))
    return lambda array: run(graph, {"x": array.astype(np.float32)})


def rounded(x, step):
    return np.clip(np.rint(x / step), -128, 127) * step


@pytest.mark.parametrize("activations", ["moving_average_abs_max", "abs_max"])
@pytest.mark.parametrize(("make", "others"), [(conv_model, (1, 2, 3)), (linear_model, (0,))])
def test_one_engine_equals_the_arithmetic_at_every_batch(make, others, activations):
    model = make()
    graph = fw.quant.insert_qdq(model, activations=activations)
    assert graph.op_types().count("QuantizeLinear") == 2
    shape, w = model.inputs[0].shape[1:], model.nodes[0].inputs[1].data
    engine = fw.compile(graph, shapes={"x": fw.Range(min=(1, *shape), max=(4, *shape))})
    w_step = np.abs(w).max(others, keepdims=True) / 127
    np.testing.assert_allclose(fw.quant.scales(graph)["layer.w"], w_step.ravel(), rtol=1e-6)
    for n in range(1, 5):
        x = np.random.default_rng(n).uniform(-0.9, 0.9, (n, *shape)).astype(np.float32)
        step = np.abs(x).max() / 127 if activations == "abs_max" else np.float32(1 / 127)
        got, floats = engine.run({"x": x})["y"], run(model, {"x": x})
        bias = run(model, {"x": 0 * x})
        expected = with_weights(model, rounded(w, w_step))(rounded(x, step)) + bias
        assert np.abs(got - expected).max() <= 1e-5 * np.ptp(expected)
        from_x = with_weights(model, np.abs(w) + w_step / 2)(np.full_like(x, step / 2))
        from_w = with_weights(model, np.broadcast_to(w_step / 2, w.shape))(np.abs(x))
        assert (np.abs(got - floats) <= from_x + from_w).all()


@pytest.mark.parametrize("activations", ["moving_average_abs_max", "abs_max"])
def test_onnxruntime_runs_it(activations):
    graph = fw.quant.insert_qdq(conv_model(), activations=activations)
    feed = {"x": np.random.default_rng(0).random((2, 1, 28, 28), np.float32)}
    np.testing.assert_allclose(run_in_onnxruntime(graph, feed), run(graph, feed), atol=1e-5)


def test_steps_are_set_and_read_by_name_and_survive_a_file(tmp_path):
    wanted = {"hidden": 0.5, "first.w": 0.25, "second.w": np.linspace(0.01, 0.02, 16)}
    graph = fw.quant.insert_qdq(mlp(), scales=wanted)
    fw.save(graph, tmp_path / "m.onnx")
    for source in (graph, tmp_path / "m.onnx", fw.optimize(graph)):
        found = fw.quant.scales(source)
        assert found.keys() == {"x", *wanted}
        for name, step in wanted.items():
            np.testing.assert_array_equal(found[name], np.float32(step))
    again = fw.quant.insert_qdq(mlp(), scales=found)
    np.testing.assert_array_equal(run(again, vectors(1)[0]), run(graph, vectors(1)[0]))


def test_the_moving_average_favours_recent_runs():
    data = [{"x": np.full((1, 16), peak, np.float32)} for peak in (1, -2, 4)]
    step = fw.quant.scales(fw.quant.insert_qdq(mlp(), data=iter(data)))["x"]
    assert step == pytest.approx((0.81 * 1 + 0.9 * 2 + 4) / (0.81 + 0.9 + 1) / 127)


def test_readers_share_a_pair_and_unnamed_tensors_get_names():
    b = Builder()
    x = b.Relu(b.input("x", np.float32, [2, 4]))
    graph = fw.quant.insert_qdq(b.finish([b.MatMul(x, np.eye(4, dtype="f") * k) for k in (1, 0)]))
    assert graph.op_types().count("QuantizeLinear") == len(fw.quant.scales(graph)) == 3
    assert not fw.compile(graph).run({"x": np.ones((2, 4), "f")})["y1"].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activations": "range"}, "activations= takes one of"),
        ({"scales": {"hiden": 1}}, "closest are .'hidden'"),
        ({"scales": {"x": 0}}, "positive and finite"),
        ({"scales": {"x": 1e50}}, "positive and finite"),
        ({"scales": {"x": "big"}}, "positive and finite"),
        ({"scales": {"x": [1, 2]}}, "takes one step, not"),
        ({"scales": {"first.w": [1, 2]}}, "or 32 for its channels"),
        ({"scales": [1]}, "takes a dict"),
        ({"data": []}, "empty"),
        ({"data": vectors(1), "activations": "abs_max"}, "needs no data"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(fw.FusewrightError, match=message):
        fw.quant.insert_qdq(mlp(), **options)


@pytest.mark.parametrize("make", [conv_model, linear_model])
def test_simulation_switches_between_float_and_the_real_pairs(make):
    model = make()
    engine, real = fw.compile(fw.quant.simulate(model)), fw.quant.insert_qdq(model)
    added = {f"{t}@{part}" for t in ("x", "layer.w") for part in ("scale", "zero_point", "dtype")}
    assert {info.name for info in engine.inputs} == {"x", *added}
    feed = {"x": np.random.default_rng(0).random((2, *model.inputs[0].shape[1:]), np.float32)}
    on = {}
    for name, step in fw.quant.scales(real).items():
        on |= {f"{name}@scale": np.float32(step).reshape(-1), f"{name}@dtype": 1}
    for settings, graph in (({}, model), (on, real)):
        expected = run(graph, feed)
        assert np.abs(engine.run(feed | settings)["y"] - expected).max() <= 1e-5 * np.ptp(expected)
