"""Chains of reshapes and transposes collapse, and a transpose that moves no data is a reshape."""

from hypothesis import strategies as st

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


def test_movement_collapses():
    name = "merge_movement"
    scan.run(chains() | transposes(), rewritten(name), under_test=rewrites_of(name), examples=100)
