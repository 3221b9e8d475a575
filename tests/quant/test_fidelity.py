"""What `quantize` measures without a budget, and the layers that it spares."""

import numpy as np
import pytest

import fusewright as fw
from fusewright.extend import Builder
from fusewright.quant import fidelity
from fusewright.quant.quantizer import quantize_with_report
from tests.formats.models import parse
from tests.quant.support import (
    error,
    linear,
    mlp,
    precisions,
    run,
    run_in_onnxruntime,
    vectors,
    weights,
)
from tests.quant.test_budget import detector


def fragile(width):
    """The first layer must tell apart numbers that are all near 1. `width` sizes the others."""
    b = Builder()
    x = b.input("x", np.float32, ["n", 16])
    w = weights(b, "w", 16, 16).data
    b.names = ("faint",)
    y = b.MatMul(b.Add(b.Mul(b.Tanh(x), 0.004), 1), b.constant(400 * (w - w.mean(0))))
    y = b.Relu(linear(b, "wide", b.Tanh(y), width))
    return b.finish(linear(b, "head", y, 16))


def quantized(model, data, **options):
    return quantize_with_report(model, data, None, None, "mse", **options)


def test_the_report_has_the_agreement_that_the_model_shows(monkeypatch):
    monkeypatch.setattr(fidelity, "Simulated", None)  # A good model is not searched.
    data = vectors(8)
    graph, report = quantized(mlp(), data)
    feed = {"x": np.concatenate([sample["x"] for sample in data])}
    got, expected = run(graph, feed), run(mlp(), feed)
    found = report.agreement
    assert found.drop == pytest.approx(
        np.mean((got - expected) ** 2) / 2 / expected.var(0).mean(), 0.01
    )
    assert found.same_top == np.mean(got.argmax(1) == expected.argmax(1))
    assert f"8 samples of the data: {1 - found.drop:.4f} in output 'y'" in str(report)
    assert "Warning" not in str(report) and "not measured" not in str(report)


def test_one_row_is_not_held_to_the_variance_of_its_channels():
    report = quantized(mlp(), vectors(1, rows=1))[1]
    assert report.agreement.drop < 0.001 and "Warning" not in str(report)


@pytest.mark.parametrize(
    ("output", "last"),
    [
        ("float[m, 16] y", "k = Greater(s, zero) y = Compress<axis=0>(p, k)"),
        ("seq(float[n, 16]) y", "y = SequenceConstruct(p, p)"),
        ("int64[n, 1] y", "y = ArgMax<axis=1>(p)"),
    ],
)
def test_outputs_that_are_no_class_scores_are_compared_too(output, last):
    numbers = ", ".join(map(str, np.random.default_rng(0).normal(size=256).round(3)))
    model = parse(f"""g (float[n, 16] x) => ({output})
        <float[16, 16] w = {{{numbers}}}, float zero = {{0}}, int64 first = {{0}}>
        {{ p = MatMul(x, w) s = Gather<axis=1>(p, first) {last} }}""")
    report = quantized(model, vectors(8, rows=200))[1]
    assert report.agreement.same_top is None and "Agreement with float32" in str(report)


def test_without_data_nothing_is_measured():
    report = quantized(mlp(), None)[1]
    assert report.agreement is None and "not measured" in str(report)


def test_a_small_layer_that_causes_most_of_the_error_stays_float(capsys):
    graph, feed = fw.quantize(fragile(256), vectors(8)), vectors(1, seed=1)[0]
    assert precisions(graph) == {"faint": "float", "wide": "int8", "head": "int8"}
    text = capsys.readouterr().out
    assert "faint: it causes much of the error" in text and "Warning" not in text
    expected = run(fragile(256), feed)
    assert error(run(graph, feed, "cpu"), expected) < 0.03
    assert error(run_in_onnxruntime(graph, feed), expected) < 0.03


@pytest.mark.parametrize(("width", "bits"), [(16, 8), (256, 7)])
def test_a_layer_with_much_of_the_work_or_narrow_weights_only_gets_a_warning(width, bits):
    graph, report = quantized(fragile(width), vectors(8), weight_bits=bits)
    assert set(precisions(graph).values()) == {"int8"}
    assert "Warning: the agreement is poor" in str(report)


def test_a_small_channel_that_collapses_gets_a_warning():
    report = quantized(detector(), vectors(16))[1]
    assert report.agreement.drop < 0.001
    assert "Warning: output 'y', position 16 of axis 1 is mostly rounding error" in str(report)


def test_with_a_budget_the_agreement_is_that_of_the_samples_held_out():
    graph, report = quantize_with_report(fragile(256), vectors(32), 1, None, "mse")
    assert report.agreement.samples == 8 and report.agreement.warning
    assert set(precisions(graph).values()) == {"int8"}


def test_error_that_is_spread_like_the_work_spares_nothing():
    work = dict.fromkeys(range(40), 1)
    assert not fidelity.outsized(dict.fromkeys(work, 0.01), work)
    assert fidelity.outsized(dict.fromkeys(work, 0.01) | {7: 0.1}, work) == [7]
    assert len(fidelity.outsized({n: 0.99**n * (n < 9) for n in work}, work)) == 4
