"""The files that people give to commands."""

import json
import shlex
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import fusewright as fw
from fusewright.cli.inputs import read_inputs
from fusewright.data.datasets import list_files, read_samples
from fusewright.extend import Builder
from tests.cli.support import call, report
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


def output(*arguments):
    found = report("run", Path(MODEL).parent, "-b", "reference", *arguments)
    return np.array(found["outputs"]["y"]["values"])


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


@pytest.mark.parametrize(
    "shape",
    [
        "-s 1x3x2x5",
        "-s x=1,3,2,5",
        "-s 'x=[1, 3, 2, 5]'",
        "-s [1, 3, 2, 5]",
        "--resize [2, 5]",
        "--resize 2X5 --mean [0, 0, 0]",
    ],
)
def test_an_image_takes_the_shape_that_is_asked_for(shape):
    Image.new("L", (9, 9), 51).save("grey.bmp")
    np.testing.assert_allclose(
        output("-i", "grey.bmp", *shlex.split(shape)), np.full((1, 3, 2, 5), -0.2)
    )


def test_a_folder_of_photographs_as_they_come():
    folder, upright = Path("мои фото"), Image.Exif()
    upright[0x0112] = 6
    folder.mkdir()
    Image.new("L", (6, 4), 51).save(folder / "grey.JPEG")
    Image.new("RGBA", (6, 4), (255, 0, 51, 9)).save(folder / "clear.PNG")
    Image.new("CMYK", (6, 4), (0, 255, 204, 0)).save(folder / "print.JPG")
    Image.fromarray(PIXELS).save(folder / "turned.png", exif=upright)
    for stray in ("Thumbs.db", ".DS_Store", "._grey.JPEG", "labels.csv"):
        (folder / stray).write_text("stray")
    call("run", MODEL, "-b", "reference", "-i", folder, "-o", "結果")
    found = {path.stem: -np.load(path)["y"] for path in Path("結果").iterdir()}
    np.testing.assert_allclose(found.pop("turned"), np.rot90(X, -1, (2, 3)), rtol=1e-6)
    colours = {name: y[0, :, 0, 0].astype(float).round(2).tolist() for name, y in found.items()}
    assert colours == {"grey": [0.2] * 3, "clear": [1, 0, 0.2], "print": [1, 0, 0.2]}


@pytest.mark.parametrize(
    "command", ["inspect", "run", "bench", "optimize", "compile", "quantize", "verify"]
)
def test_every_command_names_what_it_got_in_place_of_a_model(command):
    for content, complaint in {
        "version https://git-lfs.github.com/spec/v1\n": "Git LFS pointer",
        "\n<!DOCTYPE html><html>": "HTML page",
    }.items():
        Path("m.onnx").write_text(content)
        assert complaint in call(command, "m.onnx", status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [("-s 1x4x6x3", "looks like NHWC"), ("-i .", "is a folder"), ("-i fotos", "no file or folder")],
)
def test_slips_in_options_are_named(arguments, complaint):
    assert complaint in call("bench", MODEL, *arguments.split(), status=2).stderr


def test_rows_of_data_come_in_batches_that_the_model_takes():
    shapes = {"x": fw.Range(min=(2, 3, 1, 1), max=(4, 3, 9, 9))}
    graph = fw.compile(MODEL, backend="reference", shapes=shapes).graph
    np.save("rows.npy", X.repeat(5, 0))
    assert [len(sample["x"]) for sample in read_samples(graph, [Path("rows.npy")], None)] == [2, 2]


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
    assert complaint in call(command[0], MODEL, command[1], "x.npy", status=2).stderr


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


@pytest.mark.parametrize("labels", [np.arange(5), np.eye(5, 10), np.array(["cat", "dog"])])
def test_a_stray_file_among_the_data_is_named(labels):
    Path("data").mkdir()
    np.save("data/images.npy", X)
    np.save("data/labels.npy", labels)
    assert "labels.npy' does not fit" in call("quantize", MODEL, "--data", "data", status=2).stderr
