import multiprocessing
import os

import pytest

from fusewright.runtime import cache as cache_module
from fusewright.runtime.cache import Cache, content_key

A, B, C = map(content_key, "abc")


def test_a_key_covers_contents_and_boundaries(tmp_path):
    (file := tmp_path / "weights").write_bytes(b"1")
    before = content_key(file)
    file.write_bytes(b"2")
    assert len({before, content_key(file), content_key("ab", "c"), content_key("a", "bc")}) == 4


@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[:-1], lambda x: x[:5], lambda x: b"X" + x[1:]]
)
def test_a_damaged_entry_is_absent_until_it_is_written_again(tmp_path, damage):
    cache = Cache(tmp_path)
    cache.write(A, b"some data")
    (file,) = tmp_path.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert cache.read(A) is None
    cache.write(A, b"some data")
    assert cache.read(A) == b"some data"


def test_an_entry_under_another_name_is_absent(tmp_path):
    Cache(tmp_path).write(A, b"data")
    (tmp_path / f"{A}.entry").rename(tmp_path / f"{B}.entry")
    assert Cache(tmp_path).read(B) is None


@pytest.mark.parametrize("bound", [{"max_bytes": 2500}, {"max_entries": 2}])
def test_what_was_used_longest_ago_goes_first(tmp_path, bound):
    cache = Cache(tmp_path, **bound)
    (foreign := tmp_path / "notes.txt").write_bytes(bytes(9000))
    os.utime(foreign, (0, 0))
    for age, key in enumerate((A, B), 1):
        cache.write(key, bytes(1000))
        os.utime(tmp_path / f"{key}.entry", (age, age))
    cache.read(A)
    cache.write(C, bytes(1000))
    assert [cache.read(key) is not None for key in (A, B, C)] == [True, False, True]
    assert foreign.exists()


def test_folders_count_towards_the_bound(tmp_path):
    cache = Cache(tmp_path, max_bytes=1500)
    ((folder := cache.folder(A)) / "engine").write_bytes(bytes(1000))
    os.utime(folder, (0, 0))
    cache.write(B, bytes(1000))
    assert not folder.exists()


def test_a_place_that_cannot_be_written_is_harmless(tmp_path):
    (tmp_path / "file").touch()
    for cache in (Cache(tmp_path / "file" / "cache"), Cache(None)):
        cache.write(A, b"data")
        assert cache.read(A) is None and cache.folder(A) is None


def test_the_environment_moves_it_or_turns_it_off(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path))
    assert Cache.default().root == tmp_path
    monkeypatch.setenv("FUSEWRIGHT_CACHE", "off")
    assert Cache.default().root is None


def churn(root):
    cache = Cache(root, max_entries=2)
    for key in (A, B, C) * 40:
        cache.write(key, key.encode() * 500)
        assert all(cache.read(other) in (None, other.encode() * 500) for other in (A, B, C))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_processes_that_write_and_evict_at_once_read_whole_entries(tmp_path):
    fork = multiprocessing.get_context("fork")
    workers = [fork.Process(target=churn, args=(tmp_path,)) for _ in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0, 0, 0]


def test_a_digest_is_remembered_only_while_its_file_is_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_module, "LARGE_FILE", 1)
    cache, path = Cache(tmp_path / "cache"), tmp_path / "model"
    path.write_bytes(bytes(1 << 20))
    first = content_key(path)
    assert cache.digest(path) == first and not cache.root.exists(), "it may still be written"
    monkeypatch.setattr(cache_module, "SETTLED_NS", -(10**9))
    cache.digest(path)
    with monkeypatch.context() as patch:
        patch.delattr(cache_module.hashlib, "file_digest")
        assert cache.digest(path) == first

    path.write_bytes(bytes(1000) + b"!" + bytes((1 << 20) - 1001))
    os.utime(path, (1, 1))
    assert cache.digest(path) == content_key(path) != first
    unchanging = cache_module.stamp(path)
    monkeypatch.setattr(cache_module, "stamp", lambda path: unchanging)
    path.write_bytes(b"!" * (1 << 20))
    assert cache.digest(path) == content_key(path)
