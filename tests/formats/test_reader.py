"""Whole graphs: their structure, control flow, and sizes that arrive as data."""

import numpy as np
import pytest

import fusewright as fw
from fusewright.errors import ModelError, UnsupportedError
from fusewright.formats.onnx.opaque import CACHED_GRAPHS
from fusewright.formats.onnx.writer import to_onnx
from tests.formats.models import assert_same, check, floats, parse, run, single

rng = np.random.default_rng(0)


def test_unnamed_dimensions_get_readable_symbols_of_their_own():
    model = parse("g (float[N, ?, 1, 1, 3] x) => (float[] y) { y = Relu(x) }")
    dims = model.graph.input[0].type.tensor_type.shape.dim
    dims[2].dim_value, dims[3].dim_param = -1, "?"
    assert str(fw.load(model).inputs[0].shape) == "(N, x_dim1, x_dim2, x_dim3, 3)"


def test_an_initializer_that_is_listed_as_an_input_is_a_constant():
    graph = fw.load(parse("g (float[2] x, float[2] w = {1, 2}) => (float[2] y) { y = Add(x, w) }"))
    assert [value.name for value in graph.inputs] == ["x"]
    assert [value.name for value in graph.constants] == ["w"]


def test_nodes_may_come_in_any_order():
    graph = fw.load(parse("g (float[2] x) => (float[2] y) { y = Exp(t) t = Neg(x) }"))
    assert graph.op_types() == ["Neg", "Exp"]


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("y = Add(x, t) t = Neg(y)", "cycle"),
        ("y = Add(x, t)", "reads 't', which nothing defines"),
        ("y = Neg(x) y = Exp(x)", "'y' twice"),
        ("t = Neg(x)", "reads 'y'"),
        ("y = Concat<axis = 3>(x, x)", "axis 3 does not exist"),
        ("y = Conv(x)", "Conv node 'Conv_y': its inputs, outputs or attributes"),
        ("y = Softmax<colour = 1>(x)", "colour"),
        ("y = my.Again(x)", "nest without end"),
    ],
)
def test_a_broken_graph_is_explained(body, complaint):
    function = '<domain: "my", opset_import: ["my": 1]> Again (a) => (b) { b = my.Again(a) }'
    with pytest.raises(ModelError, match=complaint):
        fw.load(parse(f"g (float[2] x) => (float[2] y) {{ {body} }} {function}"))


def test_every_unsupported_op_is_listed_at_once():
    model = parse("""g (float[2] x, bool c) => (float[2] y) {
        a = my.First(x)  b = my.First(a)
        y = If<then_branch = t () => (float[2] p) { p = Second(b) },
               else_branch = e () => (float[2] q) { q = my.Wrapper(b) }>(c)
    } <domain: "my", opset_import: ["my": 1]> Wrapper (a) => (b) { b = my.Third(a) }""")
    with pytest.raises(UnsupportedError, match=r"my.First \(2x.*Second.*my.Third"):
        fw.load(model)


@pytest.mark.parametrize("opset", [5, 999])
def test_an_opset_out_of_range_is_refused(opset):
    with pytest.raises(UnsupportedError, match=f"opset {opset}, and opsets 7 to"):
        fw.load(parse("g (float[2] x) => (float[2] y) { y = Add(x, x) }", opset))


def test_local_functions_take_attributes_defaults_and_omitted_inputs():
    model = parse("""g (float[N] x) => (float[N] y) { t = my.Act<slope = 0.5>(x)  y = my.Act(t) }
        <domain: "my", opset_import: ["": 21]>
        Act <slope: float = 0.25> (a, low) => (b) {
            c = LeakyRelu<alpha: float = @slope>(a)  b = Clip(c, low)
        }""")
    assert_same(run(fw.load(model), {"x": np.float32([-8, 1])}), [np.float32([-1, 1])])


def test_shape_arithmetic_through_floats_stays_symbolic():
    model = parse("""g (float[1, 1, H, W] x) => (float[1, 1, ?, ?] y)
        <float[4] k = {1, 1, 1.5, 2}, float[4] d = {1, 1, 1, 3}> {
        s = Shape(x)  f = Cast<to = 1>(s)  m = Mul(f, k)  q = Div(m, d)  w = Floor(q)
        n = Cast<to = 7>(w)  y = Resize<mode = "linear">(x, , , n)
    }""")
    graph = check(model, *({"x": floats(rng, 1, 1, n, n + 2)} for n in (3, 4, 7)))
    assert graph.op_types() == ["Resize"]


def test_a_slice_to_the_largest_integer_ends_at_the_axis_size():
    model = parse("""g (float[N] x) => (float[N] y)
        <int64[1] a = {0}, int64[1] z = {9223372036854775807}> { y = Slice(x, a, z) }""")
    assert fw.load(model).op_types() == []


def test_sizes_that_arrive_as_data_need_one_graph():
    model, feed = single("Reshape", [floats(rng, 4, 6), np.array([2, 12])])
    feeds = [feed | {"x1": np.array(shape)} for shape in ([2, 12], [-1, 8], [0, -1])]
    assert "onnx_deferred" not in check(model, *feeds, compiled=True).op_types()
    with pytest.raises(fw.FusewrightError, match="number of elements"):
        run(fw.load(model), feed | {"x1": np.array([5, 5])})


