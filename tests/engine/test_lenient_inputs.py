"""Inputs that are not quite as declared: left out, `[1]` for a scalar, or too large to copy."""

import numpy as np
import onnx
import pytest

import fusewright as fw
from fusewright.errors import InputError
from tests.cli.support import call, report
from tests.formats.models import parse
from tests.scan import faults

MODEL = """g (float[n, 5] x, float gain, optional(float[5]) bias) => (float[n, 5] y) {
    scaled = Mul(x, gain)
    soft = Softmax(scaled)
    given = OptionalHasElement(bias)
    y = If<then_branch = a () => (float[n, 5] p) { b = OptionalGetElement(bias)  p = Add(soft, b) },
        else_branch = c () => (float[n, 5] q) { q = Neg(soft) }>(given) }"""
X = np.float32([[0, 1, 2, 3, 4]])
SOFT = np.exp(2 * X) / np.exp(2 * X).sum()
FEED = {"x": X, "gain": np.float32([2])}


@pytest.fixture(params=["m.onnx", "m.fwe"])
def file(request, tmp_path):
    onnx.save(parse(MODEL), tmp_path / "m.onnx")
    fw.compile(tmp_path / "m.onnx").save(tmp_path / "m.fwe")
    return tmp_path / request.param


def test_an_engine(file):
    engine = fw.load_engine(file) if file.suffix == ".fwe" else fw.compile(file)
    for more, expected in [({}, -SOFT), ({"bias": None}, -SOFT), ({"bias": X[0]}, SOFT + X)]:
        for gain in (np.float32([2]), np.float32(2), [2.0], np.array([2.0])):
            got = engine.run({"x": X, "gain": gain, **more})["y"]
            np.testing.assert_allclose(got, expected, rtol=1e-5, strict=True)
    for shape in [(2,), (1, 1), (0,)]:
        with pytest.raises(fw.FusewrightError, match="'gain': expected rank 0"):
            engine.run({"x": X, "gain": np.ones(shape, np.float32)})
    with pytest.raises(fw.FusewrightError, match="'gain' is missing"):
        engine.run({"x": X})


def test_the_commands(file):
    given = ["-i", f"x={X.tolist()}", "-i", "gain=[2]"]
    for more, expected in [([], -SOFT), (["-i", "bias=[0, 1, 2, 3, 4]"], SOFT + X)]:
        found = report("run", file, *given, *more)
        np.testing.assert_allclose(found["outputs"]["y"]["values"], expected, rtol=1e-5)
        assert report("verify", file, *given, *more)["verdict"] == "agrees"
    assert report("verify", file, "-i", "gain=[2]")["random_inputs"] == ["x"]
    call("bench", file, "--seconds", "0.01")


def test_verify(file):
    assert fw.verify(file).verdict == fw.verify(file, FEED).verdict == "agrees"
    assert fw.verify(file, FEED, against={"y": -SOFT}).verdict == "agrees"
    assert fw.verify(file, FEED, against={"y": SOFT}).verdict == "disagrees"


def test_verify_finds_a_fault_with_such_inputs(monkeypatch, tmp_path):
    faults.unmasked_remainder.plant(monkeypatch)
    found = fw.verify(parse(MODEL), {"x": -X - 1, "gain": np.float32([0.5])}, out=tmp_path)
    assert found.culprit.name == "fused_softmax" and found.folder


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_an_input_too_large_to_copy(backend, dtype):
    engine = fw.compile(parse("g (float[n, m] x) => (float[] y) { y = Exp(x) }"), backend=backend)
    for shape in [(1 << 22, 1 << 24), (1 << 30, 1 << 29)]:
        with pytest.raises(InputError, match=r"too large|smaller inputs|at most"):
            engine.run({"x": np.broadcast_to(np.zeros((), dtype), shape)})
    assert engine.run({"x": np.zeros((1, 1), dtype)})["y"] == 1
