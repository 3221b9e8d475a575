"""The fusions of a Swin block, on programs as exporters write them."""

import numpy as np
import pytest
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

import fusewright as fw
from fusewright import scan

NAME = "layernorm_shift_partition"
TOLERANCES = {"fp32": {"atol": 1e-5, "rtol": 0}, "fp16": {"atol": 1e-3, "rtol": 1e-3}}
WIDE_RANGE = fw.Range(min=(1, 9, 96), opt=(1, 3136, 96), max=(4, 3136, 768))


class Onnx:
    """Writes a model node by node. Lists among the operands become int64 constants."""

    def __init__(self, computed_shapes):
        self.nodes, self.constants, self.computed_shapes = [], [], computed_shapes
        self.rng = np.random.default_rng(0)

    def __call__(self, op, *operands, **attrs):
        names = [x if isinstance(x, str) else self.constant(x) for x in operands]
        self.nodes.append(helper.make_node(op, names, [f"t{len(self.nodes)}"], **attrs))
        return self.nodes[-1].output[0]

    def constant(self, value):
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def uniform(self, *shape):
        """Rounded to float16, so that one reference serves both precisions."""
        return self.rng.random(shape, np.float32).astype(np.float16).astype(np.float32)

    def norm(self, x, channels, epsilon):
        return self(
            "LayerNormalization", x, self.uniform(channels), self.uniform(channels), epsilon=epsilon
        )

    def reshape(self, x, per_image, *rest):
        if not self.computed_shapes:
            return self("Reshape", x, [-1, *rest])
        batch = self("Gather", self("Shape", "x"), [0])
        return self(
            "Reshape", x, self("Concat", self("Mul", batch, [per_image]), list(rest), axis=0)
        )

    def roll(self, x, shift, axes=(1, 2)):
        for axis in axes if shift else ():
            parts = [
                self("Slice", x, [a], [b], [axis]) for a, b in ((-shift, 2**63 - 1), (0, -shift))
            ]
            x = self("Concat", *parts, axis=axis)
        return x

    def program(self, inputs, outputs, declared=None, **facts):
        def info(name, shape):
            return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

        declared = [info(name, declared or shape) for name, shape in inputs.items()]
        graph = helper.make_graph(
            self.nodes, "g", declared, [info(y, None) for y in outputs], self.constants
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
        return scan.Program(model, [{name: self.uniform(*s) for name, s in inputs.items()}], facts)


@st.composite
def grids(draw):
    size, count = draw(st.sampled_from([3, 5, 7])), draw(st.integers(1, 8))
    channels, epsilon = draw(st.sampled_from([96, 192, 384, 768])), draw(st.floats(1e-7, 1e-3))
    return Onnx(draw(st.booleans())), draw(st.integers(1, 4)), size, count, channels, epsilon


@st.composite
def partitions(draw, rolled, flaws=(None,)):
    (g, batch, size, count, channels, epsilon), flaw = draw(grids()), draw(st.sampled_from(flaws))
    count = min(max(count, 2), 3) if flaw else count
    side = size * count
    grid = g.reshape(g.norm("x", channels, epsilon), 1, side, side, channels)
    shifted = g.roll(
        grid, -(size // 2) * rolled, {"batch roll": (0, 1), "channel roll": (3,)}.get(flaw, (1, 2))
    )
    windows = g.reshape(shifted, 1, count, size, count, size, channels)
    perm = {"order": [0, 3, 1, 2, 4, 5], "inside": [0, 1, 3, 4, 2, 5]}.get(flaw, [0, 1, 3, 2, 4, 5])
    windows = g.reshape(g("Transpose", windows, perm=perm), count**2, size, size, channels)
    y = g.reshape(windows, count**2, size * size, channels)
    declared = draw(st.sampled_from([None, ["b", side * side, channels], ["b", "t", "c"]]))
    shape = (4 if flaw else batch, side * side, channels)
    return g.program(
        {"x": shape}, [y, grid] if flaw == "reader" else [y], declared, dynamic=bool(declared)
    )


@pytest.mark.parametrize("rolled", [False, True])
def test_norm_roll_and_partition_become_one_op(rolled):
    def config(program):
        shapes = {"x": WIDE_RANGE} if program.facts["dynamic"] else None
        return [
            scan.Config(shapes=shapes, ops=[NAME], precision=precision, **tolerances)
            for precision, tolerances in TOLERANCES.items()
        ]

    scan.run(partitions(rolled), config, under_test=NAME, examples=50, min_success=50)


def test_it_is_the_one_op_that_is_executed():
    def check(program):
        assert fw.optimize(program.model).op_types() == [NAME]
        assert fw.compile(program.model).graph.op_types() == [NAME]
        return ()

    scan.run(partitions(True), check, examples=3, min_success=0)


def test_near_misses_stay_right():
    def config(program):
        assert NAME not in fw.optimize(program.model).op_types()
        return scan.Config(**TOLERANCES["fp32"])

    flaws = ["order", "inside", "reader", "batch roll", "channel roll"]
    scan.run(partitions(True, flaws), config, examples=15)


@st.composite
def siblings(draw):
    """The inverse partition with its residual, patch merging, and an add: each with its norm."""
    g, batch, size, count, channels, epsilon = draw(grids())
    count, kind = min(count, 4), draw(st.sampled_from(["reverse", "merge", "add"]))
    side = size * count * (1 + (kind == "merge"))
    inputs = {"x": (batch, side * side, channels)}
    if kind == "merge":
        grid, end = g.reshape("x", 1, side, side, channels), [2**63 - 1] * 2
        parts = [
            g("Slice", grid, at, end, [1, 2], [2, 2]) for at in ([0, 0], [1, 0], [0, 1], [1, 1])
        ]
        merged = g.reshape(g("Concat", *parts, axis=-1), 1, side * side // 4, 4 * channels)
        return g.program(inputs, [g.norm(merged, 4 * channels, epsilon)])
    inputs["other"], other = inputs["x"], "other"
    if kind == "reverse":
        inputs["other"] = (batch * count**2, size * size, channels)
        windows = g(
            "Transpose",
            g.reshape(other, 1, count, count, size, size, channels),
            perm=[0, 1, 3, 2, 4, 5],
        )
        grid = g.roll(g.reshape(windows, 1, side, side, channels), size // 2 * draw(st.booleans()))
        other = g.reshape(grid, 1, side * side, channels)
    total = g("Add", "x", other)
    return g.program(inputs, [g.norm(total, channels, epsilon), total])


def test_its_siblings_are_one_kernel_each():
    configs = [scan.Config(ops=["fused_norm"], precision=p, **t) for p, t in TOLERANCES.items()]
    scan.run(siblings(), configs, examples=20)
