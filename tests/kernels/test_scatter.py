"""ScatterND and ScatterElements against the reference."""

import numpy as np
import pytest
from hypothesis import strategies as st

import fusewright as fw
from fusewright import scan
from fusewright.backends.cpu.calling import Base
from fusewright.backends.cpu.layout import Place
from tests.kernels.support import BACKENDS, runs, scan_kernels, widths

REDUCTIONS = ["none", "add", "mul", "max", "min"]
SIZES = runs(n=[4, 3, 9, 3], k=[7, 0, 1, 2])
"""`n` is at least 3, which the indices rely on. So few places make them repeat."""


def _start(draw, b, shape):
    """The data: an input, or a result that the scatter may or may not overwrite."""
    reduction = draw(st.sampled_from(REDUCTIONS))
    narrow = ["uint8", "bool", "float16", "int16"] * (reduction == "none")
    dtype = draw(st.sampled_from(["float32", "float32", "float64", "int32", "int64", *narrow]))
    x, origin = b.data(shape, -3, 3, dtype), draw(st.sampled_from(["spare", "input", "kept"]))
    if origin != "input":
        x = b.Not(x) if dtype == "bool" else b.Add(x, x)
    return x, reduction, [x] * (origin == "kept")


def _indices(draw, b, shape, size):
    dtype = draw(st.sampled_from(["int64", "int32"]))
    return b.data(shape, -size, size - 1, dtype)


def _ending(draw, b, y, kept):
    twice = b.Not(y) if y.dtype == bool else b.Add(y, y)
    return b.program([draw(st.sampled_from([twice, y])), *kept], SIZES)


@st.composite
def slices(draw):
    b = scan.ProgramBuilder()
    outer = draw(st.lists(st.sampled_from([3, "n", 5]), max_size=2))
    shape = [*outer, draw(st.sampled_from([2100, "n"]) | widths)]
    x, reduction, kept = _start(draw, b, shape)
    depth = draw(st.integers(1, len(shape)))
    entries = draw(st.sampled_from([["k"], [], [2, "k"], [5]]))
    size = min(3 if n == "n" else n for n in shape[:depth])
    indices = _indices(draw, b, [*entries, depth], size)
    updates = b.data([*entries, *shape[depth:]], -2, 2, x.dtype)
    return _ending(draw, b, b.ScatterND(x, indices, updates, reduction=reduction), kept)


def test_slices():
    scan_kernels(slices(), uses="ScatterND", shares=["ScatterND"], examples=80)


@st.composite
def elements(draw):
    b = scan.ProgramBuilder()
    shape = draw(st.lists(st.sampled_from([3, "n", 1, 17]), min_size=1, max_size=3))
    x, reduction, kept = _start(draw, b, shape)
    axis = draw(st.integers(0, len(shape) - 1))
    part = [draw(st.sampled_from([n, 1])) for n in shape]
    part[axis] = draw(st.sampled_from(["k", 5]))
    indices = _indices(draw, b, part, 3 if shape[axis] == "n" else shape[axis])
    updates = b.data(part, -2, 2, x.dtype)
    y = b.ScatterElements(x, indices, updates, axis=axis, reduction=reduction)
    return _ending(draw, b, y, kept)


def test_elements():
    scan_kernels(elements(), uses="ScatterElements", examples=60)


def scattering(op, reduction="none", before=lambda b, x: x, after=lambda b, y: y):
    b = fw.extend.Builder()
    x, at = before(b, b.input("x", "float32", ["n", 1])), b.input("at", "int64", ["k", 1])
    axis = {"axis": 0} if op == "ScatterElements" else {}
    y = b.op(op, x, at, b.input("new", "float32", ["k", 1]), reduction=reduction, **axis)
    return b.finish(after(b, y))


def columns(x, at, new):
    given = {"x": np.float32(x), "at": np.int64(at), "new": np.float32(new)}
    return {name: array[:, None] for name, array in given.items()}


both_ops = pytest.mark.parametrize("op", ["ScatterND", "ScatterElements"])


@both_ops
@pytest.mark.parametrize(
    ("reduction", "expected"),
    [
        ("none", [np.nan, 2, 5]),
        ("add", [np.nan, 2, 15]),
        ("mul", [np.nan, 2, 105]),
        ("max", [np.nan, 2, 7]),
        ("min", [np.nan, 2, 3]),
    ],
)
def test_updates_take_turns_and_leave_the_callers_array_alone(op, reduction, expected):
    feed = columns([1, 2, 3], [2, 0, -1], [7, np.nan, 5])
    y = fw.compile(scattering(op, reduction)).run(feed)["y"]
    np.testing.assert_array_equal(y[:, 0], expected)
    np.testing.assert_array_equal(feed["x"][:, 0], [1, 2, 3])


@both_ops
@pytest.mark.parametrize("target", BACKENDS)
def test_an_index_out_of_range_is_named(op, target):
    engine = fw.compile(scattering(op), backend=BACKENDS[target])
    for bad in (3, -4, 2**32, 2**63 - 1, -(2**63)):
        with pytest.raises(fw.FusewrightError, match=rf"'at'.*got {bad}\b"):
            engine.run(columns([1, 2, 3], [0, bad], [7, 8]))
    with pytest.raises(fw.FusewrightError, match=r"'at'.*got 0"):
        engine.run(columns([], [0], [7]))
    assert engine.run(columns([1, 2], [-2], [7]))["y"].tolist() == [[7], [2]]


@both_ops
def test_a_result_that_nothing_else_reads_is_updated_where_it_lies(op):
    engine = fw.compile(scattering(op, before=lambda b, x: b.Neg(x), after=lambda b, y: b.Abs(y)))
    (stage,) = engine._executable._stages
    places = [x for x in stage.region.layout.launches[1].arguments if isinstance(x, Place)]
    first, second = (place for place in places if place.base == Base.ARENA)
    assert first == second
    assert engine.run(columns([1, -2], [0], [-7]))["y"].tolist() == [[7], [2]]
