"""Equal nodes are computed once. Nodes that differ in anything are not equal."""

import numpy as np
from hypothesis import strategies as st

from fusewright import scan
from tests.passes.strategies import SIZES, rewritten, shapes

NAME = "common_subexpressions"
DIFFERENCES = ["attribute", "constant", "constant's shape", "sign of zero", "order", "op", "input"]


@st.composite
def twins(draw, difference=None):
    b = scan.ProgramBuilder()
    x, c = b.data([*draw(shapes(0, 2)), 3, 3]), np.array([0.5, 0, 2], np.float32)
    first = b.Div(x, c) if difference == "sign of zero" else b.Sub(x, c)
    match difference:
        case "attribute":
            first, second = b.LeakyRelu(x, alpha=0.1), b.LeakyRelu(x, alpha=0.2)
        case "constant":
            second = b.Sub(x, c[::-1].copy())
        case "constant's shape":
            second = b.Sub(x, c.reshape(3, 1))
        case "sign of zero":
            second = b.Div(x, np.array([0.5, -0.0, 2], np.float32))
        case "order":
            second = b.Sub(c, x)
        case "op":
            second = b.Add(x, c)
        case "input":
            second = b.Sub(b.data(x.shape), c)
        case _:
            second = b.Sub(x, c.copy())
    depth = draw(st.integers(0, 2))
    for _ in range(depth):
        first, second = b.Tanh(first), b.Tanh(second)
    ops = None if difference else ["Sub", *["Tanh"] * depth]
    return b.program([first, second], SIZES, ops=ops)


def test_equal_chains_are_merged():
    scan.run(twins(), rewritten(NAME), under_test=NAME, examples=25)


def test_near_misses_stay_as_they_are():
    scan.run(st.sampled_from(DIFFERENCES).flatmap(twins), rewritten(NAME), examples=80)
