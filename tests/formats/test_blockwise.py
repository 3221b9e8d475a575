"""Blockwise weights stay packed on their way into a graph, and out of it."""

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

import fusewright as fw
from fusewright.engine.models import to_onnx
from fusewright.ir.builder import Builder
from fusewright.ir.rebuild import inline
from tests.formats.models import Fixed, check, floats, parse, run, single

rng = np.random.default_rng(0)


def steps(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return rng.integers(limits.min, limits.max + 1, shape).astype(dtype)


def saved_ops(graph):
    return [node.op_type for node in to_onnx(graph).graph.node]


def test_the_lowest_bits_come_first():
    b = Builder()
    packed, scales = np.uint8([[[0x9A], [0x0F]]]), np.float32([[1, 10]])
    graph = b.finish(b.dequantize_blocks(packed, scales, bits=4, block=2, depth=3))
    for each in (graph, inline(graph, lambda node: True)):
        assert run(each, {})[0].tolist() == [[2], [1], [70]]


@pytest.mark.parametrize(
    ("bits", "zeros"), [(2, None), (4, None), (8, None), (4, "bytes"), (8, "bytes"), (4, "floats")]
)
def test_matmul_n_bits(bits, zeros):
    table = {"bytes": steps(np.uint8, 5, -(-3 * bits // 8)), "floats": floats(rng, 5, 3)}.get(zeros)
    operands = [steps(np.uint8, 5, 3, 2 * bits), floats(rng, 15) / 2**bits, table]
    operands = [floats(rng, 2, 40), *(Fixed(x) for x in operands if x is not None)]
    sizes = {"K": 40, "N": 5, "block_size": 16, "bits": bits}
    graph = check(*single("MatMulNBits", operands, domain="com.microsoft", **sizes), compiled=True)
    assert graph.op_types() == ["dequantize_blocks", "MatMul"]
    assert saved_ops(graph) == saved_ops(fw.optimize(graph)) == ["MatMulNBits"]


def dequantized(reader, dtype, axis, zeros, block=16):
    model = parse(f"""g (float[n, 40] x) => (float[?, ?] y) {{
        w = DequantizeLinear<axis = {axis}, block_size = {block}>(q, s{", z" * zeros})
        {reader} }}""")
    blocks = [40, -(-40 // block)][:: 1 if axis else -1]
    tensors = {"q": steps(dtype, 40, 40), "s": floats(rng, *blocks) / 64}
    tensors |= {"z": steps(dtype, *blocks)} if zeros else {}
    model.graph.initializer.extend(map(numpy_helper.from_array, tensors.values(), tensors))
    return check(model, {"x": floats(rng, 3, 40)}, compiled=True)


READERS = [
    ("y = MatMul(x, w)", 0),
    ("t = Transpose(w)  y = MatMul(x, t)", 1),
    ("y = Gemm<transB = 1>(x, w)", 1),
]


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8])
@pytest.mark.parametrize("zeros", [False, True])
def test_dequantize_linear_along_the_summed_axis(dtype, zeros):
    for reader, axis in READERS:
        graph = dequantized(reader, dtype, axis, zeros)
        assert graph.op_types() == ["dequantize_blocks", "MatMul"]
        assert saved_ops(graph) == ["MatMulNBits"]


@pytest.mark.parametrize(("reader", "axis"), READERS)
def test_blocks_along_the_other_axis(reader, axis):
    assert "dequantize_blocks" not in dequantized(reader, np.int8, 1 - axis, True).op_types()


def test_a_block_that_onnx_runtime_lacks_is_saved_in_standard_ops():
    graph = dequantized("y = MatMul(x, w)", ml_dtypes.int4, 0, True, block=6)
    assert "dequantize_blocks" in graph.op_types() and "MatMulNBits" not in saved_ops(graph)
