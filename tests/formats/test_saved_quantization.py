"""Saved Q/DQ graphs load in ONNX Runtime with its default options."""

import numpy as np
import onnx
import pytest

import fusewright as fw


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_a_pool_beside_quantized_activations(dtype, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    b = fw.scan.ProgramBuilder()
    step, zero = np.float32(0.125), np.zeros((), dtype)
    x = b.DequantizeLinear(b.QuantizeLinear(b.data([1, 2, 4, 4]), step, zero), step, zero)
    window = {"kernel_shape": (2, 2), "strides": (1, 1), "dilations": (1, 1), "pads": [0] * 4}
    program = b.program(b.MaxPool(x, ceil_mode=0, **window))
    fw.save(program.graph, tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    (got,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, *program.feeds)
    np.testing.assert_array_equal(got, fw.compile(program.graph).run(*program.feeds)["y"])
