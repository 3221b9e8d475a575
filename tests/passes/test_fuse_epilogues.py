"""Elementwise work after a product, a convolution or a row op is done by that op's kernel."""

from hypothesis import strategies as st

from fusewright import scan
from tests.passes.strategies import SIZES, bracketed

NAME = "fuse_epilogues"
STEPS = {"strides": [1], "dilations": [1], "pads": [0, 0]}


def anchor(draw, b):
    """A result, and the group that its op is the centre of."""
    x = b.data(
        [
            draw(st.sampled_from([2, "n"])),
            draw(st.integers(3, 9)),
            draw(st.sampled_from([3, 8, 19])),
        ]
    )
    width = x.shape[-1]
    return draw(
        st.sampled_from(
            [
                (b.MatMul(x, b.weights([width, width])), "fused_matmul"),
                (b.conv_nhwc(x, b.weights([width, width, 2]), group=1, **STEPS), "fused_conv"),
                (b.max_pool_nhwc(x, kernel_shape=[2], **STEPS), "fused_pool"),
                (b.Softmax(x), "fused_softmax"),
                (b.RMSNormalization(x, b.weights([width]), epsilon=0.1), "fused_norm"),
                (b.ReduceSum(x, axes=[1]), "fused_reduce"),
            ]
        )
    )


@st.composite
def epilogues(draw):
    b = scan.ProgramBuilder()
    y, group = anchor(draw, b)
    for step in draw(st.lists(st.integers(0, 3), min_size=1, max_size=3)):
        other = [b.weights(y.shape[-1:]), 0.5][step] if step < 2 else b.data(y.shape)
        y = b.Mul(y, b.Sigmoid(y)) if step == 3 else bracketed(draw, b.Sub, y, other)
    return b.program(y, SIZES, ops=[group])


@st.composite
def near_misses(draw):
    b = scan.ProgramBuilder()
    y, group = anchor(draw, b)
    name = (
        b.finish(y)
        .op_types()[0]
        .replace("MatMul", "packed_matmul")
        .replace("conv_nhwc", "packed_conv")
    )
    match draw(st.sampled_from(["output", "second reader", "widened", "moved"])):
        case "output":
            z = b.Add(y, 1)
            return b.program([b.Relu(z), z], SIZES, ops=[group, "Relu"])
        case "second reader":
            return b.program([b.Relu(y), b.Neg(y)], SIZES, ops=[name, "Relu", "Neg"])
        case "widened":
            return b.program(b.Add(y, b.weights([2, 1, 1, 1])), SIZES, ops=[name, "Add"])
    moved = b.Transpose(y, perm=[2, 1, 0])
    return b.program(b.Relu(moved), SIZES, ops=[name, "Transpose", "Relu"])


def config(program):
    return scan.Config(passes=[NAME], ops=program.facts["ops"])


def test_an_epilogue_joins_its_anchor():
    scan.run(epilogues(), config, under_test=NAME, examples=30)


def test_it_ends_where_a_result_is_needed_or_changes_shape():
    scan.run(near_misses(), config, examples=30)
