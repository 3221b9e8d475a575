"""`fusewright compile`, and its file in the other commands."""

import numpy as np
import pytest

import fusewright as fw
from tests.backends.test_peers import needs
from tests.cli.test_commands import call, report
from tests.engine.stored_models import WEIGHTS, check_layer, layer, no_new_code, ramp


@pytest.fixture(autouse=True)
def _model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fw.save(layer(), "m.onnx")


def test_it_writes_a_file_and_says_what_is_in_it(tmp_path):
    assert "  fusewright compile " in call("compile", "--help").stdout.partition("Example")[2]
    assert "Wrote m.fwe" in call("compile", "m.onnx").stdout
    check_layer(fw.load_engine("m.fwe"))
    made = report("compile", "m.fwe", "--shape", "3x16")
    assert made["bytes"] == (tmp_path / "m.fwe").stat().st_size
    assert made["outputs"] == [{"name": "y", "dtype": "float32", "shape": [3, 12]}]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compile", "m.onnx", "-o", "m.onnx"], "the model itself"),
        (["compile", "m.onnx", "-o", "absent/m.fwe"], "Cannot write"),
        (["compile", "m.onnx", "--skip", "gelo"], "Did you mean 'gelu'"),
        (["compile", "absent.onnx"], "no file 'absent.onnx'"),
        (["run", "cut.fwe"], "damaged engine file"),
    ],
)
def test_bad_input(arguments, message, tmp_path):
    (tmp_path / "cut.fwe").write_bytes(b"\x89FWE\r\n\x1a\n")
    assert message in call(*arguments, status=2).stderr
    assert {path.name for path in tmp_path.iterdir()} == {"m.onnx", "cut.fwe"}


def test_other_commands_take_the_file_with_its_options():
    fw.save(layer(weights := np.tile(WEIGHTS, 2)), "m.onnx")
    call("compile", "m.onnx", "-s", "2x16:3x16:8x16", "--precision", "fp16", "--passes", "simplify")
    np.save("x.npy", ramp(3, 16))
    with no_new_code():
        outputs = report("run", "m.fwe", "-i", "x.npy")["outputs"]
        assert report("compile", "m.fwe", "-o", "again.fwe")["precision"] == "fp16"
    np.testing.assert_allclose(outputs["y"]["values"], (ramp(3, 16) @ weights).clip(0), atol=1e-2)
    assert report("compile", "m.fwe", "-o", "32.fwe", "--precision", "fp32")["precision"] == "fp32"
    assert "Relu" in report("inspect", "m.fwe")["ops_after"]
    assert report("verify", "m.fwe")["ok"]
    call("bench", "m.fwe", "--seconds", "0")
    call("optimize", "m.fwe", "-o", "plain.onnx")
    check_layer(fw.compile("plain.onnx"), weights)
    np.save("samples.npy", ramp(2, 3, 16))
    call("quantize", "m.fwe", "--data", "samples.npy", "-o", "int8.onnx")
    assert "QuantizeLinear" in fw.load("int8.onnx").op_types()


@needs("onnxruntime")
def test_the_back_end_and_its_settings_come_from_the_file():
    call("compile", "m.onnx", "--backend", "onnxruntime", "--keep-out", "Relu")
    assert report("inspect", "m.fwe")["ops_after"] == {"engine": 1, "Relu": 1}
    assert not report("inspect", "m.fwe", "--backend", "cpu")["subgraphs"]
