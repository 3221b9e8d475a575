"""ONNX Runtime's rarer ops, one at a time and in the files that its own tools write."""

import numpy as np
import onnx
import pytest

import fusewright as fw
from fusewright.engine.models import to_onnx
from tests.formats.contrib_nodes import STAND_INS, USES
from tests.formats.models import assert_same, floats, in_onnxruntime, parse, run

ort = pytest.importorskip("onnxruntime", reason="onnxruntime is not installed")
tools = pytest.importorskip("onnxruntime.quantization")


def names(uses):
    return [model.graph.node[0].op_type for model, *_ in uses]


@pytest.mark.parametrize(("model", "feed"), USES, ids=names(USES))
def test_agrees_with_onnxruntime(model, feed):
    expected, graph = in_onnxruntime(model, feed), fw.load(model)
    assert_same(fw.compile(graph, threads=1).run(feed).values(), expected)
    assert_same(run(fw.load(to_onnx(graph)), feed), expected)


@pytest.mark.parametrize(("model", "feed", "text"), STAND_INS, ids=names(STAND_INS))
def test_agrees_with_standard_nodes(model, feed, text):
    spelled = onnx.load_from_string(model.SerializeToString())
    spelled.opset_import[1].version = 17
    del spelled.graph.node[:]
    spelled.graph.node.extend(parse(f"g () => () {{ {text} }}").graph.node)
    assert_same(fw.compile(model).run(feed).values(), in_onnxruntime(spelled, feed))


def agrees(path, feed, ops):
    assert set(ops.split()) <= {node.op_type for node in onnx.load(path).graph.node}
    assert_same(fw.compile(path).run(feed).values(), in_onnxruntime(path, feed))


def optimized(source, path, level):
    options = ort.SessionOptions()
    options.graph_optimization_level, options.optimized_model_filepath = level, str(path)
    options.log_severity_level = 4
    ort.InferenceSession(source, options, disabled_optimizers=["NchwcTransformer"])
    return path


IDS = np.random.default_rng(0).integers(0, 50, (2, 6))
TEXT = {"input_ids": IDS, "attention_mask": np.int64(np.arange(6) < [[6], [4]])}
TEXT["token_type_ids"] = IDS % 2


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    torch = pytest.importorskip("torch", reason="torch is not installed")
    transformers = pytest.importorskip("transformers", reason="transformers is not installed")
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    config = transformers.BertConfig(**sizes, num_attention_heads=2, initializer_range=0.2)
    model = transformers.BertModel(config, add_pooling_layer=False).eval()

    class Encoder(torch.nn.Module):
        """The layers of the library's model, with the mask as ONNX Runtime's patterns know it."""

        def __init__(self):
            super().__init__()
            self.embeddings, (self.layer,) = model.embeddings, model.encoder.layer

        def forward(self, ids, mask, types):
            e, own = self.embeddings, self.layer.attention.self
            x = e.word_embeddings(ids) + e.token_type_embeddings(types)
            x = e.LayerNorm(x + e.position_embeddings(e.position_ids[:, : ids.shape[1]]))
            q, k, v = (f(x).view(*x.shape[:2], 2, 16) for f in (own.query, own.key, own.value))
            scores = q.permute(0, 2, 1, 3) @ k.permute(0, 2, 3, 1) / 4
            scores = scores + (1.0 - mask[:, None, None].float()) * -10000.0
            y = (scores.softmax(-1) @ v.permute(0, 2, 1, 3)).permute(0, 2, 1, 3)
            x = self.layer.attention.output(y.reshape(*x.shape[:2], 32), x)
            return self.layer.output(self.layer.intermediate(x), x)

    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 10
    path, axes = tmp_path_factory.mktemp("bert") / "bert.onnx", {0: "batch", 1: "tokens"}
    options = {"input_names": list(TEXT), "dynamic_axes": dict.fromkeys(TEXT, axes)}
    inputs = tuple(map(torch.tensor, TEXT.values()))
    torch.onnx.export(Encoder().eval(), inputs, path, dynamo=False, opset_version=14, **options)
    return path


