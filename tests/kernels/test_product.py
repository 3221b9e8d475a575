"""Matrix products and convolutions against the reference."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import strategies as st

import fusewright as fw
from fusewright import scan
from fusewright.backends.cpu.kernels import sliding
from tests.kernels.support import BACKENDS, both, runs, scan_kernels, widths


def with_epilogue(draw, b, y, axis):
    """A bias, a residual and an activation, or some of them."""
    if isinstance(y.shape[axis], int) and draw(st.booleans()):
        y = b.Add(y, b.weights([y.shape[axis], *[1] * (y.rank - 1 - axis)], dtype=y.dtype))
    if draw(st.booleans()):
        y = b.Add(y, b.data(y.shape, dtype=y.dtype))
    return b.Relu(y) if draw(st.booleans()) else y


@st.composite
def matmuls(draw):
    b, dtype = scan.ProgramBuilder(), draw(st.sampled_from(["float32"] * 3 + ["float64"]))
    batch = draw(st.sampled_from([[], [2], ["n"], ["n", 3]]))
    if draw(st.booleans()):
        depth = draw(widths)
        right = b.weights(
            [*draw(st.sampled_from([[], [3]][: len(batch) or 1])), depth, draw(widths)], dtype=dtype
        )
    else:
        depth, columns = draw(widths | st.just("k")), draw(widths | st.just("c"))
        right = b.data(
            [*draw(st.sampled_from([batch, batch[1:], [1]])), depth, columns], dtype=dtype
        )
    y = b.MatMul(b.data([*batch, "m", depth], dtype=dtype), right)
    sizes = runs(n=[2, 1, 0, 3], m=[13, 1, 4, 101], k=[5, 0, 3, 70], c=[70, 3, 2, 1])
    return b.program(with_epilogue(draw, b, y, y.rank - 1), sizes)


def test_matmul():
    scan_kernels(matmuls(), uses="packed_matmul", examples=40)


@st.composite
def convs(draw, op):
    b, rank = scan.ProgramBuilder(), draw(st.sampled_from([2, 2, 1, 3]))

    def each(low, high):
        return draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    group, channels = draw(st.sampled_from([1, 1, 2, 3])), draw(st.sampled_from([3, 1, 8, 17]))
    filters = draw(st.sampled_from([5, 2, 16, 34, 70]))
    x = b.data(["n", group * channels, *"hwd"[:rank]])
    shape = [group * filters, channels] if op == "Conv" else [group * channels, filters]
    bias = [b.weights([group * filters])] * draw(st.integers(0, 1))
    w = draw(st.sampled_from([b.weights, b.weights, b.data]))([*shape, *each(1, 3)])
    pads = each(0, 2) + each(0 if op == "Conv" else -1, 2)
    y = b.op(op, x, w, *bias, group=group, strides=each(1, 3), dilations=each(1, 2), pads=pads)
    sizes = runs(n=[1, 2, 0], h=[9, 5, 6], w=[6, 14, 5], d=[5, 6, 5])
    return b.program(with_epilogue(draw, b, y, 1), sizes)


def test_conv():
    scan_kernels(convs("Conv"), uses="packed_conv", examples=32, skip=["winograd"])


@st.composite
def narrow_convs(draw):
    b = scan.ProgramBuilder()
    channels, filters = draw(st.sampled_from([3, 1, 8, 33, 63])), draw(st.integers(1, 4))
    window = [draw(st.integers(1, 5)), draw(st.integers(2, 5))]
    pads = draw(st.lists(st.integers(0, 2), min_size=4, max_size=4))
    x = b.data(["n", channels, "h", draw(st.sampled_from(["w", 37]))])
    w = b.weights([filters, channels, *window], -0.2, 0.2)
    down = draw(st.integers(1, 2))
    y = b.Conv(x, w, group=1, strides=(down, 1), dilations=(3 - down, 1), pads=pads)
    return b.program(with_epilogue(draw, b, y, 1), runs(n=[1, 3, 0], h=[40, 9, 9], w=[61, 5, 6]))


def test_a_narrow_conv_slides_along_its_lines():
    with mock.patch.object(sliding, "convolve", wraps=sliding.convolve) as slid:
        scan_kernels(narrow_convs(), shares=["packed_conv"], skip=["winograd"])
    assert slid.call_count >= len(BACKENDS)


def test_transposed_conv():
    scan_kernels(convs("ConvTranspose"), uses="packed_conv", examples=16)


@pytest.mark.parametrize("shapes", [((310, 9001), (9001, 70)), ((1, 700, 4, 5), (70, 700, 3, 3))])
def test_sums_that_span_several_cache_blocks(shapes):
    b = scan.ProgramBuilder()
    x, w = b.data(shapes[0]), b.weights(shapes[1])
    window = {"group": 1, "strides": (1, 1), "dilations": (1, 1), "pads": (1, 1, 1, 1)}
    program = b.program(b.Relu(b.MatMul(x, w) if x.rank == 2 else b.Conv(x, w, **window)))
    expected = fw.compile(program.graph, backend="reference").run(*program.feeds)["y"]
    for name, backend in BACKENDS.items():
        got = fw.compile(program.graph, backend=backend, skip=["winograd"]).run(*program.feeds)["y"]
        np.testing.assert_allclose(got, expected, 0, 1e-5 * expected.max(), err_msg=name)


@pytest.mark.parametrize(
    ("kernel", "stride", "dilation"), [(3, 2, 1), (2, 3, 1), (3, 2, 2), (4, 2, 1)]
)
def test_an_infinity_reaches_only_its_own_outputs_of_a_transposed_conv(kernel, stride, dilation):
    b = scan.ProgramBuilder()
    attrs = {"group": 1, "strides": [stride] * 2, "dilations": [dilation] * 2, "pads": [0] * 4}
    program = b.program(
        b.ConvTranspose(b.data([1, 3, 5, 5]), b.weights([3, 4, kernel, kernel]), **attrs)
    )
    program.feeds[0]["x0"][0, 1, 2, 2] = np.inf
    got, expected = both(program.graph, *program.feeds)
    assert np.isinf(expected).sum() == 4 * kernel**2
    np.testing.assert_allclose(got, expected, atol=1e-5)


@st.composite
def stems(draw):
    b, channels = scan.ProgramBuilder(), draw(st.integers(2, 7))
    x = b.Div(1, b.data(["n", channels, "h", "w"], 1, 2))  # Infinite in the lanes past a line's end
    strides, pads = (draw(st.integers(1, 2)),) * 2, (draw(st.integers(0, 1)),) * 4
    y = b.Conv(
        x, b.weights([20, channels, 3, 3]), group=1, strides=strides, dilations=(1, 1), pads=pads
    )
    return b.program(y, runs(n=[1, 2], h=[40, 3], w=[49, 16]))


def test_a_stem_interleaves_its_planes():
    scan_kernels(stems(), uses="packed_conv", skip=["winograd"])
