"""The ops that run in our NumPy code or in `onnx.reference`, against other implementations."""

import numpy as np
import pytest

import fusewright as fw
from fusewright.engine.models import to_onnx
from fusewright.formats.onnx.numpy_forms import NUMPY_FORMS
from fusewright.formats.onnx.opaque import FALLBACK, IN_NUMPY
from fusewright.formats.onnx.support import THROUGH_REFERENCE
from tests.formats.models import assert_same, in_onnxruntime, run, single
from tests.formats.whole_nodes import USES, listed


@pytest.mark.parametrize(("model", "feed"), USES, ids=[m.graph.node[0].op_type for m, _ in USES])
def test_agrees_with_onnxruntime(model, feed):
    expected, graph = in_onnxruntime(model, feed), fw.load(model)
    assert_same(fw.compile(graph, threads=1).run(feed).values(), expected)
    assert_same(run(fw.load(to_onnx(graph)), feed), expected)


def test_each_op_that_stays_whole_is_compared():
    whole = (node for model, _ in USES for node in fw.load(model).walk())
    compared = {node.attrs["op_type"] for node in whole if node.op in (IN_NUMPY, FALLBACK)}
    by_others = {"Dropout", "ImageDecoder", "DequantizePacked", "SequenceExtend"}
    assert compared | by_others == {*NUMPY_FORMS, *THROUGH_REFERENCE}


@pytest.mark.parametrize("opset", [12, 22])
@pytest.mark.parametrize("rate", [None, 0.1, 0.75])
def test_dropout_while_training(rate, opset):
    data = np.linspace(1, 2, 20_000, dtype=np.float32)
    operands = [data, rate and np.array(rate, np.float32), np.array(True)]
    model, feed = single("Dropout", operands, outputs=2, seed=3, opset=opset)
    (y, kept), (theirs, mask) = fw.compile(model).run(feed).values(), in_onnxruntime(model, feed)
    assert abs(kept.mean() - mask.mean()) < 0.02
    assert_same([y[kept & mask], y != 0], [theirs[kept & mask], kept])


@pytest.mark.parametrize("pixel_format", ["RGB", "BGR", "Grayscale"])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("suffix", [".png", ".bmp", ".tiff", ".pnm", ".webp", ".jpg", ".jp2"])
def test_image_decoder(suffix, channels, pixel_format):
    """ONNX Runtime lacks it. The two libraries weigh colours to gray with different roundings."""
    cv2 = pytest.importorskip("cv2", reason="opencv is not installed")
    ramp = np.add.outer(np.arange(40), np.arange(48))[..., None] * [1, 2, 3][:channels] % 256
    data = cv2.imencode(suffix, np.uint8(ramp))[1]
    flag = cv2.IMREAD_GRAYSCALE if pixel_format == "Grayscale" else cv2.IMREAD_COLOR
    expected = np.atleast_3d(cv2.imdecode(data, flag))[..., :: -1 if pixel_format == "RGB" else 1]
    model, feed = single("ImageDecoder", [data], pixel_format=pixel_format)
    got = fw.compile(model).run(feed)["y0"]
    assert (got.shape, got.dtype) == (expected.shape, np.uint8)
    assert abs(np.int32(got) - expected).max() <= (pixel_format == "Grayscale")


PACKED = """Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ2_XXS IQ2_XS IQ3_XXS IQ1_S IQ4_NL
    IQ3_S IQ2_S IQ4_XS IQ1_M TQ1_0 TQ2_0 MXFP4 NVFP4"""


@pytest.mark.parametrize("name", PACKED.split())
def test_dequantize_packed(name):
    """ONNX Runtime lacks it. These are the formats that GGUF's own package decodes."""
    gguf = pytest.importorskip("gguf", reason="gguf is not installed")
    kind = gguf.GGMLQuantizationType[name]
    count, size = gguf.GGML_QUANT_SIZES[kind]
    data = np.random.default_rng(0).integers(0, 256, (8, 2 * size), np.uint8)
    attrs = {"format": f"gguf:{name.lower()}", "shape": [8, 2 * count], "opset": 29}
    model, feed = single("DequantizePacked", [data.ravel()], **attrs)
    with np.errstate(all="ignore"):
        assert_same(fw.compile(model).run(feed).values(), [gguf.dequantize(data, kind)])


@pytest.mark.parametrize("position", [-3, 3])
def test_an_insertion_outside_the_sequence_is_an_error(position):
    item, at = np.float32([1]), np.array(position)
    model, feed = listed("y = SequenceInsert(s, a, at)", s=[item, item], a=item, at=at)
    with pytest.raises(fw.FusewrightError, match="outside a sequence of 2"):
        fw.compile(model).run(feed)
