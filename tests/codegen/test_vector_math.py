"""The error bounds that docs/architecture.md states for the vector functions."""

import numpy as np
import pytest

import fusewright as fw
from tests.kernels.support import BACKENDS

RELATIVE_ERRORS = {
    "Exp": (-86, 88.7, 2e-7),
    "Log": (1e-37, 3e38, 3e-7),
    "Erf": (-6, 6, 5e-7),
    "Tanh": (-12, 12, 5e-7),
    "Sigmoid": (-86, 90, 3e-7),
    "Sin": (-3e38, 3e38, 1e-7),
    "Cos": (-3e38, 3e38, 1e-7),
}


@pytest.mark.parametrize("target", ["avx2", "sse4"])
@pytest.mark.parametrize("op", RELATIVE_ERRORS)
def test_relative_error(op, target):
    low, high, bound = RELATIVE_ERRORS[op]
    magnitudes = np.geomspace(1e-30, high, 40_000)
    even = np.linspace(max(low, -100), min(high, 100), 100_000)
    x = np.concatenate([even, magnitudes, -magnitudes]).astype(np.float32)
    x = x[(x >= low) & (x <= high)]
    results = []
    for dtype, backend in (("float32", BACKENDS[target]), ("float64", "reference")):
        b = fw.extend.Builder()
        engine = fw.compile(b.finish(b.op(op, b.input("x", dtype, ["n"]))), backend=backend)
        results.append(engine.run({"x": x.astype(dtype)})["y"])
    np.testing.assert_allclose(*results, rtol=bound, atol=0)


def test_powers_that_float32_can_hold_are_exact():
    b = fw.extend.Builder()
    graph = b.finish(b.Pow(b.input("x", "float32", [9, 1]), b.input("e", "float32", [8])))
    x, e = np.arange(-4, 5, dtype=np.float32)[:, None], np.arange(8, dtype=np.float32)
    np.testing.assert_array_equal(
        fw.compile(graph).run({"x": x, "e": e})["y"], x.astype(int) ** e.astype(int)
    )
