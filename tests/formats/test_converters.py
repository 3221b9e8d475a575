"""Random uses of each op, read, saved and read again, against ONNX Runtime."""

import numpy as np
import pytest

import fusewright as fw
from tests.formats.models import Fixed, check, floats, single

DRAWS = []


def drawn(draw):
    DRAWS.append(draw)
    return draw


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def ints(rng, low, high, count):
    return rng.integers(low, high + 1, count).tolist()


def argument(rng, data, dtype=np.int64):
    """A constant, or the same numbers as an input."""
    return pick(rng, Fixed, np.array)(data, dtype)


@drawn
def slices(rng):
    starts, ends = ([pick(rng, *range(-7, 8), 2**62, -(2**62)) for _ in "ab"] for _ in "ab")
    steps = Fixed([pick(rng, 1, 2, -1, -3) for _ in "ab"])
    operands = [argument(rng, starts), argument(rng, ends), argument(rng, [-1, 0]), steps]
    return "Slice", [floats(rng, 5, 2, 6), *operands], {"dynamic": pick(rng, (), (0, 2))}


@drawn
def reshapes(rng):
    shape = pick(rng, [0, -1], [-1, 0, 2], [4, 0, 0, -1], [-1], [2, 2, 3, 2], [0, 0, 0])
    return "Reshape", [floats(rng, 4, 3, 2), argument(rng, shape)], {"dynamic": (0, 1)}


@drawn
def pads(rng):
    mode = pick(rng, "constant", "edge", "reflect", "wrap")
    amounts = argument(rng, ints(rng, -1 if mode == "constant" else 0, 2, 4))
    operands = [floats(rng, 4, 5), amounts, Fixed(1.5, np.float32)]
    return "Pad", operands, {"mode": mode, "dynamic": (1,)}


