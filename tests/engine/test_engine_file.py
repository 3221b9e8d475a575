"""Saving, loading and pickling engines."""

import contextlib
import mmap
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fusewright as fw
from fusewright.backends import find_backend
from fusewright.backends.cpu import CpuBackend, host, targets
from fusewright.backends.reference import ReferenceBackend
from fusewright.ir.op import OPS
from fusewright.ir.rebuild import rebuild
from tests.backends.test_peers import needs
from tests.engine.stored_models import (
    KINDS,
    WEIGHTS,
    another_release,
    check_layer,
    counting_new_code,
    layer,
    no_new_code,
    ramp,
)

VERSION_1 = Path(__file__).parent / "data" / "version1.fwe"
"""`layer()` for 2 to 8 rows, as the first release saved it. It must never be made again."""


@pytest.fixture(scope="module")
def engine():
    return fw.compile(layer())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "модель 1.fwe"


def interface(engine):
    outputs = [(info.name, info.dtype) for info in engine.outputs]
    return [value.type for value in engine.graph.inputs], outputs, engine.graph.metadata


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_model_comes_back_now_and_in_a_later_release(kind, path):
    model, options, feeds = KINDS[kind]()
    engine = fw.compile(model, **options)
    engine.save(path)
    with no_new_code():
        copies = [fw.load_engine(path), pickle.loads(pickle.dumps(engine))]

    def listing(each):
        """A made-up symbol is loaded under a new key, which can swap the operands of its `min`."""
        lines = f"{each.graph}\n{each.outputs}".splitlines()
        return [sorted(line) if "?" in line else line for line in lines]

    assert all(listing(copy) == listing(engine) for copy in copies)
    copies[0].save(path)
    with another_release():
        copies.append(fw.load_engine(path))
    assert copies[-1].graph.op_types() == engine.graph.op_types()
    for copy in copies:
        assert interface(copy) == interface(engine)
        for feed in feeds:
            np.testing.assert_equal(copy.run(feed), engine.run(feed))


def test_a_file_of_version_1_still_opens():
    engine = fw.load_engine(VERSION_1)
    check_layer(engine)
    with pytest.raises(fw.FusewrightError, match="2 to 8"):
        engine.run({"x": ramp(9, 16)})


STARTING = """
import sys, numpy as np, fusewright as fw
print(fw.load_engine(sys.argv[1], threads=2).run({"x": np.ones((1, 16), "f")})["y"].tolist())
compiler = "onnx", "hypothesis", "llvmlite", "fusewright.passes.rewrite"
heavy = [name for name in sys.modules if name.startswith(compiler) or ".cpu.kernels" in name]
assert not heavy, heavy
"""


def test_a_new_process_makes_no_code_and_imports_no_compiler(engine, path):
    engine.save(path)
    printed = subprocess.check_output([sys.executable, "-c", STARTING, path], text=True)
    assert printed.strip() == str([np.maximum(WEIGHTS.sum(0), 0).tolist()])


def test_weights_are_views_of_the_file(engine, path):
    engine.save(path)
    weights = fw.load_engine(path)._executable._stages[0].region.weights
    assert isinstance(weights.base.base.obj, mmap.mmap) and weights.ctypes.data % 64 == 0


def test_a_table_that_needs_no_packing_is_held_once():
    b = fw.extend.Builder()
    table = b.constant(data := ramp(1 << 12, 64), name="table")
    engine = fw.compile(b.finish(b.Gather(table, b.input("ids", "int64", ["n"]), axis=0)))
    (held,) = engine.graph.constants
    assert np.shares_memory(held.data, engine._executable._stages[0].region.weights)
    assert table.data is data and held.name == "table"
    np.testing.assert_array_equal(engine.run({"ids": np.array([7])})["y"], data[[7]])


def test_code_for_another_processor_is_never_loaded(path, monkeypatch):
    foreign = next(t for t in targets.TARGETS.values() if t.arch != targets.best_target().arch)
    with monkeypatch.context() as patch:
        patch.setattr(CpuBackend, "load_region", _Unloaded)
        engine = fw.compile(layer(), backend=CpuBackend(foreign))
    engine.save(path)
    for loaded in (fw.load_engine(path), fw.compile(path), pickle.loads(pickle.dumps(engine))):
        assert loaded._recipe.backend.target == targets.current_target()
        check_layer(loaded)


class _Unloaded:
    symbols = ()

    def __init__(self, code, threads):
        self.warm_up = lambda sizes: None


@pytest.mark.skipif(targets.best_target().name in ("sse4", "neon"), reason="it is the least")
def test_a_lesser_processor_rebuilds(engine, path, monkeypatch):
    engine.save(path)
    arch = host.architecture()
    *_, least = (target for target in targets.TARGETS.values() if target.arch == arch)
    monkeypatch.setattr(host, "features", lambda: frozenset(least.features))
    with counting_new_code() as made:
        loaded = fw.load_engine(path)
    assert made.called
    assert loaded._recipe.backend.target.features == least.features
    check_layer(loaded)


def test_threads_are_the_loaders_choice_and_travel_in_a_pickle(engine, path):
    engine.save(path)
    loaded = fw.load_engine(path, threads=3)
    for each in (loaded, pickle.loads(pickle.dumps(loaded))):
        assert each._executable._stages[0].region.threads == 3
    with pytest.raises(fw.FusewrightError, match="threads"):
        fw.load_engine(path, threads=0)


