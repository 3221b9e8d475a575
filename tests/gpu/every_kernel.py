"""Small programs that between them have every kind of kernel, each with its `precision`."""

from functools import partial

import numpy as np

from fusewright.ir.builder import Builder
from fusewright.ir.rebuild import splice
from fusewright.ops import adjoints
from fusewright.scan import Program, ProgramBuilder
from tests.gpu.support import EMULATED
from tests.kernels.test_decoding import attend, blockwise
from tests.kernels.test_elementwise import every_formula
from tests.train.test_resunit import step_graph, unit

SAME = {"strides": (1, 1), "dilations": (1, 1), "pads": (1, 1, 1, 1)}
INT32 = np.dtype(np.int32)


def layers(precision):
    b = ProgramBuilder()
    x = b.data(["n", 29, "h", 5])
    y = b.Relu(b.Conv(x, b.weights([40, 29, 3, 3], -0.1, 0.1), b.weights([40]), group=1, **SAME))
    rows = b.Reshape(b.Transpose(y, perm=(0, 2, 3, 1)), shape=(x.shape[0], x.shape[2] * 5, 40))
    rows = b.LayerNormalization(rows, b.weights([40]), b.weights([40]), epsilon=1e-5)
    mixed = b.MatMul(b.Softmax(b.Mul(b.MatMul(rows, b.Transpose(rows, perm=(0, 2, 1))), 0.2)), rows)
    return b.program(b.MatMul(mixed, b.weights([40, 120])), [{"n": 2, "h": 4}]), precision


def windows_and_rows():
    b = ProgramBuilder()
    x = b.data(["n", 6, 7, "w"])
    y = b.Conv(x, b.weights([6, 1, 3, 3]), group=6, **SAME)
    y = b.MaxPool(y, kernel_shape=(3, 3), ceil_mode=0, **SAME)
    y = b.AveragePool(y, kernel_shape=(2, 3), ceil_mode=1, count_include_pad=0, **SAME)
    padded = b.Pad(x, 0, before=[0, 0, 3, 2], after=[0, 0, 0, 1], mode="reflect")
    picked = b.Gather(b.Concat(x, b.Neg(x), axis=2), b.data([9], -14, 13, "int64"), axis=2)
    summed = adjoints.scatter_along(b, x, b.data([7], 0, 3, "int64"), 2, 4)
    results = [b.LogSoftmax(y), b.Softmax(padded), b.ReduceMax(picked, axes=[1]), summed]
    results += [b.ReduceProd(x, axes=[2]), b.ReduceMean(b.data([40_000]), axes=[0])]
    return b.program(results, [{"n": 2, "w": 5}]), "fp32"


def integers():
    b = ProgramBuilder()
    x = b.Sub(b.Cast(b.data(["n", 16, 5, 5], 0, 255, "uint8"), to=INT32), 7)
    conv = b.Conv(x, b.weights([20, 16, 3, 3], -127, 127, "int32"), group=1, **SAME)
    codes = b.Cast(b.data([7, 1500], -128, 127, "int8"), to=INT32)
    return b.program(
        [conv, b.MatMul(codes, b.weights([1500, 9], -99, 99, "int32"))], [{"n": 1}]
    ), "fp32"


def decoding():
    b = ProgramBuilder()
    q = b.MatMul(b.data([1, 2, "s", 70]), blockwise(b, 70, 16, zeros="whole"))
    cache = b.write_cache(b.data([1, 2, "p", 16]), q, b.data([1], 2, 5, "int64"), length=40)
    return b.program([attend(b, q, cache, cache), cache], [{"s": 1, "p": 5}]), "fp32"


def training():
    program = unit(1, "none")
    step = step_graph(program.graph)
    return Program(step.graph, [program.feeds[0] | step.initial | {"lr": np.array(1.0)}]), "fp32"


def formulas(dtype):
    graph, feed = every_formula(EMULATED, dtype)
    # One kernel for all of them takes far less time to build than one for each.
    b = Builder()
    results = splice(b, graph, [b.input(x.name, x.dtype, x.shape) for x in graph.inputs])
    joined = b.Concat(*(b.Cast(y, to=np.dtype("float64")) for y in results), axis=0)
    return Program(b.finish(joined), [feed]), "fp32"


PROGRAMS = {
    **{precision: partial(layers, precision) for precision in ("fp32", "fp16", "bf16")},
    "windows_and_rows": windows_and_rows,
    "integers": integers,
    "decoding": decoding,
    "training": training,
    **{
        dtype: partial(formulas, dtype)
        for dtype in ("float32", "float64", "int8", "uint32", "bool")
    },
}
