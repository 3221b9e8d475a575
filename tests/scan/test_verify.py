"""`fw.verify` and `fusewright verify`."""

import json

import numpy as np
import onnx.parser
import pytest
from hypothesis import strategies as st
from typer.testing import CliRunner

import fusewright as fw
from fusewright.backends.cpu.passes import winograd
from fusewright.cli import app
from fusewright.data.samples import sample_inputs, with_zero_regions
from tests.cli.support import call
from tests.formats.models import parse
from tests.scan import faults
from tests.scan.doubles import RAISING, SOUND, UNSOUND, Altering

NETWORK = """
<ir_version: 10, opset_import: ["" : 18]>
network (float[n, 5] x) => (float[n, 5] y) {
    [first] a = Tanh(x)
    [soft] b = Softmax(x)
    [sum] c = Add(a, b)
    [minus] d = Neg(c)
    [rectify] e = Relu(d)
    [norm] f = LogSoftmax(e)
    [last] y = Add(f, x)
}
"""
CANCELLING = """
<ir_version: 10, opset_import: ["" : 18]>
cancelling (float[n, 5] x) => (float[n, 5] y) <float big = {1e4}> {
    a = Add(x, big)
    b = Mul(a, a)
    c = Sqrt(b)
    y = Sub(c, big)
}
"""
BRANCHING = """
<ir_version: 10, opset_import: ["" : 18]>
branching (float[n, 5] x, bool c) => (float[n, 5] y) {
    a = Tanh(x)
    [choice] b = If(c) <
        then_branch = yes () => (float[n, 5] s) { s = Softmax(a) },
        else_branch = no () => (float[n, 5] r) { r = Relu(a) }
    >
    y = Neg(b)
}
"""
X = {"x": np.linspace(-2, 2, 15, dtype=np.float32).reshape(3, 5)}


@pytest.fixture
def model():
    return onnx.parser.parse_model(NETWORK)


@pytest.fixture
def file(model, tmp_path):
    onnx.save(model, tmp_path / "network.onnx")
    return str(tmp_path / "network.onnx")


def test_a_right_model_agrees(model, failures):
    report = fw.verify(model, [X, {"x": X["x"][:0]}])
    assert report.ok and report.verdict == "agrees" and not failures.exists()
    assert "agrees with the reference" in str(report)
    assert fw.verify(model, shapes={"x": (2, 5)}, threads=1).ok


@pytest.mark.parametrize("peer", ["onnxruntime", "openvino"])
def test_against_a_peer(peer, model, file):
    pytest.importorskip(peer)
    assert all(fw.verify(form, X, against=peer).ok for form in (model, file, fw.load(model)))


def test_against_saved_outputs(model, tmp_path):
    y = fw.compile(model, backend="reference").run(X)["y"]
    np.save(tmp_path / "y.npy", y)
    assert fw.verify(model, X, against=tmp_path / "y.npy").ok
    report = fw.verify(model, X, against={"y": y + np.float32(0.01)})
    assert (report.ok, report.verdict, report.culprit) == (False, "disagrees", None)


def test_where_another_engine_is_wrong_its_node_is_named(model):
    other = Altering(lambda y: y + np.float32(y.max(initial=-1) < 0) * np.float32(y.size > 0))
    log_softmax = onnx.parser.parse_model(NETWORK.replace("Add(f, x)", "Identity(f)"))
    report = fw.verify(log_softmax, X, against=other)
    assert report.verdict == "disagrees" and "norm" in report.nodes


def test_a_guilty_pass_is_named_with_its_nodes_and_a_remedy(model):
    passes = [SOUND, UNSOUND, "fuse_elementwise"]
    report = fw.verify(model, X, shapes={"x": (3, 5)}, passes=passes)
    assert not report.ok
    assert (report.culprit.kind, report.culprit.name) == ("pass", "unsound")
    assert report.nodes == ("minus", "rectify")
    assert report.skip == ["unsound"] and "--skip unsound" in str(report)
    assert fw.verify(model, X, shapes={"x": (3, 5)}, passes=passes, skip=report.skip).ok
    assert fw.load(report.folder).op_types() == ["Neg", "Relu"]


def test_a_pass_that_raises_is_named(model):
    report = fw.verify(model, X, passes=[SOUND, RAISING])
    assert report.culprit.name == "raising" and "IndexError" in report.error
    assert (report.nodes, report.skip) == (("rectify",), ["raising"])


def test_a_fault_inside_a_branch_is_charged_to_its_node(monkeypatch):
    faults.unmasked_remainder.plant(monkeypatch)
    report = fw.verify(onnx.parser.parse_model(BRANCHING), {**X, "c": np.array(True)})
    assert (report.culprit.kind, report.culprit.name) == ("kernel", "If")
    assert "choice" in report.nodes and "Tanh" not in fw.load(report.folder).op_types()


