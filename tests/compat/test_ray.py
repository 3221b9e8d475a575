"""The batch predictor, and `run --ray`. One test starts Ray; the others need none."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import fusewright as fw
from fusewright.compat.ray import BatchPredictor
from tests.backends.test_peers import needs
from tests.cli.support import call
from tests.docs.examples import ROOT
from tests.formats.models import parse

DENSE = """g (float[n, 2] x) => (float[n, 2] y) <float[2, 2] w = {1, 2, 3, 4}> {
    m = MatMul(x, w)   y = Tanh(m) }"""
SUMS = """g (float[n, m] x) => (float[n, m] y, float total) {
    y = Neg(x)   total = ReduceSum<keepdims = 0>(x) }"""
X = np.arange(14, dtype=np.float32).reshape(7, 2) / 50
Y = np.tanh(X @ [[1, 2], [3, 4]])


@pytest.fixture(autouse=True)
def _model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    onnx.save(parse(DENSE), "m.onnx")


def own_network():
    """What runs a command with the loopback interface alone, where the system allows that."""
    prefix = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    works = shutil.which("unshare") and subprocess.run([*prefix, "true"]).returncode == 0
    return prefix if works else []


@needs("ray")
def test_no_row_is_lost_or_doubled_when_workers_are_killed():
    command = [*own_network(), sys.executable, Path(__file__).with_name("ray_cluster.py")]
    with tempfile.TemporaryDirectory() as home:  # Ray's sockets need a short path.
        settings = os.environ | {"HOME": home, "RAY_TMPDIR": home, "PYTHONPATH": str(ROOT)}
        done = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-4000:]
    assert {"task killed", "actor killed"} <= set(os.listdir())


@pytest.mark.parametrize("kind", ["model", "engine", "engine file"])
def test_outputs_take_the_place_of_inputs(kind):
    engine = fw.compile("m.onnx")
    engine.save("m.fwe")
    model = {"model": "m.onnx", "engine": engine, "engine file": "m.fwe"}[kind]
    predictor = BatchPredictor(model, columns={"x": "data"}, threads=1)
    batch = predictor({"id": np.arange(7), "data": X.astype(np.float64)})
    assert list(batch) == ["id", "y"] and batch["id"].tolist() == list(range(7))
    np.testing.assert_allclose(batch["y"], Y, 1e-5)
    assert len(predictor({"data": X[:0]})["y"]) == 0


@pytest.mark.parametrize("shape", [(1, 2), (3, 2), (9, 2), fw.Range(min=(3, 2), max=(5, 2))])
def test_any_number_of_rows_fits_a_limited_batch(shape):
    predictor = BatchPredictor("m.onnx", shapes={"x": shape}, backend="reference")
    np.testing.assert_allclose(predictor({"x": X})["y"], Y, 1e-5)


def test_rows_of_different_shapes_keep_their_order():
    rows = np.array([[1.0], [2.0, 3.0], [4.0]], object)
    batch = BatchPredictor(parse(SUMS), outputs=["y"], backend="reference")({"x": rows})
    assert [row.tolist() for row in batch["y"]] == [[-1], [-2, -3], [-4]]


def test_a_row_with_a_batch_axis_runs_alone():
    batch = BatchPredictor(parse(SUMS), backend="reference")({"x": X[:, None]})
    assert batch["y"].shape == (7, 1, 2)
    np.testing.assert_allclose(batch["total"], X.sum(1), 1e-6)


@pytest.mark.parametrize(
    ("options", "batch", "message"),
    [
        ({}, {"data": X}, "no column 'x'"),
        ({}, {"x": X}, "'total' is \\[\\] for a batch of 7"),
        ({"outputs": "y"}, {"x": X, "y": X}, "would overwrite"),
        ({"outputs": ["z"]}, {}, "no output 'z'"),
        ({"columns": {"z": "x"}}, {}, "no input 'z'"),
        ({}, [X], "batch_format"),
    ],
)
def test_bad_batches(options, batch, message):
    with pytest.raises(fw.FusewrightError, match=message):
        BatchPredictor(parse(SUMS), backend="reference", **options)(batch)


def test_without_ray_the_remedy_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(fw.FusewrightError, match=r"fusewright\[ray\]"):
        BatchPredictor.of("m.onnx")
    os.mkdir("inputs")
    np.save("inputs/x.npy", X)
    refused = call("run", "m.onnx", "-i", "inputs", "-o", "outputs", "--ray", status=2)
    assert "fusewright[ray]" in refused.stderr
