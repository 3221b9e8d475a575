"""Linear layers that read one input and are split into heads become one product."""

from hypothesis import strategies as st

from fusewright import scan
from tests.passes.strategies import SIZES, bracketed, rewritten, shapes

NAME = "merge_projections"


@st.composite
def projections(draw, flaw=None):
    b = scan.ProgramBuilder()
    x = b.data(draw(shapes(2, 3)))
    biases = draw(st.lists(st.booleans(), min_size=2, max_size=2 if flaw else 4))
    outputs = []
    for number, biased in enumerate(biases):
        odd, depth = None if number else flaw, draw(st.integers(1, 5))
        w = (b.data if odd == "run-time weights" else b.weights)([x.shape[-1], 2 * depth])
        y = b.MatMul(b.data(x.shape) if odd == "other input" else x, w)
        outputs += [y] * (odd == "output")
        y = b.Add(y, y) if odd == "doubled" else y
        y = bracketed(draw, b.Add, y, b.weights([2 * depth])) if biased else y
        y = b.Relu(y) if odd == "activation" else y
        outputs.append(b.Reshape(y, shape=[*y.shape[:-1], 2, depth]))
    count = len(biases)
    ops = ["MatMul", *["Add"] * any(biases), *["Slice"] * count, *["Reshape"] * count]
    return b.program(outputs, SIZES, ops=None if flaw else ops)


def test_they_become_one_product():
    scan.run(projections(), rewritten(NAME), under_test=NAME)


def test_near_misses_stay_as_they_are():
    flaws = st.sampled_from(["run-time weights", "other input", "output", "activation", "doubled"])
    scan.run(flaws.flatmap(projections), rewritten(NAME))
