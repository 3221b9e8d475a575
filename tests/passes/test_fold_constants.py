"""Work on constants and on shapes is done once, at compile time."""

import numpy as np
import onnx.parser
from hypothesis import strategies as st

import fusewright as fw
from fusewright import scan
from tests.passes.strategies import SIZES, rewritten, shapes


@st.composite
def constant_work(draw):
    b, dtype = scan.ProgramBuilder(), draw(st.sampled_from([np.float32, np.int64]))
    shape, top = draw(st.lists(st.integers(1, 20), max_size=2)), 2**61 if dtype == np.int64 else 2
    c = b.weights(shape, -top, top, dtype)
    for name in draw(
        st.lists(st.sampled_from(["Div", "Add", "Sub", "Max"]), min_size=1, max_size=3)
    ):
        c = b.op(name, c, b.weights(shape[-1:], 1, 9, dtype))
    return b.program(b.Add(b.data(shape, dtype=dtype), c), ops=["Add"])


@st.composite
def shape_work(draw):
    b = scan.ProgramBuilder()
    sizes = b.sizes(b.data(["n", *draw(shapes(0, 1))]).shape)
    sizes = b.Sub(b.Mul(sizes, 3), draw(st.integers(0, 9)))
    divisors = draw(st.permutations([4, 5, 7]))
    for name in draw(st.lists(st.sampled_from(["Div", "Mod", "Mul", "Sub"]), max_size=2)):
        attrs = {"fmod": draw(st.integers(0, 1))} if name == "Mod" else {}
        sizes = b.op(name, sizes, divisors.pop(), **attrs)
    return b.program(sizes, SIZES, ops=["Sizes"])


@st.composite
def near_misses(draw):
    """Quantized weights stay small, and so does a constant that would be blown up."""
    b, columns = scan.ProgramBuilder(), draw(st.integers(300, 400))
    if draw(st.booleans()):
        whole = b.weights([columns], -99, 99, np.int8)
        c = b.DequantizeLinear(whole, np.float32(0.1), np.int8(0))
    else:
        c = b.Expand(b.weights([columns]), shape=[4000, columns])
    return b.program(b.Add(b.data([columns]), c))


def test_constants_are_folded():
    scan.run(constant_work(), rewritten("fold_constants"), under_test="fold_constants.constant")


def test_arithmetic_on_shapes_becomes_one_node():
    scan.run(shape_work(), rewritten("fold_constants"), under_test="fold_constants.shape")


def test_what_would_grow_the_model_stays():
    scan.run(near_misses(), rewritten("fold_constants"), examples=10, min_success=5)


CAPTURING = """
<ir_version: 10, opset_import: ["": 21]>
g (float[n, 2] x, bool yes) => (float[2] scanned, float[2] looped, float[2] chosen)
<float[2] c = {1, 2}, int64 three = {3}> {
    w = Add(c, c)
    row = ReduceMax<keepdims = 0>(x)
    scanned = Scan(c, x) <num_scan_inputs = 1, body = s (float[2] h, float[2] e) => (float[2] o) {
        t = Mul(h, w)
        o = Add(t, e)
    }>
    looped = Loop(three, yes, c) <body = l (int64 i, bool go, float[2] h) => (bool on, float[2] o) {
        on = Identity(go)
        t = Mul(h, w)
        o = Add(t, row)
    }>
    chosen = If(yes) <
        then_branch = a () => (float[2] o) { o = Mul(w, row) },
        else_branch = b () => (float[2] o) { o = Identity(w) }
    >
}
"""


def test_a_captured_value_that_folds_moves_into_the_body():
    engine = fw.compile(onnx.parser.parse_model(CAPTURING).SerializeToString(), threads=1)
    control = [node for node in engine.graph.nodes if node.op.name in ("Scan", "Loop", "If")]
    assert {n.op.name: len(n.inputs) for n in control} == {"Scan": 2, "Loop": 4, "If": 2}
    x = np.float32([[1, 0], [0, 3]])
    for yes, looped, chosen in (True, [29, 191], [6, 12]), (False, [1, 2], [2, 4]):
        outputs = engine.run({"x": x, "yes": np.array(yes)})
        assert [y.tolist() for y in outputs.values()] == [[6, 35], looped, chosen]
