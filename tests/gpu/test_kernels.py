"""The GPU's kernels against the reference, on the programs that the CPU's are scanned with."""

import ml_dtypes
import numpy as np
import pytest

import fusewright as fw
from fusewright import scan
from fusewright.scan.generator import PLANTS
from tests.gpu.support import EMULATED, both, images_of, scan_kernels
from tests.kernels import (
    test_elementwise,
    test_group_norm,
    test_half,
    test_integer,
    test_product,
    test_rows,
    test_window,
)
from tests.kernels.support import runs
from tests.passes import test_attention, test_swin
from tests.quant.test_explicit import conv_model
from tests.scan.generated import GRAPHS, trials


def is_float64(node):
    return node.output.dtype == np.float64


def test_matmul():
    scan_kernels(test_product.matmuls(), uses="matmul_by_rows", examples=32, on_host=is_float64)


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_convolutions(op):
    scan_kernels(test_product.convs(op), uses="conv_by_rows")


@pytest.mark.parametrize(
    ("op", "kernel"),
    [
        ("MaxPool", "max_pool_nhwc"),
        ("AveragePool", "average_pool_nhwc"),
        ("Conv", "depthwise_conv"),
    ],
)
def test_windows(op, kernel):
    scan_kernels(test_window.windows(op), uses=kernel)


@pytest.mark.parametrize(
    "programs",
    [
        test_elementwise.broadcasts,
        test_elementwise.movements,
        test_rows.row_ops,
        test_rows.reductions,
        test_window.mobile_blocks,
    ],
)
def test_other_kernels(programs):
    scan_kernels(programs(), examples=32)


def test_group_norm_between_convolutions():
    scan_kernels(test_group_norm.networks(["float32"]), examples=10, uses="LayerNormalization")


def test_integer_products_are_exact():
    rules = ["lower.byte_matmul", "lower.byte_conv"]
    scan_kernels(test_integer.integer_products(), examples=48, under_test=rules)


def test_quantized_networks():
    scan_kernels(test_integer.quantized_networks(), under_test="int8", uses="conv_by_rows")


def test_attention_and_its_near_misses():
    scan_kernels(test_attention.attentions(), uses="attention")
    misses = test_attention.attentions(["weights read", "scores read", "squared weights"])
    scan_kernels(misses, examples=10)


@pytest.mark.parametrize("precision", test_swin.TOLERANCES)
def test_the_start_of_a_swin_block_is_one_kernel(precision):
    config = {"ops": [test_swin.NAME], "precision": precision, **test_swin.TOLERANCES[precision]}
    scan_kernels(test_swin.partitions(True), under_test=test_swin.NAME, examples=10, config=config)


@pytest.mark.parametrize(
    ("dtype", "precision", "rtol"),
    [("float16", "fp32", 3e-3), ("float32", "fp16", 3e-3), ("float32", "bf16", 2.4e-2)],
)
def test_sixteen_bits(dtype, precision, rtol):
    config = {"precision": precision, "rtol": rtol}
    scan_kernels(test_half.networks(dtype), examples=3, min_success=3, config=config)


@pytest.mark.parametrize("pattern", PLANTS)
def test_generated_graphs(pattern):
    for number, trial in trials(pattern, EMULATED, graphs=GRAPHS // 2):
        assert not trial.failed, f"graph {number}: {trial.problem}\n{trial.program.graph}"


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "int8", "uint32", "bool"])
def test_every_formula_on_edge_values(dtype):
    test_elementwise.check_every_formula(EMULATED, dtype)


def test_a_bfloat16_model_multiplies_in_bfloat16():
    b, rng = fw.extend.Builder(), np.random.default_rng(0)
    x, w = (rng.normal(size=shape).astype(ml_dtypes.bfloat16) for shape in ((5, 70), (70, 33)))
    graph = b.finish(b.Softmax(b.Relu(b.MatMul(b.input("x", x.dtype, ["n", 70]), w))))
    engine = fw.compile(graph, backend=EMULATED)
    assert all(map(EMULATED.is_native, engine.graph.nodes))
    got, expected = (y.astype(float) for y in both(graph, {"x": x}))
    np.testing.assert_allclose(got, expected, atol=2**-7)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_large_layers_are_narrowed_and_small_ones_are_not(precision):
    def weight_sizes(depth, columns):
        b = scan.ProgramBuilder()
        graph = b.finish(b.MatMul(b.data(["n", depth]), b.weights([depth, columns])))
        (image,) = images_of(fw.compile(graph, backend=EMULATED, precision=precision))
        return image.weights.nbytes / (depth * columns), "tf32x3" in image.sources[0].text

    assert weight_sizes(512, 64) == (2, False)
    assert weight_sizes(512, 16) == weight_sizes(128, 64) == (4, True)


def test_float32_products_keep_their_accuracy():
    b = scan.ProgramBuilder()
    program = b.program(b.MatMul(b.data([40, 3000], 0, 1), b.weights([3000, 24], 0, 1)))
    np.testing.assert_allclose(*both(program.graph, *program.feeds), rtol=1e-6)


def test_an_infinity_in_a_product_stays_one():
    b = scan.ProgramBuilder()
    program = b.program(b.MatMul(b.data([3, 40]), b.weights([40, 5], 1, 2)))
    program.feeds[0]["x0"][1, 7] = np.inf
    got, expected = both(program.graph, *program.feeds)
    assert np.isposinf(got[1]).all()
    np.testing.assert_allclose(got, expected, atol=1e-5)


