"""Every measurement runs, on a model that needs no download."""

import json
import shutil
from xml.etree import ElementTree

import onnx
import pytest
from typer.testing import CliRunner

from benchmarks import data, decoding, layers, revision, serving, zoo
from benchmarks.__main__ import MEASUREMENTS, app
from benchmarks.measurements import spread
from tests.backends.test_peers import needs
from tests.formats.models import parse
from tests.generate.support import write_folder


def write(path):
    model = parse("g (float[n, 1, h, h] x) => (float[n, 1, h, h] y) { y = MatMul(x, x) }")
    onnx.save(model, path, "protobuf")


@pytest.fixture
def measure(tmp_path, monkeypatch):
    def measure(tolerance, *arguments):
        stream = ((1, 1, 50, 50), (2, 1, 60, 60))
        model = zoo.Model("tiny", write, data.text, (1, 1, 48, 48), tolerance, stream=stream)
        monkeypatch.setitem(zoo.MODELS, "tiny", model)
        return CliRunner().invoke(
            app,
            ["--models", "tiny", "--zoo", ".", "--seconds", "0", *arguments],
            catch_exceptions=False,
        )

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fusewright.measure.timing.PAUSE", 0)
    monkeypatch.setattr("benchmarks.measurements.PAUSE", 0)
    return measure


@needs("onnxruntime")
@needs("openvino")
def test_all_tables_and_the_plot(measure, tmp_path):
    result = measure(1e-4, "--measure", "all", "--plot", "p.svg", "--json", "t.json")
    assert result.exit_code == 0 and result.stdout.count("###") == len(MEASUREMENTS)
    tables = json.loads((tmp_path / "t.json").read_text())
    assert tables["stream"][0]["compiles"] == tables["compile"][0]["fallback nodes"] == 0
    least, greatest = tables["speed"][0]["spread"]
    assert 0 < least <= greatest and f"{least:.2f} to {greatest:.2f}" in result.stdout
    assert "tiny" in ElementTree.parse("p.svg").getroot().itertext()


@needs("onnxruntime")
@needs("openvino")
@pytest.mark.parametrize("option", [["--as-it-comes"], ["--precision", "fp16"]])
def test_openvino_as_it_comes_is_a_rival_only_in_16_bits(measure, tmp_path, option):
    assert measure(1e-4, *option, "--json", "t.json").exit_code == 0
    (row,) = json.loads((tmp_path / "t.json").read_text())["speed"]
    rivals = ["onnxruntime", "openvino", *["openvino default"] * ("fp16" in option)]
    assert row["speed-up"] == min(row[f"{name} ms"] for name in rivals) / row["fusewright ms"]
    assert row["openvino error"] < 1e-5 and row["openvino default error"] < 0.1


@needs("onnxruntime")
@needs("openvino")
def test_an_output_past_its_tolerance_fails(measure):
    result = measure(-1, "--measure", "accuracy")
    assert result.exit_code == 1 and "FAILED" in result.stdout


@needs("onnxruntime")
@needs("openvino")
def test_layers_are_filtered_checked_and_ranked(tmp_path):
    chosen = ["--filter", "depthwise 1x7|narrow 3x3 3>8|attention 16 ", "--worst", "1"]
    result = CliRunner().invoke(layers.app, [*chosen, "--seconds", "0", "--json", tmp_path / "j"])
    rows = json.loads((tmp_path / "j").read_text())
    assert result.exit_code == 0 and len(rows) == 3
    worst = min(rows, key=lambda row: row["speed-up"])
    assert worst["layer"] in result.stdout.partition("The least speed-ups")[2]
    for pattern in ("(", "no such layer"):
        assert CliRunner().invoke(layers.app, ["--filter", pattern]).exit_code == 2


def test_every_swept_layer_is_a_valid_model():
    for layer in layers.LAYERS.values():
        onnx.checker.check_model(layer.model(2), full_check=True)


