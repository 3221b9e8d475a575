"""Elementwise ops and data movement against the reference."""

import inspect

import numpy as np
import pytest
from hypothesis import strategies as st

import fusewright as fw
from fusewright import scan
from fusewright.backends.cpu import kernels
from fusewright.ir.op import OPS
from tests.kernels.support import BACKENDS, both, kernel_ops, runs, scan_kernels, widths

FLOATS = [0, 1, -1, 0.5, -1.5, 2.5, 3, -7, 1e-3, 20, -90, 1e10, -3e38, np.inf, -np.inf, np.nan]
ATTRIBUTES = {
    "alpha": 0.7,
    "beta": 0.4,
    "gamma": 1.3,
    "approximate": "tanh",
    "fmod": 0,
    "direction": "RIGHT",
    "detect_negative": 1,
    "detect_positive": 0,
    "to": np.dtype(np.int16),
}


def edge_values(dtype):
    if dtype.kind in "fb":
        return np.array(FLOATS if dtype.kind == "f" else [False, True], dtype)
    limits = np.iinfo(dtype)
    return np.array([0, 1, 2, 7, 64, limits.max, *([-1, -7, limits.min] * (limits.min < 0))], dtype)


@pytest.mark.parametrize("target", ["avx512", "sse4"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64", "int8", "uint32", "bool"])
def test_every_formula_on_edge_values(target, dtype):
    check_every_formula(BACKENDS[target], dtype)


def every_formula(backend, dtype):
    values = edge_values(np.dtype(dtype))
    feed = {"x": np.repeat(values, len(values)), "y": np.tile(values, len(values))}
    b, outputs = fw.extend.Builder(), {}
    x, y = (b.input(name, dtype, array.shape) for name, array in feed.items())
    for op in [op for op in OPS.values() if op.formula]:
        parameters = list(inspect.signature(op.formula).parameters.values())[1:]
        keywords = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
        operands = [x, y, x][: len(parameters) - len(keywords)]
        if len(operands) + len(keywords) == len(parameters) and ATTRIBUTES.keys() >= set(keywords):
            try:
                result = b.op(op, *operands, **{name: ATTRIBUTES[name] for name in keywords})
            except fw.FusewrightError:
                continue
            if backend.is_native(result.node):
                outputs[op.name] = result
    assert len(outputs) >= (40 if dtype == "float32" else 10)
    return b.finish(outputs), feed


def check_every_formula(backend, dtype):
    graph, feed = every_formula(backend, dtype)
    got = fw.compile(graph, backend=backend, passes=[]).run(feed)
    for name, expected in fw.compile(graph, backend="reference").run(feed).items():
        if expected.dtype.kind == "f":
            tolerance = 4 * np.finfo(dtype).eps
            np.testing.assert_allclose(got[name], expected, 4 * tolerance, tolerance, err_msg=name)
        else:
            np.testing.assert_array_equal(got[name], expected, err_msg=name)


@st.composite
def broadcasts(draw):
    b = scan.ProgramBuilder()
    full = draw(st.lists(widths.filter(lambda n: n < 40), max_size=3))
    dynamic = draw(st.integers(0, 3))

    def operand(name):
        shape = [
            name if i == dynamic else draw(st.sampled_from([n, 1])) for i, n in enumerate(full)
        ]
        return b.data(shape[draw(st.integers(0, len(shape))) * draw(st.integers(0, 1)) :])

    x, y, z = map(operand, "abc")
    result = b.Where(b.Less(x, y), b.Mul(b.Sigmoid(x), z), b.Sub(y, z))
    return b.program(result, runs(a=[19, 1, 19, 1, 0], b=[19, 19, 1, 1, 1], c=[19, 1, 1, 1, 0]))


def test_broadcasting_decided_at_run_time():
    scan_kernels(broadcasts())


@st.composite
def movements(draw):
    b, dtype = scan.ProgramBuilder(), draw(st.sampled_from(["float32", "int64", "uint8", "bool"]))
    x = b.data(["n", draw(st.sampled_from([4, 6, 1])), draw(widths)], 0, 99, dtype)
    for _ in range(draw(st.integers(1, 4))):
        axis, zeros = draw(st.integers(0, x.rank - 1)), [0] * x.rank

        def at_axis(value, others, axis=axis):
            return [*others[:axis], value, *others[axis + 1 :]]

        size = x.shape[axis]
        match draw(st.sampled_from(["T", "merge", "slice", "concat", "pad", "gather", "expand"])):
            case "T":
                x = b.Transpose(x, perm=draw(st.permutations(range(x.rank))))
            case "merge" if axis:
                x = b.Reshape(
                    x, shape=[*x.shape[: axis - 1], x.shape[axis - 1] * size, *x.shape[axis + 1 :]]
                )
            case "slice":
                step = draw(st.sampled_from([1, 2, -1, -3]))
                start, count = (0, (size + 1) // 2) if step > 0 else (size - 1, (size + 2) // 3)
                steps = at_axis(step, [1] * x.rank)
                x = b.Slice(
                    x, starts=at_axis(start, zeros), steps=steps, shape=at_axis(count, x.shape)
                )
            case "concat":
                other = b.data(at_axis(draw(widths), x.shape), 0, 99, dtype)
                x = b.Concat(*draw(st.permutations([x, other, x])), axis=axis)
            case "pad":
                mode = draw(st.sampled_from(["constant", "edge", "reflect", "wrap"]))
                before, after = (at_axis(draw(st.integers(0, 5)), zeros) for _ in range(2))
                x = b.Pad(x, 1, before=before, after=after, mode=mode)
            case "gather":
                x = b.Gather(x, b.data([draw(st.sampled_from([3, 20]))], -1, 0, "int64"), axis=axis)
            case _:
                x = b.Expand(x, shape=[2, *x.shape])
    return b.program(b.Max(x, x), runs(n=[3, 1, 17]))


def test_chains_of_data_movement():
    scan_kernels(movements(), examples=64)


def test_slices_and_concatenations_of_channels_need_no_kernel():
    b = scan.ProgramBuilder()
    window = {"group": 1, "strides": (1, 1), "dilations": (1, 1), "pads": (0, 0, 0, 0)}

    def conv(x, filters):
        return b.Relu(b.Conv(x, b.weights([filters, x.shape[1], 1, 1]), **window))

    both = conv(b.data(["n", 8, 5, 6]), 40)
    half = (both.shape[0], 20, 5, 6)
    first, second = (b.Slice(both, starts=(0, i, 0, 0), steps=[1] * 4, shape=half) for i in (0, 20))
    joined = b.Concat(conv(first, 24), conv(second, 9), axis=1)
    program = b.program(conv(joined, 3), runs(n=[2]))
    scan.run(st.just(program), min_success=1)

    engine, timings = fw.compile(program.graph), []
    engine._executable(list(program.feeds[0].values()), None, timings)
    assert {"Slice", "Concat"} <= set(kernel_ops(engine.graph))
    assert sorted(t.node.op.name for t in timings) == ["Transpose"] * 2 + ["fused_conv"] * 4


@pytest.mark.parametrize(
    "use", ["residual", "also multiplied", "also moved", "a view too", "read later"]
)
def test_a_residual_is_overwritten_only_where_nothing_needs_it(use):
    b = scan.ProgramBuilder()

    def layer(x):
        return b.MatMul(x, b.weights([130, 130], -0.2, 0.2))

    skip = layer(b.data([130, 130]))
    y = b.Add(layer(skip if use == "also multiplied" else layer(skip)), skip)
    if use == "also moved":
        y = b.Add(y, b.Transpose(skip, perm=(1, 0)))
    if use == "a view too":
        y = b.Add(y, b.Slice(skip, starts=(0, 0), steps=(1, 1), shape=(1, 130)))
    program = b.program(b.Add(layer(y), skip) if use == "read later" else layer(y))
    scan.run(
        st.just(program), [scan.Config(), scan.Config(skip=["fuse_elementwise"])], min_success=1
    )
    slots = fw.compile(program.graph)._executable._stages[0].region.layout.slots
    assert len(slots) == (2 if use in ("residual", "also multiplied") else 3)


@pytest.mark.parametrize("sizes", [(2, 3, 4, 5, 7), (31, 37, 41, 43), ("n", 37, "m", 43)])
def test_long_chains_of_unaligned_reshapes_do_not_overflow_their_indices(sizes):
    b, rng = scan.ProgramBuilder(), np.random.default_rng(0)
    x = b.data(sizes)
    for _ in range(14):
        x = b.Reshape(x, shape=[x.shape[axis] for axis in rng.permutation(x.rank)])
        x = b.Transpose(x, perm=rng.permutation(x.rank))
    program = b.program(x, runs(n=[31], m=[41]))
    np.testing.assert_array_equal(*both(program.graph, *program.feeds))


def test_layers_that_are_alike_are_written_once_and_keep_their_own_tensors(monkeypatch):
    b, written, generate = scan.ProgramBuilder(), [], kernels.generate
    monkeypatch.setattr(kernels, "generate", lambda k: (written.append(k), generate(k)))
    y = b.data(["n", 8])
    for slope, gain in ((0.1, 2), (0.1, 2), (0.2, 2), (0.1, 3), (0.1, 2)):
        y = b.LeakyRelu(b.Mul(b.MatMul(y, b.weights([8, 8])), gain), alpha=slope)
    program = b.program(y, runs(n=[3]))
    results = both(program.graph, *program.feeds, skip=["fold_scales"])
    np.testing.assert_allclose(*results, rtol=1e-4, atol=1e-4)
    assert len(written) == 3


@st.composite
def planes_made_pixels(draw):
    b = scan.ProgramBuilder()
    channels = draw(st.sampled_from([4, 2, 8, 16, 3]))
    x = b.data([2, channels, "w"], 0, 100, draw(st.sampled_from(["uint8", "float32"])))
    return b.program(b.Transpose(x, perm=(0, 2, 1)), runs(w=[70, 3, 16]))


def test_a_transpose_to_short_rows():
    scan_kernels(planes_made_pixels())
