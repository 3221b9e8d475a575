"""Integer products are exact on every target, and Q/DQ graphs lower to them."""

import numpy as np
import pytest
from hypothesis import strategies as st

import fusewright as fw
from fusewright import scan
from fusewright.backends.cpu.kernels.micro import micro_kernel
from tests.kernels.support import BACKENDS, both, kernel_ops, runs, scan_kernels, widths

INT32 = np.dtype(np.int32)
BYTES = st.sampled_from(["uint8", "int8"])


def panel_dtypes(graph):
    nodes = [
        inner for node in graph.nodes for inner in getattr(node.attrs.get("body"), "nodes", [node])
    ]
    kernels = ("packed_matmul", "packed_conv", "depthwise_conv")
    return [node.inputs[1].dtype.name for node in nodes if node.op.name in kernels]


def full_range(make, shape, dtype):
    return make(shape, np.iinfo(dtype).min, np.iinfo(dtype).max, dtype)


def centered(draw, b, make, shape, zero_shapes):
    dtype = draw(BYTES)
    wide = b.Cast(full_range(make, shape, dtype), to=INT32)
    if draw(st.booleans()):
        return wide
    zero = full_range(
        draw(st.sampled_from([make, b.weights])), draw(st.sampled_from(zero_shapes)), dtype
    )
    return b.Sub(wide, b.Cast(zero, to=INT32))


def window(draw, rank, group):
    def each(low, high, count=rank):
        return [draw(st.integers(low, high)) for _ in range(count)]

    return {
        "group": group,
        "strides": each(1, 2),
        "dilations": each(1, 2),
        "pads": each(0, 2, 2 * rank),
    }


@st.composite
def integer_products(draw):
    b, filters = scan.ProgramBuilder(), draw(widths)
    right = draw(st.sampled_from(["any", "any", "small", "variable"]))

    def weights(shape, zero_shape):
        if right == "small":
            return b.weights(shape, -64, 64, INT32)
        return centered(draw, b, b.weights if right == "any" else b.data, shape, [[], zero_shape])

    if draw(st.booleans()):
        depth = draw(widths)
        y = b.MatMul(
            centered(draw, b, b.data, ["n", 9, depth], [[], [9, 1]]),
            weights([depth, filters], [filters]),
        )
    else:
        group, channels = draw(st.sampled_from([(1, 3), (1, 16), (1, 10), (2, 5), (filters, 1)]))
        filters = filters if channels == 1 else filters * group
        x = centered(draw, b, b.data, ["n", group * channels, 7, 9], [[]])
        w = weights(
            [filters, channels, draw(st.sampled_from([3, 1])), draw(st.sampled_from([3, 1]))],
            [filters, 1, 1, 1],
        )
        y = b.Conv(x, w, **window(draw, 2, group))
    return b.program(y, runs(n=[1, 3, 0]))


def test_integer_products_are_exact():
    scan_kernels(
        integer_products(), examples=70, under_test=["lower.narrow_matmul", "lower.narrow_conv"]
    )


@st.composite
def small_groups(draw):
    b, group = scan.ProgramBuilder(), draw(st.sampled_from([8, 6, 7, 17]))
    channels, each = (draw(st.sampled_from([4, 2, 1, 3, 8])) for _ in range(2))
    x = centered(draw, b, b.data, ["n", group * channels, 7, 9], [[]])
    w = b.weights([group * each, channels, 3, 3], -128, 127, INT32)
    return b.program(b.Conv(x, w, **window(draw, 2, group)), runs(n=[2]))


def test_small_groups_stay_exact_when_they_are_joined():
    scan_kernels(small_groups(), uses="packed_conv", examples=30)


@pytest.mark.parametrize(("group", "each", "left"), [(32, 4, 8), (6, 4, 2), (7, 4, 7), (4, 16, 4)])
def test_joined_groups_fill_a_vector(group, each, left):
    b = scan.ProgramBuilder()
    x = b.Cast(b.data([1, group * each, 9], dtype="uint8"), to=INT32)
    w = b.weights([group * each, each, 1], -128, 127, INT32)
    graph = b.finish(b.Conv(x, w, group=group, strides=[1], dilations=[1], pads=[0, 0]))
    nodes = fw.compile(graph, backend=BACKENDS["avx512"]).graph.walk()
    assert [node.attrs["group"] for node in nodes if "group" in node.attrs] == [left]


