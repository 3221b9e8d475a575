"""Winograd convolution, at every patch shape, and where its cost model picks it."""

import numpy as np
import pytest
from hypothesis import strategies as st

import fusewright as fw
from fusewright import scan
from fusewright.backends.cpu.passes import winograd
from tests.kernels.support import both, kernel_ops, runs, scan_kernels
from tests.kernels.test_product import with_epilogue

PLAIN = {"group": 1, "strides": (1, 1), "dilations": (1, 1), "pads": (1, 1, 1, 1)}


@pytest.fixture(params=winograd.PATCHES[1:], ids=str)
def forced(request, monkeypatch):
    monkeypatch.setattr(winograd, "PATCHES", [request.param])
    monkeypatch.setattr(winograd, "SMALLEST_GROUP", 1)
    return request.param


@st.composite
def windows(draw, patch):
    """A window that `patch` can serve, and the attributes of its convolution."""
    window = [draw(st.sampled_from([3, 3, 2, 5, 7, *[1] * (length == 1)])) for length in patch]
    axes = draw(st.sampled_from([2, 3, 1 if patch[0] == 1 else 2]))
    window = [draw(st.sampled_from([3, 1, 2])), *window][-axes:]
    dilations = [draw(st.sampled_from([1, 1, 2, 3])) for _ in window]
    pads = [draw(st.integers(0, 2)) for _ in window * 2]
    for axis, (taps, apart) in enumerate(zip(window, dilations, strict=True)):
        pads[draw(st.sampled_from([axis, axis + len(window)]))] += max((taps - 1) * apart - 2, 0)
    attrs = {"strides": [1] * len(window), "dilations": dilations, "pads": pads}
    return window, attrs | {"group": draw(st.sampled_from([1, 3, 1, 2]))}


SIZES = runs(n=[1, 2, 0, 1], d=[5, 3, 4, 3], h=[7, 21, 4, 3], w=[9, 134, 4, 3])


@st.composite
def convs(draw, patch):
    b, (window, attrs) = scan.ProgramBuilder(), draw(windows(patch))
    channels, filters = (draw(st.sampled_from([16, 3, 9, 24, 70])) for _ in range(2))
    x = b.data(["n", channels * attrs["group"], *"dhw"[-len(window) :]])
    w = b.weights([filters * attrs["group"], channels, *window])
    return b.program(with_epilogue(draw, b, b.Conv(x, w, **attrs), 1), SIZES)


@st.composite
def convs_of_bytes(draw, patch):
    b, (window, attrs) = scan.ProgramBuilder(), draw(windows(patch))
    channels, filters = (draw(st.sampled_from([16, 2, 10, 34])) for _ in range(2))
    low, dtype = draw(st.sampled_from([(0, "uint8"), (-128, "int8")]))
    x = b.data(["n", channels * attrs["group"], *"dhw"[-len(window) :]], low, low + 255, dtype)
    centered = b.Sub(b.Cast(x, to=np.dtype("int32")), draw(st.sampled_from([0, 77])))
    w = b.weights([filters * attrs["group"], channels, *window], -128, 127, "int32")
    return b.program(b.Conv(centered, w, **attrs), SIZES)


def test_each_patch_shape(forced):
    scan_kernels(convs(forced), shares=["winograd_conv"], examples=7, min_success=7)


def test_each_patch_shape_in_integers(forced):
    scan_kernels(convs_of_bytes(forced), uses="winograd_conv", examples=4, min_success=4)


@pytest.mark.parametrize("signs", ["equal", "alternating"])
@pytest.mark.parametrize(
    ("channels", "weight", "patch"),
    [
        (114, 128, (4, 4)),
        (116, 128, (2, 2)),
        (2, 227, (4, 4)),
        (2, 228, (2, 2)),
        (916, 255, (2, 2)),
        (918, 255, None),
    ],
)
def test_integers_get_the_largest_patch_that_cannot_overflow(
    channels, weight, patch, signs, monkeypatch
):
    monkeypatch.setattr(winograd, "PATCHES", [(4, 4), (2, 2)])
    b, steps = scan.ProgramBuilder(), np.array([1, 1 if signs == "equal" else -1, 1], "int32")
    w = np.broadcast_to(-weight * np.outer(steps, steps), (16, channels, 3, 3))
    x = b.Cast(b.data([40, channels, 8, 8], 0, 255, "uint8"), to=w.dtype)
    graph = b.finish(b.Conv(x, b.constant(w), **PLAIN))
    extremes = np.random.default_rng(0).integers(0, 2, (40, 1, 8, 8), "uint8") * 255
    extremes[0] = 255
    chosen = [n.attrs["patch"] for n in fw.compile(graph).graph.walk() if "patch" in n.attrs]
    assert chosen == [patch] * bool(patch)
    np.testing.assert_array_equal(*both(graph, {"x0": extremes.repeat(channels, 1)}))


