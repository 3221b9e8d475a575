"""Attention as exporters spell it becomes one kernel, and its projections one product."""

import numpy as np
import pytest
from hypothesis import strategies as st

import fusewright as fw
from fusewright import scan
from tests.kernels.support import both, kernel_ops, runs, scan_kernels

SIZES = runs(n=[2, 1, 1, 0, 1], s=[7, 1, 83, 3, 4], t=[19, 70, 1, 3, 0])


@st.composite
def attentions(draw, flaws=(None,)):
    b, flaw = scan.ProgramBuilder(), draw(st.sampled_from(flaws))
    heads, depth = draw(st.sampled_from([2, 1, 3])), draw(st.sampled_from([8, 15, 32, 72]))
    x = b.data(["n", "s", 12])
    memory = draw(st.sampled_from([x, None])) or b.data(["n", "t", 12])
    (n, s, _), t = x.shape, memory.shape[1]
    stacked = draw(st.booleans())  # Batch and heads as one axis, as torch.bmm takes them.

    def project(source, perm):
        y = b.MatMul(source, b.weights([12, heads * depth], -0.5, 0.5))
        y = b.Add(y, b.weights([heads * depth])) if draw(st.booleans()) else y
        y = b.Transpose(b.Reshape(y, shape=(*source.shape[:2], heads, depth)), perm=perm)
        return b.Reshape(y, shape=(n * heads, *y.shape[2:])) if stacked else y

    q, k, v = project(x, (0, 2, 1, 3)), project(memory, (0, 2, 3, 1)), project(memory, (0, 2, 1, 3))
    match draw(st.sampled_from(["scores", "query", "both"])):
        case "scores":
            scores = b.Div(b.MatMul(q, k), depth**0.5)
        case "query":
            scores = b.MatMul(b.Mul(q, depth**-0.5), k)
        case _:
            scores = b.MatMul(b.Mul(q, depth**-0.25), b.Mul(k, depth**-0.25))
    shape, logits = scores.shape, b.Reshape(scores, shape=(n, heads, s, t))
    for step in draw(st.sets(st.sampled_from(["bias", "padding", "where", "cap"]))):
        match step:
            case "bias":
                logits = b.Add(logits, b.data([1, heads, s, t]))
            case "padding":
                hidden = b.Cast(b.data([n, 1, 1, t], dtype=bool), to=logits.dtype)
                logits = b.Add(b.Mul(hidden, -30), logits)
            case "where":
                logits = b.Where(b.data([s, t], dtype=bool), logits, -np.inf)
            case _:
                logits = b.Mul(b.Tanh(logits), 5)
    weights = b.Softmax(b.Reshape(logits, shape=shape))
    used = b.Where(b.IsNaN(weights), 0, weights) if draw(st.booleans()) else weights
    used = b.Mul(used, used) if flaw == "squared weights" else used
    y = b.Transpose(b.Reshape(b.MatMul(used, v), shape=(n, heads, s, depth)), perm=(0, 2, 1, 3))
    y = b.MatMul(b.Reshape(y, shape=(n, s, heads * depth)), b.weights([heads * depth, 5]))
    extra = {"weights read": [weights], "scores read": [scores]}.get(flaw, [])
    return b.program([y, *extra], SIZES, products=2 + (memory is not x))


def test_one_kernel_between_merged_projections():
    def check(program):
        ops = [op for op in fw.optimize(program.graph).op_types() if "Reshape" not in op]
        assert sum("attention" in op for op in ops) == 1
        assert sum("matmul" in op.lower() for op in ops) == program.facts["products"]
        assert "Transpose" not in ops
        return True

    rewrites = ["attention.softmax_between_products", "attention.merge_heads", "merge_projections"]
    scan_kernels(attentions(), uses="attention", under_test=rewrites, valid=check)


def test_near_misses_stay_right():
    def check(program):
        assert "attention" not in kernel_ops(fw.optimize(program.graph))
        return True

    scan_kernels(
        attentions(["weights read", "scores read", "squared weights"]), examples=10, valid=check
    )


