"""Layers that are joined into one kernel, which works a band of lines at a time."""

import numpy as np
import pytest
from hypothesis import strategies as st

import fusewright as fw
from fusewright import scan
from tests.kernels.support import kernel_ops, runs, scan_kernels

LAYERS = ["depthwise", "pointwise", "dense", "pool", "average", "upsample", "transposed", "matmul"]


def layer(draw, b, x, kind):
    (n, channels, h, *rest), rank = x.shape, x.rank - 2
    filters, ones = draw(st.sampled_from([20, 3, 37])), [1] * rank
    taps, stride = draw(st.sampled_from([3, 2, 5])), draw(st.sampled_from([1, 1, 2]))
    kernel, dilation = [taps, *[taps if rank == 2 else 2] * (rank - 1)], draw(st.integers(1, 2))
    pads = [draw(st.integers(size // 2, size - 1)) for size in kernel * 2]
    window = {"strides": (stride, *ones[1:]), "dilations": ones, "pads": pads}
    plain = {"group": 1, "dilations": ones, "pads": [0] * 2 * rank}
    last, first = (0, *range(2, x.rank), 1), (0, rank + 1, *range(1, rank + 1))
    match kind:
        case "depthwise":
            window |= {"dilations": (dilation, *ones[1:])}
            pads[0], pads[rank] = dilation * pads[0], dilation * pads[rank]
            y = b.Conv(x, b.weights([channels, 1, *kernel], -0.4, 0.4), group=channels, **window)
        case "pointwise":
            y = b.Conv(x, b.weights([filters, channels, *ones], -0.4, 0.4), strides=ones, **plain)
        case "dense":
            y = b.Conv(x, b.weights([filters, channels, *kernel], -0.1, 0.1), group=1, **window)
        case "pool":
            y = b.MaxPool(x, kernel_shape=kernel, ceil_mode=0, **window)
        case "average":
            y = b.AveragePool(x, kernel_shape=kernel, ceil_mode=1, count_include_pad=0, **window)
        case "transposed":
            twos = [2] * rank
            y = b.ConvTranspose(x, b.weights([channels, filters, *twos]), strides=twos, **plain)
        case "upsample":
            rows = b.Reshape(b.Transpose(x, perm=last), shape=(n, h, 1, *rest, channels))
            rows = b.Expand(rows, shape=(n, h, 3, *rest, channels))
            y = b.Transpose(b.Reshape(rows, shape=(n, 3 * h, *rest, channels)), perm=first)
        case _:
            rows = b.MatMul(b.Transpose(x, perm=last), b.weights([channels, filters]))
            y = b.Transpose(rows, perm=first)
    return b.HardSwish(b.Add(y, b.weights([y.shape[1], *ones])))


@st.composite
def stacks(draw, rank):
    b = scan.ProgramBuilder()
    images, channels = draw(st.sampled_from(["n", 1])), draw(st.sampled_from([3, 18]))
    y = b.data([images, channels, "h", *["w", 2][: rank - 1]])
    for kind in draw(st.lists(st.sampled_from(LAYERS), min_size=2, max_size=4 - (rank == 3))):
        y = layer(draw, b, y, kind)
    return b.program(y, runs(n=[2, 1, 0, 1, 1], h=[23, 1, 3, 40, 4], w=[9, 2, 3, 1, 300]))


@pytest.mark.parametrize(("rank", "examples"), [(2, 27), (1, 12), (3, 12)])
def test_chains_at_any_size(rank, examples, monkeypatch):
    monkeypatch.setattr("fusewright.backends.cpu.passes.chains.STAYS", 0)
    config = {"uses": "in_cache", "shares": ["in_cache"], "skip": ["winograd"]}
    scan_kernels(stacks(rank), examples=examples, **config)


def block(second_reader=False, height=96):
    b = scan.ProgramBuilder()
    window = {"strides": (1, 1), "dilations": (1, 1)}
    x = b.data([1, 16, height, height])
    wide = b.Relu(b.Conv(x, b.weights([96, 16, 1, 1]), group=1, pads=[0] * 4, **window))
    mixed = b.Relu(b.Conv(wide, b.weights([96, 1, 3, 3]), group=96, pads=[1] * 4, **window))
    y = b.Add(x, b.Conv(mixed, b.weights([16, 96, 1, 1]), group=1, pads=[0] * 4, **window))
    return b.program([y, wide, mixed][: 3 if second_reader else 1])


def test_the_wide_tensors_of_an_inverted_residual_are_never_stored():
    program = block()
    chained, apart = (fw.compile(program.graph, skip=skip) for skip in ([], ["chain_layers"]))
    assert max(chained._executable._stages[0].region.layout.slots) < 4 * 96 * 96 * 96
    expected = apart.run(*program.feeds)["y0"]
    for engine in (chained, fw.compile(program.graph, threads=3), fw.compile(chained.graph)):
        np.testing.assert_allclose(engine.run(*program.feeds)["y0"], expected, atol=1e-4)


@pytest.mark.parametrize("change", [{"second_reader": True}, {"height": 1}])
def test_near_misses(change):
    assert "in_cache" not in kernel_ops(fw.compile(block(**change).graph).graph)