def test_long_rows_with_a_large_mean_stay_accurate():
    b, length = scan.ProgramBuilder(), 100_003
    x = b.data([2, length], 30_000, 30_001)
    program = b.program(
        b.LayerNormalization(x, b.weights([length]), b.weights([length]), epsilon=0)
    )
    np.testing.assert_allclose(*both(program.graph, *program.feeds), rtol=0, atol=1e-5)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "ReduceMax", "ReduceMin"])
def test_rows_that_are_not_finite(op):
    b, inf = scan.ProgramBuilder(), np.inf
    rows = np.array(
        [[-inf] * 3, [0, -inf, 1], [inf, 0, 0], [1, np.nan, 2], [-3e38] * 3], np.float32
    )
    y = b.op(op, b.data([5, 3]), **({"axes": [1]} if op.startswith("Reduce") else {}))
    np.testing.assert_allclose(*both(b.finish(y), {"x0": rows}), rtol=1e-6, atol=0)


@pytest.mark.parametrize("op", ["ReduceSum", "ReduceMean", "ReduceMax"])
@pytest.mark.parametrize("axes", [[0], [0, 1]])
def test_a_long_reduction_is_shared_among_programs(op, axes):
    b = scan.ProgramBuilder()
    program = b.program(b.Neg(b.op(op, b.data([50_001, 3], 0, 1), axes=axes)))
    (region,) = fw.compile(program.graph, backend=EMULATED)._executable.schedule.stages
    assert len(region.code.launches) == 2
    np.testing.assert_allclose(*both(program.graph, *program.feeds), rtol=1e-6)


@pytest.mark.parametrize("fill", [-np.inf, np.finfo(np.float32).min, np.inf, np.nan])
def test_attention_rows_that_are_not_finite(fill):
    b, y = test_attention.masked_attention()
    program = b.program(y, runs(s=[150]))
    program.feeds[0]["x3"][[0, 7]] = fill
    np.testing.assert_allclose(*both(program.graph, *program.feeds), atol=1e-6)


@pytest.mark.parametrize("fill", [-np.inf, np.nan])
def test_attention_with_nan_weights_as_zero_keeps_a_nan_among_the_values(fill):
    b = scan.ProgramBuilder()
    q, k, v, mask = b.data([9, 16]), b.data([16, 150]), b.data([150, 16]), b.data([9, 1])
    weights = b.Softmax(b.Add(b.MatMul(q, k), mask))
    program = b.program(b.MatMul(b.Where(b.IsNaN(weights), 0, weights), v))
    program.feeds[0]["x3"][2], program.feeds[0]["x2"][5, 3] = fill, np.nan
    got, expected = both(program.graph, *program.feeds)
    assert np.isnan(got[2]).tolist() == [column == 3 for column in range(16)]
    np.testing.assert_allclose(got, expected, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_attention_in_a_model_of_sixteen_bits_is_one_kernel(dtype):
    b, x = fw.extend.Builder(), np.random.default_rng(0).uniform(-1, 1, (70, 16)).astype(dtype)
    rows = b.input("x", dtype, ["s", 16])
    graph = b.finish(b.MatMul(b.Softmax(b.MatMul(rows, b.Transpose(rows, perm=(1, 0)))), rows))
    assert fw.compile(graph, backend=EMULATED).graph.op_types() == ["fused_attention"]
    got, expected = (y.astype(float) for y in both(graph, {"x": x}))
    np.testing.assert_allclose(got, expected, atol=2 * float(ml_dtypes.finfo(dtype).eps))


def test_simulated_quantization_switches_on_the_device():
    model = conv_model()
    graph, real = fw.quant.simulate(model), fw.quant.insert_qdq(model)
    assert all(map(EMULATED.is_native, fw.compile(graph, backend=EMULATED).graph.nodes))
    feed = {"x": np.random.default_rng(0).random((2, *model.inputs[0].shape[1:]), np.float32)}
    off = both(graph, feed)
    for name, step in fw.quant.scales(real).items():
        feed |= {f"{name}@scale": np.float32(step).reshape(-1), f"{name}@dtype": 1}
    on = both(graph, feed)
    assert not np.allclose(on[1], off[1], atol=1e-5)
    np.testing.assert_allclose(*zip(on, off, strict=True), atol=1e-5)


def test_attention_takes_linear_memory():
    b, y = test_attention.masked_attention()
    region = fw.compile(b.finish(y), backend=EMULATED)._executable._stages[0].region
    assert region._plan((2000,)).offsets[-1] < 4.2 * region._plan((500,)).offsets[-1]


@pytest.mark.parametrize("index", [16, -17, 2**63 - 2, -(2**63)])
def test_an_index_out_of_range_is_named(index):
    b = scan.ProgramBuilder()
    b.names = ("embed",)
    graph = b.finish(b.Neg(b.Gather(b.weights([16, 4]), b.input("ids", "int64", ["n"]), axis=0)))
    engine = fw.compile(graph, backend=EMULATED)
    with pytest.raises(fw.FusewrightError, match=f"'ids'.*'embed'.*-16 to 15, got {index}"):
        engine.run({"ids": np.array([1, index])})
    assert engine.run({"ids": np.array([-16, 15])})["y"].shape == (2, 4)


def test_names_from_a_model_stay_out_of_the_source():
    b, hostile = fw.extend.Builder(), "x\nimport os; os.abort()"
    b.names = (hostile,)
    engine = fw.compile(
        b.finish({hostile: b.Neg(b.input(hostile, "float32", [hostile]))}), backend=EMULATED
    )
    assert "abort" not in "".join(s.text + s.name for s in images_of(engine)[0].sources)
    assert engine.run({hostile: np.ones(2, np.float32)})[hostile].tolist() == [-1, -1]
