"""Constant scales and shifts, one for each channel, move into the weights before them."""

import math

from hypothesis import strategies as st

from fusewright import scan
from tests.passes.strategies import SIZES, convolved, image, rewrites_of, rewritten, shapes


def product(draw, b):
    """A result, the axis of its channels, and the ops that can be folded into it."""
    if draw(st.booleans()):
        op = draw(st.sampled_from(["Conv", "ConvTranspose"]))
        return convolved(draw, b, image(draw, b), op), 1, ["Mul", "Div", "Add", "Sub"]
    x = b.data(draw(shapes(2, 4)))
    y = b.MatMul(x, b.weights([x.shape[-1], draw(st.integers(1, 9))]))
    y = b.Add(y, b.weights(y.shape[-1:])) if draw(st.booleans()) else y
    return y, y.rank - 1, ["Mul", "Div"]


def per_channel(y, axis):
    return [y.shape[axis], *[1] * (y.rank - 1 - axis)]


@st.composite
def scaled(draw):
    b = scan.ProgramBuilder()
    y, axis, names = product(draw, b)
    ops = b.finish(y).op_types()
    for name in draw(st.lists(st.sampled_from(names), min_size=1, max_size=3)):
        c = b.weights(draw(st.sampled_from([per_channel(y, axis), [], [1] * y.rank])), 0.5, 2)
        y = b.op(name, c, y) if name in ("Mul", "Add") and draw(st.booleans()) else b.op(name, y, c)
    return b.program(y, SIZES, ops=ops)


@st.composite
def near_misses(draw):
    b = scan.ProgramBuilder()
    y, axis, names = product(draw, b)
    name, shape = draw(st.sampled_from(names)), per_channel(y, axis)
    match draw(st.sampled_from(["order", "output", "rank", "run time", "infinite", "other axis"])):
        case "order":
            return b.program(b.Sub(b.weights(shape), y), SIZES)
        case "output":
            return b.program([b.op(name, y, b.weights(shape, 0.5, 2)), y], SIZES)
        case "rank":
            c = b.weights([1] * (y.rank + 1), 0.5, 2)
        case "run time":
            c = b.data(shape, 0.5, 2)
        case "infinite":
            c = math.inf
        case _:
            c = b.weights([2, *[1] * (y.rank - (y.shape[0] == 2))], 0.5, 2)
    return b.program(b.op(name, y, c), SIZES)


def test_constants_move_into_the_weights():
    scan.run(
        scaled(), rewritten("fold_scales"), under_test=rewrites_of("fold_scales"), examples=100
    )


def test_near_misses_stay_as_they_are():
    scan.run(near_misses(), rewritten("fold_scales"), examples=100)
