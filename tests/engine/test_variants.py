"""Calls that break what a file claims about its inputs."""

import numpy as np
import onnx
import pytest

import fusewright as fw
import fusewright.compat.onnxruntime as ort
from fusewright.formats.onnx import reader
from tests.formats.models import parse

JOINED = parse("""g (float[n] past, float[n] new, float[1] k) => (float[?] y) <float[1] k = {2}> {
    both = Concat<axis = 0>(past, new)  y = Mul(both, k) }""")
ONE, TWO = np.float32([1]), np.float32([3, 4])
CALLS = [
    ({"past": TWO, "new": TWO}, [6, 8, 6, 8]),
    ({"past": TWO[:0], "new": TWO}, [6, 8]),
    ({"past": TWO, "new": ONE}, [6, 8, 2]),
    ({"past": ONE, "new": ONE, "k": -ONE}, [-1, -1]),
    ({"past": ONE, "new": TWO, "k": -ONE}, [-1, -3, -4]),
]


@pytest.fixture
def path(tmp_path):
    onnx.save(JOINED, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


SOURCES = {
    "path": lambda path: path,
    "folder": lambda path: str(path.parent),
    "another ending": lambda path: path.rename(path.with_suffix(".bin")),
    "bytes": lambda path: path.read_bytes(),
    "bytearray": lambda path: bytearray(path.read_bytes()),
    "proto": onnx.load,
}


@pytest.mark.parametrize("kind", SOURCES)
def test_each_broken_claim_is_compiled_once(kind, path, monkeypatch):
    engine, reads, read = fw.compile(SOURCES[kind](path)), [], reader.read_model
    monkeypatch.setattr(reader, "read_model", lambda *given: reads.append(1) or read(*given))
    for feed, expected in CALLS * 2:
        assert engine.run(feed)["y"].tolist() == expected
    assert len(reads) == 3


def test_a_session_does_the_same(path):
    session = ort.InferenceSession(path)
    assert [(it.name, it.shape) for it in session.get_overridable_initializers()] == [("k", [1])]
    for feed, expected in CALLS:
        assert session.run(None, feed)[0].tolist() == expected


def test_a_name_that_the_file_lacks_is_still_an_error(path):
    with pytest.raises(fw.FusewrightError, match="has no input 'kk'"):
        fw.compile(path).run({"past": ONE, "new": ONE, "kk": ONE})


def test_lengths_that_the_ops_cannot_take_are_still_an_error():
    model = parse("g (float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }")
    with pytest.raises(fw.FusewrightError, match="'n' = 2, as in 'a'"):
        fw.compile(model.SerializeToString()).run({"a": TWO, "b": np.ones(3, np.float32)})


def test_a_file_that_has_changed_is_not_read_again(path):
    engine = fw.compile(path)
    path.write_bytes(path.read_bytes().replace(b"Mul", b"Add") + b"\x32\x00")
    with pytest.raises(fw.FusewrightError, match="has changed or gone"):
        engine.run(CALLS[1][0])


def test_a_proto_that_is_edited_later_counts_as_it_was(path):
    engine = fw.compile(model := onnx.load(path))
    model.graph.node[1].op_type = "Add"
    assert engine.run(CALLS[1][0])["y"].tolist() == CALLS[1][1]


def test_a_file_that_the_cache_knows_has_variants_too(path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(path.parent / "cache"))
    for _ in range(2):
        assert fw.compile(path).run(CALLS[1][0])["y"].tolist() == CALLS[1][1]


@pytest.mark.parametrize("make", [fw.compile, ort.InferenceSession])
def test_changed_external_data_is_noticed(make, path, monkeypatch):
    model = onnx.load(path)
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.float32([2]), "k"))
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    monkeypatch.chdir(path.parent)
    made = make(path.name)
    monkeypatch.chdir(path.parent.parent)
    run = made.run if make is fw.compile else lambda feed: {"y": made.run(None, feed)[0]}
    assert run(CALLS[3][0])["y"].tolist() == CALLS[3][1]
    np.float32([5]).tofile(path.parent / "other")
    (path.parent / "other").replace(path.parent / "weights")
    with pytest.raises(fw.FusewrightError, match="weights', which has changed or gone"):
        run(CALLS[1][0])
