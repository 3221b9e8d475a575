"""bfloat16 models, the precision of that name, and weights that lose nothing in 16 bits."""

import ml_dtypes
import numpy as np
import pytest

import fusewright as fw
from fusewright import scan
from tests.kernels.support import BACKENDS, both, scan_kernels
from tests.kernels.test_half import networks

BF16 = np.dtype(ml_dtypes.bfloat16)


@pytest.mark.parametrize("target", ["avx512bf16", "avx2"])
def test_conversions_round_to_the_nearest(target):
    every = np.arange(2**16, dtype=np.uint32) << 16
    near = np.concatenate([every + low for low in (0, 1, 0x7FFF, 0x8000, 0x8001)]).view(np.float32)
    near = near[~(abs(near) < np.finfo(np.float32).tiny)]
    b = fw.extend.Builder()
    narrow = b.Cast(b.input("x", "float32", ["n"]), to=BF16)
    graph = b.finish([narrow, b.Cast(b.Neg(narrow), to=np.dtype("float32"))])
    got, negated = fw.compile(graph, backend=BACKENDS[target]).run({"x": near}).values()
    with np.errstate(invalid="ignore"):
        expected = near.astype(BF16).astype(np.float32)
    np.testing.assert_array_equal(got.astype(np.float32), expected)
    np.testing.assert_array_equal(negated, -expected)


def test_float32_models_in_bfloat16():
    config = {"rtol": 2e-2, "precision": "bf16"}
    scan_kernels(networks("float32"), examples=9, min_success=9, config=config)


@pytest.mark.parametrize("target", ["amx", "avx512bf16", "sse4"])
def test_a_bfloat16_model_runs_on_kernels(target):
    b = scan.ProgramBuilder()
    x = b.data([2, 40, 6, 7], dtype=BF16)
    window = {"group": 1, "strides": (1, 1), "dilations": (1, 1), "pads": (1, 1, 1, 1)}
    y = b.Add(x, b.Relu(b.Conv(x, b.weights([40, 40, 3, 3], -0.1, 0.1, BF16), **window)))
    y = b.Transpose(y, perm=(0, 2, 3, 1))
    y = b.LayerNormalization(y, *(b.weights([40], dtype=BF16) for _ in "ab"), epsilon=1e-3)
    program = b.program(
        b.ReduceSum(b.Softmax(b.MatMul(y, b.weights([40, 33], dtype=BF16))), axes=[1])
    )
    engine = fw.compile(program.graph, backend=BACKENDS[target])
    assert [bool(stage.region) for stage in engine._executable._stages] == [True]
    got, expected = both(program.graph, *program.feeds, backend=BACKENDS[target])
    assert got.dtype == BF16
    np.testing.assert_allclose(got.astype(float), expected.astype(float), atol=0.04)


@pytest.mark.parametrize("target", ["amx", "avx512bf16", "avx2"])
def test_sums_and_the_residual_stream_stay_float32(target):
    b = scan.ProgramBuilder()
    x = b.data([20, 4096], 1, 1)
    stream = b.Add(b.data([20, 64], 1000, 1001), b.MatMul(x, b.weights([4096, 64], 1, 1)))
    program = b.program(b.Add(stream, b.MatMul(stream, b.weights([64, 64], 0, 0))))
    np.testing.assert_array_equal(
        *both(program.graph, *program.feeds, backend=BACKENDS[target], precision="bf16")
    )


@pytest.mark.parametrize(
    ("dtype", "spoiled", "size"), [(BF16, False, 2), (np.float16, False, 2), (BF16, True, 4)]
)
def test_weights_that_are_exact_in_16_bits_are_kept_so(dtype, spoiled, size):
    b = scan.ProgramBuilder()
    w = b.weights([1024, 512], dtype=dtype).data.astype(np.float32)
    w[-1, -1] += 1e-6 * spoiled
    program = b.program(b.MatMul(b.data([9, 1024]), b.constant(w)))
    engine = fw.compile(program.graph, backend=BACKENDS["avx2"])
    assert len(engine._executable._stages[0].region.weights) == size * w.size
    expected = program.feeds[0]["x0"].astype(float) @ w
    for each in (engine, fw.compile(engine.graph)):
        np.testing.assert_allclose(each.run(*program.feeds)["y"], expected, atol=1e-4)
