"""Elementwise ops and data movement become one loop, or part of the kernel that reads them."""

from hypothesis import strategies as st

from fusewright import scan
from tests.passes.strategies import SIZES, bracketed, shapes

NAME = "fuse_elementwise"


def step(draw, b, x):
    axis = draw(st.integers(0, x.rank - 1))
    along = [int(i == axis) for i in range(x.rank)]
    match draw(st.sampled_from(["tanh", "sub", "transpose", "flip", "pad", "concat"])):
        case "tanh":
            return b.Tanh(x)
        case "sub":
            return bracketed(draw, b.Sub, x, b.data(x.shape[axis:]))
        case "transpose":
            return b.Transpose(x, perm=draw(st.permutations(range(x.rank))))
        case "flip":
            starts = [(n - 1) * flip for n, flip in zip(x.shape, along, strict=True)]
            return b.Slice(x, starts=starts, steps=[1 - 2 * flip for flip in along], shape=x.shape)
        case "pad":
            return b.Pad(x, 0.5, before=along, after=along, mode="constant")
    return b.Concat(x, b.data([3 if i == axis else n for i, n in enumerate(x.shape)]), axis=axis)


@st.composite
def chains(draw):
    """Movement comes first, since arithmetic that it would repeat gets a loop of its own."""
    b = scan.ProgramBuilder()
    y = step(draw, b, b.data(draw(shapes(1))))
    y = b.Abs(b.Sub(y, b.data(y.shape[draw(st.integers(0, y.rank)) :])))
    if draw(st.booleans()):
        return b.program(b.Softmax(y), SIZES, ops=["fused_softmax"])
    return b.program(b.Transpose(y, perm=range(y.rank)[::-1]), SIZES, ops=["fused_elementwise"])


@st.composite
def tangles(draw):
    b = scan.ProgramBuilder()
    values = [b.data(draw(shapes(1)))]
    for _ in range(draw(st.integers(2, 6))):
        values.append(step(draw, b, values[-1]))
    return b.program([values[-1], draw(st.sampled_from(values[1:]))], SIZES)


@st.composite
def near_misses(draw):
    b = scan.ProgramBuilder()
    x = b.data(draw(shapes(1)))
    y = b.Exp(x)
    match draw(st.sampled_from(["output", "two readers", "broadcast"])):
        case "output":
            return b.program([b.Neg(y), y], SIZES, ops=["Exp", "Neg"])
        case "two readers":
            return b.program([b.Neg(y), b.Abs(y)], SIZES, ops=["Exp", "Neg", "Abs"])
    return b.program(b.Add(y, b.data([3, *x.shape])), SIZES, ops=["Exp", "Add"])


def config(program):
    return scan.Config(passes=[NAME], ops=program.facts.get("ops"))


def test_a_chain_becomes_one_kernel():
    scan.run(chains(), config, under_test=NAME, examples=30)


def test_any_chain_stays_right():
    scan.run(tangles(), config, under_test=NAME, examples=30)


def test_costly_work_is_not_repeated():
    scan.run(near_misses(), config, examples=20)