def window(rng, rank):
    attrs = {"strides": ints(rng, 1, 3, rank), "dynamic": pick(rng, (), (0, 2))}
    auto_pad = pick(rng, "NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    if auto_pad == "NOTSET":
        return attrs | {"pads": ints(rng, 0, 2, 2 * rank), "dilations": ints(rng, 1, 2, rank)}
    return attrs | {"auto_pad": auto_pad}


@drawn
def convolutions(rng):
    rank, op = pick(rng, 1, 2, 3), pick(rng, "Conv", "ConvTranspose")
    w = Fixed(floats(rng, 4, 2, *ints(rng, 3, 4, rank)))
    attrs = window(rng, rank) | {"group": 2, "opset": pick(rng, 7, 11, 22)}
    if op == "ConvTranspose" and "pads" in attrs:
        attrs["output_padding"] = [int(rng.integers(stride)) for stride in attrs["strides"]]
    return op, [floats(rng, 2, 4, *ints(rng, 7, 9, rank)), w, Fixed(floats(rng, 4))], attrs


@drawn
def pools(rng):
    rank, op = pick(rng, 1, 2), pick(rng, "MaxPool", "AveragePool", "LpPool")
    attrs = window(rng, rank) | {"kernel_shape": ints(rng, 3, 4, rank), "opset": 22}
    if "pads" in attrs:
        attrs["ceil_mode"] = pick(rng, 0, 1)
    if op == "AveragePool":
        attrs["count_include_pad"] = pick(rng, 0, 1)
    if op == "MaxPool":
        attrs |= {"outputs": 2, "storage_order": pick(rng, 0, 1)}
    return op, [floats(rng, 2, 2, *ints(rng, 7, 10, rank))], attrs


@drawn
def resizes(rng):
    attrs = {
        "mode": pick(rng, "nearest", "linear", "cubic"),
        "coordinate_transformation_mode": pick(
            rng, "half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"
        ),
        "nearest_mode": pick(rng, "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
        "dynamic": pick(rng, (), (2, 3)),
    }
    scales = argument(rng, [1, 1, pick(rng, 0.5, 2, 4), pick(rng, 0.5, 2)], np.float32)
    target = pick(rng, [scales], [None, argument(rng, [1, 2, 16, 3])])
    return "Resize", [floats(rng, 1, 2, 4, 6), None, *target], attrs


@drawn
def old_forms(rng):
    x, scales = floats(rng, 2, 4, 4, 6), Fixed([1, 1, 2, 1.5], np.float32)
    op, more, opset, attrs = pick(
        rng,
        ("Softmax", [], 9, {"axis": pick(rng, 1, 2)}),
        ("LogSoftmax", [], 11, {}),
        ("Clip", [], 7, {"min": -0.5}),
        ("Pad", [], 7, {"pads": ints(rng, 0, 2, 8), "value": 2.0}),
        ("Slice", [], 9, {"starts": [1, -3], "ends": [9, -1]}),
        ("Split", [], 11, {"split": [1, 3], "axis": 1, "outputs": 2}),
        ("TopK", [], 9, {"k": 2, "outputs": 2}),
        ("Upsample", [scales], 9, {"mode": pick(rng, "nearest", "linear")}),
        ("Resize", [Fixed([1, 1, 0.5, 0.5], np.float32)], 10, {}),
        ("Unsqueeze", [], 11, {"axes": [-1, 0]}),
    )
    return op, [x, *more], attrs | {"opset": opset, "dynamic": (0, 2)}


@drawn
def reductions(rng):
    op = "Reduce" + pick(rng, "Sum", "Mean", "Max", "Prod", "L1", "L2", "LogSumExp", "SumSquare")
    axes = argument(rng, pick(rng, [0], [-1, 1], [2, 0, 1]))
    return op, [floats(rng, 3, 2, 4), axes], {"keepdims": pick(rng, 0, 1), "dynamic": (0,)}


@drawn
def normalizations(rng):
    def weights(*shape):
        return [Fixed(floats(rng, *shape)), Fixed(floats(rng, *shape))]

    op, more, attrs = pick(
        rng,
        ("LayerNormalization", weights(3, 5), {"axis": 2, "outputs": 3}),
        ("InstanceNormalization", weights(4), {}),
        ("GroupNormalization", weights(4), {"num_groups": 2}),
        ("LRN", [], {"size": 3, "alpha": 0.5}),
        ("LpNormalization", [], {"axis": 1, "p": pick(rng, 1, 2)}),
        ("Softmax", [], {"axis": 1}),
        ("Hardmax", [], {"axis": 2}),
    )
    return op, [floats(rng, 2, 4, 3, 5), *more], attrs | {"dynamic": (0,)}


@drawn
def einsums(rng):
    equation = pick(rng, "ab,bc", "aab->ba", "abc,adc->adb", "ab,bc,cd->ad", "a,b->ba", "ab,ab->")
    sizes = dict(zip("abcd", ints(rng, 1, 4, 4), strict=True))
    terms = equation.partition("->")[0].split(",")
    return "Einsum", [floats(rng, *map(sizes.get, term)) for term in terms], {"equation": equation}


@drawn
def recurrences(rng):
    op, gates = pick(rng, ("RNN", 1), ("GRU", 3), ("LSTM", 4))
    direction, count = pick(rng, ("forward", 1), ("reverse", 1), ("bidirectional", 2))
    w, r, bias = (floats(rng, count, *s) for s in ((gates * 3, 4), (gates * 3, 3), (gates * 6,)))
    lengths = pick(rng, None, np.array([5, 2], np.int32))
    operands = [floats(rng, 5, 2, 4), Fixed(w), argument(rng, r, np.float32), Fixed(bias), lengths]
    operands.append(pick(rng, None, floats(rng, count, 2, 3)))
    attrs = {"direction": direction, "hidden_size": 3, "outputs": 2, "dynamic": (0, 1)}
    if op == "GRU":
        attrs["linear_before_reset"] = pick(rng, 0, 1)
    if op == "LSTM":
        operands += [floats(rng, count, 2, 3), pick(rng, None, Fixed(floats(rng, count, 9)))]
        attrs["outputs"] = 3
    return op, operands, attrs | pick(rng, {}, {"clip": 0.7})


@drawn
def indexings(rng):
    x, index = floats(rng, 3, 4, 5), rng.integers(-3, 3, (3, 2, 1))
    op, more, attrs = pick(
        rng,
        ("GatherND", [index], {"batch_dims": pick(rng, 0, 1)}),
        ("Trilu", [argument(rng, -1)], {"upper": pick(rng, 0, 1)}),
        ("Tile", [argument(rng, [2, 1, 3])], {}),
        ("CumSum", [argument(rng, 1)], {"exclusive": 1, "reverse": pick(rng, 0, 1)}),
        ("TopK", [argument(rng, [2])], {"axis": 1, "largest": pick(rng, 0, 1), "outputs": 2}),
        ("Compress", [np.array([True, False, True])], {"axis": 1}),
        ("ScatterElements", [index, floats(rng, 3, 2, 1)], {"axis": 1, "reduction": "add"}),
        ("ReverseSequence", [np.array([1, 3, 2, 3])], {}),
    )
    return op, [x, *more], attrs | {"dynamic": (0, 2)}


@drawn
def grid_samples(rng):
    attrs = {
        "mode": pick(rng, "nearest", "linear", "cubic"),
        "padding_mode": pick(rng, "zeros", "border", "reflection"),
        "align_corners": pick(rng, 0, 1),
    }
    return "GridSample", [floats(rng, 2, 3, 4, 5), floats(rng, 2, 3, 4, 2)], attrs


@drawn
def region_pools(rng):
    rois = np.float32(
        [[pick(rng, 0, 1), *rng.uniform(-2, 8, 2), *rng.uniform(6, 20, 2)] for _ in "abc"]
    )
    return (
        "MaxRoiPool",
        [floats(rng, 2, 3, 6, 7), rois],
        {"pooled_shape": [2, 4], "spatial_scale": 0.5},
    )


@drawn
def integer_products(rng):
    x = rng.integers(0, 256, (2, 3, 5, 5), np.uint8)
    op, shape = pick(rng, ("ConvInteger", (4, 3, 3, 3)), ("MatMulInteger", (5, 4)))
    w = argument(rng, rng.integers(0, 256, shape), np.uint8)
    zeros = [argument(rng, rng.integers(256), np.uint8) for _ in "xw"]
    return op, [x, w, *zeros], {"pads": [1, 0, 2, 1]} if op == "ConvInteger" else {}


@drawn
def quantizations(rng):
    shape, attrs = pick(
        rng, ((), {}), ((4,), {"axis": 1}), ((3, 4, 2), {"axis": 2, "block_size": 3})
    )
    scale, zero = Fixed(rng.uniform(0.01, 0.1, shape), np.float32), rng.integers(-9, 9, shape)
    steps = rng.integers(-128, 128, (3, 4, 5), np.int8)
    op, x = pick(rng, ("QuantizeLinear", floats(rng, 3, 4, 5)), ("DequantizeLinear", steps))
    return op, [x, scale, Fixed(zero, np.int8)], attrs


SEEDS = range(25)


def models():
    uses = (draw(np.random.default_rng(seed)) for draw in DRAWS for seed in SEEDS)
    return [single(op, operands, **attrs) for op, operands, attrs in uses]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("draw", [pytest.param(draw, id=draw.__name__) for draw in DRAWS])
def test_agrees_with_onnxruntime(draw, seed):
    op, operands, attrs = draw(np.random.default_rng(seed))
    graph = check(*single(op, operands, **attrs), compiled=seed < 3)
    assert "onnx_reference" not in graph.op_types()


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_sequence_length_must_fit_the_sequence(op, gates, backend):
    rng = np.random.default_rng(0)
    operands = [floats(rng, 3, 2, 4), *(Fixed(floats(rng, 1, 4 * gates, 4)) for _ in "wr"), None]
    model, feed = single(op, [*operands, np.int32([3, 0])], hidden_size=4, dynamic=(0,))
    engine = fw.compile(model, backend=backend)
    assert not engine.run(feed)["y0"][:, :, 1].any()
    for lengths in ([4, 1], [2, -1]):
        with pytest.raises(fw.FusewrightError, match=f"{op} node .* sequence length"):
            engine.run(feed | {"x4": np.int32(lengths)})
        with pytest.raises(fw.FusewrightError, match=f"{op} node .* sequence length"):
            fw.load(single(op, [*operands, Fixed(lengths, np.int32)], hidden_size=4)[0])


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample_far_outside_the_image(padding, mode, align_corners):
    far = [1e9, -1e9, 2e7, 1e30, *([] if padding == "reflection" else [np.inf, -np.inf])]
    grid = np.float32([[[(x, 0) for x in far], [(x, -x) for x in far]]])
    attrs = {"mode": mode, "padding_mode": padding, "align_corners": align_corners}
    image = np.float32([[[[1, 1], [1, 1]], [[2, 3], [2, 3]]]])
    model, feed = single("GridSample", [image, grid], dynamic=(2, 3), **attrs)
    flat, ramp = fw.compile(model).run(feed)["y0"][0]
    np.testing.assert_allclose(flat, padding != "zeros", atol=1e-6)
    if padding == "border":
        np.testing.assert_allclose(ramp, np.where(grid[0, ..., 0] > 0, 3, 2), atol=1e-6)
