"""The error bounds that docs/architecture.md states for the vector functions."""

import numpy as np
import pytest

import fusewright as fw
from fusewright.backends.cpu.support import is_native
from tests.kernels.support import BACKENDS

RELATIVE_ERRORS = {
    "Exp": (-86, 88.7, 2e-7),
    "Log": (1e-37, 3e38, 3e-7),
    "Erf": (-6, 6, 5e-7),
    "Tanh": (-12, 12, 5e-7),
    "Sigmoid": (-86, 90, 3e-7),
    "Sin": (-3e38, 3e38, 1e-7),
    "Cos": (-3e38, 3e38, 1e-7),
    "Tan": (-3e38, 3e38, 2e-7),
    "Atan": (-3e38, 3e38, 1e-7),
    "Asin": (-1, 1, 1e-7),
    "Acos": (-1, 1, 1e-7),
    "Sinh": (-89.4, 89.4, 1e-7),
    "Cosh": (-89.4, 89.4, 1e-7),
    "Asinh": (-3e38, 3e38, 1e-7),
    "Acosh": (1, 3e38, 1e-7),
    "Atanh": (-1, 1, 1e-7),
}
SPECIAL = [0, 1, 1 + 2**-23, 2, 90, 700, 720, 1e30, 3.4e38, 2e-38, np.inf, np.nan]


@pytest.mark.parametrize("target", ["avx2", "sse4"])
@pytest.mark.parametrize("op", RELATIVE_ERRORS)
def test_relative_error(op, target):
    low, high, bound = RELATIVE_ERRORS[op]
    magnitudes = np.geomspace(1e-30, high, 40_000)
    even = np.linspace(max(low, -100), min(high, 100), 100_000)
    near_one = 1 + np.arange(-2000, 2000) * 2.0**-24
    x = np.concatenate([even, magnitudes, -magnitudes, near_one, -near_one]).astype(np.float32)
    x = x[(x >= low) & (x <= high)]
    results = []
    for dtype, backend in (("float32", BACKENDS[target]), ("float64", "reference")):
        b = fw.extend.Builder()
        engine = fw.compile(b.finish(b.op(op, b.input("x", dtype, ["n"]))), backend=backend)
        results.append(engine.run({"x": x.astype(dtype)})["y"])
    np.testing.assert_allclose(*results, rtol=bound, atol=0)


@pytest.mark.parametrize("target", ["avx512", "sse4"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_special_values(dtype, target):
    b = fw.extend.Builder()
    x, ops = b.input("x", dtype, ["n"]), list(RELATIVE_ERRORS)[5:]
    graph = b.finish({op: b.op(op, x) for op in ops})
    with np.errstate(over="ignore"):
        feed = {"x": np.concatenate([SPECIAL, np.negative(np.float64(SPECIAL))]).astype(dtype)}
    engine = fw.compile(graph, backend=BACKENDS[target])
    assert all(map(is_native, engine.graph.nodes))
    got, expected = engine.run(feed), fw.compile(graph, backend="reference").run(feed)
    for op in ops:
        np.testing.assert_allclose(got[op], expected[op], 2 * np.finfo(dtype).eps, err_msg=op)
        zero = expected[op] == 0
        assert (np.signbit(got[op]) == np.signbit(expected[op]))[zero].all(), op


@pytest.mark.parametrize("target", ["avx512", "sse4"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sigmoid_and_softmax_around_the_ends_of_the_exponent(dtype, target):
    b, info = fw.extend.Builder(), np.finfo(dtype)
    x = b.input("x", dtype, ["n", 1])
    graph = b.finish([b.Sigmoid(x), b.Softmax(b.Concat(x, b.Sub(x, x), axis=1))])
    sizes = np.concatenate([SPECIAL, np.log(2) * (info.maxexp + np.linspace(-6, 3, 900))])
    feed = {"x": np.concatenate([sizes, -sizes]).astype(dtype)[:, None]}
    got = fw.compile(graph, backend=BACKENDS[target]).run(feed)
    for name, expected in fw.compile(graph, backend="reference").run(feed).items():
        np.testing.assert_allclose(got[name], expected, 4 * info.eps, info.tiny)


def test_powers_that_float32_can_hold_are_exact():
    b = fw.extend.Builder()
    graph = b.finish(b.Pow(b.input("x", "float32", [9, 1]), b.input("e", "float32", [8])))
    x, e = np.arange(-4, 5, dtype=np.float32)[:, None], np.arange(8, dtype=np.float32)
    np.testing.assert_array_equal(
        fw.compile(graph).run({"x": x, "e": e})["y"], x.astype(int) ** e.astype(int)
    )