@needs("onnxruntime")
def test_decoding(tmp_path, monkeypatch):
    pytest.importorskip("tokenizers")
    monkeypatch.setattr(decoding, "PROBE_BYTES", 1 << 20)
    monkeypatch.setattr(decoding, "PAUSE", 0)
    write_folder(tmp_path / "smollm2")
    options = [str(tmp_path), "--filter", " 32", "--rounds", "2", "--json", tmp_path / "j"]
    assert CliRunner().invoke(decoding.app, options, catch_exceptions=False).exit_code == 0
    (row,) = json.loads((tmp_path / "j").read_text())["A token"]
    assert row["same answers"] == "2 of 2" and row["share of bandwidth"] > 0
    assert CliRunner().invoke(decoding.app, [str(tmp_path), "--filter", "absent"]).exit_code == 2


def test_a_spread_pairs_the_figures_of_one_round():
    assert spread([2, 30, 4], [1, 10, 4]) == (1, 3)


def test_a_zoo_folder_adds_int8_files_and_what_it_lists(tmp_path):
    for name in ("resnet18_qdq", "mine"):
        write(tmp_path / f"{name}.onnx")
    shapes = {name: {"x": [2, 1, 5, 5]} for name in ("ocr_cls", "mine", "absent")}
    (tmp_path / "zoo.json").write_text(json.dumps(shapes))
    models = zoo.models_in(tmp_path)
    assert list(models) == [*zoo.MODELS, "resnet18_qdq", "mine"]
    assert models["resnet18_qdq"].shape == zoo.MODELS["resnet18"].shape
    for model in (models["ocr_cls"], models["mine"]):
        assert model.inputs(model.shape)["x"].shape == (2, 1, 5, 5)


@pytest.fixture
def against(tmp_path, monkeypatch):
    """Compares with a copy of this checkout that has more code, and so needs no git history."""

    def against(code):
        def unpack(name, folder):
            shutil.copytree(revision.CHECKOUT / "src", folder / "src")
            with (folder / "src/fusewright/__init__.py").open("a") as file:
                file.write(code)

        monkeypatch.setattr(revision, "unpack", unpack)
        options = "other --models tiny --zoo . --seconds 0 --rounds 2 --json t.json"
        return CliRunner().invoke(revision.app, options, catch_exceptions=False)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(revision, "PAUSE", 0)
    monkeypatch.setitem(zoo.MODELS, "tiny", zoo.Model("tiny", write, data.noise, (1, 1, 8, 8)))
    return against


DOUBLING = """
from fusewright import Engine
run = Engine.run
Engine.run = lambda *arguments: {name: 2 * y for name, y in run(*arguments).items()}
"""


@pytest.mark.parametrize(("code", "status", "error"), [("print(1)", 0, 0), (DOUBLING, 1, 0.5)])
def test_a_revision_must_give_the_same_answers(against, tmp_path, code, status, error):
    result = against(code)
    (row,) = json.loads((tmp_path / "t.json").read_text())
    assert (result.exit_code, row["error"]) == (status, error)
    assert row["speed-up"] == row["other ms"] / row["this checkout ms"]
    assert ("FAILED" in result.stdout) == bool(status)


def test_a_worker_that_dies_is_an_error(against):
    result = against("raise SystemExit(7)")
    assert result.exit_code == 2 and "'other' ended with status 7" in result.stderr


def test_an_unknown_revision_is_an_error():
    result = CliRunner().invoke(revision.app, ["no-such-revision"], catch_exceptions=False)
    assert result.exit_code == 2 and result.stderr.startswith("Error: ")


def test_the_cache_table_has_the_size_of_the_entry(tmp_path):
    write(tmp_path / "piper.onnx")
    (row,) = serving.Serving(tmp_path, tmp_path, 1, ["piper"]).cache()
    assert list(row) == ["model", "first s", "cached s", "model MB", "entry MB"]
    assert row["entry MB"] > row["model MB"] > 0
