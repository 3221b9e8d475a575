"""`fusewright run` on a folder of inputs, and on images."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from tests.cli.support import call, report
from tests.formats.models import parse

RUN = ["run", "m.onnx", "-b", "reference"]


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse("g (float[n, 3, h, w] x) => (float[n, 3, h, w] y) { y = Neg(x) }"), "m.onnx")
    Path("in/sub ü").mkdir(parents=True)
    Path("in/notes.txt").write_text("stray")
    np.save("in/a.npy", np.ones((2, 3, 1, 1)))
    np.savez("in/sub ü/b.npz", x=np.full((3, 1, 1), 2))


def test_each_file_gets_a_file_of_outputs():
    assert "Wrote 2 files to out" in call(*RUN, "-i", "in", "-o", "out").stdout
    assert np.load("out/a.npz")["y"].ravel().tolist() == [-1] * 6
    assert np.load("out/sub ü/b.npz")["y"].tolist() == [[[[-2]]] * 3]


def test_files_of_one_stem_keep_their_extensions():
    np.savez("in/a.npz", x=np.ones((1, 3, 1, 1)))
    call(*RUN, "-i", "x=in", "-o", "out")
    assert sorted(os.listdir("out")) == ["a.npy.npz", "a.npz.npz", "sub ü"]


def test_data_of_the_rarer_kind_is_not_dropped_in_silence():
    Image.new("L", (1, 1)).save("in/preview.png")
    assert "Passed over 1 data file" in call(*RUN, "-i", "in", "-o", "out").stdout


def test_a_bad_file_is_named_and_the_others_are_run():
    Path("in/0.npy").write_text("damaged")
    np.save("in/1.npy", np.ones((1, 4, 1, 1)))
    found = report(*RUN, "-i", "in", "-o", "out", status=2)
    assert (found["files"], found["written"]) == (4, 2)
    assert [Path(name).name for name in found["failed"]] == ["0.npy", "1.npy"]
    assert sorted(os.listdir("out")) == ["a.npz", "sub ü"]


def test_an_image_gives_the_same_alone_and_in_a_folder():
    Path("photos").mkdir()
    Image.new("RGB", (5, 4), (255, 0, 255)).save("photos/p.PNG")
    options = ["--resize", "2x3", "--mean", "0.5", "--std", "0.25"]
    call(*RUN, "-i", "photos", "-o", "out", *options)
    call(*RUN, "-i", "x=photos/p.PNG", "-o", "p.npz", *options)
    y = np.load("out/p.npz")["y"]
    assert y.shape == (1, 3, 2, 3) and y[0, :, 0, 0].tolist() == [-2, 2, -2]
    assert np.array_equal(y, np.load("p.npz")["y"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-i in", "Name one with -o"),
        ("-i in -o in", "among the inputs"),
        ("-i in -o in/out", "among the inputs"),
        ("-i in -o m.onnx", "Cannot make the folder"),
        ("-i in -i in/a.npy -o out", "the only --input"),
        ("-i in/a.npy --ray", "Give --input FOLDER"),
        ("-i in/a.npy --mean 1", "are for images"),
        ("-i empty -o out", "holds no images"),
    ],
)
def test_bad_options(arguments, message):
    Path("empty").mkdir()
    assert message in call(*RUN, *arguments.split(), status=2).stderr
