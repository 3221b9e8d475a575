"""Spelled-out normalizations become one op, with the scale and the bias that follow them."""

from hypothesis import strategies as st

from fusewright import scan
from tests.passes.strategies import SIZES, bracketed, rewrites_of, rewritten, shapes


def over_root_mean_square(draw, b, x, axes, numerator=None):
    power = b.ReduceMean(b.Mul(x, x), axes=axes)
    spread = b.Sqrt(bracketed(draw, b.Add, power, draw(st.sampled_from([1e-5, 0.1]))))
    if draw(st.booleans()):
        return b.Div(numerator or x, spread)
    inverse = b.Reciprocal(spread) if draw(st.booleans()) else b.Div(1, spread)
    return bracketed(draw, b.Mul, numerator or x, inverse)


@st.composite
def norms(draw):
    b, centre = scan.ProgramBuilder(), draw(st.booleans())
    x = b.data([*draw(shapes()), draw(st.integers(3, 20))], -1, 3)
    axes = [x.rank - 1]
    y = over_root_mean_square(draw, b, b.Sub(x, b.ReduceMean(x, axes=axes)) if centre else x, axes)
    for combine in [b.Mul, b.Add, b.Mul][: draw(st.integers(0, 3 if centre else 1))]:
        shape = draw(st.sampled_from([x.shape[-1:], (), (1,) * (x.rank - 1) + x.shape[-1:]]))
        y = bracketed(draw, combine, y, b.weights(shape))
    return b.program(y, SIZES, ops=["LayerNormalization" if centre else "RMSNormalization"])


@st.composite
def other_axes(draw):
    """All axes have one length, so a wrong one would go unnoticed by the shapes."""
    b, rank = scan.ProgramBuilder(), draw(st.integers(2, 4))
    x, axis = b.data([draw(st.integers(3, 6))] * rank), draw(st.integers(0, rank - 2))
    centered = b.Sub(x, b.ReduceMean(x, axes=[axis]))
    y = over_root_mean_square(draw, b, centered, [axis])
    return b.program(y, ops=["Transpose", "LayerNormalization", "Transpose"])


@st.composite
def near_misses(draw):
    b, side = scan.ProgramBuilder(), draw(st.integers(3, 9))
    x = b.data([side, side], -1, 3)
    centered = b.Sub(x, b.ReduceMean(x, axes=[1]))
    whole = b.LayerNormalization(x, b.weights([side]), b.weights([side]), epsilon=1e-5)
    partly = ["ReduceMean", "Sub", "RMSNormalization"]
    match draw(st.integers(0, 6)):
        case 0:
            centered = b.Sub(x, b.ReduceMean(x, axes=[0]))
            return b.program(over_root_mean_square(draw, b, centered, [1]), ops=partly)
        case 1:
            return b.program([over_root_mean_square(draw, b, centered, [1]), centered], ops=partly)
        case 2:
            return b.program(over_root_mean_square(draw, b, x, [0, 1]))
        case 3:
            return b.program(over_root_mean_square(draw, b, centered, [1], numerator=x))
        case 4:
            return b.program([b.Mul(whole, b.weights([side])), whole])
        case 5:
            return b.program(b.Mul(whole, b.weights([1, 1, side])))
    return b.program(
        bracketed(draw, draw(st.sampled_from([b.Mul, b.Add])), whole, b.weights([side, 1]))
    )


def test_every_spelling_becomes_one_op():
    scan.run(norms(), rewritten("layer_norm"), under_test=rewrites_of("layer_norm"))


def test_another_axis_is_moved_last():
    scan.run(other_axes(), rewritten("layer_norm"), under_test="layer_norm", examples=25)


def test_near_misses_keep_what_differs():
    scan.run(near_misses(), rewritten("layer_norm"), examples=100)