@pytest.mark.filterwarnings("ignore")
def test_the_transformer_optimizer_and_then_the_quantizer(bert, tmp_path):
    from onnxruntime.transformers.optimizer import optimize_model

    fused, small = tmp_path / "fused.onnx", tmp_path / "small.onnx"
    optimize_model(str(bert), "bert", 2, 32, opt_level=0).save_model_to_file(str(fused))
    feed = {info.name: TEXT[info.name] for info in onnx.load(fused).graph.input}
    feed = {x.name: feed[x.name].astype(x.dtype) for x in fw.load(fused).inputs}
    agrees(fused, feed, "EmbedLayerNormalization Attention SkipLayerNormalization BiasGelu")
    for per_channel in (False, True):
        options = {"per_channel": per_channel, "reduce_range": True}
        tools.quantize_dynamic(fused, small, extra_options={"DefaultTensorType": 1}, **options)
        agrees(small, feed, "QEmbedLayerNormalization QAttention")


@pytest.mark.filterwarnings("ignore")
def test_a_session_that_saves_what_it_optimized(bert, tmp_path):
    level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    agrees(optimized(bert, tmp_path / "a.onnx", level), TEXT, "LayerNormalization BiasGelu")
    tools.quantize_dynamic(bert, small := tmp_path / "small.onnx", reduce_range=True)
    agrees(optimized(small, tmp_path / "b.onnx", level), TEXT, "DynamicQuantizeMatMul")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [0, 1])
def test_the_bitsandbytes_quantizer(bert, kind, tmp_path):
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    quantizer = MatMulBnb4Quantizer(onnx.load(bert), kind, 16)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path := tmp_path / "small.onnx"))
    agrees(path, TEXT, "MatMulBnb4")


def test_a_quantized_network_that_a_session_made_channels_last(tmp_path):
    rng = np.random.default_rng(0)
    model = parse(
        """g (float[n, 3, 9, 9] x) => (float[n, 4, 2, 2] y) { a = Conv(x, w0)  b = Relu(a)
        c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)  y = Conv(c, w1) }""",
        17,
    )
    for name, shape in {"w0": (8, 3, 3, 3), "w1": (4, 8, 2, 2)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(floats(rng, *shape), name))
    feed = {"x": floats(rng, 2, 3, 9, 9)}

    class Samples(tools.CalibrationDataReader):
        left = iter([feed])

        def get_next(self):
            return next(self.left, None)

    options = {"activation_type": tools.QuantType.QUInt8, "reduce_range": True}
    tools.quantize_static(model, small := tmp_path / "small.onnx", Samples(), **options)
    path = optimized(small, tmp_path / "last.onnx", ort.GraphOptimizationLevel.ORT_ENABLE_ALL)
    agrees(path, feed, "QLinearConv NhwcMaxPool")


@pytest.mark.filterwarnings("ignore")
def test_what_skl2onnx_writes(tmp_path):
    skl2onnx = pytest.importorskip("skl2onnx", reason="skl2onnx is not installed")
    from sklearn.feature_extraction import FeatureHasher
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.neighbors import KNeighborsRegressor

    points, path = floats(np.random.default_rng(0), 30, 4), tmp_path / "model.onnx"
    words = np.array([["an ash tree"], ["an oak"], ["oak and ash and oak tree"]], object)
    for model, x, options, op in [
        (KNeighborsRegressor().fit(points, points[:, 0]), points / 2, {"optim": "cdist"}, "CDist"),
        (FeatureHasher(8, input_type="string").fit(words), words, None, "MurmurHash3"),
        (
            TfidfVectorizer(ngram_range=(1, 2)).fit(words[:, 0]),
            words,
            {"locale": "C"},
            "TfIdfVectorizer",
        ),
    ]:
        sample = x.astype(str) if x.dtype == object else x
        onnx.save(skl2onnx.to_onnx(model, sample, options=options, target_opset=18), path)
        agrees(path, {"X": x}, op)
