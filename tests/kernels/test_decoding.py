"""Blockwise weights, caches that grow in place, and attention for a few queries."""

from itertools import pairwise
from unittest import mock

import numpy as np
import onnx
import pytest
from hypothesis import strategies as st

import fusewright as fw
from fusewright import scan
from fusewright.backends.cpu.kernels import decoding
from fusewright.ir import dims
from fusewright.ops import compose
from tests.kernels.support import both, runs, scan_kernels, widths
from tests.kernels.test_product import with_epilogue


def blockwise(b, depth, columns, bits=4, block=32, zeros=None, dtype="float32"):
    shape = (columns, -(-depth // block))
    packed = b.weights([*shape, block * bits // 8], 0, 255, "uint8")
    scales = b.weights(shape, -(0.5**bits), 0.5**bits, dtype)
    points = [b.weights(shape, 0, 2**bits - 1, "uint8" if zeros == "whole" else dtype)] * bool(
        zeros
    )
    return b.dequantize_blocks(packed, scales, *points, bits=bits, block=block, depth=depth)


@st.composite
def products(draw):
    b, dtype = scan.ProgramBuilder(), draw(st.sampled_from(["float32"] * 4 + ["float16"]))
    depth, bits = draw(widths | st.just(1100)), draw(st.sampled_from([4, 8, 2]))
    block, zeros = (draw(st.sampled_from(x)) for x in ([32, 16, 48, 256], [None, "whole", "float"]))
    y = b.MatMul(
        b.data(["n", "m", depth], dtype=dtype),
        blockwise(b, depth, draw(widths), bits, block, zeros, dtype),
    )
    return b.program(with_epilogue(draw, b, y, 2), runs(n=[1, 3, 2, 0, 1], m=[1, 1, 2, 1, 301]))


def test_blockwise_products():
    scan_kernels(products(), uses="blockwise_matmul", shares=["blockwise_matmul"], examples=36)


@pytest.mark.parametrize("number", [np.inf, np.nan, 1e37, 1e-25])
def test_extreme_activations_in_a_single_row(number):
    b = scan.ProgramBuilder()
    program = b.program(b.MatMul(b.data([1, 64], 0, 0), blockwise(b, 64, 40)))
    program.feeds[0]["x0"][0, 6] = number
    np.testing.assert_allclose(*both(program.graph, *program.feeds), rtol=1e-6)


def test_weights_stay_packed_and_a_compiled_graph_compiles_again():
    b = scan.ProgramBuilder()
    program = b.program(b.MatMul(b.data([2, 512]), blockwise(b, 512, 256, zeros="whole")))
    engine = fw.compile(program.graph)
    assert len(engine._executable._stages[0].region.weights) < 0.8 * 512 * 256
    np.testing.assert_allclose(*both(engine.graph, *program.feeds), atol=1e-4)


def attend(b, q, k, v, hidden=-np.inf, zero_nan=False):
    """Causal attention of the newest positions, with heads that share their keys."""
    k, v = (compose.repeat(b, x, [1, q.shape[1] // k.shape[1], 1, 1]) for x in (k, v))
    queries, length = q.shape[2], k.shape[2]
    newest = b.Add(compose.positions(b, queries, 0, 2), length - queries)
    mask = b.Where(b.LessOrEqual(b.Iota(count=length), newest), 0, b.constant(hidden, "float32"))
    weights = b.Softmax(b.Add(b.Mul(b.MatMul(q, b.Transpose(k, perm=(0, 1, 3, 2))), 0.3), mask))
    return b.MatMul(b.Where(b.IsNaN(weights), 0, weights) if zero_nan else weights, v)


def decoder(heads=2, group=3, depth=16, sizes=({},), **options):
    b = scan.ProgramBuilder()
    q, *new = (b.data(["n", count, "s", depth]) for count in (heads * group, heads, heads))
    caches = [b.Concat(b.data(["n", heads, "p", depth]), b.Tanh(x), axis=2) for x in new]
    y = attend(b, attend(b, q, *caches, **options), *caches, **options)
    return b.program([y, *caches], sizes)


@st.composite
def decoders(draw):
    counts = (draw(st.sampled_from(x)) for x in ([2, 1], [3, 1, 8, 9], [16, 5, 72]))
    options = {"hidden": draw(st.sampled_from([-np.inf, -1e9])), "zero_nan": draw(st.booleans())}
    sizes = runs(n=[1, 2, 1, 1, 0, 1], s=[1, 4, 5, 1, 1, 100], p=[300, 127, 3, 0, 2, 41])
    return decoder(*counts, sizes, **options)


def test_decoders():
    scan_kernels(decoders(), uses="write_cache", shares=["attention"], examples=18)


def test_heads_that_share_their_keys_read_them_once():
    sizes = []

    def noted(heads, size=decoding._group_size):
        sizes.append(size(heads))
        return sizes[-1]

    with mock.patch.object(decoding, "_group_size", noted):
        fw.compile(decoder(sizes=[]).graph)
    assert set(sizes) == {3}


def test_a_causal_mask_is_never_stored():
    layout = fw.compile(decoder(sizes=[]).graph)._executable._stages[0].region.layout
    lengths = dict.fromkeys(dims.symbols_of(layout.slots), 5000) | {dims.symbol("n").atom: 1}
    assert sum(dims.evaluate(size, lengths) for size in layout.slots) < 5000**2


@pytest.mark.parametrize("zero_nan", [False, True])
@pytest.mark.parametrize("queries", [2, 90])
@pytest.mark.parametrize("number", [np.nan, np.inf])
@pytest.mark.parametrize("operand", range(3))
def test_what_is_not_finite_shows_even_where_it_is_hidden(operand, number, queries, zero_nan):
    b = scan.ProgramBuilder()
    q, k, v = (b.data([1, 2, length, 8]) for length in "stt")
    program = b.program(attend(b, q, k, v, zero_nan=zero_nan), [{"s": queries, "t": 200}])
    program.feeds[0][f"x{operand}"][0, 1, -1, 3] = number
    got, expected = both(program.graph, *program.feeds)
    np.testing.assert_array_equal(np.isfinite(got), np.isfinite(expected))
    np.testing.assert_allclose(got[np.isfinite(got)], expected[np.isfinite(got)], atol=1e-5)


@st.composite
def writes(draw):
    b, dtype = scan.ProgramBuilder(), draw(st.sampled_from(["float32", "float16", "int32"]))
    columns = draw(widths)
    past, new = (b.data(["n", 2, length, columns], -9, 9, dtype) for length in "ps")
    starts = b.data([draw(st.sampled_from(["n", 1]))], -3, 12, "int64")
    y = b.write_cache(
        past, b.Neg(new), starts, length=past.shape[2] + draw(st.sampled_from([0, 2, new.shape[2]]))
    )
    return b.program(y, runs(n=[3, 2, 1, 2], p=[7, 0, 300, 5], s=[2, 4, 1, 0]))


def test_a_cache_is_written_at_each_rows_own_start():
    scan_kernels(writes(), uses="write_cache", examples=18)


CARRY = {"y1": "x3", "y2": "x4"}


def steps(*lengths):
    feeds = decoder(sizes=runs(n=[2] * len(lengths), s=lengths, p=[0] * len(lengths))).feeds
    return [{name: x for name, x in feed.items() if name not in CARRY.values()} for feed in feeds]


def test_a_stream_grows_its_caches_in_place():
    graph = decoder(sizes=[]).graph
    ours, plain = (
        fw.compile(graph, backend=name).stream(carry=CARRY) for name in ("cpu", "reference")
    )
    buffers = []
    for number, feed in enumerate(steps(3, 1, 1, 2, 260, 1, 1, 9, 1)):
        if number == 7:
            ours._cut(100), plain._cut(100)
        np.testing.assert_allclose(ours.run(feed)["y0"], plain.run(feed)["y0"], atol=1e-5)
        buffers.append(ours._held["x3"].buffer)
    assert [a is b for a, b in pairwise(buffers[1:])] == [1, 1, 0, 1, 1, 1, 1]
    np.testing.assert_allclose(ours._held["x4"], plain._held["x4"], atol=1e-6)


def test_a_run_that_fails_after_writing_leaves_the_stream_as_it_was():
    b = scan.ProgramBuilder()
    cache = b.Concat(b.data([1, "p", 4]), b.data([1, "s", 4]), axis=1)
    picked = b.Gather(cache, b.data([], 0, 0, "int64"), axis=1)
    stream = fw.compile(b.finish([picked, cache])).stream(carry={"y1": "x0"})

    def run(number, place):
        return stream.run({"x1": np.full((1, 1, 4), number, "f"), "x2": np.array(place)})["y0"][
            0, 0
        ]

    assert [run(1, 0), run(2, 1), run(3, 2)] == [1, 2, 3]
    with pytest.raises(fw.FusewrightError, match="out of range"):
        run(4, 9)
    assert [run(5, -1), run(6, 3), run(7, 2)] == [5, 5, 3]


GROWING = """<ir_version: 11, opset_import: ["": 24, "com.microsoft": 1]>
g (float[1, s, 32] q, float[1, s, 32] k, float[1, s, 32] v,
    float[1, 2, p, 16] k0, float[1, 2, p, 16] v0) => (float[] y, float[] k1, float[] v1) {
    y, k1, v1 = %s }"""


@pytest.mark.parametrize(
    "node",
    [
        'Attention<q_num_heads = 2, kv_num_heads = 2, is_causal = 1>(q, k, v, "", k0, v0)',
        'com.microsoft.MultiHeadAttention<num_heads = 2>(q, k, v, "", "", "", k0, v0)',
    ],
)
def test_the_cache_of_an_attention_op_grows_in_place(node):
    model, random = onnx.parser.parse_model(GROWING % node), np.random.default_rng(0)
    ours, plain = (
        fw.compile(model, backend=name).stream(carry={"k1": "k0", "v1": "v0"})
        for name in ("cpu", "reference")
    )
    buffers = []
    for count in (5, 1, 1, 2):
        feed = {name: random.normal(size=(1, count, 32)).astype("f") for name in "qkv"}
        np.testing.assert_allclose(ours.run(feed)["y"], plain.run(feed)["y"], atol=1e-5)
        buffers.append(ours._held["v0"].buffer)
    assert buffers[1] is buffers[2] is buffers[3]


STATIC = """<ir_version: 11, opset_import: ["": 24]>
g (float[2, 3, 16, 8] past, float[2, 3, s, 8] new, int64[2] at, int64 pick)
    => (float[2, 3, 16, 8] present, float[2, 3, s, 8] y, float[3, 16, 8] picked) {
    present = TensorScatter<mode = "%s">(past, new, at)
    y = Attention(new, present, present)
    picked = Gather(present, pick) }"""


@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_a_stream_scatters_in_place_and_undoes_a_run_that_fails(mode):
    model, random = onnx.parser.parse_model(STATIC % mode), np.random.default_rng(0)
    ours, plain = (
        fw.compile(model, backend=name).stream(carry={"present": "past"})
        for name in ("cpu", "reference")
    )

    def feed(count, at, pick=0):
        return {"new": random.normal(size=(2, 3, count, 8)).astype("f"), "at": at, "pick": pick}

    faults = [feed(2, [0, 1], pick=2), feed(1, [0, 1, 2]), {"at": [0, 0]}]
    faults += [feed(3, [0, 15])] * (mode == "linear")
    buffers = []
    for good in feed(3, [0, 2]), feed(1, [3, 5]), feed(2, [1, 14]), feed(1, [4, 0], pick=1):
        got, expected = ours.run(good), plain.run(good)
        np.testing.assert_array_equal(got["picked"], expected["picked"])
        np.testing.assert_allclose(got["y"], expected["y"], atol=1e-5)
        buffers.append(ours._held["past"].buffer)
        for bad in faults:
            with pytest.raises(fw.FusewrightError):
                ours.run(bad)
            np.testing.assert_array_equal(ours._held["past"], plain._held["past"])
    assert all(a is b for a, b in pairwise(buffers))


def test_a_result_keeps_its_memory_for_as_long_as_any_view_of_it_lives():
    b = fw.extend.Builder()
    engine = fw.compile(b.finish(b.Neg(b.input("x", "float32", [1 << 16]))))

    def run(number):
        return engine.run({"x": np.full(1 << 16, number, "f")})["y"]

    views = [run(0)[5:], memoryview(run(1)), run(2).reshape(2, -1).T, np.from_dlpack(run(3))]
    assert len({run(9).ctypes.data for _ in range(4)}) == 1
    assert [np.asarray(view).min() for view in views] == [0, -1, -2, -3]
