"""Softmax, the normalizations and reductions against the reference."""

import numpy as np
import pytest
from hypothesis import strategies as st

from fusewright import scan
from tests.kernels.support import BACKENDS, both, runs, scan_kernels, widths

REDUCTIONS = ["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ArgMax", "ArgMin"]


@st.composite
def row_ops(draw):
    b, length = scan.ProgramBuilder(), draw(widths | st.just("c"))
    op = draw(st.sampled_from(["Softmax", "LogSoftmax", "LayerNormalization", "RMSNormalization"]))
    if draw(st.booleans()):
        x = b.data(["n", 3, length], -5, 5)
    else:
        x = b.Add(b.Transpose(b.data([length, 3, "n"]), perm=(2, 1, 0)), b.data(["n", 1, length]))
    if "Softmax" in op:
        y = b.op(op, x)
    else:
        y = b.op(op, x, *(b.data([length]) for _ in range(1 + ("Layer" in op))), epsilon=1e-3)
    y = b.Mul(y, b.data([3, 1])) if draw(st.booleans()) else y
    return b.program([y, x][: draw(st.integers(1, 2))], runs(n=[2, 0, 1, 50], c=[9000, 4, 0, 37]))


def test_row_ops():
    scan_kernels(row_ops(), uses="LayerNormalization", examples=32)


@st.composite
def reductions(draw):
    b, op = scan.ProgramBuilder(), draw(st.sampled_from(REDUCTIONS))
    shape = draw(st.lists(st.sampled_from([3, 1, 17, 40, "n"]), min_size=1, max_size=3))
    dtype = draw(st.sampled_from(["float32", "float32", "float64", "int32", "int64", "uint8"]))
    x = b.data(shape, *((0.9, 1.1) if op == "ReduceProd" else (-9, 9)), dtype)
    axes = sorted(draw(st.sets(st.integers(0, len(shape) - 1), min_size=1)))
    if op.startswith("Arg"):
        y = b.op(op, x, axis=axes[0], select_last_index=draw(st.integers(0, 1)))
    else:
        y = b.op(op, b.Abs(x) if draw(st.booleans()) else x, axes=axes)
    return b.program(b.Add(y, 1), runs(n=[5, 1, 21] + [0] * op.startswith("Reduce")))


def test_reductions():
    scan_kernels(reductions(), examples=48)


@pytest.mark.parametrize("target", BACKENDS)
def test_long_rows_with_a_large_mean_stay_accurate(target):
    b, length = scan.ProgramBuilder(), 1_000_003
    x = b.data([2, length], 30_000, 30_001)
    program = b.program(
        b.LayerNormalization(x, b.weights([length]), b.weights([length]), epsilon=0)
    )
    got, expected = both(program.graph, *program.feeds, backend=BACKENDS[target])
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5)


def test_softmax_of_rows_that_are_not_finite():
    b, inf = scan.ProgramBuilder(), np.inf
    rows = np.array(
        [[-inf] * 3, [0, -inf, 1], [inf, 0, 0], [np.nan, 1, 2], [-3e38] * 3], np.float32
    )
    got, expected = both(b.finish(b.Softmax(b.data([5, 3]))), {"x0": rows})
    np.testing.assert_allclose(got, expected, rtol=1e-6, atol=0)
