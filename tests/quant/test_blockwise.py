"""`quantize` with `block`."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import fusewright as fw
from fusewright.engine.models import to_onnx
from fusewright.ops.blockwise import DEQUANTIZE_BLOCKS
from fusewright.quant.blockwise import round_blocks
from tests.cli.support import call, report
from tests.formats.models import assert_same, floats, in_onnxruntime, parse

rng = np.random.default_rng(0)
X = {"x": floats(rng, 3, 40), "c": np.array(True)}


def model(body, w=None):
    made = parse(f"g (float[n, 40] x, bool c) => (float[?, ?] y) {{ {body} }}")
    tensors = {"w": floats(rng, 40, 40) if w is None else w, "bias": floats(rng, 40)}
    made.graph.initializer.extend(map(numpy_helper.from_array, tensors.values(), tensors))
    return made


def rounded(w, bits=4, block=32):
    operands = round_blocks(w, bits, block)
    return DEQUANTIZE_BLOCKS.reference(*operands, bits=bits, block=block, depth=len(w))


@pytest.mark.parametrize(("bits", "block", "error"), [(4, 16, 0.1), (4, 32, 0.1), (8, 128, 0.01)])
@pytest.mark.parametrize(
    "body",
    [
        "y = MatMul(x, w)",
        "y = Gemm<transB = 1, alpha = 0.5>(x, w, bias)",
        "t = Transpose(w)  y = MatMul(x, t)",
        """y = If(c) <then_branch = a () => (float[n, 40] p) { p = MatMul(x, w) },
            else_branch = b () => (float[n, 40] r) { q = MatMul(x, w)  r = Neg(q) }>""",
    ],
)
def test_products_stay_near_and_run_in_onnx_runtime(body, bits, block, error):
    graph = fw.quantize(original := model(body), weight_bits=bits, block=block, quiet=True)
    (exact,), (got,) = (fw.compile(each).run(X).values() for each in (original, graph))
    assert 0 < np.linalg.norm(got - exact) < error * np.linalg.norm(exact)
    saved = to_onnx(graph)
    assert "MatMulNBits" in str(saved.graph.node) and 'op_type: "MatMul"' not in str(
        saved.graph.node
    )
    assert [len(t.dims) for t in saved.graph.initializer].count(3) == 1
    assert_same([got], in_onnxruntime(saved, X))


@pytest.mark.parametrize("symmetric", [False, True])
def test_the_error_is_below_that_of_onnx_runtimes_quantizer(symmetric):
    tools = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
    w = np.float32(rng.standard_t(5, (40, 400)))
    theirs = tools.MatMulNBitsQuantizer(
        model("y = MatMul(x, w)", w), block_size=32, is_symmetric=symmetric
    )
    theirs.process()
    (matrix,) = in_onnxruntime(theirs.model.model, X | {"x": np.eye(40, dtype=np.float32)})
    assert np.square(rounded(w) - w).sum() < np.square(matrix - w).sum()


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_blocks_of_any_size_and_sign(dtype):
    limits, ramp = np.finfo(dtype), np.linspace(-1, 1, 32)
    columns = [0 * ramp, 0 * ramp - 3, abs(ramp), ramp * limits.tiny * 99, ramp * limits.max / 2]
    w = np.stack(columns, 1).astype(dtype)
    errors = abs(rounded(w).astype(np.float64) - w).max(0)
    assert (errors <= abs(w).max(0) / 7).all() and errors[1] < 0.01


def test_a_decoders_large_channels_count_for_more():
    text = """g (int64[b, n] input_ids) => (float[b, n, 40] logits) {
        x = Gather(table, input_ids)  logits = MatMul(x, w) }"""
    table, w = floats(rng, 40, 64) * np.float32([30, *[1] * 31] * 2), floats(rng, 64, 40)
    decoder = parse(text)
    decoder.graph.initializer.extend(map(numpy_helper.from_array, (table, w), ("table", "w")))
    graph = fw.quantize(decoder, weight_bits=4, block=32, quiet=True)
    (got,) = fw.compile(graph).run({"input_ids": np.arange(40)[None]})["logits"]
    assert np.linalg.norm(got - table @ w) < 0.6 * np.linalg.norm(table @ (rounded(w) - w))


def test_the_command(tmp_path):
    onnx.save(model("h = MatMul(x, w)  t = Transpose(h)  y = MatMul(h, t)"), tmp_path / "m.onnx")
    flags = ["--weight-bits", 4, "--block", 16, "-o", tmp_path / "q.onnx"]
    assert "1 of 2 layers have 4-bit" in call("quantize", tmp_path / "m.onnx", *flags).stdout
    assert fw.load(tmp_path / "q.onnx").op_types().count("dequantize_blocks") == 1
    again = report("quantize", tmp_path / "q.onnx", *flags)
    assert again["weight_bytes_after"] == again["weight_bytes_before"] and again["block"] == 16


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block": 24}, "one of 16, 32"),
        ({"block": 32, "weight_bits": 3}, "4 or 8 bits"),
        ({"block": 32, "data": [X]}, "without data"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(fw.FusewrightError, match=message):
        fw.quantize(model("y = MatMul(x, w)"), **options)
