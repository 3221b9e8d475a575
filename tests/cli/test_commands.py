"""inspect, run, bench and optimize, as a user calls them."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import fusewright as fw
from fusewright.backends import BACKENDS
from fusewright.backends.reference import ReferenceBackend
from fusewright.measure.contest import named_peers
from tests.backends.test_peers import needs
from tests.cli.support import call, report
from tests.formats.models import parse

COMMANDS = ["inspect", "run", "bench", "optimize"]
QUICK = ["--seconds", "0"]


@pytest.fixture(autouse=True)
def _model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fusewright.measure.timing.PAUSE", 0)
    model = parse("""g (float[n, 2] x) => (float[n, 2] y) <float[2, 2] w = {1, 2, 3, 4}> {
        [dense] m = MatMul(x, w)   [act] y = Relu(m) }""")
    onnx.save(model, "m.onnx")


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example(command):
    assert f"  fusewright {command} " in call(command, "--help").stdout.partition("Example")[2]


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.onnx"], "no file 'absent.onnx'"),
        (["m.onnx", "--shape", "x=1xtwo"], "whole numbers"),
        (["m.onnx", "--shape", "z=1x2"], "'z'"),
        (["m.onnx", "--shape", "1x3"], "allows only 2"),
        (["m.onnx", "--skip", "gelo"], "Did you mean 'gelu'"),
    ],
)
def test_bad_input_is_one_line_and_status_2(command, arguments, message):
    result = call(command, *arguments, "--json", status=2)
    assert result.stdout == "" and message in result.stderr and result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    "shape", ["x=3x2", "3X2", "x=3,2", "x=[3, 2]", "(3, 2)", "3 2", "x=1x2:3x2:9x2", "3x2:5x2"]
)
def test_spellings_of_a_shape(shape):
    assert report("run", "m.onnx", "-b", "reference", "--shape", shape)["inputs"] == {"x": [3, 2]}


@pytest.mark.parametrize("source", ["x=a=b.npy", "a=b.npy", "x.npz", "x.json", "x.pb", "x=[[1,1]]"])
def test_sources_of_an_input(source, tmp_path):
    x = np.ones((1, 2))
    np.save("a=b.npy", x)
    np.savez("x.npz", x=x)
    (tmp_path / "x.json").write_text('{"x": [[1, 1]]}')
    onnx.save_tensor(onnx.numpy_helper.from_array(x), "x.pb")
    found = report("run", "m.onnx", "-b", "reference", "--input", source)
    assert found["outputs"]["y"]["values"] == [[4, 6]] and found["random_inputs"] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-i", "z=[1]"], "no input 'z'"),
        (["-i", "x=[1,"], "neither a file nor"),
        (["-i", 'x=[[1, "N/A"]]'], "holds text"),
        (["-i", "x=[1, 2]"], "expected rank 2"),
        (["-i", "x=absent.npy"], "absent.npy"),
        (["-o", "nowhere/y.npy"], "Cannot write"),
        (["--threads", "0"], "threads must be"),
        (["--precision", "fp8"], "no precision"),
        (["--backend", "tpu"], "no back end"),
        (["--keep-out", "Relu"], "hands nothing"),
    ],
)
def test_bad_options_of_run(arguments, message):
    assert message in call("run", "m.onnx", *arguments, status=2).stderr


def test_run_says_what_it_made_up_and_writes_the_outputs():
    assert "Random data for x [1, 2]" in call("run", "m.onnx", "-o", "y.npz").stdout
    assert np.load("y.npz")["y"].shape == (1, 2)


def test_json_is_strict():
    found = call("run", "m.onnx", "-i", "x=[[1e38, 1e38]]", "--json").stdout
    assert json.loads(found, parse_constant=pytest.fail)["outputs"]["y"]["max"] is None


def test_optimize_writes_a_model_with_the_same_results():
    found = report("optimize", "m.onnx", "-o", "o.onnx", "--shape", "1x2")
    assert found["ops_after"] == {"fused_matmul": 1}
    engine = fw.compile("o.onnx", backend="reference")
    assert engine.inputs[0].shape == (1, 2) and engine.run({"x": [[1, 1]]})["y"].tolist() == [
        [4, 6]
    ]


def test_inspect_counts_the_ops():
    found = report("inspect", "m.onnx")
    assert found["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["n", 2]}]
    assert (found["ops_before"], found["ops_after"]) == (
        {"MatMul": 1, "Relu": 1},
        {"fused_matmul": 1},
    )
    assert "Every node runs on generated kernels" in call("inspect", "m.onnx", "--graph").stdout


def test_inspect_looks_into_branches_and_gives_reasons():
    model = parse("""g (bool c, float[2, 2] x) => (float y, float[2, 2] g, float[2, 2] e)
        <float root = {1.4142135}, float one = {1}, float half = {0.5}> {
        [choice] y = If(c) <then_branch = a () => (float p) { [det] p = Det(x) },
                            else_branch = b () => (float q) { q = ReduceMax<keepdims = 0>(x) }>
        d = Div(x, root)   e = Erf(d)   s = Add(e, one)   m = Mul(x, s)   g = Mul(m, half) }""")
    onnx.save(model, "if.onnx")
    found = report("inspect", "if.onnx")
    slow = [(entry["op"], entry["node"], entry["within"]) for entry in found["not_native"]]
    assert slow == [("If", "choice", ""), ("Det", "det", "If node 'choice'")]
    text = call("inspect", "if.onnx").stdout
    assert "runs in NumPy" in text and "gelu" in text and "also used elsewhere" in text


@needs("onnxruntime")
def test_inspect_shows_the_split():
    arguments = "inspect", "m.onnx", "-b", "onnxruntime", "--keep-out", "Relu"
    assert [part["nodes"] for part in report(*arguments)["subgraphs"]] == [["dense"]]
    text = call(*arguments).stdout
    assert "1 subgraph on onnxruntime" in text and "it is in keep_out" in text


def test_bench_checks_times_and_profiles():
    found = report("bench", "m.onnx", "--profile", "-s", "4x2", *QUICK)
    assert found["ok"] and found["runs"] >= 5 and 0 < found["p50_ms"] <= found["p99_ms"]
    assert [(k["nodes"], k["flops"]) for k in found["kernels"]] == [(["dense", "act"], 32)]


@needs("onnxruntime")
@needs("openvino")
def test_bench_against_the_peers():
    text = call("bench", "m.onnx", "--vs", "onnxruntime,openvino", *QUICK).stdout
    assert "speed of onnxruntime" in text and "speed of openvino" in text
    assert "disagrees" not in text and "match the reference" in text


@needs("openvino")
def test_bench_shows_openvino_in_float32_and_as_it_comes():
    exact, default = named_peers(["openvino"]).values()
    assert exact.config["INFERENCE_PRECISION_HINT"] == "f32" and not default.config
    peers = report("bench", "m.onnx", "--vs", "openvino", *QUICK)["peers"]
    assert list(peers) == ["openvino", "openvino default"]
    assert peers["openvino"]["ok"] and peers["openvino default"]["relative_error"] < 0.05


def test_bench_fails_on_a_wrong_result(monkeypatch):
    class Wrong(ReferenceBackend):
        def prepare(self, graph, **options):
            right = super().prepare(graph, **options)
            return lambda inputs: [y + 1 for y in right(inputs)]

    monkeypatch.setitem(BACKENDS, "wrong", Wrong)
    assert "FAILED" in call("bench", "m.onnx", "-b", "wrong", *QUICK, status=1).stdout
    assert not report("bench", "m.onnx", "-b", "wrong", *QUICK, status=1)["ok"]


@pytest.mark.parametrize(
    "arguments", [["inspect", "--graph"], ["run"], ["bench", "--profile", *QUICK]]
)
def test_names_stay_text(arguments):
    model, name = onnx.load("m.onnx"), "[/bold]\x1b[2J:smile:"
    model.graph.input[0].name = model.graph.node[0].input[0] = model.graph.node[0].name = name
    onnx.save(model, "m.onnx")
    text = call(*arguments, "m.onnx").stdout
    assert "\x1b" not in text and r"[/bold]\x1b[2J:smile:" in text


def test_as_a_process_it_prints_json_and_nothing_else():
    command = [sys.executable, "-m", "fusewright", "run", "m.onnx", "--json"]
    done = subprocess.run(command, capture_output=True, check=True)
    assert json.loads(done.stdout)["random_inputs"] == ["x"] and not done.stderr


@needs("onnxruntime")
def test_peers_get_an_export_of_an_engine_file():
    fw.compile("m.onnx").save("m.fwe")
    assert report("bench", "m.fwe", "--vs", "onnxruntime", *QUICK)["peers"]["onnxruntime"]["ok"]


@needs("openvino")
@pytest.mark.parametrize("shape", [[], ["--shape", "0x2"]])
def test_openvino_is_given_no_empty_tensor(shape):
    if not shape:
        model = parse("""g (float[2, 2] x) => (float[2, 2] y) <int64[1] zero = {0}> {
            none = Slice(x, zero, zero)   turned = Transpose(none)   y = MatMul(turned, none) }""")
        onnx.save(model, "m.onnx")
    found = report("bench", "m.onnx", "--vs", "openvino", *shape, *QUICK)
    assert found["ok"] and "empty tensors" in found["peers"]["openvino"]["failure"]
    refused = call("verify", "m.onnx", "--against", "openvino", *shape, status=2)
    assert "empty tensors" in refused.stderr
