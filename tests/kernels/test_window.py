"""Pooling and depthwise convolution against the reference."""

import numpy as np
import pytest
from hypothesis import strategies as st

from fusewright import scan
from fusewright.backends.cpu.targets import current_target
from tests.kernels.support import both, runs, scan_kernels, widths
from tests.kernels.test_product import with_epilogue


@st.composite
def windows(draw, op, group=1):
    b, rank = scan.ProgramBuilder(), draw(st.sampled_from([2, 2, 1, 3]))

    def each(values):
        return [draw(values) for _ in range(rank)]

    channels = group * draw(widths.filter(lambda n: n > 1))
    kernel = each(st.sampled_from([3, 1, 2, 5] + [11] * (rank == 1)))
    pads = [draw(st.integers(0, taps // 2)) for taps in kernel * 2]
    attrs = {"strides": each(st.integers(1, 3)), "dilations": each(st.integers(1, 2)), "pads": pads}
    dtype = draw(st.sampled_from(["float32", "uint8", "int8"])) if op == "MaxPool" else "float32"
    x = b.data(["n", channels, *"hwd"[:rank]], -100, 100, dtype)
    if op == "Conv":
        w = b.weights([channels, group, *kernel])
        y = with_epilogue(draw, b, b.Conv(x, w, group=channels // group, **attrs), 1)
    else:
        attrs |= {"count_include_pad": draw(st.integers(0, 1))} if op == "AveragePool" else {}
        y = b.op(op, x, kernel_shape=kernel, ceil_mode=draw(st.integers(0, 1)), **attrs)
    heights = [21, 22, 40] if rank == 1 else [9, 12, 9]
    return b.program(y, runs(n=[1, 2, 0], h=heights, w=[30, 9, 9], d=[10, 9, 9]))


@pytest.mark.parametrize(
    ("op", "kernel"),
    [
        ("Conv", "depthwise_conv"),
        ("MaxPool", "max_pool_nhwc"),
        ("AveragePool", "average_pool_nhwc"),
    ],
)
def test_windows(op, kernel):
    scan_kernels(windows(op), uses=kernel, examples=16)


@pytest.mark.parametrize("group", [2, 3, 4, 8])
def test_small_groups(group):
    fits = group in (2, 4, 8) and group < current_target().lanes
    kernel = "small_group_conv" if fits else "packed_conv"
    scan_kernels(windows("Conv", group), uses=kernel, examples=5, min_success=4)


def test_a_small_group_keeps_its_infinity_to_itself():
    b = scan.ProgramBuilder()
    window = {"strides": [1], "dilations": [1], "pads": [1, 1]}
    program = b.program(b.Conv(b.data([1, 12, 20]), b.weights([12, 2, 3]), group=6, **window))
    program.feeds[0]["x0"][0, 2, 7] = np.inf
    got, expected = both(program.graph, *program.feeds)
    assert np.isinf(expected).sum() == 6
    np.testing.assert_allclose(got, expected, atol=1e-5)


def test_max_pool_keeps_nan():
    b = scan.ProgramBuilder()
    window = {"kernel_shape": [3], "strides": [1], "dilations": [1], "pads": [1, 1], "ceil_mode": 0}
    program = b.program(b.MaxPool(b.data([1, 5, 20]), **window))
    program.feeds[0]["x0"][0, 2, 7] = np.nan
    got, expected = both(program.graph, *program.feeds)
    assert np.isnan(expected).sum() == 3
    np.testing.assert_array_equal(got, expected)


@st.composite
def mobile_blocks(draw):
    """Depthwise convolution, hard-swish, squeeze-and-excite, projection and residual."""
    b, channels, taps = (
        scan.ProgramBuilder(),
        draw(widths.filter(lambda n: n > 4)),
        draw(st.sampled_from([3, 5])),
    )

    def conv(x, filters, taps=1, group=1):
        w, window = (
            b.weights([filters, x.shape[1] // group, taps, taps]),
            {"strides": (1, 1), "dilations": (1, 1)},
        )
        return b.Conv(x, w, b.weights([filters]), group=group, pads=[taps // 2] * 4, **window)

    x = conv(b.data(["n", 4, draw(st.sampled_from([8, 1])), 9]), channels)
    y = conv(x, channels, taps, channels)
    y = b.Mul(y, b.HardSigmoid(y, alpha=1 / 6, beta=0.5))
    gate = b.Sigmoid(conv(b.Relu(conv(b.ReduceMean(y, axes=(2, 3)), 4)), channels))
    return b.program(b.Add(conv(b.Mul(y, gate), channels), x), runs(n=[1, 3]))


@st.composite
def gated_products(draw):
    """Several blocks of rows, and enough panels that a thread keeps a block for them."""
    b, channels = scan.ProgramBuilder(), draw(st.sampled_from([24, 67, 9, 130]))
    x, gate = b.data(["n", "h", 7, channels]), b.data(["n", 1, 1, channels])
    y = b.MatMul(b.Mul(x, gate), b.weights([channels, draw(st.sampled_from([200, 333, 256, 129]))]))
    return b.program(y, runs(n=[2, 1, 0, 3], h=[31, 1, 2, 5]))


def test_gated_rows_serve_all_their_panels():
    config = {"ops": ["fused_matmul"]}
    scan_kernels(gated_products(), shares=["packed_matmul"], examples=10, config=config)


def test_a_mobile_block_has_no_elementwise_kernel():
    layers = ["fused_conv"] * 2 + ["ReduceMean"] + ["fused_conv"] * 3
    ops = {"ops": ["Transpose", *layers, "Transpose"]}
    scan_kernels(mobile_blocks(), examples=7, min_success=7, config=ops)
