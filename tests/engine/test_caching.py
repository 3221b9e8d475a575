"""The compile cache."""

import multiprocessing
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import fusewright as fw
from fusewright import release
from fusewright.backends.cpu import CpuBackend
from fusewright.compat.paddle import Config, create_predictor
from fusewright.engine import caching, sources
from fusewright.engine.models import to_onnx
from fusewright.engine.options import Options
from fusewright.ir.op import OPS
from fusewright.runtime.cache import Cache
from tests.engine.stored_models import (
    KINDS,
    WEIGHTS,
    another_release,
    check_layer,
    counting_new_code,
    layer,
    no_new_code,
)
from tests.formats.paddle.handmade import DENSE_PARAMS, dense


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def is_cached(model, **options):
    with counting_new_code() as made:
        fw.compile(model, **options)
    return not made.called


def keep_open_from(monkeypatch, size):
    for module in (caching, sources):
        monkeypatch.setattr(module, "KEPT_OPEN_FROM", size)


STARTING = """
import sys, fusewright as fw
fw.compile(sys.argv[1])
heavy = [n for n in sys.modules if n.startswith(("ml_dtypes", "llvmlite")) or ".cpu.kernels" in n]
assert not heavy, heavy
"""


def test_a_start_from_the_cache_imports_no_compiler(tmp_path):
    fw.save(layer(), tmp_path / "a.onnx")
    fw.compile(tmp_path / "a.onnx")
    subprocess.check_call([sys.executable, "-c", STARTING, tmp_path / "a.onnx"])


def test_a_file_is_found_by_its_content_without_being_parsed(tmp_path, monkeypatch):
    fw.save(layer(), tmp_path / "a.onnx")
    first = fw.compile(tmp_path / "a.onnx")
    assert is_cached(fw.load(tmp_path / "a.onnx"))
    shutil.copy(tmp_path / "a.onnx", tmp_path / "b.onnx")
    with monkeypatch.context() as patch, no_new_code():
        patch.delattr(caching, "load")
        second = fw.compile(tmp_path / "b.onnx", threads=1)
    assert str(second.graph) == str(first.graph)
    second.save(tmp_path / "m.fwe")
    check_layer(fw.load_engine(tmp_path / "m.fwe"))
    status = (tmp_path / "a.onnx").stat()
    fw.save(layer(-WEIGHTS), tmp_path / "a.onnx")
    os.utime(tmp_path / "a.onnx", ns=(status.st_atime_ns, status.st_mtime_ns))
    check_layer(fw.compile(tmp_path / "a.onnx"), -WEIGHTS)