def test_axes_that_arrive_as_data_specialise_in_a_bounded_cache():
    model, feed = single("ReduceSum", [floats(rng, *[1] * 6, 2), np.array([0, 1])], keepdims=0)
    graph = fw.load(model)
    for axes in ((i, j) for i in range(7) for j in range(7) if i != j):
        assert_same(run(graph, feed | {"x1": np.array(axes)}), [feed["x0"].sum(axes)])
    assert len(graph.nodes[0].attrs["pending"].graphs) == CACHED_GRAPHS


def test_an_input_of_unknown_rank_takes_any():
    model = parse("g (float[] x) => (float[] y) { t = Relu(x)  y = Softmax(t) }")
    check(model, *({"x": floats(rng, *s)} for s in ((3,), (2, 4), (5, 1, 2))), compiled=True)
    assert "onnx_deferred" not in fw.compile(model, shapes={"x": (2, 3)}).graph.op_types()


def test_if_gives_either_shape_and_even_either_rank():
    model = parse("""g (float[N, M] x) => (float[] y) <int64 one = {1}, int64[1] last = {1}> {
        s = Shape(x)  m = Gather(s, one)  c = Equal(m, one)
        t = If<then_branch = t () => (float[] p) { p = Squeeze(x, last) },
               else_branch = e () => (float[] q) { q = Concat<axis = 0>(x, x) }>(c)
        y = Exp(t)
    }""")
    check(model, {"x": floats(rng, 3, 1)}, {"x": floats(rng, 2, 4)}, compiled=True)
    assert "If" not in fw.compile(model, shapes={"x": (3, 1)}).graph.op_types()


def test_a_loop_state_may_grow():
    model = parse("""g (float[N] x, int64 n) => (float[?] all, float[?] sums) <bool go = {1}> {
        all, sums = Loop<body = b (int64 i, bool c, float[?] s) => (bool d, float[?] t, float u) {
            d = Identity(c)  e = Neg(x)  t = Concat<axis = 0>(s, e)  u = ReduceMax<keepdims = 0>(t)
        }>(n, go, x)
    }""")
    check(model, *({"x": floats(rng, 3), "n": np.array(n)} for n in (0, 1, 4)), compiled=True)


def test_a_scan_runs_along_any_axis_in_either_direction():
    model = parse("""g (float[B, T] x, float[B] h) => (float[B] last, float[B, T] y) {
        last, y = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
            scan_input_directions = [1],
            body = b (float[B] s, float[B] v) => (float[B] t, float[B] u) {
                t = Add(s, v)  u = Mul(t, h)
            }>(h, x)
    }""")
    check(model, {"x": floats(rng, 2, 5), "h": floats(rng, 2)}, compiled=True)


def test_a_rare_op_and_sequences_run_through_onnx_reference():
    model = parse("""g (float[N, 3, 3] x) => (float[?] y) <int64 i = {1}> {
        d = Det(x)  s = SplitToSequence(d)  e = SequenceAt(s, i)  y = Neg(e)
    }""")
    graph = check(model, {"x": floats(rng, 4, 3, 3)}, compiled=True)
    assert graph.nodes[0].attrs["op_type"] == "Det"


def test_a_rare_op_on_constants_is_folded_unless_it_is_random():
    model = parse("""g (float x) => (float y, float[2, 2] z) <float[2, 2] w = {1, 2, 3, 4}> {
        d = Det(w)  y = Add(x, d)  z = RandomUniformLike(w)
    }""")
    kept = fw.optimize(model).op_types()
    assert "onnx_reference" not in kept and "RandomUniformLike" in kept


def test_normal_noise_keeps_its_sizes_and_is_drawn_afresh():
    model = parse("""g (int64[N, 500] x) => (float[N, 500] y, float[N, 500] z) {
        y = RandomNormalLike<dtype = 1, mean = 3.0, scale = 2.0>(x)
        z = RandomNormalLike<dtype = 1, mean = 3.0, scale = 2.0>(x)
    }""")
    graph, feeds = fw.load(model), {"x": np.zeros((400, 500), np.int64)}
    assert "onnx_reference" not in graph.op_types()
    assert graph.outputs["y"].shape == graph.inputs[0].shape
    for source in (graph, to_onnx(graph)):
        engine = fw.compile(source)
        draws = [y for _ in range(2) for y in engine.run(feeds).values()]
        assert len({y.tobytes() for y in draws}) == 4
        for y in draws:  # Each limit is over ten standard errors.
            assert y.dtype == np.float32 and abs(y.mean() - 3) < 0.05 and abs(y.std() - 2) < 0.05


def test_normal_noise_with_a_seed_repeats():
    model = parse("g (float[N] x) => (float[N] y) { y = RandomNormalLike<seed = 4.0>(x) }")
    first, second = (fw.compile(model).run({"x": np.zeros(9, np.float32)})["y"] for _ in range(2))
    assert first.tolist() == second.tolist() and first.std() > 0


def test_multinomial_draws_classes_as_often_as_their_weights_say():
    shares = np.float32([[0.1, 0.6, 0.3], [0.8, 0.1, 0.1]])
    model, feed = single(
        "Multinomial", [np.log(shares) + 3], sample_size=4000, seed=1.0, dynamic=(0,)
    )
    (drawn,) = run(fw.load(model), feed)
    np.testing.assert_allclose([np.bincount(row) / 4000 for row in drawn], shares, atol=0.03)


def test_an_optional_holds_its_value_or_nothing():
    model = parse("""g (float[2] x) => (float[2] y, bool has) {
        full = Optional(x)  y = OptionalGetElement(full)
        none = Optional<type = float[2]>()  has = OptionalHasElement(none)
    }""")
    x = floats(rng, 2)
    assert_same(fw.compile(model).run({"x": x}).values(), [x, np.array(False)])