@pytest.mark.parametrize("target", BACKENDS)
@pytest.mark.parametrize("weight", [127, -128, 64, -64, 65])
def test_the_largest_sums_do_not_saturate(target, weight):
    b = scan.ProgramBuilder()
    x = b.Cast(b.data([3, 4100], dtype="uint8"), to=INT32)
    engine = fw.compile(
        b.finish(b.MatMul(x, np.full((4100, 5), weight, INT32))), backend=BACKENDS[target]
    )
    assert (engine.run({"x0": np.full((3, 4100), 255, np.uint8)})["y"] == 4100 * 255 * weight).all()
    micro = micro_kernel(BACKENDS[target].target, np.dtype(np.int8))
    in_bytes = micro and (abs(weight) <= 64 or not micro.saturates)
    assert panel_dtypes(engine.graph) == ["int8" if in_bytes else "int16"]


@st.composite
def quantized_networks(draw):
    """Steps are powers of two, so that float32 is exact and no tie can go two ways."""
    b, dtype = scan.ProgramBuilder(), np.dtype(draw(BYTES))
    channels = draw(st.sampled_from([8, 3, 20]))

    def pair(x, step):
        zero = np.array(draw(st.sampled_from([0, 5, 100])), dtype)
        scale = np.float32(step)
        return b.DequantizeLinear(b.QuantizeLinear(x, scale, zero), scale, zero)

    def weights(shape, axis):
        along = (
            [size if i == axis else 1 for i, size in enumerate(shape)]
            if draw(st.booleans())
            else []
        )
        scale = b.constant(2.0 ** b.weights(along, -8, -7, "int32").data, np.float32)
        return b.DequantizeLinear(
            b.weights(shape, -127, 127, "int8"),
            scale,
            b.weights(along, 0, draw(st.sampled_from([0, 3])), "int8"),
        )

    x = pair(b.data(["n", channels, 6, 6], -2, 2), 1 / 32)
    same = {"strides": (1, 1), "dilations": (1, 1), "pads": (1, 1, 1, 1)}
    group = draw(st.sampled_from([1, channels]))
    bias = b.DequantizeLinear(
        b.weights([channels], -99, 99, "int32"), np.float32(1 / 64), np.int32(0)
    )
    y = b.Conv(x, weights([channels, channels // group, 3, 3], 0), bias, group=group, **same)
    y = pair(b.Relu(y) if draw(st.booleans()) else y, 1 / 8)
    match draw(st.sampled_from(["add", "max", "average", "concat"])):
        case "add":
            y = b.Add(y, x)
        case "max":
            y = b.MaxPool(y, kernel_shape=(3, 3), ceil_mode=0, **same)
        case "average":
            y = b.AveragePool(y, kernel_shape=(2, 2), ceil_mode=0, count_include_pad=1, **same)
        case _:
            y = b.Concat(y, x, axis=1)
    y = pair(y, draw(st.sampled_from([1 / 8, 1 / 4])))
    rows = pair(b.Reshape(y, shape=(y.shape[0], y.size // y.shape[0])), 1 / 4)
    w = b.Transpose(weights([5, rows.shape[1]], 0), perm=(1, 0))
    return b.program(b.MatMul(rows, w), runs(n=[2, 1]))


def test_quantized_networks_stay_in_bytes():
    def check(program):
        graph = fw.compile(program.graph).graph
        assert not any(dtype.startswith("float") for dtype in panel_dtypes(graph))
        wide = [node for node in graph.nodes[:-1] if node.output.dtype.kind == "f"]
        assert not wide, graph
        return True

    scan_kernels(quantized_networks(), under_test="int8", valid=check, examples=20)


@pytest.mark.parametrize("flaw", ["scale along the sum", "float activations", "negative scale"])
def test_near_misses_stay_float(flaw):
    b = scan.ProgramBuilder()
    x = b.data([1, 4, 6], -100, 100, "int8")
    x = b.DequantizeLinear(x, np.float32(-0.5 if flaw == "negative scale" else 0.5), np.int8(3))
    if flaw == "negative scale":
        y = b.MaxPool(x, kernel_shape=[2], strides=[1], dilations=[1], pads=[0, 0], ceil_mode=0)
    else:
        scale = b.weights([6, 1] if flaw == "scale along the sum" else [5])
        w = b.DequantizeLinear(b.weights([6, 5], -100, 100, "int8"), scale, np.int8(0))
        y = b.MatMul(b.Relu(x) if flaw == "float activations" else x, w)
    program = b.program(y)
    graph = fw.compile(program.graph).graph
    assert "int8" not in panel_dtypes(graph) and "DequantizeLinear" in kernel_ops(graph)
    np.testing.assert_allclose(*both(program.graph, *program.feeds), rtol=1e-5, atol=1e-2)


@pytest.mark.parametrize("target", BACKENDS)
def test_one_byte_left_over_is_stored_as_one_byte(target):
    """The last column is stored after the next row has been, so a wider store would show."""
    b = scan.ProgramBuilder()
    y = b.MatMul(b.data([5, 17]), b.weights([17, 17]))
    program = b.program(b.QuantizeLinear(y, np.float32(0.16), np.uint8(137)))
    np.testing.assert_array_equal(*both(program.graph, *program.feeds, backend=BACKENDS[target]))


@pytest.mark.parametrize("target", ["avx512", "avx2", "sse4"])
@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((40, 8200, 1, 1), {}),
        ((40, 30, 3, 3), {"strides": (2, 1), "pads": (1, 1, 1, 1)}),
        ((40, 12, 2, 3), {}),
        ((38, 20, 3, 2), {"group": 2}),
    ],
)
def test_a_few_large_pairs_are_added_separately(target, shape, window):
    b, rng = scan.ProgramBuilder(), np.random.default_rng(0)
    w = rng.integers(-60, 60, shape, INT32)
    for _ in range(w.size // 400):
        o, c, i, j = (rng.integers(n) for n in shape)
        w[o, c // 2 * 2 :][:2, i, j] = rng.choice([127, -128, 100])
    attrs = {"group": 1, "strides": (1, 1), "dilations": (1, 1), "pads": (0, 0, 0, 0)} | window
    x = b.data(["n", shape[1] * attrs["group"], 5, 6], 200, 255, "uint8")
    program = b.program(b.Conv(b.Sub(b.Cast(x, to=INT32), 9), w, **attrs), runs(n=[2]))
    engine = fw.compile(program.graph, backend=BACKENDS[target])
    assert panel_dtypes(engine.graph) == ["int8"]
    expected = fw.compile(program.graph, backend="reference").run(*program.feeds)["y"]
    for runner in (engine, fw.compile(engine.graph, backend="reference")):
        np.testing.assert_array_equal(runner.run(*program.feeds)["y"], expected)


@pytest.mark.parametrize("target", ["avx512", "avx2", "sse4", "neon"])
@pytest.mark.parametrize(("channels", "largest"), [(34, False), (900, True)])
def test_winograd_is_chosen_for_integers_and_exact(target, channels, largest):
    b = scan.ProgramBuilder()
    x = b.data(["n", channels, "h", 7], 255 * largest, 255, "uint8")
    w = b.weights([37, channels, 3, 3], -255, -255 if largest else 255, INT32)
    window = {"group": 1, "strides": (1, 1), "dilations": (1, 1), "pads": (1, 0, 1, 2)}
    program = b.program(
        b.Conv(b.Sub(b.Cast(x, to=INT32), 0 if largest else 77), w, **window), runs(n=[2], h=[5])
    )
    engine = fw.compile(program.graph, backend=BACKENDS[target])
    assert "winograd_conv" in kernel_ops(engine.graph)
    expected = fw.compile(program.graph, backend="reference").run(*program.feeds)["y"]
    np.testing.assert_array_equal(engine.run(*program.feeds)["y"], expected)