def test_external_weights_are_part_of_the_key(tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(to_onnx(layer()), path, save_as_external_data=True, location="w", size_threshold=0)
    assert [is_cached(path), is_cached(path)] == [False, True]
    (tmp_path / "w").write_bytes((-WEIGHTS).tobytes())
    check_layer(fw.compile(path), -WEIGHTS)


def test_options_and_the_target_are_part_of_the_key(tmp_path, monkeypatch):
    fw.save(layer(), path := tmp_path / "m.onnx")
    ranges = [fw.Range(min=(1, 16), opt=(rows, 16), max=(9, 16)) for rows in (2, 3)]
    variants = [{}, {"precision": "fp16"}, {"skip": ["gelu"]}, {"passes": []}]
    variants += [{"shapes": {"x": shape}} for shape in (np.array([3, 16]), *ranges)]
    assert not any(is_cached(path, **options) for options in variants)
    assert all(is_cached(path, **options) for options in variants)
    monkeypatch.setenv(
        "FUSEWRIGHT_TARGET", "avx2" if CpuBackend().target.name == "sse4" else "sse4"
    )
    assert not is_cached(path)


def test_symbols_that_reading_makes_up_are_no_part_of_the_key():
    model, _, feeds = KINDS["control_flow"]()
    expected = fw.compile(model).run(feeds[0])
    with no_new_code():
        np.testing.assert_equal(fw.compile(model).run(feeds[0]), expected)


FINGERPRINTS = """
import pathlib, sys
sys.path.insert(0, sys.argv[1])
import release
if sys.argv[2:]:
    import time; time.sleep(0.05)
    pathlib.Path(sys.argv[1], "kernel.py").write_text(sys.argv[2])
print(release.fingerprint(), release.is_as_imported())
"""


def test_a_changed_source_tree_is_another_compiler(tmp_path):
    shutil.copy(release.__file__, tmp_path)

    def seen(*edit):
        command = [sys.executable, "-S", "-c", FINGERPRINTS, tmp_path, *edit]
        return subprocess.check_output(command, text=True).split()

    (tmp_path / "kernel.py").write_text("old")
    old, again, during, new = seen(), seen(), seen("new"), seen()
    assert old == again and len({old[0], during[0], new[0]}) == 3
    assert [old[1], during[1], new[1]] == ["True", "False", "True"]


def test_another_compiler_shares_no_entry(monkeypatch):
    fw.compile(layer())
    monkeypatch.setattr(caching, "_compiler", lambda: "another")
    assert not is_cached(layer())


def test_users_code_always_runs(folder):
    class Mine(CpuBackend):
        pass

    op = fw.extend.elementwise("Thrice", lambda m, x: x + x + x)
    try:
        b = fw.extend.Builder()
        fw.compile(b.finish(b.op(op, b.input("x", "float32", [2]))))
    finally:
        del OPS["Thrice"]
    fw.compile(layer(), backend=Mine())
    fw.compile(layer(), passes=[fw.extend.Pass("simplify", lambda graph, context: graph)])
    assert not folder.exists()


def test_verify_tests_the_compiler_and_not_the_cache():
    fw.compile(layer())
    with counting_new_code() as made:
        assert fw.verify(layer()).ok
    assert made.called


@pytest.mark.parametrize("kept_open_from", [1, 1 << 30])
@pytest.mark.parametrize(
    "damage", [lambda x: b"", lambda x: x[:-9], lambda x: x[:80] + bytes([x[80] ^ 1]) + x[81:]]
)
def test_damage_harms_neither_new_engines_nor_old(folder, monkeypatch, kept_open_from, damage):
    keep_open_from(monkeypatch, kept_open_from)
    fw.save(layer(), path := folder.parent / "m.onnx")
    engines = [fw.compile(path), fw.compile(path)]
    for file in folder.iterdir():
        file.write_bytes(damage(file.read_bytes()))
    for engine in (*engines, fw.compile(path)):
        check_layer(engine)
    assert is_cached(path)


def in_a_branch(graph):
    b = fw.extend.Builder()
    x = b.input("x", "float32", graph.inputs[0].shape)
    other = fw.extend.Builder()
    other = other.finish(other.Neg(other.input("x", "float32", x.shape)))
    return b.finish(b.If(b.input("which", "bool", []), x, then_branch=graph, else_branch=other))


@pytest.mark.parametrize("wrap", [lambda graph: graph, in_a_branch])
@pytest.mark.parametrize(("precision", "share"), [("fp32", 1), ("fp16", 0.5)])
def test_an_entry_holds_the_weights_once(folder, wrap, precision, share):
    weights = np.random.default_rng(0).random((768, 768), np.float32)
    b = fw.extend.Builder()
    graph = wrap(b.finish(b.MatMul(b.input("x", "float32", [2, 768]), weights)))
    engines = [fw.compile(graph, precision=precision) for _ in range(2)]
    (entry,) = folder.iterdir()
    assert 1 <= entry.stat().st_size / (share * weights.nbytes) < 1.1
    for engine in engines:
        graphs = [engine.graph, *(body for node in engine.graph.nodes for body in node.bodies)]
        assert all(v.data.dtype == v.dtype for each in graphs for v in each.constants)


@pytest.mark.parametrize("kept_open_from", [1, 1 << 30])
@pytest.mark.parametrize("fate", ["kept", "removed", "overwritten", "emptied", "never a file"])
def test_an_engine_can_be_saved_whatever_became_of_its_model(
    tmp_path, monkeypatch, kept_open_from, fate
):
    keep_open_from(monkeypatch, kept_open_from)
    fw.save(layer(), path := tmp_path / "m.onnx")
    engines = [fw.compile(layer() if fate == "never a file" else path) for _ in range(2)]
    if fate == "removed":
        path.unlink()
    elif fate != "kept":
        path.write_bytes(b"" if fate == "emptied" else to_onnx(layer(-WEIGHTS)).SerializeToString())
    for engine in engines:
        engine.save(saved := tmp_path / "m.fwe")
        with another_release():
            check_layer(fw.load_engine(saved))
        if fate not in ("overwritten", "emptied"):
            assert fw.load(saved).op_types() == ["MatMul", "Relu"]


def test_an_entry_under_another_key_is_not_used(folder):
    fw.compile(layer())
    (first,) = folder.iterdir()
    fw.compile(layer(-WEIGHTS))
    (second,) = set(folder.iterdir()) - {first}
    first.replace(second)
    check_layer(fw.compile(layer(-WEIGHTS)), -WEIGHTS)


def test_a_cache_that_is_full_or_cannot_be_written(folder, monkeypatch):
    def full(file, *contents):
        file.write(b"a part")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(caching.container, "write", full)
        check_layer(fw.compile(layer()))
    assert not list(folder.iterdir())
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(Path(__file__, "cache")))
    check_layer(fw.compile(layer()))


def test_engines_count_towards_the_bound(folder):
    fw.compile(layer())
    (entry,) = folder.iterdir()
    cache = Cache(folder, max_bytes=entry.stat().st_size * 3 // 2)
    caching.compile_cached(layer(-WEIGHTS), Options.of(), cache)
    assert len(list(folder.iterdir())) == 1


def compile_both():
    for weights in (WEIGHTS, -WEIGHTS) * 2:
        check_layer(fw.compile(layer(weights)), weights)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_processes_fill_it_at_once(folder):
    workers = [multiprocessing.get_context("fork").Process(target=compile_both) for _ in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [worker.exitcode for worker in workers] == [0, 0, 0]
    assert len(list(folder.iterdir())) == 2 and is_cached(layer())


def test_paddles_cache_directory_is_used(tmp_path, folder):
    config = Config()
    config.set_model_buffer(dense(), len(dense()), DENSE_PARAMS, len(DENSE_PARAMS))
    config.set_optim_cache_dir(tmp_path / "paddle")
    create_predictor(config)
    with no_new_code():
        create_predictor(config)
    assert list((tmp_path / "paddle").iterdir()) and not folder.exists()
