"""Between windowed ops the data stays channels-last, unless an op needs it otherwise."""

import math
from itertools import product

import numpy as np
import pytest
from hypothesis import strategies as st

import fusewright as fw
from fusewright import scan
from fusewright.formats.converters.resampling import DEFAULTS
from fusewright.ir import dims
from fusewright.ops import compose
from tests.passes.strategies import SIZES, convolved, image, rewrites_of

NAME = "channels_last"
STEPS = ["scale", "gate", "pad", "slice", "concat"]


def pointwise_conv(b, x):
    ones = [1] * (x.rank - 2)
    w = b.weights([x.shape[1], x.shape[1], *ones], dtype=x.dtype)
    return b.Conv(x, w, group=1, strides=ones, dilations=ones, pads=[0, 0] * len(ones))


def layer_norm(b, x, rows, epsilon=1e-3, scale=1, bias=0):
    vectors = (compose.full(b, rows[-1:], n, x.dtype) for n in (scale, bias))
    y = b.LayerNormalization(compose.reshape(b, x, rows), *vectors, epsilon=epsilon)
    return compose.reshape(b, y, x.shape)


def group_norm(b, x, groups, epsilon=1e-3):
    """As the readers spell it."""
    length = x.shape[1] // groups * dims.prod(x.shape[2:])
    return layer_norm(b, x, (x.shape[0], groups, length), epsilon)


def between(draw, b, x, step):
    """The nodes of one step, and the ops that they leave in the channels-last graph."""
    axis = draw(st.integers(1, x.rank - 1))
    along = [int(i == axis) for i in range(x.rank)]
    match step:
        case "scale":
            return b.Mul(
                x, b.weights([n if i == axis else 1 for i, n in enumerate(x.shape)][axis:])
            ), ["Mul"]
        case "gate":
            return b.Mul(x, b.ReduceMean(x, axes=[axis])), ["ReduceMean", "Mul"]
        case "pad":
            return b.Pad(x, 1, before=along, after=[0] * x.rank, mode="constant"), ["Pad"]
        case "slice":
            starts = [(n - 1) * flip for n, flip in zip(x.shape, along, strict=True)]
            steps = [1 - 2 * flip for flip in along]
            return b.Slice(x, starts=starts, steps=steps, shape=x.shape), ["Slice"]
        case "concat":
            return b.Concat(x, b.Neg(x), axis=axis), ["Neg", "Concat"]
    return b.Softmax(x), ["Transpose", "Softmax", "Transpose"]


@st.composite
def networks(draw, steps):
    """Equal sides hide a wrong axis from the shapes."""
    b, side = scan.ProgramBuilder(), draw(st.integers(2, 4))
    x = b.data([draw(st.sampled_from([side, "n"])), *[side] * draw(st.integers(2, 4))])
    y, ops = pointwise_conv(b, x), []
    for step in draw(steps):
        y, left = between(draw, b, y, step)
        ops += left
    ops = ["Transpose", "conv_nhwc", *ops, "conv_nhwc", "Transpose"]
    return b.program(pointwise_conv(b, y), SIZES, ops=ops)


@st.composite
def convolutions(draw):
    b = scan.ProgramBuilder()
    y = convolved(draw, b, image(draw, b), draw(st.sampled_from(["ConvTranspose", "Conv"])))
    return b.program(b.Transpose(y, perm=draw(st.permutations(range(y.rank)))), SIZES)


@st.composite
def resizes(draw):
    """With few channels it stays as it is."""
    b, channels, side = (
        scan.ProgramBuilder(),
        draw(st.sampled_from([17, 2])),
        draw(st.integers(2, 9)),
    )
    x = b.data(["n", channels, 4, 5])
    layout = {"shape": [*x.shape[:2], side, 11], "scales": [None] * 4, "regions": [(0, 1)] * 4}
    y = b.Resize(x, **layout, **DEFAULTS | {"mode": draw(st.sampled_from(["linear", "nearest"]))})
    return b.program(
        y, SIZES, ops=["Transpose", "Resize", "Transpose"] if channels > 2 else ["Resize"]
    )


