"""ONNX Runtime and OpenVINO, on whole graphs and on parts of them."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np
import pytest
from hypothesis import strategies as st

import fusewright as fw
from fusewright import scan
from fusewright.backends import OnnxRuntimeBackend, OpenVinoBackend, find_backend
from fusewright.backends.peers.imports import import_engine
from fusewright.extend import Builder
from fusewright.runtime.cache import Cache
from tests.formats.models import parse
from tests.passes.test_partition import DATA_DEPENDENT

SIZES = [{"n": 1, "h": 9}, {"n": 3, "h": 4}]


def needs(package):
    return pytest.mark.skipif(not find_spec(package), reason=f"{package} is not installed")


@pytest.fixture(params=[pytest.param(n, marks=needs(n)) for n in ("onnxruntime", "openvino")])
def name(request):
    return request.param


def dense(seed=0):
    b = scan.ProgramBuilder(seed)
    y = b.Relu(b.MatMul(b.data(["n", 8]), b.weights([8, 5])))
    return b.program(y, SIZES)


def assert_right(engine, graph, feed):
    expected = fw.compile(graph, backend="reference").run(feed)
    for key, array in engine.run(feed).items():
        np.testing.assert_allclose(array, expected[key], rtol=1e-5, atol=1e-6, strict=True)


@st.composite
def stretches(draw):
    """Runs of accepted ops, with a Softmax between them, and perhaps a connection around it."""
    b = scan.ProgramBuilder(draw(st.integers(0, 99)))
    y = b.data(["n", 4, "h", 6])
    window = {"dilations": (1, 1), "pads": (1, 1, 1, 1), "group": 1}
    steps = [
        lambda y: b.Conv(y, b.weights([4, 4, 3, 3], -0.3, 0.3), strides=(2, 1), **window),
        lambda y: b.MatMul(y, b.weights([6, 6], -0.5, 0.5)),
        lambda y: b.Reshape(y, shape=(y.shape[0], 4, y.size // y.shape[0] // 24, 6)),
        lambda y: b.Add(y, b.weights([6])),
        b.Tanh,
    ]
    lengths = draw(st.lists(st.integers(1, 3), min_size=1, max_size=3))
    for number, length in enumerate(lengths):
        if number:
            barrier = b.Softmax(y)
            y = b.Sub(barrier, y if draw(st.booleans()) else 0.5)
        for _ in range(length - bool(number)):
            y = draw(st.sampled_from(steps))(y)
    return b.program(y, SIZES, lengths=lengths, least=draw(st.integers(0, 2)))


def test_scan_the_split_and_run_it_again_from_the_cache(name, tmp_path, monkeypatch):
    hits = []
    read = Cache.read
    monkeypatch.setattr(Cache, "read", lambda *a: hits.append(found := read(*a)) or found)

    def configs(program):
        lengths, least = program.facts["lengths"], program.facts["least"]
        backend = find_backend(name, keep_out=["Softmax"], min_subgraph_size=least, cache=tmp_path)
        kept = [length for length in lengths if length > least]
        left = len(program.graph.nodes) - sum(kept)
        counts = {"subgraphs": len(kept), "left_over": left if kept == lengths else None}
        return 2 * [scan.Config(backend=backend, passes=(), threads=1, **counts)]

    scan.run(stretches(), configs, under_test="partition", examples=12)
    assert sum(hit is not None for hit in hits) >= len(hits) / 2 > 0


def test_a_graph_that_is_accepted_whole_is_one_op_and_can_move_on(name, tmp_path):
    program = dense()
    engine = fw.compile(program.graph, backend=name)
    assert engine.graph.op_types() == ["engine"]
    fw.save(engine.graph, tmp_path / "m.onnx")
    for moved in (engine, fw.compile(engine.graph), fw.compile(tmp_path / "m.onnx")):
        assert_right(moved, program.graph, program.feeds[1])


def test_other_weights_and_damaged_entries_are_built_afresh(name, tmp_path):
    for seed in (0, 1, 0, 1):
        program = dense(seed)
        engine = fw.compile(program.graph, backend=find_backend(name, cache=tmp_path))
        assert_right(engine, program.graph, program.feeds[0])
        for entry in tmp_path.iterdir() if seed else ():
            entry.write_bytes(entry.read_bytes()[9:])
    assert len(list(tmp_path.iterdir())) == 2


def test_what_the_engine_refuses_runs_on_our_kernels(name):
    b = Builder()
    x = b.input("x", np.float32, [3])
    wide = b.Sinh(b.Cast(b.Abs(x), to=np.dtype(np.float64)))
    graph = b.finish(b.Neg(b.Cast(wide, to=np.dtype(np.float32))))
    engine = fw.compile(graph, backend=name)
    assert engine.graph.op_types().count("engine") == 2
    assert_right(engine, graph, {"x": [1, -2, 3]})


@pytest.mark.parametrize("keep_out", [(), "NonZero", "Exp", "Bind"])
def test_sizes_that_depend_on_data(name, keep_out):
    graph = fw.load(parse(DATA_DEPENDENT))
    engine = fw.compile(graph, backend=find_backend(name, keep_out=keep_out))
    ours = set(engine.graph.op_types()) - {"engine"}
    if keep_out == "NonZero":
        assert "true_places" in ours and "Exp" not in ours
    else:
        assert ours == ({keep_out} if keep_out else set())
    for k in (-1, 3):
        assert_right(engine, graph, {"x": [1.0, -2, 0.5], "k": [k]})


def test_outputs_are_new_and_threads_may_share_an_engine(name):
    graph = dense().graph
    engine = fw.compile(graph, backend=name, threads=1)
    feeds = [{"x0": np.full((rows % 5 + 1, 8), rows, np.float32)} for rows in range(40)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(engine.run, feeds))
    for feed, result in zip(feeds, results, strict=True):
        np.testing.assert_array_equal(result["y"], engine.run(feed)["y"])


def test_awkward_arrays(name):
    graph, x = dense().graph, np.arange(64, dtype=np.float32).reshape(8, 8)
    engine = fw.compile(graph, backend=name)
    for awkward in (
        x.T,
        x[::-2],
        np.broadcast_to(x[0], (3, 8)),
        np.frombuffer(bytes(x), "f")[None, :8],
    ):
        assert_right(engine, graph, {"x0": awkward})


def test_empty_tensors(name):
    b = Builder()
    x = b.input("x", np.float32, ["n", 1, "h", 1])
    turned = b.Transpose(b.Transpose(x, perm=(3, 1, 0, 2)), perm=(1, 2, 0, 3))
    graph = b.finish([turned, b.Neg(b.input("none", np.float32, [0, 4]))])
    engine = fw.compile(graph, backend=name)
    for shape in ((15, 1, 1, 1), (0, 1, 9, 1), (2, 1, 3, 1)):
        assert_right(engine, graph, {"x": np.ones(shape, "f"), "none": np.ones((0, 4), "f")})


def test_int8_values_that_end_in_floats(name):
    graph = fw.load(
        parse("""g (int8[1, 1, 2, 2] x) => (float[1, 1, 1, 1] y) <float s = {0.5}, int8 z = {0}> {
            d = DequantizeLinear(x, s, z)   y = MaxPool<kernel_shape = [2, 2]>(d) }""")
    )
    assert_right(fw.compile(graph, backend=name), graph, {"x": [[[[1, -2], [3, 0]]]]})


def test_bad_inputs_are_our_errors(name):
    b = Builder()
    graph = b.finish(b.Gather(np.ones(4, "f"), b.input("ids", np.int64, ["n"]), axis=0))
    engine = fw.compile(graph, backend=name, shapes={"ids": fw.Range(min=[1], max=[2])})
    with pytest.raises(fw.FusewrightError, match=r"'ids'.*-4 to 3, got 7"):
        engine.run({"ids": [7]})
    with pytest.raises(fw.FusewrightError, match=r"range \[1\] to \[2\]"):
        engine.run({"ids": [0, 0, 0]})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: OpenVinoBackend(keep_out=["Softmx"]), "Did you mean 'Softmax'"),
        (lambda: OpenVinoBackend(min_subgraph_size=-1), "0 or more"),
        (lambda: OnnxRuntimeBackend(graph_optimization="most"), "must be one of"),
        (lambda: import_engine("no_such_engine"), "pip install"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(fw.FusewrightError, match=message):
        make()


@needs("openvino")
def test_openvino_is_not_given_integers_that_it_would_truncate():
    b = Builder()
    engine = fw.compile(b.finish(b.Add(b.input("x", np.int64, [1]), 1)), backend="openvino")
    assert engine.run({"x": [2**30]})["y"] == 2**30 + 1
    with pytest.raises(fw.FusewrightError, match="32 bits"):
        engine.run({"x": [2**40]})


@needs("openvino")
def test_openvino_never_sees_its_telemetry_package(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('it was imported')")
    code = "from fusewright.backends.peers.openvino import runtime; runtime()"
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 0


def test_quantized_weights_leave_the_activations_unrounded(name):
    b, rng = Builder(), np.random.default_rng(0)
    steps, scales = rng.integers(-127, 128, (128, 64), np.int8), np.full((1, 64), 1e-3, np.float32)
    w = b.DequantizeLinear(steps, scales, np.zeros((1, 64), np.int8))
    graph = b.finish(b.MatMul(b.input("x", "float32", [8, 128]), w))
    feed = {"x": rng.uniform(-1, 1, (8, 128)).astype(np.float32)}
    assert_right(fw.compile(graph, backend=name), graph, feed)
