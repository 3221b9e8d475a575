"""Small ONNX models for tests, and the comparison with ONNX Runtime that most of them make."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import fusewright as fw
from fusewright.engine.models import to_onnx
from fusewright.ops.evaluator import evaluate


class Fixed:
    """Marks an operand as an initializer. Plain arrays become inputs."""

    def __init__(self, data, dtype=None):
        self.data = np.asarray(data, dtype)


def floats(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def single(op, operands, *, opset=21, outputs=1, domain="", dynamic=(), **attrs):
    """A model of one node, and its inputs. The first input's `dynamic` axes get names."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(operands)]
    named = dict(zip(names, operands, strict=True))
    feed = {name: x for name, x in named.items() if isinstance(x, np.ndarray)}
    inputs = [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(x.dtype),
            [f"n{i}" if name == "x0" and i in dynamic else n for i, n in enumerate(x.shape)],
        )
        for name, x in feed.items()
    ]
    results = [f"y{i}" for i in range(outputs)] if isinstance(outputs, int) else outputs
    graph = helper.make_graph(
        [helper.make_node(op, names, results, domain=domain, **attrs)],
        "test",
        inputs,
        [onnx.ValueInfoProto(name=name) for name in results if name],
        [numpy_helper.from_array(x.data, n) for n, x in named.items() if isinstance(x, Fixed)],
    )
    opsets = [helper.make_opsetid(*entry) for entry in ({domain: 1} | {"": opset}).items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def parse(text, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "my": 1]>{text}')


def in_onnxruntime(model, feed):
    ort = pytest.importorskip("onnxruntime", reason="onnxruntime is not installed")
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return ort.InferenceSession(source, options).run(None, feed)


def run(graph, feed):
    return evaluate(graph, [feed[value.name] for value in graph.inputs])


def assert_same(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        if isinstance(theirs, list):
            assert_same(ours, theirs)
            continue
        if not isinstance(theirs, np.ndarray):
            assert ours == theirs
            continue
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if ours.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4)
        else:
            np.testing.assert_array_equal(ours, theirs)


def check(model, *feeds, compiled=False):
    """The graph, its saved form and, if `compiled`, its engine all agree with ONNX Runtime."""
    graph = fw.load(model)
    saved = to_onnx(graph)
    if all(value.ranked for value in (*graph.inputs, *graph.outputs.values())):
        onnx.checker.check_model(saved, full_check=True)
    packed = ["com.microsoft"] * any(node.op_type == "MatMulNBits" for node in saved.graph.node)
    assert [entry.domain for entry in saved.opset_import] == ["", *packed]
    engine = fw.compile(graph, threads=1) if compiled else None
    for feed in feeds:
        expected = in_onnxruntime(model, feed)
        assert_same(run(graph, feed), expected)
        assert_same(in_onnxruntime(saved, feed), expected)
        assert_same(run(fw.load(saved), feed), expected)
        if engine:
            assert_same(engine.run(feed).values(), expected)
    return graph
