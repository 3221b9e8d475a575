"""The stand-in for ONNX Runtime, beside the real one."""

import queue
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest

import fusewright as fw
import fusewright.compat.onnxruntime as ort
from tests.formats.models import parse

MODEL = parse("""model (float[batch, 2] x, int64[?] k) => (float[batch, 2] y, int64[?] a)
    <float[2] w = {1, 2}> { y = Mul(x, w)   a = Neg(k) }""")
onnx.helper.set_model_props(MODEL, {"character": "a\nb"})
MODEL.model_version = 3
BYTES = MODEL.SerializeToString()
FEED = {"x": np.ones((3, 2), np.float32), "k": np.array([4])}
Y = [[1, 2]] * 3


@pytest.fixture(scope="module")
def session():
    return ort.InferenceSession(BYTES, providers=[("CPUExecutionProvider", {"any": "thing"})])


def test_it_answers_as_onnxruntime_does(session):
    real = pytest.importorskip("onnxruntime", reason="onnxruntime is not installed")

    def answers(s):
        return (
            [(arg.name, arg.type, arg.shape) for arg in (*s.get_inputs(), *s.get_outputs())],
            {name: getattr(s.get_modelmeta(), name) for name in vars(session.get_modelmeta())},
            [[y.tolist() for y in s.run(names, FEED)] for names in (None, [], ["a", "y"], ["a"])],
            s.get_providers(),
        )

    assert answers(session) == answers(real.InferenceSession(BYTES, None, session.get_providers()))
    for kind in ("GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"):
        assert all(int(getattr(getattr(real, kind), m.name)) == m for m in getattr(ort, kind))


@pytest.mark.parametrize(
    ("names", "feed", "message"),
    [
        (["z"], FEED, "no output 'z'"),
        (None, {"x": FEED["x"]}, "'k' is missing"),
        (None, FEED | {"x": np.ones((3, 2), int)}, "expected dtype float32"),
    ],
)
def test_a_bad_run(session, names, feed, message):
    with pytest.raises(ort.InvalidArgument, match=message) as caught:
        session.run(names, feed)
    assert isinstance(caught.value, fw.FusewrightError)


def test_a_bad_model(tmp_path):
    unknown = parse("g (float[1] x) => (float[1] y) { y = my.Mystery(x) }").SerializeToString()
    cases = {
        tmp_path / "no": ort.NoSuchFile,
        b"\xff": ort.InvalidProtobuf,
        unknown: ort.NotImplemented,
    }
    for source, error in cases.items():
        with pytest.raises(error):
            ort.InferenceSession(source)


def test_options_take_effect_or_warn(tmp_path):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.optimized_model_filepath = 1, str(tmp_path / "o.onnx")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_free_dimension_override_by_name("batch", 3)
    with pytest.warns(UserWarning, match="CUDAExecutionProvider is not available"):
        session = ort.InferenceSession(BYTES, options, ["CUDAExecutionProvider"])
    assert session.get_inputs()[0].shape == [3, 2]
    assert ort.InferenceSession(tmp_path / "o.onnx").run(["y"], FEED)[0].tolist() == Y


def test_bindings_use_the_callers_memory(session):
    x, y, binding = np.zeros((3, 2), "f"), np.zeros((3, 2), "f"), session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_ortvalue_input("k", ort.OrtValue.ortvalue_from_numpy(FEED["k"]))
    binding.bind_output("a")
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    x += 1
    session.run_with_iobinding(binding)
    assert y.tolist() == Y
    assert [array.tolist() for array in binding.copy_outputs_to_cpu()] == [[-4], Y]
    binding.bind_output("y", "cpu", 0, np.float32, (1, 2), y.ctypes.data)
    with pytest.raises(ort.InvalidArgument, match="cannot take"):
        session.run_with_iobinding(binding)
    with pytest.raises(fw.FusewrightError, match="no device 'cuda'"):
        binding.bind_output("y", "cuda")


def test_run_async(session):
    answers = queue.Queue()
    session.run_async(["y"], FEED, lambda *answer: answers.put(answer), "mine")
    (y,), data, error = answers.get()
    assert (y.tolist(), data, error) == (Y, "mine", "")


INSTALLING = """
import importlib.metadata, importlib.util, sys
import fusewright as fw, fusewright.compat.onnxruntime as ours
ours.install()
ours.install()
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from onnxruntime.capi import _pybind_state
assert onnxruntime is ours and InvalidArgument is ours.InvalidArgument
assert importlib.util.find_spec("onnxruntime")
assert importlib.metadata.version("onnxruntime") != ours.__version__
from onnxruntime.transformers.io_binding_helper import TypeHelper
assert TypeHelper.__module__.startswith("fusewright")
engine = fw.compile(sys.stdin.buffer.read(), backend="onnxruntime")
assert engine.graph.op_types() == ["engine"] and sys.modules["onnxruntime"] is ours
assert engine.run({"x": [[1, 1]], "k": [4]})["y"].tolist() == [[1, 2]]
assert fw.backends.peers.onnxruntime.runtime() is not ours
"""


@pytest.mark.skipif(not find_spec("onnxruntime"), reason="onnxruntime is not installed")
@pytest.mark.parametrize("before", ["", "import onnxruntime"])
def test_install_takes_the_name_and_our_back_end_keeps_the_real_one(before):
    command = [sys.executable, "-c", before + INSTALLING]
    done = subprocess.run(command, input=BYTES, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert done.stderr.count(b"imported before install()") == bool(before)


WITHOUT_IT = """
import importlib.metadata, importlib.util
from fusewright.compat.onnxruntime import install, __version__
install()
assert importlib.metadata.version("onnxruntime") == __version__
assert "onnxruntime" not in [package.name for package in importlib.metadata.distributions()]
assert not importlib.util.find_spec("onnxruntime.quantization")
"""


@pytest.mark.skipif(bool(find_spec("onnxruntime")), reason="onnxruntime is installed")
def test_install_answers_for_a_package_that_is_missing():
    subprocess.run([sys.executable, "-c", WITHOUT_IT], check=True)


@pytest.mark.skipif(not find_spec("rapidocr_onnxruntime"), reason="rapidocr is not installed")
def test_rapidocr_reads_the_same_text():
    example = Path(__file__).parents[2] / "examples" / "rapidocr_page.py"
    command = [sys.executable, example, "--compare", "--runs", "1"]
    assert "the same 10 lines" in subprocess.check_output(command, text=True)
