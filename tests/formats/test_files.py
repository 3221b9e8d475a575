"""Where models come from, what is wrong with files that are not models, and saving."""

import contextlib
import shutil

import numpy as np
import onnx
import pytest

import fusewright as fw
from fusewright.engine.models import to_onnx
from fusewright.formats.onnx import writer as onnx_writer
from tests.formats.models import Fixed, assert_same, floats, in_onnxruntime, parse, run, single
from tests.formats.paddle import handmade

rng = np.random.default_rng(0)
WEIGHTS = floats(rng, 40, 50)
MODEL, FEED = single("MatMul", [floats(rng, 3, 40), Fixed(WEIGHTS)], dynamic=(0,), name="dense")
DATA, EXPECTED = MODEL.SerializeToString(), [FEED["x0"] @ WEIGHTS]


@pytest.fixture
def split(tmp_path):
    """A model whose weights lie beside it."""
    path = tmp_path / "model" / "m.onnx"
    path.parent.mkdir()
    onnx.save(onnx.load_from_string(DATA), path, save_as_external_data=True, location="weights")
    return path


def test_every_kind_of_source_gives_the_model(tmp_path, split):
    (tmp_path / "m.onnx").write_bytes(DATA)
    for source in (MODEL, DATA, tmp_path / "m.onnx", str(tmp_path), split, fw.load(DATA)):
        assert_same(run(fw.load(source), FEED), EXPECTED)


def test_a_hub_address_fetches_the_external_data_too(monkeypatch, split):
    asked = []

    def download(repo, file, repo_type, revision):
        asked.append((repo, file))
        return split.parent.parent / file

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert_same(run(fw.load("hf://owner/repo/model/m.onnx"), FEED), EXPECTED)
    assert asked == [("owner/repo", "model/m.onnx"), ("owner/repo", "model/weights")]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html></html>", "HTML page"),
        (b"PK\x03\x04", "zip archive"),
        (DATA[: len(DATA) // 2], "cut short"),
    ],
    ids=["empty", "lfs", "html", "zip", "half"],
)
def test_a_file_that_is_no_model_is_named(tmp_path, content, complaint):
    (tmp_path / "m.onnx").write_bytes(content)
    for source in (tmp_path / "m.onnx", content):
        with pytest.raises(fw.FusewrightError, match=complaint):
            fw.load(source)


def test_a_source_that_names_no_model_is_explained(tmp_path):
    sources = {
        tmp_path: "no .onnx file",
        tmp_path / "m": "no file",
        "hf://a/b": "names no",
        3: "int",
    }
    for source, complaint in sources.items():
        with pytest.raises(fw.FusewrightError, match=complaint):
            fw.load(source)


def test_damage_anywhere_gives_a_model_or_a_fusewright_error():
    data = parse("""g (float[N, 1, 4] x) => (float[] y)
        <float[1, 1, 2] w = {1, 2}, int64[1] s = {-1}>
        { c = Conv<pads = [1, 1]>(x, w)  r = Reshape(c, s)  y = Softmax<axis = 0>(r) }
    """).SerializeToString()
    loaded = 0
    for position in range(len(data)):
        for byte in (0, 1, 9, 127, 255):
            with contextlib.suppress(fw.FusewrightError):
                loaded += bool(str(fw.load(data[:position] + bytes([byte]) + data[position + 1 :])))
    assert 0 < loaded < 5 * len(data)


def test_external_data_must_be_there_and_whole(split):
    weights = split.parent / "weights"
    with pytest.raises(fw.FusewrightError, match="by its path"):
        fw.load(split.read_bytes())
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(fw.FusewrightError, match="cut short"):
        fw.load(split)
    weights.unlink()
    with pytest.raises(fw.FusewrightError, match="'weights', which is missing"):
        fw.load(split)


def test_external_data_must_lie_in_the_models_folder(split, tmp_path):
    outside = shutil.move(split.parent / "weights", tmp_path / "weights")
    (split.parent / "link").symlink_to(outside)
    for location in ("../weights", str(outside), "link"):
        model = onnx.load(split, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = location
        split.write_bytes(model.SerializeToString())
        with pytest.raises(fw.FusewrightError, match="the model's folder"):
            fw.load(split)


def test_saving_keeps_names_and_metadata():
    model = onnx.load_from_string(DATA)
    onnx.helper.set_model_props(model, {"labels": "cat,dog"})
    saved = to_onnx(fw.load(model))
    assert saved.metadata_props == model.metadata_props
    assert saved.graph.input == model.graph.input
    assert saved.graph.node[0] == onnx.helper.make_node("MatMul", ["x0", "x1"], ["y0"], "dense")


def test_large_weights_are_saved_beside_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_writer, "EMBEDDED_LIMIT", 1000)
    fw.save(fw.load(MODEL), tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx.data").stat().st_size == WEIGHTS.nbytes
    assert_same(run(fw.load(tmp_path / "m.onnx"), FEED), EXPECTED)
    assert_same(in_onnxruntime(onnx.load(tmp_path / "m.onnx"), FEED), EXPECTED)


def test_a_failed_save_leaves_nothing_behind(tmp_path):
    (tmp_path / "m.onnx").mkdir()
    with pytest.raises(fw.FusewrightError, match="Cannot write"):
        fw.save(fw.load(MODEL), tmp_path / "m.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


def test_a_fused_graph_is_saved_as_standard_onnx():
    model, feed = single(
        "Conv", [floats(rng, 2, 3, 6, 6), Fixed(floats(rng, 4, 3, 3, 3))], dynamic=(0, 2)
    )
    saved = to_onnx(fw.compile(model).graph)
    onnx.checker.check_model(saved, full_check=True)
    assert_same(in_onnxruntime(saved, feed), in_onnxruntime(model, feed))


STAND_INS = {
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n",
    "HTML page": b"\xef\xbb\xbf\r\n<!-- mirror --><html>" + b" " * WEIGHTS.nbytes,
    "server's reply": b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>',
}


@pytest.mark.parametrize("what", STAND_INS)
def test_a_stand_in_for_any_of_a_models_files_is_named(split, tmp_path, what):
    """The page is as long as the weights, and would read as numbers."""
    program, params = handmade.write(tmp_path)
    for source, file in (
        (split, split.parent / "weights"),
        (tmp_path, params),
        (tmp_path, program),
    ):
        file.write_bytes(STAND_INS[what])
        with pytest.raises(fw.FusewrightError, match=f"{file.name}' is an? {what}"):
            fw.load(source)
    program.rename(program.with_suffix(".json"))
    with pytest.raises(fw.FusewrightError, match=f"inference.json' is an? {what}"):
        fw.load(tmp_path)


def test_a_snapshot_of_links_into_a_cache_loads(split, tmp_path):
    (snapshot := tmp_path / "snapshots" / "main").mkdir(parents=True)
    for number, file in enumerate(list(split.parent.iterdir())):
        file.rename(file.with_name(f"blob{number}"))
        (snapshot / file.name).symlink_to(f"../../model/blob{number}")
    assert_same(run(fw.load(snapshot), FEED), EXPECTED)
