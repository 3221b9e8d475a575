"""`quantize` without a budget."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import strategies as st

import fusewright as fw
from fusewright import scan
from fusewright.extend import Builder
from fusewright.quant.ranges import METHODS
from fusewright.quant.statistics import Histogram
from tests.quant.support import (
    cnn,
    conv,
    error,
    linear,
    mlp,
    pictures,
    precisions,
    run,
    run_in_onnxruntime,
    vectors,
    weights,
)


@pytest.fixture(scope="module")
def quantized_cnn():
    return fw.quantize(cnn(), pictures(24), quiet=True)


def integer_weights(graph):
    return {v.name.removesuffix("@quantized"): v.data for v in graph.constants if "@q" in v.name}


def test_a_cnn_stays_close_on_new_data_here_and_in_onnxruntime(quantized_cnn):
    feed = next(pictures(1, seed=1))
    expected = run(cnn(), feed)
    assert 0 < error(run(quantized_cnn, feed, "cpu"), expected) < 0.02
    assert error(run_in_onnxruntime(quantized_cnn, feed), expected) < 0.02


def test_pooling_and_residuals_take_the_shared_pair(quantized_cnn):
    expected = dict.fromkeys(["stem", "dense", "depthwise", "head"], "int8")
    assert precisions(quantized_cnn) == expected
    (pool,) = (node for node in quantized_cnn.nodes if node.op.name == "MaxPool")
    assert pool.inputs[0].node.op.name == "DequantizeLinear"
    (quantizer,) = quantized_cnn.users[pool.output]
    (dequantizer,) = quantized_cnn.users[quantizer.output]
    assert [node.op.name for node in quantized_cnn.users[dequantizer.output]] == ["Conv", "Add"]
    assert {"pooled", "dense.w", "head.w"} <= fw.quant.scales(quantized_cnn).keys()


def test_no_pair_of_weights_can_saturate(quantized_cnn):
    found = integer_weights(quantized_cnn)
    for w in (found["dense.w"].astype(int), found["head.w"].T.astype(int)):
        assert 120 < np.abs(w[:, ::2] + w[:, 1::2]).max() <= 128


def test_rounding_errors_cancel_within_each_kernel(quantized_cnn):
    (exact,) = (value.data for value in cnn().constants if value.name == "dense.w")
    steps = fw.quant.scales(quantized_cnn)["dense.w"].reshape(-1, 1, 1, 1)
    errors = integer_weights(quantized_cnn)["dense.w"] - exact / steps
    assert np.abs(errors).max() < 1
    assert np.abs(errors.sum((2, 3))).max() <= 0.501


def test_it_says_what_it_chose(capsys):
    fw.quantize(cnn())
    said = capsys.readouterr().out
    assert "1 of 4 layers are int8" in said
    assert "head: a step for each row of its input, as there is no data" in said
    assert "stem and 2 more: its input needs calibration data" in said


def test_layers_that_int8_would_slow_stay_float(capsys):
    b = Builder()
    x = b.input("x", np.float32, ["n", 3, "h", "w"])
    x = conv(b, "short sums", x, weights(b, "a", 128, 3, 1, 1))
    x = conv(b, "small groups", x, weights(b, "b", 128, 4, 3, 3), group=32)
    x = conv(b, "wide", x, weights(b, "c", 8, 128, 1, 1))
    x = conv(b, "few weights", x, weights(b, "d", 8, 8, 1, 1))
    found = precisions(fw.quantize(b.finish(x), pictures(1)))
    assert [name for name in found if found[name] == "int8"] == ["wide"]
    assert "small groups: int8 is slower" in capsys.readouterr().out


def test_without_data_each_row_has_its_own_step():
    b = Builder()
    model = b.finish(b.MatMul(b.input("x", np.float32, [1, "n", 32]), weights(b, "w", 32, 16)))
    sizes = np.float32([0, 1e-9, 1, 1e9])[:, None]
    feed = {"x": (vectors(1, 32, rows=4)[0]["x"] * sizes)[None]}
    graph, expected = fw.quantize(model, quiet=True), run(model, feed)[0]
    for got in (run(graph, feed, "cpu")[0], run_in_onnxruntime(graph, feed)[0]):
        assert not got[0].any()
        assert all(0 < error(got[row], expected[row]) < 0.03 for row in (1, 2, 3))


def test_rows_of_unlike_size_get_their_own_steps_with_data_too():
    sizes = np.geomspace(0.01, 100, 16, dtype=np.float32)[:, None]
    data = [{"x": sample["x"] * sizes} for sample in vectors(9)]
    graph = fw.quantize(mlp(), data[1:], quiet=True)
    assert "ReduceMax" in graph.op_types()
    assert error(run(graph, data[0])[0], run(mlp(), data[0])[0]) < 0.03


@pytest.mark.parametrize("kind", ["linear", "residual"])
def test_an_outlying_channel_is_balanced(kind):
    b, sizes = Builder(), np.float32([200, *[1] * 15])
    x = b.Abs(b.input("x", np.float32, ["n", 16]))
    w = weights(b, "w", 16, 16).data / sizes[:, None]
    if kind == "linear":
        model = b.finish(b.MatMul(x, w))
    else:
        x = b.Reshape(x, shape=(x.shape[0], 16, 1, 1))
        y = b.Add(conv(b, "c", x, b.constant(w.T[..., None, None])), x)
        model = b.finish(b.Div(y, sizes[:, None, None]))
    data = [{"x": sample["x"] * sizes} for sample in vectors(17)]
    graph = fw.quantize(model, data[1:], quiet=True)
    assert error(run(graph, data[0], "cpu"), run(model, data[0])) < 0.04


def test_a_balanced_tensor_is_still_pooled_in_8_bits():
    b, sizes = Builder(), np.float32([200, *[1] * 15]).reshape(-1, 1, 1)
    window = {"kernel_shape": (2, 2), "strides": (1, 1), "dilations": (1, 1), "pads": (0,) * 4}
    x = b.MaxPool(b.input("x", np.float32, [1, 16, 4, 4]), ceil_mode=0, **window)
    model = b.finish(conv(b, "c", x, b.constant(weights(b, "w", 16, 16, 1, 1).data / sizes)))
    data = [{"x": sample["x"].reshape(1, 16, 4, 4) * sizes} for sample in vectors(17)]
    graph = fw.quantize(model, data[1:], quiet=True)
    assert graph.op_types()[:4] == ["Mul", "QuantizeLinear", "DequantizeLinear", "MaxPool"]
    assert error(run(graph, data[0], "cpu"), run(model, data[0])) < 0.04


def test_a_tensor_is_quantized_along_one_axis_only():
    b = Builder()
    x = b.input("x", np.float32, ["n", 3, "h", 10])
    model = b.finish([linear(b, "rows", x, 32), conv(b, "c", x, weights(b, "w", 16, 3, 3, 3))])
    assert precisions(fw.quantize(model, pictures(2), quiet=True)) == {"rows": "float", "c": "int8"}


def test_shared_weights_stay_shared():
    b = Builder()
    w = weights(b, "w", 16, 16)
    model = b.finish(b.MatMul(b.Tanh(b.MatMul(b.input("x", np.float32, ["n", 16]), w)), w))
    graph, feed = fw.quantize(model, vectors(4), quiet=True), vectors(1)[0]
    assert [value.shape for value in graph.constants].count((16, 16)) == 1
    assert error(run(graph, feed, "cpu"), run(model, feed)) < 0.03


def test_a_graph_that_was_optimized_is_opened_again(quantized_cnn):
    graph = fw.quantize(fw.optimize(cnn()), pictures(24), quiet=True)
    assert graph.op_types() == quantized_cnn.op_types()


def test_the_bias_is_corrected_for_the_rounded_weights():
    b = Builder()
    model = b.finish(linear(b, "layer", b.input("x", np.float32, ["n", 256]), 16))
    data = [{"x": sample["x"] + 10} for sample in vectors(4, 256, rows=256)]
    graph = fw.quantize(model, data, quiet=True)
    shift = (run(graph, data[0]) - run(model, data[0])).mean(0)
    lost = integer_weights(graph)["layer.w"] * fw.quant.scales(graph)["layer.w"]
    lost -= model.nodes[0].inputs[1].data
    assert np.linalg.norm(shift) < 0.1 * np.linalg.norm(10 * lost.sum(0))


def test_tiny_and_zero_filters_keep_their_bias():
    b = Builder()
    w = weights(b, "w", 4, 8, 3, 3).data * np.float32([0, 1e-42, 1e-12, 1]).reshape(-1, 1, 1, 1)
    x = b.input("x", np.float32, [1, 8, 4, 4])
    y = b.Relu(conv(b, "tiny", x, b.constant(w, name="w"), np.float32([3, 2, 1, 0])))
    model = b.finish(conv(b, "next", y, b.constant(np.ones((4, 1, 1, 1), "f")), group=4))
    feed = {"x": vectors(1, 8)[0]["x"].reshape(1, 8, 4, 4)}
    graph = fw.quantize(model, [feed], quiet=True)
    steps = fw.quant.scales(graph)
    assert ([3, 2, 1, 0] / (steps["w"] * np.float32(steps["x"])) < 2**31).all()
    for got in (run(graph, feed, "cpu"), run_in_onnxruntime(graph, feed)):
        np.testing.assert_allclose(got, run(model, feed), atol=0.05)


def test_all_zero_data_divides_by_nothing():
    zeros = {"x": np.zeros((2, 16), np.float32)}
    graph = fw.quantize(mlp(), [zeros, zeros], quiet=True)
    assert error(run(graph, zeros, "cpu"), run(mlp(), zeros)) < 0.02


def test_quantizing_twice_changes_nothing(quantized_cnn):
    again = fw.quantize(quantized_cnn, pictures(2), quiet=True)
    assert again.op_types() == quantized_cnn.op_types()


def test_memory_does_not_grow_with_the_data():
    def peak(count):
        tracemalloc.start()
        fw.quantize(mlp(), (vectors(1, rows=2048)[0] for _ in range(count)), quiet=True)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    sample_bytes = 2048 * 16 * 4
    assert peak(104) - peak(4) < 10 * sample_bytes


def test_the_methods_treat_a_rare_outlier_differently():
    numbers = np.random.default_rng(0).normal(size=4_000_000).astype(np.float32)
    numbers[0] = 100
    histogram = Histogram()
    for part in np.split(numbers, 4):
        histogram.add(part)
    found = {name: method(histogram, numbers.min(), 100) for name, method in METHODS.items()}
    assert found["minmax"] == (numbers.min(), 100)
    np.testing.assert_allclose(found["percentile"], np.quantile(numbers, [1e-5, 1 - 1e-5]), 0.01)

    def squared_error(low, high):
        step = (high - low) / 255
        return np.mean((np.rint(np.clip(numbers, low, high) / step) * step - numbers) ** 2)

    assert min(found, key=lambda name: squared_error(*found[name])) == "mse"


def sample(number):
    return {"x": np.full((1, 16), number, np.float32)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": []}, "data is empty"),
        ({"data": [{"x": np.zeros((0, 16), np.float32)}]}, "data is empty"),
        ({"data": [sample(1), sample(np.nan)]}, "Sample 1 .* 'x' is not finite"),
        ({"data": [sample(np.inf)]}, "Sample 0 .* 'x' is not finite"),
        ({"data": [sample(3e38)]}, "makes tensor .* infinite or NaN"),
        ({"data": sample(1)}, "iterable of input dicts"),
        ({"data": "photos"}, "iterable of input dicts"),
        ({"data": [{"y": 1}]}, "Sample 0 .* 'x' is missing"),
        ({"data": [{"x": np.zeros((1, 3), np.float32)}]}, "Sample 0 .* must be 16"),
        ({"calibration": "entropy"}, "no calibration 'entropy'"),
        ({"max_drop": 0.01}, "needs data"),
        ({"max_drop": -1, "data": vectors(4)}, "from 0 up"),
        ({"max_drop": 0.01, "data": vectors(1)}, "at least 2 samples"),
        ({"metric": max}, "Give max_drop too"),
        ({"metric": lambda y: 1, "max_drop": 1, "data": vectors(4)}, "takes a function of"),
        ({"metric": lambda a, b: None, "max_drop": 1, "data": vectors(4)}, "one finite number"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(fw.FusewrightError, match=message):
        fw.quantize(mlp(), **options)


@st.composite
def quantized_layers(draw):
    """One layer, so that a tie that rounds the other way cannot spread."""
    b, outputs = scan.ProgramBuilder(), draw(st.integers(1, 5))
    low, channels = draw(st.sampled_from([-1, 0])), draw(st.integers(8, 21))
    if draw(st.booleans()):
        group, each = draw(st.sampled_from([(1, channels), (2, channels), (channels, 1)]))
        filters, taps = group * (32 + outputs) if each > 1 else group, draw(st.sampled_from([1, 3]))
        x, w = b.data(["n", group * each, 5, 4], low), b.weights([filters, each, taps, taps])
        y = conv(b, "layer", x, w, *[b.weights([filters])] * draw(st.booleans()), group=group)
    else:
        y = b.MatMul(b.data(["n", 3, channels], low), b.weights([channels, 32 + outputs]))
    program = b.program(b.Relu(y), [{"n": 1}, {"n": 3}])
    if draw(st.booleans()):
        graph = fw.quant.insert_qdq(program.graph)
    else:
        graph = fw.quantize(program.graph, program.feeds, quiet=True)
    for feed in program.feeds:
        assert 0 < error(run(graph, feed), run(program.graph, feed)) < 0.05
    return scan.Program(graph, program.feeds)


def test_scan():
    scan.run(quantized_layers(), examples=16)