def test_rounding_is_told_from_a_fault():
    model = onnx.parser.parse_model(CANCELLING)
    report = fw.verify(model, X, against={"y": X["x"]}, rtol=1e-5)
    assert report.ok and report.verdict == "rounding" and report.outputs[0].problem
    assert not fw.verify(model, X, against={"y": X["x"] + np.float32(0.2)}).ok


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": {"z": X["x"]}}, "no input 'z'"),
        ({"inputs": X["x"]}, "must be a dict"),
        ({"inputs": []}, "must be a dict"),
        ({"inputs": X, "shapes": {"x": (2, 5)}}, "axis 0 must be 2"),
        ({"against": "tensorflow"}, "no back end 'tensorflow'"),
        ({"against": "missing.npz"}, "Cannot read 'missing.npz'"),
        ({"against": {"z": X["x"]}}, r"saved outputs are \['z'\]"),
        ({"against": [{"y": 1}, {"y": 2}]}, "outputs for 2"),
        ({"skip": ["lower"]}, "no pass named 'lower'"),
        ({"precision": "fp8"}, "fp8"),
    ],
)
def test_bad_input_is_an_error_and_no_finding(model, options, message, failures):
    with pytest.raises(fw.FusewrightError, match=message):
        fw.verify(model, **options)
    assert not failures.exists()


def test_the_command(file):
    result = CliRunner().invoke(app, ["verify", file])
    assert result.exit_code == 0 and "agrees with the reference" in result.stdout
    assert CliRunner().invoke(app, ["verify", file, "--shape", "3x4"]).exit_code == 2


def test_the_command_names_a_kernel_and_keeps_names_as_text(model, tmp_path, monkeypatch):
    name = "../\x1b[31m[bold]soft"
    model.graph.node[1].name = name
    onnx.save(model, tmp_path / "named.onnx")
    faults.unmasked_remainder.plant(monkeypatch)
    words = ["verify", str(tmp_path / "named.onnx"), "-o", str(tmp_path / "out")]
    result = CliRunner().invoke(app, words)
    assert result.exit_code == 1
    assert "guilty kernel is 'fused_softmax'" in result.stdout and "\x1b" not in result.stdout
    report = json.loads(CliRunner().invoke(app, [*words, "--json"]).stdout)
    assert not report["ok"] and name in report["culprit"]["nodes"]
    assert {path.name for path in (tmp_path / "out").glob("*/*")} == {
        "model.onnx",
        "inputs.npz",
        "replay.txt",
    }


def coverage_model():
    """A partial convolution asks which windows hold any pixel."""
    model = parse("""g (float[1, 32, 40, 40] x) => (bool[] y) <float zero = {0}> {
        size = Abs(x)  [count] sums = Conv<pads = [1, 1, 1, 1]>(size, ones)
        y = Greater(sums, zero) }""")
    ones = np.ones((32, 32, 3, 3), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(ones, "ones"))
    return model


def test_made_up_inputs_have_zero_regions_and_winograd_is_named_for_its_noise(
    monkeypatch, tmp_path
):
    model = coverage_model()
    assert fw.verify(model).verdict == "agrees"
    monkeypatch.setattr(winograd, "magnifiers", lambda graph, **_: lambda conv: None)
    assert fw.verify(model, sample_inputs(fw.load(model))).verdict == "agrees"
    found = fw.verify(model)
    assert (found.verdict, found.skip) == ("fault", ["winograd"]) and "count" in found.nodes
    onnx.save(model, tmp_path / "m.onnx")
    assert "--skip winograd" in call("verify", tmp_path / "m.onnx", status=1).stdout


def test_zero_regions_spare_settings_divisors_indices_and_what_was_given():
    graph = fw.load(
        parse("""g (float[9, 9] x, float[9, 9] given, float[9] d, float[3] scales, int64[9] ids,
            int64[1, 20] mask) => (float[] y, float[] z, int64[] m) {
            s = Add(x, given)  q = Div(s, d)  y = Gather(q, ids)
            z = Neg(scales)  m = Neg(mask) }""")
    )
    inputs = sample_inputs(graph)
    zeroed = with_zero_regions(graph, inputs, inputs.keys() - {"given"})
    assert zeroed.keys() == {"x", "mask"}
    for name, array in zeroed.items():
        assert array.dtype == inputs[name].dtype and array.flat[0] and not array.flat[-1]


NOISY = """g (float[n, 5] x) => (float[n, 5] y) <int64 three = {3}> {
    [draw] a = RandomNormalLike%s(x)
    b = Loop<body = l (i, on, p) => (on2, p2) { on2 = Identity(on)
        u = RandomUniformLike%s(p)  p2 = Add(p, u) }>(three, "", a)
    [soft] y = Softmax(b) }"""
seeds = pytest.mark.parametrize("seed", ["", "<seed = 3.0>"])


@seeds
def test_both_sides_draw_the_same_random_numbers(seed, tmp_path):
    model = parse(NOISY % (seed, seed))
    assert fw.verify(model, [X, X]).verdict == "agrees"
    program = fw.scan.Program(model, [X, X])
    assert fw.scan.run(st.just(program), min_success=1).passed == 1
    onnx.save(model, tmp_path / "m.onnx")
    call("bench", tmp_path / "m.onnx", "--seconds", "0.01")
    engine = fw.compile(model)
    assert (engine.run(X)["y"] != engine.run(X)["y"]).all()


@seeds
def test_random_numbers_are_not_blamed_for_a_fault(seed, monkeypatch):
    faults.unmasked_remainder.plant(monkeypatch)
    found = fw.verify(parse(NOISY % (seed, seed)), [{"x": X["x"][:0]}, X])
    assert (found.culprit.name, found.nodes) == ("Softmax", ("soft",))


def test_another_engines_random_numbers_are_explained():
    found = fw.verify(parse(NOISY % ("", "")), X, against={"y": X["x"]})
    assert found.verdict == "disagrees" and "draws random numbers" in str(found)
