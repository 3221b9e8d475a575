"""Whole networks, exported as users do with `paddle.jit.save`, against Paddle."""

import numpy as np
import pytest

import fusewright as fw
from fusewright.compat.paddle import Config, create_predictor
from tests.formats.paddle.oracle import PUBLISHED_MODELS, assert_same, normal, published, runner


def images(*shapes):
    return [{"image": normal(*shape)} for shape in shapes]


def tokens(batch, length):
    return {"ids": np.arange(batch * length).reshape(batch, length) * 7 % 10}


def padded(*lengths):
    return {"x": normal(len(lengths), max(lengths), 4), "lengths": np.array(lengths)}


def photographs(batch, height, width):
    scale = np.tile(np.float32([0.5, 2]), (batch, 1))
    return {"image": normal(batch, 3, height, width), "scale_factor": scale}


LINES = images((1, 3, 4, 20), (2, 3, 4, 32))
NETWORKS = {
    "lenet": ("vision.LeNet()", images((1, 1, 28, 28), (2, 1, 28, 28))),
    "swin": ("Swin()", images((1, 3, 32, 32), (2, 3, 32, 32))),
    "encoder": ("Encoder()", [tokens(1, 5), tokens(2, 9)]),
    "lstm": ("Recogniser(nn.LSTM)", LINES),
    "gru": ("Recogniser(nn.GRU)", LINES),
    "rnn": ("Recogniser(nn.SimpleRNN, activation='relu')", LINES),
    "padded_lstm": ("Padded(nn.LSTM(4, 3, direction='bidirect'))", [padded(2, 4), padded(5, 1, 3)]),
    "picodet": ("PicoDet()", [photographs(1, 32, 32), photographs(2, 48, 64)]),
    "if": ("Branches()", [{"x": normal(n, 4) + shift} for n, shift in ((1, 9), (3, -9), (3, 1))]),
    "while": ("Decoder()", [{"x": normal(n, 4) * gain} for n, gain in ((1, 1), (3, 2), (2, 99))]),
}
FUSIONS = {"swin": {"layernorm_shift_partition", "fused_attention"}, "encoder": {"fused_attention"}}


@pytest.mark.parametrize("name", NETWORKS)
def test_network_matches_paddle(oracle, name, tmp_path):
    expression, feeds = NETWORKS[name]
    program, _ = oracle.export("write_layer", tmp_path, expression, feeds)
    graph, results = fw.load(program), oracle.call("run", str(program), feeds)
    for way in ("cpu", "onnx"):
        run = runner(way, graph, tmp_path)
        for feed, expected in zip(feeds, results, strict=True):
            assert_same(run(feed), expected)
    assert FUSIONS.get(name, set()) <= set(fw.optimize(graph).op_types())


@pytest.mark.parametrize(
    "model", ["mobilenet_v3_small(scale=0.25)", "shufflenet_v2_x0_25()", "squeezenet1_1()"]
)
def test_vision_model_matches_paddle(oracle, model, tmp_path):
    feeds = images((1, 3, 48, 48))
    program, _ = oracle.export("write_layer", tmp_path, f"vision.{model}", feeds)
    (expected,) = oracle.call("run", str(program), feeds)
    assert_same(runner("reference", fw.load(program), tmp_path)(feeds[0]), expected)


def test_quantized_network_matches_paddle(oracle, tmp_path):
    """Against the eager layer, as Paddle's predictor cannot run these ops from PIR."""
    (feed,) = images((2, 3, 6, 6))
    graph = fw.load(oracle.export("write_layer", tmp_path, "Quantized()", [feed])[0])
    expected = dict.fromkeys(graph.outputs, oracle.call("run_layer", "Quantized()", feed["image"]))
    assert graph.op_types().count("DequantizeLinear") == 4
    for way in ("cpu", "onnx"):
        assert_same(runner(way, graph, tmp_path)(feed), expected)


FROZEN = """
    old.frozen("conv2d", image, [4, 3, 3, 3], 0, paddings=[1, 1])
    old.frozen("depthwise_conv2d", image, [3, 1, 3, 3], 0, groups=3)
    old.frozen("conv2d", image, [4, 3, 1, 1])
    old.frozen("matmul_v2", image, [6, 5], 1, 3)
    old.frozen("matmul_v2", image, [5, 6], 0, 3, trans_y=True)
    old.frozen("matmul", image, [6, 7], alpha=2.0)
    old.frozen("mul", image, [36, 5], 1, 2, x_num_col_dims=2)
"""


def test_frozen_quantized_layers_run_on_integers(oracle, tmp_path):
    if oracle.suffix == ".json":
        pytest.skip("Paddle freezes only .pdmodel files")
    feeds, texts = images((2, 3, 6, 6)), FROZEN.strip().splitlines()
    program, _ = oracle.export("write_program", tmp_path, texts, feeds)
    engine = fw.compile(program, threads=1)
    assert_same(engine.run(feeds[0]), oracle.call("run", str(program), feeds)[0])
    layers = ("packed_conv", "depthwise_conv", "packed_matmul")
    sums = [node.output.dtype for node in engine.graph.walk() if node.op.name in layers]
    assert sums == [np.int32] * len(texts)


def test_recurrent_weights_are_packed_ahead(oracle, tmp_path):
    program, _ = oracle.export("write_layer", tmp_path, *NETWORKS["lstm"])
    scans = [node for node in fw.compile(program, threads=1).graph.nodes if node.op.name == "Scan"]
    products = [n for scan in scans for n in scan.bodies[0].nodes if "matmul" in n.op.name]
    assert [node.inputs[1].data is not None for node in products] == [True] * 4


@pytest.mark.parametrize("shift", [0, 1])
def test_the_window_pass_alone_fuses_under_shape_ranges(oracle, shift, tmp_path):
    grid = "F.layer_norm(x, 96, weight(96), weight(96)).reshape([-1, 6, 6, 96])"
    grid = f"paddle.roll({grid}, [-1, -1], [1, 2])" if shift else grid
    feeds = [{"x": normal(2, 36, 96)}, {"x": normal(3, 36, 96)}]
    program, _ = oracle.export(
        "write_program", tmp_path, [f"partition({grid}, 6, 3, 96)"], feeds[:1]
    )
    config = Config(program)
    config.set_trt_dynamic_shape_info(
        {"x": [1, 9, 96]}, {"x": [4, 3136, 768]}, {"x": [1, 784, 384]}
    )
    config.pass_builder().set_passes(["layernorm_shift_partition_fuse_pass"])
    predictor = create_predictor(config)
    assert predictor._model.engine.graph.op_types() == ["layernorm_shift_partition"]
    for feed, expected in zip(feeds, oracle.call("run", str(program), feeds), strict=True):
        assert_same(dict(zip(expected, predictor.run([feed["x"]]), strict=True)), expected)


@pytest.mark.parametrize("way", ["cpu", "onnx"])
@pytest.mark.parametrize("name", PUBLISHED_MODELS)
def test_published_model_matches_its_recorded_outputs(name, way, tmp_path):
    folder, inputs, expected = published(name)
    outputs = runner(way, fw.load(folder), tmp_path)(inputs)
    assert list(outputs) == list(expected)
    for key, array in outputs.items():
        np.testing.assert_allclose(array, expected[key], rtol=0, atol=1e-4)
