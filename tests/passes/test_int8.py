"""Products of dequantized operands become integer products, and Q and DQ move out of the way."""

import numpy as np
from hypothesis import strategies as st

from fusewright import scan
from tests.passes.strategies import SIZES, rewrites_of, rewritten, shapes

BYTES = st.sampled_from([np.uint8, np.int8])
WINDOW = {"strides": [1], "dilations": [1], "pads": [1, 0]}


def whole_range(dtype):
    return np.iinfo(dtype).min, np.iinfo(dtype).max, dtype


def dequantized(draw, b, shape, step=0.05):
    """The float tensor, and its step and zero point."""
    dtype = draw(BYTES)
    steps = np.float32(step), dtype(draw(st.integers(0, 20)))
    return b.DequantizeLinear(b.data(shape, *whole_range(dtype)), *steps), steps


def weights(draw, b, shape, axis):
    """With a step for each place along `axis`."""
    dtype, along = draw(BYTES), [n if i == axis else 1 for i, n in enumerate(shape)]
    steps = b.weights(along, 0.01, 0.02), b.weights(along, 0, 9, dtype)
    return b.DequantizeLinear(b.weights(shape, *whole_range(dtype)), *steps)


@st.composite
def products(draw, summed=False):
    """If the steps vary along the `summed` axis, they cannot be taken out of the sum."""
    b, depth, columns = scan.ProgramBuilder(), draw(st.integers(2, 9)), draw(st.integers(2, 9))
    if draw(st.booleans()):
        x, _ = dequantized(draw, b, ["n", depth, 5])
        w = weights(draw, b, [columns, depth, 2], int(summed))
        y = b.Conv(x, w, *[b.weights([columns])] * draw(st.booleans()), group=1, **WINDOW)
    elif summed or draw(st.booleans()):
        x, _ = dequantized(draw, b, [*draw(shapes(1, 2)), depth])
        y = b.MatMul(x, weights(draw, b, [depth, columns], 1 - summed))
    else:
        x, _ = dequantized(draw, b, ["n", depth])
        y = b.MatMul(x, b.Transpose(weights(draw, b, [columns, depth], 0), perm=[1, 0]))
    return b.program(y, SIZES)


@st.composite
def movements(draw):
    b = scan.ProgramBuilder()
    x, steps = dequantized(draw, b, ["n", 3, draw(st.integers(2, 9))])
    match draw(st.sampled_from(["Transpose", "MaxPool", "Concat"])):
        case "Transpose":
            return b.program(
                b.Transpose(x, perm=[2, 0, 1]), SIZES, ops=["Transpose", "DequantizeLinear"]
            )
        case "MaxPool":
            y = b.MaxPool(x, kernel_shape=[2], **WINDOW)
        case _:
            y = b.Concat(x, x, axis=draw(st.integers(0, 2)))
    return b.program(b.QuantizeLinear(y, *steps), SIZES, ops=[y.node.op.name])


@st.composite
def near_misses(draw):
    b, flaw = scan.ProgramBuilder(), draw(st.sampled_from(["negative", "zero point", "relu"]))
    x, (step, zero) = dequantized(draw, b, ["n", 3, 4], -0.05 if flaw == "negative" else 0.05)
    y = b.MaxPool(x, kernel_shape=[2], **WINDOW) if flaw == "negative" else x
    y = b.Relu(y) if flaw == "relu" else y
    return b.program(b.QuantizeLinear(y, step, zero + (flaw == "zero point")), SIZES)


def test_products_become_exact_integer_kernels():
    rules = ["int8.integer_matmul", "int8.integer_conv", "int8.transposed_weights"]
    narrow = ["lower.narrow_matmul", "lower.narrow_conv"]
    scan.run(products(), scan.Config(passes=["int8"]), under_test=rules + narrow, examples=25)


def test_what_lies_between_layers_stays_in_bytes():
    moving = [
        name for name in rewrites_of("int8") if "integer" not in name and "weights" not in name
    ]
    scan.run(movements(), rewritten("int8"), under_test=moving, examples=30)


def test_near_misses_stay_as_they_are():
    scan.run(near_misses() | products(summed=True), rewritten("int8"))


def test_weights_that_stay_float_are_dequantized_once():
    def config(program):
        ops = ["DequantizeLinear", program.graph.op_types()[-1]]
        return scan.Config(backend="reference", passes=["int8", "dequantize_weights"], ops=ops)

    scan.run(products(summed=True), config, under_test="dequantize_weights", examples=15)
