"""Spelled-out hard-swish becomes one op, and what only looks like it does not."""

import numpy as np
from hypothesis import strategies as st

from fusewright import scan
from tests.passes.strategies import SIZES, bracketed, rewrites_of, rewritten, shapes

FLAWS = ["slope", "offset", "other operand", "inner output", "integers"]


@st.composite
def swishes(draw, flaw=None):
    b, shape = scan.ProgramBuilder(), draw(shapes())
    x = b.data(shape, -5, 5, np.int32 if flaw == "integers" else np.float32)
    inner = b.data(shape, -5, 5) if flaw == "other operand" else x
    width, offset = 5 if flaw == "slope" else 6, 2 if flaw == "offset" else 3
    forms = ["divide last", "divide first"] + ["gate", "multiply"] * (flaw != "integers")
    gate = b.Clip(bracketed(draw, b.Add, inner, offset), 0, 6)
    match draw(st.sampled_from(forms)):
        case "divide last":
            y = b.Div(bracketed(draw, b.Mul, gate, x), width)
        case "divide first":
            y = bracketed(draw, b.Mul, b.Div(gate, width), x)
        case "multiply":
            y = bracketed(draw, b.Mul, gate, x, 1 / width)
        case _:
            gate = b.HardSigmoid(inner, alpha=1 / width, beta=offset / 6)
            y = bracketed(draw, b.Mul, gate, x)
    outputs = [y, gate] if flaw == "inner output" else y
    return b.program(outputs, SIZES, ops=None if flaw else ["HardSwish"])


def test_every_spelling_becomes_one_op():
    scan.run(swishes(), rewritten("hard_swish"), under_test=rewrites_of("hard_swish"))


def test_near_misses_stay_as_they_are():
    scan.run(st.sampled_from(FLAWS).flatmap(swishes), rewritten("hard_swish"), examples=100)