@st.composite
def normalized(draw):
    b = scan.ProgramBuilder()
    y = pointwise_conv(b, image(draw, b))
    vectors = [b.weights([y.shape[1]]) for _ in range(4)]
    return b.program(b.batch_norm_training(y, *vectors, epsilon=1e-3, momentum=0.9), [{"n": 3}])


@st.composite
def groups(draw):
    b = scan.ProgramBuilder()
    x = b.data(["n", 12, *draw(st.sampled_from([[4, 3], [5], ["n", 2, 2]]))])
    y = group_norm(b, pointwise_conv(b, x), draw(st.sampled_from([4, 1, 12])))
    ops = ["Transpose", "conv_nhwc", "group_norm_nhwc", "conv_nhwc", "Transpose"]
    return b.program(pointwise_conv(b, y), SIZES, ops=ops)


@st.composite
def split_attentions(draw):
    """The channels are split into groups, which are weighed and summed or joined again."""
    b, side = scan.ProgramBuilder(), draw(st.sampled_from([3, "n"]))
    x = b.data([draw(st.sampled_from([3, "n"])), 9, *[side] * draw(st.integers(1, 3))])
    n, _, *pixels = x.shape
    y = b.Reshape(pointwise_conv(b, x), shape=(n, 3, 3, *pixels))
    y = b.Mul(y, b.weights([*draw(st.sampled_from([[3, 3], [3, 1], [3]])), *[1] * len(pixels)]))
    axes = draw(st.sampled_from([[1], [2], []]))
    y = b.ReduceSum(y, axes=axes) if axes else b.Concat(y, y, axis=draw(st.integers(1, 2)))
    y = b.Reshape(y, shape=(n, y.shape[1] * y.shape[2], *pixels))
    middle = ["Reshape", "Mul", "ReduceSum" if axes else "Concat", "Reshape"]
    ops = ["Transpose", "conv_nhwc", *middle, "conv_nhwc", "Transpose"]
    return b.program(pointwise_conv(b, y), SIZES, ops=ops)


def config(program):
    return scan.Config(backend="reference", passes=[NAME], ops=program.facts.get("ops"))


def test_transposes_cancel_between_windowed_ops():
    programs = networks(st.lists(st.sampled_from(STEPS), max_size=3)) | convolutions() | resizes()
    programs |= normalized() | groups() | split_attentions()
    scan.run(programs, config, under_test=rewrites_of(NAME), examples=150)


def test_an_op_along_the_last_axis_gets_its_layout_back():
    scan.run(networks(st.just(["softmax"])), config, under_test=NAME, examples=15)


@pytest.mark.parametrize(
    ("rows", "changes"),
    [
        ((2, 8, 18), {}),
        ((2, 12, 3, 4), {}),
        ((1, 4, 72), {}),
        ((8, 36), {}),
        ((288,), {}),
        ((2, 4, 36), {"scale": 2}),
        ((2, 4, 36), {"bias": 1}),
    ],
)
def test_other_layer_norms_are_no_group_norms(rows, changes):
    b = scan.ProgramBuilder()
    y = layer_norm(b, pointwise_conv(b, b.data([2, 12, 3, 4])), rows, **changes)
    engine = fw.compile(b.program(y).graph, backend="reference", passes=[NAME])
    assert "LayerNormalization" in [node.op.name for node in engine.graph.nodes]


@pytest.mark.parametrize("start", [(2, 4, 2, 2), (2, 4, 4), (1, 4, 4, 2)])
def test_every_reshape_between_convolutions_keeps_its_meaning(start):
    for rank in range(1, 6):
        for shape in [s for s in product([1, 2, 4, 8, 32], repeat=rank) if math.prod(s) == 32]:
            b = scan.ProgramBuilder()
            y = b.Reshape(pointwise_conv(b, b.data(start)), shape=shape)
            y = b.Mul(y, b.weights(shape))
            program = b.program([y, b.Reshape(b.Neg(y), shape=start)])
            got, expected = (
                fw.compile(program.graph, backend="reference", passes=passes).run(*program.feeds)
                for passes in ([NAME], [])
            )
            for name, array in expected.items():
                np.testing.assert_allclose(got[name], array, 1e-6)
