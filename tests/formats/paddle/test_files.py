"""Finding, reading and refusing Paddle's files. None of this needs Paddle."""

import json
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest

import fusewright as fw
from fusewright.engine.shapes import guess_sizes
from fusewright.formats.paddle.converters.registry import CONVERTERS
from tests.formats.paddle.handmade import (
    BIAS,
    DENSE_PARAMS,
    WEIGHT,
    dense,
    dense_result,
    program,
    records,
    write,
)
from tests.formats.paddle.oracle import ROOT, normal, published

X = normal(4, 3)


def run(graph, **inputs):
    return fw.compile(graph, backend="reference").run(inputs)


def assert_dense(graph):
    outputs = run(graph, x=X)
    assert list(outputs) == ["y", "total"]
    np.testing.assert_allclose(outputs["y"], dense_result(X), atol=1e-6)


def test_every_way_to_name_a_model(tmp_path):
    model, params = write(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    for source in (tmp_path, model, str(model), params, tmp_path / "inference"):
        assert_dense(fw.load(source))
    for source in (tmp_path, model, dense(), bytearray(dense())):
        for given in (params, str(params), DENSE_PARAMS, memoryview(DENSE_PARAMS)):
            assert_dense(fw.load(source, given))


@pytest.mark.parametrize(
    "files", [{"__params__": DENSE_PARAMS}, {"w_2": records(WEIGHT), "w_10": records(BIAS)}]
)
def test_the_folders_of_paddle_1(files, tmp_path):
    for name, data in (files | {"__model__": dense()}).items():
        (tmp_path / name).write_bytes(data)
    assert_dense(fw.load(tmp_path))


def test_a_parameter_name_is_never_a_path(tmp_path):
    (tmp_path / "outside").write_bytes(records(BIAS))
    (tmp_path / "model").mkdir()
    ops = [("relu", {"X": "../outside"}, {"Out": "y"}, {})]
    (tmp_path / "model" / "__model__").write_bytes(program({}, {"../outside": BIAS}, ops, ["y"]))
    with pytest.raises(fw.FusewrightError, match="needs 1 parameters"):
        fw.load(tmp_path / "model")


def test_a_folder_with_two_models_is_refused(tmp_path):
    write(tmp_path, stem="a"), write(tmp_path, stem="b")
    with pytest.raises(fw.FusewrightError, match=r"'a\.pdmodel', 'b\.pdmodel'"):
        fw.load(tmp_path)


def test_names_are_kept():
    graph = fw.load(dense(), DENSE_PARAMS)
    assert [node.names for node in graph.nodes[:3]] == [("product",), ("sum",), ("y",)]
    assert {value.name for value in graph.constants} == {"w_2", "w_10"}


def test_the_lod_of_a_parameter_is_skipped():
    assert_dense(fw.load(dense(), records(BIAS, WEIGHT, lod=[[0, 1, 2]])))


@pytest.mark.parametrize(
    ("params", "complaint"),
    [
        (None, "needs 2 parameters"),
        ("absent.pdiparams", "Cannot read 'absent.pdiparams'"),
        (3, "path or bytes"),
        (b"", "ends after 0 tensors"),
        (records(BIAS), "ends after 1 tensors, and the program has 2"),
        (records(WEIGHT, BIAS), "'w_10' should be float32[2], not float32[3, 2]"),
        (records(BIAS.astype(np.int8), WEIGHT), "'w_10' should be float32[2], not int8[2]"),
        (records(BIAS, WEIGHT, BIAS), "more than the program's 2"),
        (DENSE_PARAMS[:-1], "cannot read parameter 'w_2'"),
        (pickle.dumps({"w": 1}), "pickle"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
    ],
    ids=lambda given: given if isinstance(given, str) else "",
)
def test_parameters_that_do_not_fit(params, complaint):
    with pytest.raises(fw.FusewrightError, match=re.escape(complaint)):
        fw.load(dense(), params)


@pytest.mark.parametrize("name", ["model.pdmodel", "model.json"])
@pytest.mark.parametrize(
    "data", [None, b"", b"{}", b'{"base_code": [', b"\xff" * 9, b"{" + b"[" * 9999]
)
def test_a_file_that_is_no_program(name, data, tmp_path):
    if data is not None:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(fw.FusewrightError, match=re.escape(name)):
        fw.load(tmp_path / name)


def test_any_damage_is_either_harmless_or_our_error():
    model, rng, refused = dense(), np.random.default_rng(0), 0
    for _ in range(600):
        files = [bytearray(model), bytearray(DENSE_PARAMS)]
        victim = files[rng.integers(2)]
        victim[rng.integers(len(victim))] = rng.integers(256)
        if rng.random() < 0.2:
            del victim[rng.integers(len(victim)) :]
        try:
            fw.load(*files)
        except fw.FusewrightError:
            refused += 1
    assert refused > 300


def test_a_damaged_pir_program_is_our_error():
    folder, *_ = published("pplcnet_textline_pir")
    text, rng = (folder / "inference.json").read_text(), np.random.default_rng(0)
    refused = 0
    for _ in range(40):
        document = json.loads(text)
        ops = document["program"]["regions"][0]["blocks"][0]["ops"]
        holder = ops[rng.integers(len(ops))]
        while True:
            keys = list(holder) if isinstance(holder, dict) else range(len(holder))
            key = keys[rng.integers(len(keys))]
            if not (holder[key] and isinstance(holder[key], dict | list)) or rng.random() < 0.3:
                break
            holder = holder[key]
        holder[key] = [None, -7, "x", [], {}][rng.integers(5)]
        try:
            fw.load(json.dumps(document).encode(), folder / "inference.pdiparams")
        except fw.FusewrightError:
            refused += 1
    assert refused > 10


def test_all_unsupported_ops_are_listed_at_once():
    ops = [(kind, {"X": "x"}, {"Out": "y"}, {}) for kind in ("svd", "relu", "qr\x1b[2J", "svd")]
    with pytest.raises(fw.FusewrightError, match=re.escape(r"qr\x1b[2J (1x), svd (2x)")):
        fw.load(program({"x": (2, 2)}, {}, ops, ["y"]))


def test_a_declared_image_size_holds_only_where_the_model_needs_it():
    def sizes(op, checked):
        graph = fw.load(program({"x": (1, 3, 6, 8)}, {}, [op], ["y"], checked))
        return [isinstance(size, int) for size in graph.inputs[0].shape], guess_sizes(graph)

    relu = ("relu", {"X": "x"}, {"Out": "y"}, {})
    flatten = ("reshape2", {"X": "x"}, {"Out": "y"}, {"shape": [1, 144]})
    fixed, guesses = sizes(relu, checked=False)
    assert (fixed, list(guesses.values())) == ([True, True, False, False], [6, 8])
    assert sizes(relu, checked=True) == sizes(flatten, checked=False) == ([True] * 4, {})


def test_quantization_scales_become_steps():
    weights, tops = np.int8([[127, -64], [1, 0], [-127, 32]]), np.float32([254, 127])
    per_tensor = {"quant_axis": -1}
    ops = [
        ("quantize_linear", {"X": "x", "Scale": "s"}, {"Y": "q"}, per_tensor),
        ("dequantize_linear", {"X": "q", "Scale": "s"}, {"Y": "d"}, per_tensor),
        ("dequantize_linear", {"X": "w", "Scale": "t"}, {"Y": "v"}, {"quant_axis": 1}),
        ("matmul_v2", {"X": "d", "Y": "v"}, {"Out": "y"}, {}),
    ]
    stored = {"s": np.float32([63.5]), "t": tops, "w": weights}
    model = program({"x": (1, 3)}, stored, ops, ["y"])
    graph = fw.load(model, records(stored["s"], tops[None], weights))
    assert graph.op_types() == ["QuantizeLinear", *["DequantizeLinear"] * 2, "MatMul"]
    y = run(graph, x=np.float32([[0.75, 100, -0.25]]))["y"]
    np.testing.assert_array_equal(y, np.float32([[1, 63.5, 0]]) @ (weights * np.float32([2, 1])))


def test_reading_does_not_import_paddle(tmp_path):
    write(tmp_path)
    code = "import sys, fusewright as fw; fw.load(sys.argv[1]); print('paddle' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path]).strip() == b"False"


def test_a_loop_is_read_by_a_process_that_has_read_no_onnx(tmp_path):
    ops = [("inverse", {"Input": "x"}, {"Output": "y"}, {})]
    write(tmp_path, program({"x": (2, 2)}, {}, ops, ["y"]), b"")
    code = "import sys, fusewright as fw; print('Loop' in fw.load(sys.argv[1]).op_types())"
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path]).strip() == b"True"


def test_the_manual_lists_the_supported_ops():
    section = (ROOT / "docs" / "paddle.md").read_text().partition("### Supported ops")[2]
    listed = re.findall(r"\w+", section.partition("```text")[2].partition("```")[0])
    assert listed == sorted(CONVERTERS)
