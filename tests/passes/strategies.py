"""Draws that the scans of several passes share."""

from hypothesis import strategies as st

SIZES = [{"n": 3}, {"n": 0}, {"n": 1}, {"n": 18}]
"""The runs of a program whose one dynamic axis is "n"."""

lengths = st.sampled_from([2, 1, 3, 5, 8, 17])


@st.composite
def shapes(draw, min_rank=0, max_rank=3):
    """Small odd shapes, of which the first axis may be dynamic."""
    shape = draw(st.lists(lengths, min_size=min_rank, max_size=max_rank))
    return ["n", *shape[1:]] if len(shape) > 1 and draw(st.booleans()) else shape


def bracketed(draw, combine, *operands):
    """`combine` over `operands`, of which one at most is a number, in any order and bracketing."""
    items = draw(st.permutations(operands))
    while len(items) > 1:
        at = draw(st.integers(0, len(items) - 2))
        items[at : at + 2] = [combine(*items[at : at + 2])]
    return items[0]
