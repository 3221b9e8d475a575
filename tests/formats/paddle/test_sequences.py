"""The ops on LoD, against Paddle."""

import numpy as np
import pytest

import fusewright as fw
from fusewright.compat.paddle import Config, create_predictor
from tests.formats.paddle.handmade import program
from tests.formats.paddle.oracle import assert_same, normal, runner


def batch(*lengths):
    rows, lod = sum(lengths), np.cumsum([0, *lengths])
    packed = {"x": normal(rows, 4), "words": (np.arange(rows) * 7 % 10)[:, None]}
    offsets = {f"{name}.lod": lod for name in packed}
    return packed | offsets | {"h": normal(len(lengths), 3), "cuts": np.int32([0, 1, rows])}


FULL, GAPS = [batch(3, 1, 6), batch(4), batch(1, 1)], [batch(2, 0, 3, 0), batch(0, 4)]
PROGRAMS = {
    "tagger": (["old.tagger(words)", "old.crf(x), old.crf(x, words % 4)"], FULL + GAPS),
    "recurrent": (
        [
            "old.gru(x), old.gru(x, h, False, is_reverse=True, origin_mode=True)",
            "old.gru(x, activation='relu'), old.gru(x, activation='identity')",
            "old.lstm(x), old.lstm(x, h, False, is_reverse=True)",
            "old.lstm(x, cell_activation='relu', candidate_activation='sigmoid')",
        ],
        FULL,
    ),
    "pools": (
        [
            "[old.pool(x, k) for k in ('SUM', 'AVERAGE', 'SQRT', 'MAX', 'FIRST', 'LAST')]",
            "[old.conv(x, *window) for window in ((3, -1), (2, 1), (2, -3))]",
        ],
        FULL + GAPS,
    ),
    "reset": (
        [
            "op('sequence_softmax', X=x @ weight(4, 1))",
            "old.gru(op('lod_reset', X=x, Y=cuts)), old.gru(x)",
            "op('lod_reset', X=x.argmax(1).astype('float32'), Y=words)",
        ],
        FULL,
    ),
}


def predict(predictor, feed):
    for name in predictor.get_input_names():
        predictor.get_input_handle(name).copy_from_cpu(feed[name])
        if f"{name}.lod" in feed:
            predictor.get_input_handle(name).set_lod([feed[f"{name}.lod"]])
    predictor.run()
    return {name: predictor.get_output_handle(name) for name in predictor.get_output_names()}


@pytest.mark.parametrize("name", PROGRAMS)
def test_sequence_ops_match_paddle(oracle, name, tmp_path):
    texts, feeds = PROGRAMS[name]
    if oracle.suffix == ".json":
        pytest.skip("models with LoD are .pdmodel files")
    path, _ = oracle.export("write_program", tmp_path, texts, feeds)
    results, lods = (oracle.call(what, str(path), feeds) for what in ("run", "lods"))
    predictor, graph = create_predictor(Config(path)), fw.load(path)
    exported = runner("onnx", graph, tmp_path)
    for feed, expected, lod in zip(feeds, results, lods, strict=True):
        handles = predict(predictor, feed)
        assert_same({key: handle.copy_to_cpu() for key, handle in handles.items()}, expected)
        assert {key: handle.lod() for key, handle in handles.items()} == lod
        outputs = exported({value.name: feed[value.name] for value in graph.inputs})
        assert_same({key: outputs[key] for key in expected}, expected)


def pooling(*before):
    ops = [*before, ("sequence_pool", {"X": "x"}, {"Out": "y"}, {"pooltype": "SUM"})]
    return program({"x": (-1, 1)}, {}, ops, ["y"])


def test_a_lod_is_an_input_that_must_fit():
    engine, x = fw.compile(fw.load(pooling(), b""), threads=1), np.float32([[1], [2], [4]])
    assert [info.name for info in engine.inputs] == ["x", "x.lod"]
    assert engine.run({"x": x, "x.lod": np.array([0, 1, 3])})["y"].tolist() == [[1], [6]]
    for lod, complaint in ([1, 3], "start"), ([0, 2], "end"), ([0, 4], "end"), ([0, 4, 3], "falls"):
        with pytest.raises(fw.FusewrightError, match=f"{complaint}.* to be"):
            engine.run({"x": x, "x.lod": np.array(lod)})


@pytest.mark.parametrize("lod", [[], [[0, 1], [0, 3]]])
def test_a_predictor_asks_for_a_lod_of_one_level(lod):
    config = Config()
    config.set_model_buffer(pooling(), len(pooling()), b"", 0)
    predictor = create_predictor(config)
    assert predictor.get_input_names() == ["x"]
    predictor.get_input_handle("x").set_lod(lod)
    with pytest.raises(fw.FusewrightError, match=r"one level for 'x'.*set_lod"):
        predictor.run([normal(3, 1)])


def test_a_pooled_tensor_has_no_lod():
    with pytest.raises(fw.FusewrightError, match="LoD is missing"):
        fw.load(pooling(("sequence_pool", {"X": "x"}, {"Out": "x"}, {})), b"")