@pytest.mark.parametrize(("window", "apart", "group"), [((3, 3), (1, 1), 1), ((2, 4), (2, 1), 2)])
def test_values_that_are_not_finite_reach_only_their_own_windows(forced, window, apart, group):
    b, attrs = scan.ProgramBuilder(), PLAIN | {"dilations": apart, "group": group}
    w = b.weights([20, 16 // group, *window])
    program = b.program(b.Conv(b.data([1, 16, 13, 13]), w, **attrs))
    (x,) = program.feeds[0].values()
    x[0, 3, 0, 0], x[0, 5, 6, 5], x[0, 15, 12, 9] = np.inf, -np.inf, np.nan
    got, expected = both(program.graph, program.feeds[0])
    assert 0 < np.isnan(expected).sum() < np.isinf(expected).sum()
    np.testing.assert_allclose(got, expected, rtol=0, atol=2e-4)


def test_an_infinity_in_a_volume_reaches_only_its_own_windows(forced):
    b, attrs = scan.ProgramBuilder(), {"strides": (1, 1, 1), "dilations": (2, 1, 1)}
    x, w = b.data([2, 16, 6, 7, 9]), b.weights([20, 8, 2, 3, 3])
    program = b.program(b.Conv(x, w, group=2, pads=(1, 1, 1, 0, 1, 1), **attrs))
    program.feeds[0][x.name][1, 11, 3, 2, 5] = np.inf
    assert "winograd_conv" in kernel_ops(fw.compile(program.graph).graph)
    got, expected = both(program.graph, program.feeds[0])
    assert np.isinf(expected).sum() == 10 * 2 * 3 * 3
    np.testing.assert_allclose(got, expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize(
    ("channels", "changes", "skip", "chosen"),
    [
        (32, {}, (), True),
        (32, {}, ["winograd"], False),
        (32, {"strides": (2, 1)}, (), False),
        (32, {"dilations": (1, 2)}, (), True),
        (32, {"group": 2}, (), True),
        (32, {"group": 4}, (), False),
        (1, {}, (), False),
    ],
)
def test_where_it_is_chosen(channels, changes, skip, chosen):
    b, attrs = scan.ProgramBuilder(), PLAIN | changes
    w = b.weights([64, channels // attrs["group"], 3, 3])
    engine = fw.compile(b.finish(b.Conv(b.data([1, channels, 40, 40]), w, **attrs)), skip=skip)
    assert ("winograd_conv" in kernel_ops(engine.graph)) == chosen


def squares(b, y):
    return b.ReduceSum(b.Mul(y, y), axes=[1])


def pooled(b, y):
    window = {name: PLAIN[name] for name in ("strides", "dilations", "pads")}
    return b.MaxPool(y, kernel_shape=(3, 3), ceil_mode=0, **window)


def layer_norm(b, y, epsilon):
    return b.LayerNormalization(y, b.weights([40]), b.weights([40]), epsilon=epsilon)


def branch(b, y):
    inner = fw.extend.Builder()
    body = inner.finish(inner.Floor(inner.input("y", y.dtype, y.shape)))
    return b.op("If", b.Greater(b.data([]), 0), y, then_branch=body, else_branch=body)


MAGNIFYING = {
    "comparison": lambda b, y: b.Greater(y, 0),
    "pooled": lambda b, y: b.Equal(pooled(b, b.Relu(y)), 0),
    "rounding": lambda b, y: b.Ceil(b.Transpose(y, perm=(0, 1, 3, 2))),
    "cast": lambda b, y: b.Cast(y, to=np.dtype(bool)),
    "branch": branch,
    "root": lambda b, y: b.Pow(b.Abs(y), 0.25),
    "logarithm": lambda b, y: b.Log(b.Add(b.Abs(y), 1e-9)),
    "unit length": lambda b, y: b.Div(y, b.Max(b.Sqrt(squares(b, y)), 1e-12)),
    "numerator": lambda b, y: b.Div(y, b.data([40], 1e-8, 2e-8)),
    "reciprocal": lambda b, y: b.Mul(y, b.Reciprocal(b.data([40], 1e-8, 2e-8))),
    "norm": lambda b, y: layer_norm(b, y, 1e-12),
}
HARMLESS = {
    "scale": lambda b, y: b.Div(y, 1e-6),
    "guarded division": lambda b, y: b.Div(y, b.Add(b.Abs(y), 1)),
    "guarded root": lambda b, y: b.Div(y, b.Sqrt(b.Add(squares(b, y), 1e-5))),
    "guarded logarithm": lambda b, y: b.Log(b.Add(b.Exp(y), 1)),
    "norm": lambda b, y: layer_norm(b, y, 1e-5),
    "another layer": lambda b, y: b.Greater(b.MatMul(y, b.weights([40, 8])), 0),
}


def ending_in(tail):
    b = scan.ProgramBuilder()
    y = b.Conv(b.data([1, 32, 40, 40], 0, 1), b.weights([64, 32, 3, 3], 0, 1), **PLAIN)
    return b.program(tail(b, y))


@pytest.mark.parametrize("tail", MAGNIFYING)
def test_an_empty_region_stays_exact_where_noise_would_grow(tail):
    program = ending_in(MAGNIFYING[tail])
    feed = program.feeds[0]
    next(iter(feed.values()))[:, :, 5:22] = 0
    engine = fw.compile(program.graph)
    assert "winograd_conv" not in [node.op.name for node in engine.graph.walk()]
    got, expected = (
        y[:, :, 7:20] if tail != "rounding" else y[..., 7:20] for y in both(program.graph, feed)
    )
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("tail", HARMLESS)
def test_it_stays_where_noise_stays_small(tail):
    assert "winograd_conv" in kernel_ops(fw.compile(ending_in(HARMLESS[tail]).graph).graph)


def test_only_the_layer_before_a_comparison_is_direct():
    def tail(b, y):
        return b.Greater(b.Conv(b.Relu(y), b.weights([64, 64, 3, 3]), **PLAIN), 0)

    ops = kernel_ops(fw.compile(ending_in(tail).graph).graph)
    assert [op for op in ops if op.endswith("_conv")] == ["winograd_conv", "packed_conv"]
