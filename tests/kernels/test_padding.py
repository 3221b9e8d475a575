"""Taps that fall on the padding are skipped where there are many of them."""

import numpy as np
import pytest
from hypothesis import strategies as st

import fusewright as fw
from fusewright import scan
from fusewright.backends.cpu.passes import padding
from tests.kernels.support import both, runs, scan_kernels
from tests.kernels.test_product import with_epilogue


def skips(graph, **options):
    return any("skips_padding" in node.attrs for node in fw.compile(graph, **options).graph.walk())


@st.composite
def dilated(draw):
    b, axes, group = scan.ProgramBuilder(), draw(st.integers(1, 3)), draw(st.integers(1, 2))
    channels = draw(st.sampled_from([64, 67, 1100] if axes == 1 else [64, 67]))
    dilations, strides = (
        [draw(st.sampled_from(n)) for _ in range(axes)] for n in ([4, 1, 9], [1, 2])
    )
    x = b.data(["n", channels * group, *"dhw"[-axes:]])
    w = b.weights([draw(st.sampled_from([24, 70, 16])) * group, channels, *[3] * axes])
    y = b.Conv(x, w, group=group, strides=strides, dilations=dilations, pads=dilations * 2)
    sizes = runs(n=[2, 1, 0], d=[2, 1, 1], h=[5, 11, 1], w=[31, 1, 3])
    return b.program(with_epilogue(draw, b, y, 1), sizes)


def test_dilated_convolutions(monkeypatch):
    monkeypatch.setattr(padding, "MOST_LEFT", 1)
    scan_kernels(
        dilated(),
        skip=["winograd"],
        valid=lambda program: skips(program.graph, skip=["winograd"]),
        examples=12,
    )


def pyramid_level(side, apart, channels=64, spoiled=None):
    b = scan.ProgramBuilder()
    w = np.random.default_rng(0).standard_normal((32, channels, 3, 3), np.float32)
    w[5, 7, 0, 0] = spoiled or 1
    attrs = {"group": 1, "strides": (1, 1), "dilations": (apart, apart), "pads": [apart] * 4}
    return b.program(b.Conv(b.data([1, channels, side, side]), b.constant(w), **attrs))


@pytest.mark.parametrize(
    ("side", "apart", "channels", "chosen"),
    [(24, 24, 64, True), (33, 24, 256, True), (33, 1, 64, False), (24, 24, 16, False)],
)
def test_where_it_is_chosen(side, apart, channels, chosen):
    assert skips(pyramid_level(side, apart, channels).graph) == chosen


@pytest.mark.parametrize("weight", [np.inf, np.nan])
def test_a_weight_that_is_not_finite_spoils_the_padding_too(weight):
    program = pyramid_level(8, 9, spoiled=weight)
    got, expected = both(program.graph, *program.feeds)
    assert np.isnan(got[0, 5]).all()
    np.testing.assert_allclose(got, expected, atol=1e-4)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_sixteen_bits(precision):
    program = pyramid_level(20, 14)
    got, expected = both(program.graph, *program.feeds, precision=precision)
    assert abs(got - expected).max() < 1e-2 * abs(expected).max()


def test_threads_change_no_bit():
    program = pyramid_level(23, 17)
    one, five = (both(program.graph, *program.feeds, threads=n)[0] for n in (1, 5))
    np.testing.assert_array_equal(one, five)
