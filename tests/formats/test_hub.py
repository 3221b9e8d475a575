"""Addresses on the Hugging Face hub and its cache, with whichever huggingface_hub is installed."""

import os

import huggingface_hub.constants
import numpy as np
import onnx
import pytest

import fusewright as fw
from fusewright.formats import hub
from tests.formats.models import parse

COMMIT = "c" * 40
PAST, NEW = np.float32([1]), np.float32([3, 4])


def link(name, target):
    name.parent.mkdir(parents=True, exist_ok=True)
    name.unlink(missing_ok=True)
    name.symlink_to(os.path.relpath(target, name.parent))


def move(file, to):
    """It leaves a link behind."""
    to.parent.mkdir(parents=True, exist_ok=True)
    link(file, file.rename(to))


@pytest.fixture
def repo(tmp_path, monkeypatch):
    """A repository in a cache, and no connection."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repo = tmp_path / "hub" / "models--owner--repo"
    (folder := repo / "snapshots" / COMMIT / "onnx").mkdir(parents=True)
    model = parse("""g (float[n] past, float[n] new) => (float[?] y) {
        both = Concat<axis = 0>(past, new)  y = Mul(both, k) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([2]), "k"))
    apart = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
    onnx.save(model, folder / "m.onnx", **apart)
    move(folder / "m.onnx", repo / "blobs" / "1")
    move(folder / "weights", repo / "blobs" / "2")
    return repo


def model_in(repo):
    return repo / "snapshots" / COMMIT / "onnx" / "m.onnx"


def check(source):
    engine = fw.compile(source)
    assert engine.run({"past": NEW, "new": NEW})["y"].tolist() == [6, 8, 6, 8]
    assert engine.run({"past": PAST, "new": NEW})["y"].tolist() == [2, 6, 8]  # A variant.


@pytest.mark.parametrize(
    ("address", "kind", "revision"),
    [
        ("owner/repo", "models", "main"),
        ("models/owner/repo", "models", "main"),
        ("owner/repo@v1", "models", "v1"),
        ("models/owner/repo@refs/pr/3", "models", "refs/pr/3"),
        ("owner/repo@a%2Fb", "models", "a/b"),
        (f"owner/repo@{COMMIT}", "models", "other"),
        ("datasets/owner/repo", "datasets", "main"),
        ("spaces/owner/repo@refs/pr/12", "spaces", "refs/pr/12"),
    ],
)
def test_an_address_finds_the_model_and_its_data_in_the_cache(repo, address, kind, revision):
    (reference := repo / "refs" / revision).parent.mkdir(parents=True)
    reference.write_text(COMMIT)
    repo.rename(repo.with_name(f"{kind}--owner--repo"))
    check(f"hf://{address}/onnx/m.onnx")
    root, inside = hub.split(f"hf://{address}/onnx/")
    assert inside == "onnx"
    assert hub.split(f"hf://{address}") == (root, "")
    assert hub.fetch(f"{root}/onnx/m.onnx")[0].is_file()


@pytest.mark.parametrize("address", ["", "a", "a/b", "models/a/b", "a/b@refs/pr/3", "a@v/m.onnx"])
def test_an_address_must_name_a_file(repo, address):
    with pytest.raises(fw.FusewrightError, match=r"names no file.*Write hf://owner/repo/file"):
        fw.load(f"hf://{address}")


def test_a_file_that_cannot_be_had_is_named(repo):
    with pytest.raises(fw.FusewrightError, match=r"download 'no.onnx' from .* 'owner/repo'"):
        fw.load("hf://owner/repo/no.onnx")


@pytest.mark.parametrize(
    "moves",
    [
        {},
        {"2": "blobs/ab/ab12"},
        {"1": "blobs/cd/cd34"},
        {"1": "blobs/cd/cd34", "2": "blobs/ab/ab12"},
        {"2": "models--owner--other/blobs/2"},
    ],
    ids=["own blobs", "shared data", "shared model", "both shared", "another repository"],
)
def test_data_may_lie_among_any_blobs_of_the_cache(repo, moves, tmp_path):
    for blob, place in moves.items():
        move(repo / "blobs" / blob, repo.parent / place)
    check(model_in(repo))
    link(tmp_path / "shortcut", model_in(repo).parent)
    check(tmp_path / "shortcut")


@pytest.mark.parametrize("place", ["token", "hub/notes", "hub/a/blobs/2", "other/blobs/ab/ab12"])
def test_a_link_to_anything_else_is_refused(repo, place, tmp_path):
    move(repo / "blobs" / "2", tmp_path / place)
    with pytest.raises(fw.FusewrightError, match="a link that leaves the model's folder"):
        fw.load(model_in(repo))
