"""Spelled-out GELU becomes one op, and what only looks like it does not."""

import math

from hypothesis import strategies as st

from fusewright import scan
from tests.passes.strategies import SIZES, bracketed, rewrites_of, rewritten, shapes

FLAWS = ["constant", "other operand", "inner output"]


@st.composite
def gelus(draw, flaw=None):
    b, shape = scan.ProgramBuilder(), draw(shapes())
    x = b.data(shape, -4, 4)
    inner = b.data(shape, -4, 4) if flaw == "other operand" else x
    off = 1.01 if flaw == "constant" else 1
    slope = math.sqrt(2 / math.pi) * off
    match draw(st.sampled_from(["div", "mul", "cube", "factored"])):
        case "div":
            curve = b.Erf(b.Div(inner, math.sqrt(2) * off))
        case "mul":
            curve = b.Erf(bracketed(draw, b.Mul, inner, math.sqrt(0.5) * off))
        case "cube":
            cubic = b.Add(x, bracketed(draw, b.Mul, 0.044715, x, x, inner))
            curve = b.Tanh(b.Mul(cubic, slope))
        case _:
            bend = b.Add(bracketed(draw, b.Mul, 0.044715, x, inner), 1)
            curve = b.Tanh(bracketed(draw, b.Mul, slope, x, bend))
    y = bracketed(draw, b.Mul, 0.5, x, bracketed(draw, b.Add, 1, curve))
    outputs = [y, curve] if flaw == "inner output" else y
    return b.program(outputs, SIZES, ops=None if flaw else ["Gelu"])


def test_every_spelling_becomes_one_op():
    scan.run(gelus(), rewritten("gelu"), under_test=rewrites_of("gelu"))


def test_near_misses_stay_as_they_are():
    scan.run(st.sampled_from(FLAWS).flatmap(gelus), rewritten("gelu"))