def test_errors_still_name_the_node_and_the_input(path):
    b = fw.extend.Builder()
    b.names = ("embed",)
    ids = b.Neg(b.input("ids", "int64", ["n"]))
    fw.compile(b.finish(b.Neg(b.Gather(b.constant(WEIGHTS), ids, axis=0)))).save(path)
    with pytest.raises(fw.FusewrightError, match=r"'ids'.*'embed'.*-16 to 15, got -99"):
        fw.load_engine(path).run({"ids": np.array([1, 99])})


def test_symbols_from_a_file_are_not_those_of_this_process(path):
    b = fw.extend.Builder()
    engine = fw.compile(b.finish(b.Neg(b.NonZero(b.input("x", "float32", [4])))))
    engine.save(path)
    shapes = [each.graph.outputs["y"].shape for each in (engine, fw.load_engine(path))]
    assert shapes[0] != shapes[1] and str(shapes[0]) == str(shapes[1])


def test_load_gives_the_model_and_compile_its_code_if_the_options_allow(path):
    shapes = {"x": fw.Range(min=(2, 16), opt=(3, 16), max=(8, 16))}
    fw.compile(layer(), shapes=shapes).save(path)
    for source in (path, path.read_bytes()):
        graph = fw.load(source)
        assert graph.op_types() == ["MatMul", "Relu"] and graph.inputs[0].shape[0].bounds == (2, 8)
    with no_new_code():
        check_layer(fw.compile(path, threads=1))
        check_layer(fw.compile(fw.load(path), shapes=shapes))
    assert fw.compile(path, shapes={"x": (3, 16)}).inputs[0].shape == (3, 16)
    assert "Relu" in fw.compile(path, passes=[]).graph.op_types()
    assert fw.verify(path).ok


def test_a_file_that_is_named_like_a_model_runs_none_of_its_code(engine, tmp_path):
    engine.save(path := tmp_path / "model.onnx")
    with counting_new_code() as made:
        check_layer(fw.compile(path))
    assert made.called
    with no_new_code():
        check_layer(fw.load_engine(path))


@pytest.mark.skipif(os.name != "posix", reason="Windows cannot replace a mapped file")
def test_saving_over_a_file_leaves_its_engines_alone(engine, path):
    engine.save(path)
    loaded = fw.load_engine(path)
    fw.compile(layer(-WEIGHTS)).save(path)
    check_layer(fw.load_engine(path), -WEIGHTS)
    path.write_bytes(b"")
    check_layer(loaded)
    loaded.save(path)
    check_layer(fw.load_engine(path))


def test_a_save_that_fails_leaves_the_old_file(engine, path, monkeypatch):
    path.write_bytes(b"old")

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(fw.FusewrightError, match="No space left"):
        engine.save(path)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == b"old"
    for wrong in (path.parent, path / "below a file", None):
        with pytest.raises(fw.FusewrightError):
            engine.save(wrong)


@pytest.mark.parametrize(
    "name", ["reference", *(pytest.param(n, marks=needs(n)) for n in ("onnxruntime", "openvino"))]
)
def test_other_back_ends_come_back_with_their_settings(name, path):
    backend = find_backend(name, **{} if name == "reference" else {"keep_out": {"Relu"}})
    engine = fw.compile(layer(), backend=backend)
    engine.save(path)
    for copy in (fw.load_engine(path), pickle.loads(pickle.dumps(engine))):
        assert copy.graph.op_types() == engine.graph.op_types() != fw.compile(path).graph.op_types()
        check_layer(copy)


def test_a_back_end_that_has_no_name_to_be_found_by_is_refused(path):
    class Mine(ReferenceBackend):
        pass

    engine = fw.compile(layer(), backend=Mine())
    for store in (lambda: engine.save(path), lambda: pickle.dumps(engine)):
        with pytest.raises(fw.FusewrightError, match=r"Mine.*entry point"):
            store()
    assert not path.exists()


def test_what_a_users_pass_did_survives_a_rebuild(path):
    def negate(b, node):
        y = b.op(node.op, *node.inputs, **node.attrs)
        return [b.Neg(y) if node.op.name == "MatMul" else y]

    step = fw.extend.Pass("negate", lambda graph, context: rebuild(graph, negate))
    fw.compile(layer(), passes=[step, "fuse_epilogues"]).save(path)
    for release in (contextlib.nullcontext(), another_release()):
        with release:
            check_layer(fw.load_engine(path), -WEIGHTS)


@pytest.mark.parametrize("expands", [True, False])
def test_a_users_op(expands, path):
    rules = {"expand": lambda b, x: b.Add(x, x)} if expands else {}
    op = fw.extend.elementwise("Twice", lambda m, x: x + x, **rules)
    try:
        b = fw.extend.Builder()
        engine = fw.compile(b.finish(b.op(op, b.input("x", "float32", [2]))))
        pickled, feed = pickle.dumps(engine), {"x": np.float32([1, 2])}
        assert pickle.loads(pickled).run(feed)["y"].tolist() == [2, 4]
        with (
            contextlib.nullcontext() if expands else pytest.raises(fw.FusewrightError, match="ONNX")
        ):
            engine.save(path)
    finally:
        del OPS["Twice"]
    if expands:
        assert fw.load_engine(path).run(feed)["y"].tolist() == [2, 4]
    else:
        with pytest.raises(fw.FusewrightError, match=r"'Twice'.*Define"):
            pickle.loads(pickled)
