"""Spelled-out GELU becomes one op, and what only looks like it does not."""

import math

from hypothesis import strategies as st

from fusewright import scan
from tests.passes.strategies import SIZES, bracketed, shapes

FLAWS = ["constant", "other operand", "inner output"]


@st.composite
def gelus(draw, flaws):
    b, flaw = scan.ProgramBuilder(), draw(flaws)
    shape = draw(shapes())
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
    return b.program([y, curve] if flaw == "inner output" else y, SIZES)


def test_every_spelling_becomes_one_op():
    config = scan.Config(passes=["gelu"], ops=["Gelu"])
    scan.run(gelus(st.none()), config, under_test=["gelu.erf_form", "gelu.tanh_form"], examples=30)


def test_near_misses_stay_as_they_are():
    scan.run(
        gelus(st.sampled_from(FLAWS)),
        lambda p: scan.Config(backend="reference", passes=["gelu"], ops=p.graph.op_types()),
    )
