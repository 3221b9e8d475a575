"""The files that people give to commands."""

import json
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from typer.testing import CliRunner

import fusewright as fw
from fusewright.cli import app
from fusewright.cli.datasets import list_files
from fusewright.cli.inputs import read_inputs
from fusewright.extend import Builder
from tests.formats.models import parse

MODEL = "мои модели/模型 1.ONNX"
PIXELS = np.arange(72, dtype=np.uint8).reshape(4, 6, 3) * 3
X = PIXELS.transpose(2, 0, 1)[None] / 255


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(MODEL).parent.mkdir()
    onnx.save(parse("g (float[N, 3, H, W] x) => (float[] y) { y = Neg(x) }"), MODEL, "protobuf")
    Path(MODEL).with_name("._model.onnx").write_bytes(b"\0\5\26\7")


def call(*arguments):
    return CliRunner().invoke(app, list(arguments))


def output(*arguments):
    result = call("run", str(Path(MODEL).parent), "-b", "reference", "--json", *arguments)
    assert result.exit_code == 0, result.output
    return np.array(json.loads(result.stdout)["outputs"]["y"]["values"])


def packed_by_hand(name):
    np.save("x.npy", X)
    with zipfile.ZipFile(name, "w") as archive:
        archive.write("x.npy")
        archive.writestr("__MACOSX/._x.npy", "")
        archive.writestr("notes.txt", "")


WRITERS = {
    "données 1.npy": lambda name: np.save(name, np.asfortranarray(X, ">f8")),
    "a=b.npz": lambda name: np.savez(name, X),
    "packed.NPZ": packed_by_hand,
    "notepad.json": lambda name: Path(name).write_text(json.dumps(X.tolist()), "utf-8-sig"),
    "powershell.json": lambda name: Path(name).write_text(json.dumps({"x": X.tolist()}), "utf-16"),
    "input_0.pb": lambda name: onnx.save_tensor(onnx.numpy_helper.from_array(X, "data"), name),
    "写真.PNG": lambda name: Image.fromarray(PIXELS).convert("RGBA").save(name),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_kind_of_file_gives_the_same_input(name):
    WRITERS[name](name)
    for option in (name, f"x={name}"):
        np.testing.assert_allclose(output("-i", option), -X, rtol=1e-6)


@pytest.mark.parametrize("shape", ["1x3x2x5", "x=1,3,2,5", "x=[1, 3, 2, 5]"])
def test_an_image_takes_the_shape_that_is_asked_for(shape):
    Image.new("L", (9, 9), 51).save("grey.bmp")
    np.testing.assert_allclose(output("-i", "grey.bmp", "-s", shape), np.full((1, 3, 2, 5), -0.2))


def test_arrays_without_names_fill_the_inputs_in_order():
    b = Builder()
    graph = b.finish(b.Sub(b.input("a", "i", [1]), b.input("b", "i", [1])))
    np.savez("both.npz", [5], [2])
    assert read_inputs(graph, ["both.npz"]) == {"a": [5], "b": [2]}


@pytest.mark.parametrize(
    "command", [("run", "-i"), ("bench", "-i"), ("verify", "-i"), ("quantize", "--data")]
)
@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (X.transpose(0, 2, 3, 1), "looks like NHWC"),
        (X * 1e300, "cannot hold"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=["nhwc", "overflow", "lfs"],
)
def test_every_command_names_what_is_wrong(command, content, complaint):
    if isinstance(content, bytes):
        Path("x.npy").write_bytes(content)
    else:
        np.save("x.npy", content)
    result = call(command[0], MODEL, command[1], "x.npy")
    assert result.exit_code == 2
    assert complaint in " ".join(result.stderr.split())


@pytest.mark.parametrize(
    ("data", "strays"),
    [
        (["a.JPG", "b.jfif"], ["labels.json", "a.json", "b.json", "mean.npy", "Thumbs.db"]),
        (["a.npy", "b.NPZ", "c.pb"], ["preview.png", "README.md", "._a.npy"]),
        (["a.json"], ["notes.txt"]),
    ],
)
def test_a_folder_stands_for_its_data(data, strays):
    Path("data").mkdir()
    for name in data + strays:
        Path("data", name).touch()
    assert [path.name for path in list_files([Path("data")])] == data


def test_an_image_of_floats_is_not_guessed_at():
    Image.new("F", (6, 4), 0.5).save("depth.tif")
    with pytest.raises(fw.FusewrightError, match=r"depth\.tif.*floats"):
        read_inputs(fw.load(MODEL), ["depth.tif"])
