"""Asking Paddle, in a process of its own, and comparing with what it says."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fusewright as fw

ROOT = Path(__file__).parents[3]
PUBLISHED = ROOT.parent / "shared" / "data" / "paddle"
PUBLISHED_MODELS = ("pplcnet_textline_pir", "ppocr_v2_cls", "ppocr_v3_det")


class Oracle:
    """Paddle, set to write programs with the given suffix."""

    def __init__(self, suffix, log):
        self.suffix, self.log = suffix, log
        flags = {"FLAGS_enable_pir_api": str(int(suffix == ".json")), "OMP_NUM_THREADS": "1"}
        with log.open("wb") as errors:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "tests.formats.paddle.exporter"],
                cwd=ROOT,
                env=os.environ | flags,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
            )

    def call(self, *request):
        pickle.dump(request, self.process.stdin)
        self.process.stdin.flush()
        assert self.process.stdout.peek(1), self.log.read_text()[-3000:]
        error, answer = pickle.load(self.process.stdout)
        assert error is None, error
        return answer

    def export(self, how, folder, source, feeds):
        """The program's path, and what `how` answers. An axis is dynamic where `feeds` differ."""
        inputs = {}
        for name, array in feeds[0].items():
            sizes = zip(*(feed[name].shape for feed in feeds), strict=True)
            inputs[name] = [n[0] if len(set(n)) == 1 else -1 for n in sizes], array.dtype.name
        answer = self.call(how, str(folder / "model"), inputs, source)
        return folder / f"model{self.suffix}", answer

    def close(self):
        self.process.communicate()


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def published(name):
    """The folder of a published model, its recorded inputs and its recorded outputs."""
    folder = PUBLISHED / name
    if not folder.is_dir():
        pytest.skip("needs the published models in ../shared/data/paddle")
    return folder, dict(np.load(folder / "inputs.npz")), dict(np.load(folder / "outputs.npz"))


def runner(way, graph, folder):
    """A function from inputs to outputs: one of our back ends, or ONNX Runtime on our export."""
    if way != "onnx":
        return fw.compile(graph, backend=way, threads=1).run
    runtime = pytest.importorskip("onnxruntime")
    fw.save(graph, folder / "exported.onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(folder / "exported.onnx", options)
    names = [output.name for output in session.get_outputs()]
    return lambda feed: dict(zip(names, session.run(None, feed), strict=True))


def difference(got, expected):
    """How `got` departs from `expected`, or None. Floats agree to 1e-4 of their range."""
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return f"{got.dtype}{got.shape} for {expected.dtype}{expected.shape}"
    if got.dtype.kind != "f":
        return None if np.array_equal(got, expected) else f"{got.ravel()} for {expected.ravel()}"
    ordinary = np.abs(expected[np.abs(expected) < 1e30])
    close = np.isclose(got, expected, 1e-6, 1e-4 * ordinary.max(initial=0), equal_nan=True)
    return None if close.all() else f"{got[~close][:4]} for {expected[~close][:4]}"


def assert_same(got, expected, labels=None):
    assert list(got) == list(expected)
    found = zip(labels or got, map(difference, got.values(), expected.values()), strict=True)
    problems = [f"{label}: {problem}" for label, problem in found if problem]
    assert not problems, "\n".join(problems)
