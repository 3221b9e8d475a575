"""Each local identity, and beside it the nearest thing that is none."""

import numpy as np
import pytest
from hypothesis import strategies as st

from fusewright import scan
from tests.passes.strategies import SIZES, convolved, image, rewrites_of, rewritten, shapes


def same_type(draw, b, near):
    x = b.data([1, *draw(shapes(0, 1)), 3])
    idle = [0] * x.rank
    y = draw(
        st.sampled_from(
            [
                b.Cast(b.Cast(x, to=np.dtype(np.int32)) if near else x, to=x.dtype),
                b.Pad(x, 0, before=[*idle[1:], int(near)], after=idle, mode="constant"),
                b.ReduceMax(x, axes=[x.rank - 1 if near else 0]),
                b.Expand(x, shape=[1] * (x.rank + near)),
                b.Reshape(x, shape=x.shape[::-1] if near else x.shape),
            ]
        )
    )
    return y, []


def whole_slice(draw, b, near):
    x = b.data(draw(shapes(1)))
    starts, steps = [0] * x.rank, [1] * x.rank
    if near:
        starts[-1], steps[-1] = x.shape[-1] - 1, -1
    return b.Slice(x, starts=starts, steps=steps, shape=x.shape), []


def empty_parts(draw, b, near):
    full = draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    rows = draw(st.permutations([*full, "n" if near else 0]))
    return b.Concat(*(b.data([n, 3]) for n in rows), axis=0), ["Concat"] * (len(full) > 1)


def neutral_operand(draw, b, near):
    x, name = b.data(draw(shapes(1)), 0.5, 2), draw(st.sampled_from(["Add", "Sub", "Mul", "Div"]))
    neutral = np.full(x.shape[-1:], name in ("Mul", "Div"), np.float32)
    match near and draw(st.sampled_from(["order", "one element", "wider"])):
        case "order":
            return b.op("Sub" if name in ("Add", "Sub") else "Div", neutral, x), None
        case "one element":
            neutral[-1] = 3
        case "wider":
            neutral = neutral.reshape(*[1] * x.rank, -1)
    return b.op(name, x, neutral), []


def merge_reshapes(draw, b, near):
    x = b.data([*draw(shapes(1, 2)), 6])
    y = b.Reshape(x, shape=[x.size // 2, 2])
    return b.Reshape(b.Transpose(y, perm=[1, 0]) if near else y, shape=[x.size]), ["Reshape"]


def merge_transposes(draw, b, near):
    """On a cube, the wrong order of two permutations has the right shape."""
    rank = draw(st.integers(2, 4))
    x = b.data(draw(st.sampled_from([[3] * rank, range(2, rank + 2)])))
    first, second = (draw(st.permutations(range(rank))) for _ in range(2))
    y = b.Transpose(x, perm=first)
    cancel = [first[axis] for axis in second] == list(range(rank))
    return b.Transpose(b.Exp(y) if near else y, perm=second), ["Transpose"] * (not cancel)


def small_power(draw, b, near):
    exponent = draw(st.sampled_from([4, -2, 2.5] if near else [2, 3]))
    return b.Pow(b.data(draw(shapes()), 0.5, 2), exponent), ["Mul"] * int(exponent - 1)


def exact_reciprocal(draw, b, near):
    if near and draw(st.booleans()):
        return b.Div(b.data(draw(shapes()), -9, 9, np.int32), 2), None
    divisor = draw(st.sampled_from([3, 0.1, 2.0**100] if near else [2, -8, 0.25]))
    return b.Div(b.data(draw(shapes())), divisor), ["Mul"]


def pad_into_conv(draw, b, near):
    x = image(draw, b)
    flaw = near and draw(st.sampled_from(["fill", "mode", "channels", "pool"]))
    before, after = ([0, 0, *(draw(st.integers(low, 2)) for _ in x.shape[2:])] for low in (0, 1))
    after[1], mode = 2 * (flaw == "channels"), "edge" if flaw == "mode" else "constant"
    y = b.Pad(x, int(flaw == "fill"), before=before, after=after, mode=mode)
    if flaw == "pool":
        ones = [1] * (x.rank - 2)
        steps = {"strides": ones, "dilations": ones, "pads": [0, 0] * len(ones)}
        return b.MaxPool(y, kernel_shape=[2] * len(ones), **steps), None
    return convolved(draw, b, y), ["Conv"]


RULES = [name.partition(".")[2] for name in rewrites_of("simplify")]


@st.composite
def programs(draw, rule, near=False):
    b = scan.ProgramBuilder()
    y, ops = globals()[rule](draw, b, near)
    return b.program(y, SIZES, ops=None if near else ops)


@pytest.mark.parametrize("rule", RULES)
def test_it_is_applied(rule):
    under_test = f"simplify.{rule}"
    scan.run(programs(rule), rewritten("simplify"), under_test=under_test, examples=30)


@pytest.mark.parametrize("rule", RULES)
def test_its_near_misses_stay_as_they_are(rule):
    scan.run(programs(rule, near=True), rewritten("simplify"), examples=30)
