"""Paddle Inference's interface. None of this needs Paddle."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fusewright as fw
import fusewright.compat.paddle as paddle_infer
from fusewright.compat.paddle import Config, DataType, PrecisionType, create_predictor
from tests.formats.paddle import handmade
from tests.formats.paddle.handmade import DENSE_PARAMS, dense, dense_result
from tests.formats.paddle.oracle import PUBLISHED_MODELS, normal, published

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def config():
    made = Config()
    made.set_model_buffer(dense(), len(dense()), DENSE_PARAMS, len(DENSE_PARAMS))
    return made


def check(predictor, rows=4, tolerance=1e-5):
    x = normal(rows, 3)
    np.testing.assert_allclose(predictor.run([x])[0], dense_result(x), atol=tolerance)


def executed(predictor):
    return predictor._model.engine.graph.op_types()


@pytest.mark.parametrize("name", PUBLISHED_MODELS)
def test_published_model_as_paddleocr_runs_it(name):
    folder, inputs, expected = published(name)
    (program,) = (*folder.glob("*.json"), *folder.glob("*.pdmodel"))
    config = Config(str(program), str(folder / "inference.pdiparams"))
    config.disable_gpu()
    config.set_mkldnn_cache_capacity(10)
    config.enable_mkldnn()
    config.set_cpu_math_library_num_threads(1)
    config.enable_new_ir()
    config.enable_new_executor()
    config.enable_memory_optim()
    config.disable_glog_info()
    config.delete_pass("conv_transpose_eltwiseadd_bn_fuse_pass")
    config.switch_use_feed_fetch_ops(False)
    config.switch_ir_optim(True)
    predictor = create_predictor(config)
    outputs = {key: predictor.get_output_handle(key) for key in predictor.get_output_names()}
    for key in predictor.get_input_names():
        predictor.get_input_handle(key).copy_from_cpu(inputs[key])
    predictor.run()
    assert list(outputs) == list(expected)
    for key, handle in outputs.items():
        np.testing.assert_allclose(handle.copy_to_cpu(), expected[key], rtol=0, atol=1e-4)


def test_every_way_to_name_a_model(tmp_path):
    model, params = handmade.write(tmp_path)
    later = Config()
    later.set_prog_file(model), later.set_params_file(params)
    assert (later.prog_file(), later.params_file()) == (str(model), str(params))
    for config in (Config(tmp_path), Config(tmp_path, "inference"), Config(model, params), later):
        assert not config.model_from_memory()
        check(create_predictor(config))


def test_a_copy_is_independent(config):
    config.set_trt_dynamic_shape_info({"x": [1, 3]}, {"x": [8, 3]}, {"x": [4, 3]})
    for other in (Config(config), copy.copy(config), copy.deepcopy(config)):
        assert other.model_from_memory() and other.tensorrt_dynamic_shape_enabled()
        other.delete_pass("simplify"), other.disable_onednn(), other.enable_xpu()
        assert other.use_xpu() and not other.onednn_enabled()
        assert "simplify" in config.pass_builder().all_passes()
        assert config.onednn_enabled() and not config.use_xpu()
    assert f"{len(DENSE_PARAMS)} bytes" in config.summary()


def test_handles_copy_and_stay_valid(config):
    predictor = create_predictor(config)
    given, result = predictor.get_input_handle("x"), predictor.get_output_handle("y")
    given.reshape([2, 3])
    assert (given.shape(), given.type()) == ([2, 3], DataType.FLOAT32)
    assert paddle_infer.get_num_bytes_of_data_type(result.type()) == 4
    for rows in (2, 5):
        x = normal(3, rows).T
        expected = dense_result(x)
        given.copy_from_cpu(x)
        x[:] = 0
        predictor.run()
        result.copy_to_cpu()[:] = -1
        assert result.shape() == [rows, 2]
        np.testing.assert_allclose(result.copy_to_cpu(), expected, atol=1e-5)
    given.share_external_data(x)
    x[:] = 1
    predictor.run()
    np.testing.assert_allclose(result.copy_to_cpu(), dense_result(x))


def test_lod_passes_to_the_outputs_with_its_rows(config):
    predictor = create_predictor(config)
    given = predictor.get_input_handle("x")
    given.set_lod([[0, 2], [0, 2, 5]])
    check(predictor, 5)
    assert given.lod() == predictor.get_output_handle("y").lod() == [[0, 2], [0, 2, 5]]
    assert predictor.get_output_handle("total").lod() == []
    with pytest.raises(fw.FusewrightError, match="ends at row 5"):
        check(predictor, 4)
    for lod in ([[2, 3]], [0, 5], [[0, 3, 2]], [[0, 3], [0, 5]]):
        with pytest.raises(fw.FusewrightError, match="offsets, not lengths"):
            given.set_lod(lod)
    given.set_lod([])
    check(predictor, 4)
    assert predictor.get_output_handle("y").lod() == []


def test_clones_share_the_engine_and_run_at_once(config):
    pool = paddle_infer.PredictorPool(config, 3)
    predictors = [*map(pool.retrieve, range(3)), pool.retrieve(0).clone()]
    assert len({id(predictor._model.engine) for predictor in predictors}) == 1
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda i: [check(predictors[i], i + 1) for _ in range(20)], range(4)))
    assert [p.get_output_handle("y").shape()[0] for p in predictors] == [1, 2, 3, 4]


def test_hooks_see_the_inputs_and_outputs(config):
    predictor, seen = create_predictor(config), []
    for register in (predictor.register_input_hook, predictor.register_output_hook):
        register(lambda op, name, array: seen.append((op, name, array.shape)))
    check(predictor)
    assert seen == [("feed", "x", (4, 3)), ("fetch", "y", (4, 2)), ("fetch", "total", (2,))]


def test_the_pass_builder_decides_what_is_fused(config):
    assert "Relu" not in executed(create_predictor(config))
    builder = config.pass_builder()
    builder.delete_pass("fc_fuse_pass"), builder.delete_pass("fuse_elementwise")
    assert "fuse_epilogues" not in builder.debug_string()
    assert "Relu" in executed(create_predictor(config))
    builder.set_passes([]), builder.append_pass("fc_fuse_pass"), builder.insert_pass(0, "gelu")
    assert builder.all_passes() == ["gelu", "fuse_epilogues"]
    assert "Relu" not in executed(create_predictor(config))
    config.switch_ir_optim(False)
    plain = create_predictor(config)
    check(plain)
    assert "Relu" in executed(plain)
    config.switch_ir_optim(True), builder.append_pass("no_such_pass")
    with pytest.raises(fw.FusewrightError, match="no pass named 'no_such_pass'"):
        create_predictor(config)


def test_custom_passes_join_or_replace_the_usual_ones(config):
    config.enable_custom_passes(["gelu"], custom_pass_only=True)
    assert "Relu" in executed(create_predictor(config))
    config.enable_custom_passes(["fc_fuse_pass", "gelu"])
    assert "Relu" not in executed(create_predictor(config))


def test_ir_debug_dumps_the_graph_after_each_pass(config, tmp_path):
    config.set_optim_cache_dir(tmp_path / "all"), config.switch_ir_debug(True)
    check(create_predictor(config))
    first, *others = sorted((tmp_path / "all").glob("*.txt"))
    assert first.name == "00_ir_origin.txt" and "Relu(" in first.read_text()
    assert len(others) >= len(config.pass_builder().all_passes())
    assert "fused_matmul(" in others[-1].read_text()
    config.set_optim_cache_dir(tmp_path / "one"), config.switch_ir_debug(True, ["fc_fuse_pass"])
    create_predictor(config)
    assert [file.name[2:] for file in (tmp_path / "one").glob("*.txt")] == [
        "_ir_fuse_epilogues.txt"
    ]


def test_a_shape_range_is_enforced(config):
    least, most = {"x": [2, 3], "product": [2, 2]}, {"x": [6, 3], "product": [6, 2]}
    config.set_trt_dynamic_shape_info(least, most, least)
    predictor = create_predictor(config)
    check(predictor, 2), check(predictor, 6)
    with pytest.raises(fw.FusewrightError, match="2 to 6, not 7"):
        check(predictor, 7)


@pytest.mark.parametrize("name", ["", "ranges.pbtxt"])
def test_ranges_are_collected_from_runs_and_used(config, name, tmp_path):
    path = name and tmp_path / name
    config.set_optim_cache_dir(tmp_path)
    collecting = Config(config)
    collecting.collect_shape_range_info(path)
    collecting.enable_tuned_tensorrt_dynamic_shape(path, True)
    predictor = create_predictor(collecting)
    for rows in (2, 4, 6):
        check(predictor, rows)
    check(predictor.clone(), 4)
    words = " ".join((path or tmp_path / "shape_range_info.pbtxt").read_text().split())
    assert words == (
        'shape_range_info { name: "x" min_shape: 2 min_shape: 3 max_shape: 6 max_shape: 3 '
        "opt_shape: 4 opt_shape: 3 }"
    )
    config.enable_tuned_tensorrt_dynamic_shape(path, True)
    check(create_predictor(config), 9)
    config.enable_tuned_tensorrt_dynamic_shape(path, False)
    with pytest.raises(fw.FusewrightError, match="2 to 6, not 9"):
        check(create_predictor(config), 9)


def test_paddles_own_range_file_is_read(config, tmp_path):
    entry = "shape_range_info {{ name: '{}' min_shape: [1, 3] max_shape: [2, 3] min_value: 1 }}\n"
    (tmp_path / "ranges").write_text(entry.format("sum") + entry.format("x"))
    config.enable_tuned_tensorrt_dynamic_shape(tmp_path / "ranges", False)
    with pytest.raises(fw.FusewrightError, match="1 to 2, not 4"):
        check(create_predictor(config))


def test_a_declared_size_gives_way_as_in_paddle(tmp_path):
    predictor = create_predictor(Config(*handmade.write(tmp_path, dense(rows=1))))
    check(predictor, 1), check(predictor, 5)
    engine = predictor._model.engine
    check(predictor, 3)
    with pytest.raises(fw.FusewrightError, match="axis 1 must be 3, not 4"):
        predictor.run([normal(2, 4)])
    assert predictor._model.engine is engine


def test_bfloat16_is_that_precision(config):
    config.enable_mkldnn_bfloat16()
    predictor = paddle_infer.create_predictor(config)
    assert predictor._model.engine._recipe.options.precision == "bf16"


@pytest.mark.parametrize(
    ("call", "arguments", "warning"),
    [
        ("enable_xpu", [1024], "'xpu'"),
        ("enable_custom_device", ["npu"], "'npu'"),
        ("enable_mkldnn_int8", [], "fusewright quantize"),
        ("enable_low_precision_io", [], "follow enable_low_precision_io"),
        ("enable_tensorrt_dla", [0], "follow enable_tensorrt_dla"),
        ("enable_profile", [], "bench --profile"),
    ],
)
def test_what_cannot_be_had_is_a_warning(config, call, arguments, warning):
    getattr(config, call)(*arguments)
    with pytest.warns(UserWarning, match=warning) as caught:
        check(create_predictor(config))
    assert caught[0].filename == __file__


def test_an_absent_gpu_is_a_warning(config):
    if "CUDAExecutionProvider" in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip("needs a machine without a GPU provider")
    config.enable_use_gpu(100, 0, PrecisionType.Float32)
    config.enable_tensorrt_engine(precision_mode=Config.Precision.Half, min_subgraph_size=0)
    config.enable_tensorrt_explicit_quantization()
    assert config.use_gpu() and config.tensorrt_engine_enabled()
    assert config.tensorrt_precision_mode() == PrecisionType.Half
    assert config.tensorrt_explicit_quantization_enabled()
    with pytest.warns(UserWarning, match="not available") as caught:
        check(create_predictor(config), tolerance=1e-2)
    assert [str(w.message).split(" was ")[0] for w in caught] == ["TensorRT", "A GPU"]
    config.disable_gpu()
    check(create_predictor(config))


@pytest.mark.parametrize(
    ("package", "call"),
    [("onnxruntime", "enable_onnxruntime"), ("openvino", "enable_openvino_engine")],
)
def test_another_engine_uses_the_cache_directory(config, package, call, tmp_path):
    pytest.importorskip(package)
    getattr(config, call)(), config.set_optim_cache_dir(tmp_path)
    predictor = create_predictor(config)
    check(predictor)
    assert executed(predictor) == ["engine"]
    assert list(tmp_path.glob("*.entry"))


@pytest.mark.parametrize(
    ("misuse", "complaint"),
    [
        (lambda c: create_predictor(Config()), "names no model"),
        (lambda c: create_predictor(Config("absent.pdmodel", "")), "Cannot read 'absent.pdmodel'"),
        (lambda c: create_predictor("model"), "from a Config"),
        (lambda c: Config(dense()), "set_model_buffer"),
        (lambda c: c.set_model_buffer(b"ab", 3, b"", 0), "holds 2 bytes, not 3"),
        (lambda c: c.set_trt_dynamic_shape_info({"x": [1, 3]}, {}), r"for \['x'\]"),
        (lambda c: c.set_trt_dynamic_shape_info({"x": [2]}, {"x": [1]}), "min <= opt <= max"),
        (lambda c: c.set_tensorrt_optimization_level(9), "0 to 5"),
        (lambda c: create_predictor(c).run(), "'x' holds no data"),
        (lambda c: create_predictor(c).run([]), "an array for each"),
        (lambda c: create_predictor(c).run([np.ones((1, 3), int)]), "expected dtype float32"),
        (lambda c: create_predictor(c).run([[1, 2, 3]]), "takes a NumPy array"),
        (lambda c: create_predictor(c).get_input_handle("y"), r"inputs are \['x'\]"),
        (lambda c: create_predictor(c).get_output_handle("y").copy_to_cpu(), r"call run\(\)"),
        (
            lambda c: c.enable_tuned_tensorrt_dynamic_shape("absent") or create_predictor(c),
            "collect_",
        ),
    ],
)
def test_misuse_is_a_clear_error(config, misuse, complaint):
    with pytest.raises(fw.FusewrightError, match=complaint):
        misuse(config)
