"""float16 models, and float32 models kept in float16."""

import numpy as np
import pytest
from hypothesis import strategies as st

import fusewright as fw
from fusewright import scan
from tests.kernels.support import BACKENDS, both, runs, scan_kernels, widths

SHARED = ["packed_conv", "packed_matmul", "depthwise_conv", "max_pool_nhwc", "LayerNormalization"]
"""The batch of 32 is there to give each of these several tasks."""


@pytest.mark.parametrize("target", ["avx2", "sse4"])
def test_conversions_are_exact(target):
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        ties = (wide[:-1] + wide[1:]) / 2
        near = np.concatenate(
            [wide, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [65520, 1e9]]
        )
        for x, to in ((every, np.float32), (near.astype(np.float32), np.float16)):
            b = fw.extend.Builder()
            graph = b.finish(b.Cast(b.input("x", x.dtype, ["n"]), to=np.dtype(to)))
            got = fw.compile(graph, backend=BACKENDS[target]).run({"x": x})["y"]
            np.testing.assert_array_equal(got, x.astype(to))


@st.composite
def networks(draw, dtype):
    b, channels, filters = scan.ProgramBuilder(), draw(widths), draw(st.sampled_from([24, 70]))
    same = {"dilations": (1, 1), "pads": (1, 1, 1, 1)}

    def weights(*shape):
        return b.weights(shape, -(limit := np.prod(shape[1:]) ** -0.5), limit, dtype)

    x = b.data(["n", channels, 11, 12], dtype=dtype)
    y = b.Conv(
        x, weights(filters, channels, 3, 3), group=1, strides=[draw(st.integers(1, 2))] * 2, **same
    )
    y = b.Conv(
        b.Relu(y),
        weights(filters, filters, 3, 3),
        group=1,
        strides=[draw(st.integers(1, 2))] * 2,
        **same,
    )
    y = b.Add(y, b.Conv(y, weights(filters, 1, 3, 3), group=filters, strides=(1, 1), **same))
    y = b.Transpose(
        b.MaxPool(y, kernel_shape=(3, 3), strides=(2, 2), ceil_mode=0, **same), perm=(0, 2, 3, 1)
    )
    y = b.LayerNormalization(y, weights(filters), weights(filters), epsilon=0.1)
    y = b.MatMul(b.Softmax(b.MatMul(y, b.Transpose(b.Mul(y, 0.1), perm=(0, 1, 3, 2)))), y)
    return b.program(b.ReduceMean(b.MatMul(y, weights(filters, 200)), axes=[1]), runs(n=[2, 32]))


def test_float16_models_run_on_kernels():
    scan_kernels(
        networks("float16"), shares=SHARED, examples=7, min_success=7, config={"rtol": 3e-3}
    )


def test_float32_models_in_half_precision():
    scan_kernels(
        networks("float32"),
        shares=SHARED,
        examples=7,
        min_success=7,
        config={"rtol": 3e-3, "precision": "fp16"},
    )


def test_weights_and_activations_take_half_the_memory_and_sums_keep_their_precision():
    b = scan.ProgramBuilder()
    y = b.MatMul(
        b.MatMul(b.data([64, 8192], 0, 1), b.weights([8192, 64], 0, 1)), b.weights([64, 128], 0, 1)
    )
    program = b.program(y)
    full, half = (
        fw.compile(program.graph, precision=p)._executable._stages[0].region
        for p in ("fp32", "fp16")
    )
    assert 2 * len(half.weights) == len(full.weights)
    assert 2 * sum(half.layout.slots) == sum(full.layout.slots)
    np.testing.assert_allclose(*both(program.graph, *program.feeds, precision="fp16"), rtol=2e-4)


def test_a_mask_beyond_the_range_of_float16_is_kept():
    b = scan.ProgramBuilder()
    mask = b.Mul(b.data([1, 8], 1, 1), -3e38)
    scores = [
        b.Softmax(b.Add(b.MatMul(b.data([4, 8]), b.weights([8, 8])), b.Neg(b.Neg(mask))))
        for _ in "ab"
    ]
    program = b.program(b.Add(*scores))
    got, _ = both(program.graph, *program.feeds, precision="fp16")
    np.testing.assert_allclose(got, 0.25, rtol=1e-3)


@pytest.mark.parametrize("stored", [False, True])
def test_rotary_angles_are_not_rounded(stored):
    b, count = fw.extend.Builder(), 5000
    given = {"positions": np.arange(count, dtype=np.float32)[None]}
    given["rates"] = np.geomspace(1, 1e-4, 16, dtype=np.float32)[:, None]
    name = "rates" if stored else "positions"
    operands = {key: b.constant(x) for key, x in given.items()}
    operands[name] = b.input(name, "float32", given[name].shape)
    angles = b.Transpose(b.MatMul(operands["rates"], operands["positions"]), perm=(1, 0))
    angles = b.Concat(angles, angles, axis=1)
    graph = b.finish(b.Concat(b.Cos(angles), b.Sin(angles), axis=0))
    got, expected = both(graph, {name: given[name]}, precision="fp16")
    np.testing.assert_allclose(got, expected, atol=2**-11)  # The cosines may be kept in 16 bits.


STEEP = {
    "Log": lambda b, x, guarded: b.Log(guarded),
    "Div": lambda b, x, guarded: b.Div(x, guarded),
    "Reciprocal": lambda b, x, guarded: b.Mul(x, b.Reciprocal(guarded)),
    "Pow": lambda b, x, guarded: b.Mul(x, b.Pow(guarded, -0.5)),
    "Sqrt": lambda b, x, guarded: b.Sqrt(b.ReduceSum(b.Mul(x, x), axes=[1])),
}


@pytest.mark.parametrize("op", STEEP)
def test_epsilons_and_squares_are_not_lost(op):
    b = scan.ProgramBuilder()
    x = b.MatMul(b.data([2, 8]), b.weights([8, 8], 1, 2))
    graph = b.finish(b.Transpose(STEEP[op](b, x, b.Add(x, 1e-10)), perm=(1, 0)))
    feed = {"x0": np.float32([[0] * 8, [99] * 8])}
    got, expected = both(graph, feed, precision="fp16", passes=())
    np.testing.assert_allclose(got, expected, rtol=2e-3)