def masked_attention():
    b = scan.ProgramBuilder()
    q, k, v, mask = b.data(["s", 16]), b.data([16, "s"]), b.data(["s", 16]), b.data(["s", 1])
    return b, b.MatMul(b.Softmax(b.Add(b.MatMul(q, k), mask)), v)


@pytest.mark.parametrize("fill", [-np.inf, np.finfo(np.float32).min])
def test_fully_masked_rows_give_what_the_unfused_graph_gives(fill):
    b, y = masked_attention()
    program = b.program(y, runs(s=[20]))
    program.feeds[0]["x3"][[0, 7]] = fill
    got, expected = both(program.graph, *program.feeds)
    assert np.isnan(expected[7]).all() == np.isinf(fill)
    np.testing.assert_allclose(got, expected, atol=1e-6)


@st.composite
def long_rows(draw):
    """Scores this far apart overflow unless the row's maximum is found, wherever it lies."""
    b, keys = scan.ProgramBuilder(), draw(st.sampled_from([257, 272, 288, 300, 319, 513]))
    q, k, v = b.data(["s", 8]), b.data([8, keys]), b.data([keys, 5])
    spread = b.Mul(b.Round(b.data(["s", keys], -keys, keys)), 100)
    logits = b.Add(b.MatMul(q, k), spread if draw(st.booleans()) else b.data([1, keys], -210, -200))
    return b.program(b.MatMul(b.Softmax(logits), v), runs(s=[70, 5]))


def test_long_rows():
    scan_kernels(long_rows(), uses="attention", examples=12)


def test_memory_grows_linearly_with_the_sequence():
    def workspace(length):
        b, y = masked_attention()
        program = b.program(y, runs(s=[length]))
        engine = fw.compile(program.graph, threads=1)
        plan = engine._executable._stages[0].region._plan((length,))
        return plan.arena_bytes + plan.scratch_bytes

    assert workspace(2000) < 4.2 * workspace(500)


@st.composite
def linear_pairs(draw):
    """Two layers on one input, of which one has something that must keep it apart."""
    b = scan.ProgramBuilder()
    x = b.data(["n", 6])
    first = b.Reshape(b.MatMul(x, b.weights([6, 8])), shape=(x.shape[0], 2, 4))
    flaw = draw(st.sampled_from(["activation", "other input", "variable weights", "row bias"]))
    w = (b.data if flaw == "variable weights" else b.weights)([6, 8])
    second = b.MatMul(b.data(["n", 6]) if flaw == "other input" else x, w)
    second = b.Relu(second) if flaw == "activation" else second
    second = b.Add(second, b.data(["n", 1])) if flaw == "row bias" else second
    return b.program([first, b.Reshape(second, shape=first.shape)], runs(n=[3]))


def test_projections_that_must_not_merge():
    def config(program):
        return scan.Config(passes=["merge_projections"], ops=program.graph.op_types())

    scan.run(linear_pairs(), config, min_success=4)


@pytest.mark.parametrize("spoiled", [np.nan, np.inf])
def test_a_value_that_is_not_finite_reaches_a_row_that_is_all_masked(spoiled):
    b = scan.ProgramBuilder()
    q, k, v, mask = (b.data(shape) for shape in ([2, 3, 4], [2, 4, 37], [2, 37, 5], [3, 37]))
    weights = b.Softmax(b.Add(b.MatMul(q, k), mask))
    program = b.program(b.MatMul(b.Where(b.IsNaN(weights), 0, weights), v))
    feed = program.feeds[0]
    feed[mask.name][1], feed[v.name][0, 36, 2] = -np.inf, spoiled
    assert "attention" in kernel_ops(fw.compile(program.graph).graph)
    got, expected = both(program.graph, feed)
    assert np.isnan(got[0, 1, 2]) and not got[1, 1].any()
    np.testing.assert_allclose(got, expected, atol=1e-6)
