"""CumSum, CumProd and NonZero against the reference."""

import numpy as np
import pytest
from hypothesis import strategies as st

import fusewright as fw
from fusewright import scan
from tests.kernels.guard_pages import GuardedBackend
from tests.kernels.support import BACKENDS, both, kernel_ops, runs, scan_kernels, widths

DTYPES = ["float32", "float32", "float64", "float16", "int32", "int64", "uint8", "uint64"]


@st.composite
def totals(draw):
    b, op = scan.ProgramBuilder(), draw(st.sampled_from(["CumSum", "CumProd"]))
    shape = draw(st.permutations(["n", draw(widths), *[3] * draw(st.integers(0, 1))]))
    dtype = draw(st.sampled_from(DTYPES))
    near_one = op == "CumProd" and "float" in dtype
    x = b.data(shape, *((0.99, 1.01) if near_one else (-9, 9)), dtype)
    if draw(st.booleans()):
        x = b.Transpose(b.Abs(x), perm=draw(st.permutations(range(x.rank))))
    y = b.op(op, x, axis=draw(st.integers(0, x.rank - 1)))
    return b.program(y, runs(n=[5, 0, 1, 700]))


def test_totals():
    scan_kernels(totals(), uses="CumProd", shares=["CumSum"], examples=60)


def test_a_long_sum_is_rounded_once():
    b = scan.ProgramBuilder()
    program = b.program(b.CumSum(b.data([1_000_003], 0, 1), axis=0))
    np.testing.assert_array_equal(*both(program.graph, *program.feeds))


@pytest.mark.parametrize("target", BACKENDS)
@pytest.mark.parametrize(
    ("dtype", "shape"),
    [("float32", ["n", "m"]), ("bool", ["n"]), ("int64", [2, "m", "n"]), ("float16", ["n", 3])],
)
def test_non_zero(dtype, shape, target):
    b, rng = fw.extend.Builder(), np.random.default_rng(0)
    graph = b.finish(b.NonZero(b.input("x", dtype, shape)))
    engine = fw.compile(graph, backend=GuardedBackend(BACKENDS[target].target))
    assert "true_places" in kernel_ops(engine.graph)
    values = [np.nan, -np.inf, 0.25, -1] if "float" in dtype else [1, -1, 2**40]
    for n, m, share in [(5, 7, 0.5), (0, 3, 1), (4, 0, 1), (1, 1, 1), (17, 3, 1), (67, 2, 0)]:
        sizes = [{"n": n, "m": m}.get(axis, axis) for axis in shape]
        x = np.where(rng.random(sizes) < share, rng.choice(values, sizes), -0.0).astype(dtype)
        np.testing.assert_array_equal(engine.run({"x": x})["y"], np.nonzero(x), strict=True)
