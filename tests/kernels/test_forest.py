"""The kernel that walks decision trees, against the reference."""

import numpy as np
import pytest
from hypothesis import strategies as st

import fusewright as fw
from fusewright import scan
from fusewright.ops.forest import AGGREGATES, TREES_AT_ONCE
from tests.kernels.support import both, kernel_ops, scan_kernels

VALUES = [-np.inf, -2, -1, -0.0, 0, 0.5, 1, 2, np.inf, np.nan]
"""Features and limits alike, so that they are often equal."""


def tables(rng, features, targets, groups, dtype, leaves=9, branches=40):
    """Each branch leads to earlier rows, so that the trees share parts and differ in depth."""
    children, depths = [(leaf, leaf) for leaf in range(leaves)], [0] * leaves
    for row in range(leaves, leaves + branches):
        children.append(tuple(rng.integers(0, row, 2)))
        depths.append(1 + max(depths[child] for child in children[-1]))
    roots = rng.integers(0, len(depths), (groups, TREES_AT_ONCE))
    return [
        np.int32(rng.integers(0, 2 * features, len(depths))),
        rng.choice(VALUES, len(depths)).astype(dtype),
        np.int32(children),
        rng.uniform(-1, 1, (leaves, targets)).astype(dtype),
        np.int32(roots),
        np.int32(depths)[roots].max(1),
    ]


@st.composite
def forests(draw):
    b, rng = scan.ProgramBuilder(), np.random.default_rng(draw(st.integers(0, 99)))
    dtype = draw(st.sampled_from(["float32", "float64"]))
    features, targets = (draw(st.sampled_from(n)) for n in ([5, 1, 17, 2100], [3, 1, 16, 19]))
    parts = tables(rng, features, targets, draw(st.integers(1, 4)), dtype)
    x, aggregate = b.data(["n", features], dtype=dtype), draw(st.sampled_from(list(AGGREGATES)))
    graph = b.finish(b.forest(x, *map(b.constant, parts), aggregate=aggregate))
    feeds = [{"x0": rng.choice(VALUES, (n, features)).astype(dtype)} for n in (7, 0, 1, 150)]
    return scan.Program(graph, feeds)


def test_forests():
    scan_kernels(forests(), uses="forest", shares=["forest"], examples=40)


@pytest.mark.parametrize("aggregate", AGGREGATES)
def test_the_portable_form_agrees(aggregate):
    b, rng = fw.extend.Builder(), np.random.default_rng(0)
    parts = map(b.constant, tables(rng, 4, 3, 2, "float32"))
    graph = b.finish(b.forest(b.input("x", "float32", ["n", 4]), *parts, aggregate=aggregate))
    feed = {"x": np.float32(rng.choice(VALUES, (50, 4)))}
    spelled = fw.compile(scan.Program(graph, []).onnx)
    assert "forest" not in kernel_ops(spelled.graph)
    np.testing.assert_allclose(spelled.run(feed)["y"], both(graph, feed)[1], atol=1e-6)


@pytest.mark.parametrize("table", [0, 2, 4], ids=["columns", "children", "roots"])
def test_a_table_that_leads_outside_is_refused(table):
    b, parts = fw.extend.Builder(), tables(np.random.default_rng(0), 4, 3, 2, "float32")
    parts[table][...] = 1 << 30
    x = b.input("x", "float32", [2, 4])
    graph = b.finish(b.forest(x, *map(b.constant, parts), aggregate="ReduceSum"))
    with pytest.raises(fw.FusewrightError, match="out of range"):
        fw.compile(graph).run({"x": np.zeros((2, 4), np.float32)})
