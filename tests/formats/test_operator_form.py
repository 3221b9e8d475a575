"""What ONNX Runtime's quantizers write in operator form, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import fusewright as fw
from tests.formats.models import Fixed, assert_same, floats, in_onnxruntime, parse, single

rng = np.random.default_rng(0)


def steps(*shape, dtype=np.uint8):
    limits = ml_dtypes.iinfo(dtype)
    return rng.integers(limits.min, limits.max + 1, shape).astype(dtype)


def scales(*shape):
    return Fixed(rng.uniform(0.01, 0.03, shape), np.float32)


def grid(scale, zero, dtype=np.uint8):
    return [Fixed(scale, np.float32), Fixed(zero, dtype)]


def tensor(*shape, dtype=np.uint8):
    return [steps(*shape, dtype=dtype), *grid(rng.uniform(0.01, 0.03), 70, dtype)]


OUT, IMAGE = grid(0.0317, 90), tensor(2, 3, 7, 6)
WEIGHTS = [Fixed(steps(8, 5, dtype=np.int8) // 2), scales(5), Fixed([0] * 5, np.int8)]
WINDOW = {"kernel_shape": [3, 2], "strides": [2, 1], "pads": [1, 0, 1, 1]}
GROUPS = Fixed(rng.permutation(48) // 16, np.int32)
ROWS = np.int64([[3, -1], [0, 3]])


def lstm(directions, *columns):
    w, r = (Fixed(steps(directions, n, 12, dtype=np.int8) // 2) for n in (4, 3))
    zero = Fixed(np.zeros((directions, *columns)), np.int8)
    usual = [Fixed(floats(rng, directions, 24)), None, floats(rng, directions, 1, 3), None, None]
    parameters = [scales(directions, *columns), zero, scales(directions, *columns), zero]
    return [floats(rng, 4, 1, 4), w, r, *usual, *parameters]


CASES = [
    ("QLinearAdd", [*tensor(4, 9), *tensor(9), *OUT], {}),
    ("QLinearAdd", [*tensor(9, dtype=np.int8) * 2, OUT[0]], {}),
    ("QLinearMul", [*tensor(4, 9), *tensor(4, 1), *OUT], {}),
    ("QLinearSigmoid", [*IMAGE, *grid(1 / 256, 0)], {}),
    ("QLinearLeakyRelu", [*IMAGE, *OUT], {"alpha": 0.2}),
    ("QLinearWhere", [steps(4, 9) > 99, *tensor(4, 9), *tensor(9), *OUT], {}),
    ("QLinearConcat", [*OUT, *tensor(4, 9), *tensor(4, 2)], {"axis": -1}),
    ("QLinearSoftmax", [*IMAGE, *grid(1 / 256, 0)], {"axis": 1, "opset": 13}),
    ("QLinearSoftmax", [*IMAGE, *grid(1 / 256, 0)], {"axis": 2, "opset": 11}),
    ("QLinearGlobalAveragePool", [*IMAGE, *OUT], {"channels_last": 0}),
    ("QLinearGlobalAveragePool", [*IMAGE, *OUT], {"channels_last": 1}),
    ("QLinearAveragePool", [*IMAGE, *OUT], WINDOW),
    ("QLinearAveragePool", [*IMAGE, *OUT], WINDOW | {"channels_last": 1, "count_include_pad": 1}),
    ("QGemm", [*tensor(6, 8), *WEIGHTS], {"alpha": 0.5}),
    ("QGemm", [*tensor(8, 6), *WEIGHTS, Fixed(range(0, 500, 100), np.int32), *OUT], {"transA": 1}),
    *[
        ("GatherBlockQuantized", [Fixed(steps(*shape, dtype=kind)), ROWS, scales(*blocks), zero], a)
        for kind, shape, blocks, zeros, more in [
            (ml_dtypes.int4, (7, 40), (7, 3), None, {}),
            (ml_dtypes.uint4, (7, 32), (7, 2), (7, 2), {}),
            (ml_dtypes.int4, (20, 6), (2, 6), (2, 6), {"quantize_axis": 0}),
            (ml_dtypes.int4, (20, 6), (2, 6), None, {"quantize_axis": 0, "gather_axis": 1}),
            (np.uint8, (7, 16), (7, 2), None, {}),
            (np.uint8, (7, 24), (7, 3), (7, 2), {}),
            (np.uint8, (7, 32), (7, 2), (7, 2), {"bits": 8}),
        ]
        for zero, a in [(zeros and Fixed(steps(*zeros, dtype=kind)), more | {"block_size": 16})]
    ],
    (
        "MatMulNBits",
        [floats(rng, 3, 48), Fixed(steps(5, 3, 8)), scales(15), None, GROUPS],
        {"K": 48, "N": 5, "block_size": 16, "bits": 4},
    ),
    ("DynamicQuantizeLSTM", lstm(1), {"hidden_size": 3, "outputs": 3}),
    ("DynamicQuantizeLSTM", lstm(2, 12), {"hidden_size": 3, "direction": "bidirectional"}),
]


def models():
    for op, operands, attrs in CASES:
        own = {name: value for name, value in attrs.items() if name != "opset"}
        model, feed = single(op, operands, domain="com.microsoft", **own)
        if "opset" in attrs:
            model.graph.node[0].attribute.append(
                onnx.helper.make_attribute("opset", attrs["opset"])
            )
        yield model, feed


@pytest.mark.parametrize(("model", "feed"), list(models()), ids=[case[0] for case in CASES])
def test_op(model, feed):
    got, expected = list(fw.compile(model).run(feed).values()), in_onnxruntime(model, feed)
    if model.graph.node[0].op_type == "QLinearSoftmax":  # Its table of exponentials is coarser.
        assert abs(np.int32(got[0]) - expected[0]).max() <= 1
    else:
        assert_same(got, expected)


def test_a_group_index_picks_zero_points_too():
    """ONNX Runtime ignores them when there is an index, so it runs the model that has none."""
    x, table = floats(rng, 3, 48), [Fixed(steps(5, 3, 8)), scales(15), Fixed(steps(10))]
    attrs = {"domain": "com.microsoft", "K": 48, "N": 5, "block_size": 16, "bits": 4}
    model, feed = single("MatMulNBits", [x, *table, Fixed(np.arange(48) // 16, np.int32)], **attrs)
    expected = in_onnxruntime(*single("MatMulNBits", [x, *table], **attrs))
    assert_same(fw.compile(model).run(feed).values(), expected)


NETWORK = """g (float[n, 3, 12, 12] x) => (float[n, 6] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, w0)  r = LeakyRelu(a)
    c = Conv<pads = [1, 1, 1, 1]>(r, w1)  s = Sigmoid(c)  m = Mul(s, r)  t = Add(m, a)
    j = Concat<axis = 1>(t, r)  p = AveragePool<kernel_shape = [2, 2]>(j)
    q = GlobalAveragePool(p)  f = Flatten(q)  y = Gemm<transB = 1>(f, w2, b2) }"""


def test_a_file_from_the_quantizer(tmp_path):
    tools = pytest.importorskip("onnxruntime.quantization", reason="onnxruntime is not installed")
    model = parse(NETWORK, 17)
    for name, shape in {"w0": (8, 3, 3, 3), "w1": (8, 8, 3, 3), "w2": (6, 16), "b2": (6,)}.items():
        model.graph.initializer.append(numpy_helper.from_array(floats(rng, *shape) / 4, name))
    feeds = [{"x": floats(rng, 2, 3, 12, 12)} for _ in range(4)]

    class Samples(tools.CalibrationDataReader):
        left = iter(feeds)

        def get_next(self):
            return next(self.left, None)

    path = tmp_path / "int8.onnx"
    options = {"activation_type": tools.QuantType.QUInt8, "per_channel": True, "reduce_range": True}
    tools.quantize_static(model, path, Samples(), tools.QuantFormat.QOperator, **options)
    quantized = onnx.load(path)
    assert sum(node.domain == "com.microsoft" for node in quantized.graph.node) == 8
    (got,), (expected,) = (
        fw.compile(path).run(feeds[0]).values(),
        in_onnxruntime(quantized, feeds[0]),
    )
    assert abs(got - expected).max() <= 1.01 * np.ptp(expected) / 200
