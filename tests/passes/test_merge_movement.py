"""Chains of reshapes and transposes collapse, and a transpose that moves no data is a reshape."""

from itertools import permutations, product

import numpy as np
import pytest
from hypothesis import strategies as st

import fusewright as fw
from fusewright import scan
from tests.passes.strategies import SIZES, rewrites_of, rewritten


@st.composite
def chains(draw):
    """Only one axis is longer than 1, so nothing that follows moves any data."""
    b, long = scan.ProgramBuilder(), draw(st.sampled_from([5, "n"]))
    x = y = b.data(draw(st.permutations([long, 1, 1])))
    for _ in range(draw(st.integers(1, 4))):
        if draw(st.booleans()):
            y = b.Transpose(y, perm=draw(st.permutations(range(y.rank))))
        else:
            y = b.Reshape(y, shape=draw(st.permutations([y.size, *[1] * draw(st.integers(0, 3))])))
    return b.program(y, SIZES, ops=["Reshape"] * (y.shape != x.shape))


@st.composite
def transposes(draw):
    """A dynamic axis is no axis of length 1, though it may be so in a run."""
    b = scan.ProgramBuilder()
    x = y = b.data(draw(st.permutations([3, 3, "n"])))
    order = [0, 1, 2]
    for perm in draw(st.lists(st.permutations(range(3)), min_size=1, max_size=3)):
        y, order = b.Transpose(y, perm=perm), [order[axis] for axis in perm]
    return b.program(b.Neg(y), SIZES, ops=["Transpose"] * (order != [*range(x.rank)]) + ["Neg"])


@st.composite
def tokens(draw):
    """An image's pixels become a sequence or come from one, by way of channels first."""
    b, height = scan.ProgramBuilder(), draw(st.sampled_from([3, "n"]))
    x = b.data([2, height, 3, 3])
    if draw(st.booleans()):
        rows = b.Reshape(b.Transpose(x, perm=[0, 3, 1, 2]), shape=[2, 3, x.shape[1] * 3])
        return b.program(b.Transpose(rows, perm=[0, 2, 1]), SIZES, ops=["Reshape"])
    rows = b.Transpose(b.Reshape(x, shape=[2, x.shape[1] * 3, 3]), perm=[0, 2, 1])
    y = b.Transpose(b.Reshape(rows, shape=[2, 3, x.shape[1], 3]), perm=[0, 2, 3, 1])
    return b.program(b.Neg(y), SIZES, ops=["Neg"])


def test_movement_collapses():
    name, programs = "merge_movement", chains() | transposes() | tokens()
    scan.run(programs, rewritten(name), under_test=rewrites_of(name), examples=100)


@pytest.mark.parametrize("middle", [(2, 2, 4), (4, 2, 2), (2, 4, 2), (4, 1, 4), (8, 2)])
def test_transposes_around_a_reshape_go_only_if_together_they_move_nothing(middle):
    """Equal sides hide a wrong order from the shapes."""
    data = np.arange(16, dtype=np.float32).reshape(2, 2, 2, 2)
    for first, second in product(permutations(range(4)), permutations(range(len(middle)))):
        b = fw.extend.Builder()
        y = b.Reshape(b.Transpose(b.input("x", "float32", data.shape), perm=first), shape=middle)
        graph = b.finish(b.Transpose(y, perm=second))
        engine = fw.compile(graph, backend="reference", passes=["merge_movement"])
        expected = data.transpose(first).reshape(middle).transpose(second)
        np.testing.assert_array_equal(engine.run({"x": data})["y"], expected)
        moves = (expected.ravel() != data.ravel()).any()
        assert any(node.op.name == "Transpose" for node in engine.graph.nodes) == moves
