"""If, Loop and Scan as jumps in a region, and the near misses that step from Python."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import fusewright as fw
from fusewright.backends.cpu import control, layout, region
from fusewright.ops.control import is_control
from fusewright.scan.program import uniform
from tests.engine.stored_models import no_new_code
from tests.formats.models import parse
from tests.kernels.support import BACKENDS
from tests.runtime.support import in_child

forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def is_all_jumps(engine):
    return not any(stage.region is None and is_control(stage.node) for stage in stages(engine))


def stages(engine):
    return engine._executable._stages


def feeds(engine, cases):
    """A case gives the lengths of the axes, and the values of the inputs that are no floats."""
    rng = np.random.default_rng(0)
    for case in cases:
        yield {
            x.name: np.array(case[x.name], x.dtype)
            if x.name in case
            else uniform(rng, [case.get(n, n) for n in x.shape], -1, 1, x.dtype)
            for x in engine.inputs
        }


def agree(model, cases, *, native=True, atol=2e-5, engine=None, **options):
    engine, reference = (
        engine or fw.compile(model, **options),
        fw.compile(model, backend="reference"),
    )
    assert is_all_jumps(engine) == native
    for feed in feeds(engine, cases):
        before, got = {name: x.copy() for name, x in feed.items()}, engine.run(feed)
        np.testing.assert_equal(feed, before)
        for name, expected in reference.run(feed).items():
            np.testing.assert_allclose(got[name], expected, 1e-5, atol, err_msg=name, strict=True)
            others = [*feed.values(), *(y for other, y in got.items() if other != name)]
            assert not any(np.shares_memory(got[name], x) for x in others)
    return engine


STEPS = {
    "layer": "m = MatMul(q, w)  s = Add(m, x)  p2 = Tanh(s)  q2 = Sub(p, q)  y = Identity(p2)",
    "old stacked": "p2 = Add(p, x)  q2 = Mul(p, p2)  y = Neg(q)",
    "swapped": "p2 = Identity(q)  q2 = Identity(p)  y = Add(p, x)",
    "crossed": "p2 = Add(q, x)  q2 = Sub(p, x)  y = Identity(q)",
    "unchanged": "p2 = Identity(p)  q2 = Add(q, p)  y = Identity(p)",
    "duplicated": "p2 = Add(p, q)  q2 = Identity(p2)  y = Identity(p2)",
    "both the first": "p2 = Identity(p)  q2 = Identity(p)  y = Identity(q)",
    "captured": "p2 = Identity(b)  q2 = Add(p, q)  y = Identity(a)",
    "the row": "p2 = Identity(x)  q2 = Sub(q, p)  y = Identity(x)",
    "moved": """u = Slice(p, one, five, one)  v = Slice(p, zero, one, one)
        p2 = Concat<axis = 1>(u, v)  q2 = Softmax<axis = 0>(q)  y = Add(p, q2)""",
    "own product": "p2 = MatMul(p, w)  m = MatMul(p2, w)  q2 = Add(m, q)  y = Tanh(q)",
    "scatters": """t = Transpose(x)  e = Transpose(p)  u = Slice(t, zero, two)
        f = ScatterND<reduction = "add">(e, at, u)  h = ScatterND<reduction = "max">(f, at, u)
        p2 = Transpose(h)  q2 = Add(q, p)  y = Identity(q2)""",
    "branch": """s = ReduceSum<keepdims = 0>(x)  c = Greater(s, nought)
        p2, q2 = If<then_branch = g1 () => (r1, r2) { r1 = Identity(q)  r2 = Add(p, x) },
            else_branch = g2 () => (r3, r4) { r3 = Tanh(p)  r4 = Identity(r3) }>(c)
        y = Sub(p, p2)""",
    "inner loop": """k = Constant<value = int64 {3}>()
        p2, q2, z = Loop<body = g3 (j, on, u, v) => (on2, u2, v2, z2) { on2 = Identity(on)
            u2 = Sin(v)  v2 = Add(u, x)  z2 = Mul(u, v) }>(k, "", p, q)
        y = ReduceSum<keepdims = 0>(z, zero)""",
    "inner loop that reads its start": """k = Constant<value = int64 {2}>()
        p2 = Loop<body = g3 (j, on, u) => (on2, u2) { on2 = Identity(on)
            u2 = Sub(p, u) }>(k, "", p)
        q2 = Loop<body = g4 (l, go, v) => (go2, v2) { v2 = Add(v, half)
            s = ReduceMax<keepdims = 0>(v2)  go2 = Less(s, half) }>(k, yes, q)
        y = Add(p2, q2)""",
}
CONSTANTS = """<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] five = {5},
    int64[2, 1] at = {3, -2}, float nought = {0}, float half = {0.5}, bool yes = {1}>"""
HEAD = f"""g (float[n, 5] a, float[n, 5] b, float[t, n, 5] xs, float[5, 5] w, int64 stop)
    => (float[] last_a, float[] last_b, float[] ys) {CONSTANTS}"""
LOOPS = {
    "scan": """{ last_a, last_b, ys = Scan<num_scan_inputs = 1,
        body = step (p, q, x) => (p2, q2, y) { %s }>(a, b, xs) }""",
    "counted": """{ size = Shape<end = 1>(xs)  count = Squeeze(size)  start = Neg(a)
        end, last_b, ys = Loop<body = step (i, going, p, q) => (more, p2, q2, y) {
            more = Identity(going)  x = Gather(xs, i)  %s }>(count, "", start, b)
        last_a = Add(end, b) }""",
    "stopping": """{ size = Shape<end = 1>(xs)  count = Squeeze(size)
        last_a, last_b, ys = Loop<body = step (i, going, p, q) => (more, p2, q2, y) {
            more = Less(i, stop)  x = Gather(xs, i)  %s }>(count, yes, a, b) }""",
}
CASES = [
    {"t": t, "n": n, "stop": stop}
    for t, n, stop in [(0, 2, 9), (1, 1, 9), (2, 0, 9), (2, 3, 0), (7, 3, 4), (4, 37, 9)]
]


def looping(kind, step):
    return parse(HEAD + LOOPS[kind] % STEPS[step])


@pytest.mark.parametrize("kind", LOOPS)
@pytest.mark.parametrize("step", STEPS)
def test_states_and_stacked_results(step, kind):
    turn = list(STEPS).index(step) + list(LOOPS).index(kind)
    backend = list(BACKENDS.values())[turn % len(BACKENDS)]
    agree(looping(kind, step), CASES, backend=backend, threads=1 + turn % 3)


@pytest.mark.parametrize("step", ["layer", "scatters", "branch", "inner loop"])
def test_without_any_pass(step):
    agree(looping("stopping", step), CASES, passes=())


@pytest.mark.parametrize("long", [False, True])
@pytest.mark.parametrize("kind", LOOPS)
def test_a_pause_before_every_round_changes_nothing(kind, long, monkeypatch):
    monkeypatch.setattr(region, "LOOP_WORK", 0)
    monkeypatch.setattr(region, "FIRST_ROOM", 0)
    if long:
        monkeypatch.setattr(region, "LONG_WORK", 0)
    agree(looping(kind, "inner loop"), CASES)


def test_a_profile_has_the_same_results():
    engine = fw.compile(looping("stopping", "branch"))
    for feed in feeds(engine, CASES):
        timings = []
        got = engine._executable(list(feed.values()), None, timings)
        np.testing.assert_equal(got, list(engine.run(feed).values()))
        assert [timing.node.op.name for timing in timings if timing.native][-1] == "Loop"


def test_threads_share_a_bodys_work_and_an_engine():
    model, cases = looping("stopping", "layer"), [{"t": 9, "n": 6000, "stop": k} for k in range(6)]
    alone, engine = fw.compile(model, threads=1), agree(model, cases[3:4], threads=3)
    given = list(feeds(engine, cases)) * 3
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(engine.run, given)), list(map(alone.run, given)))


@pytest.mark.parametrize("kind", ["scan", "stopping"])
def test_engine_files_and_the_cache(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_CACHE", str(tmp_path / "cache"))
    model = looping(kind, "branch")
    fw.compile(model).save(tmp_path / "m.fwe")
    with no_new_code():
        for engine in (fw.load_engine(tmp_path / "m.fwe"), *(fw.compile(model) for _ in range(5))):
            agree(model, CASES, engine=engine)


def test_half_precision():
    """A weight is read in 16 bits inside and outside the loop, and one is also a state."""
    model = parse("""g (float[n, 96] x, int64 k, bool c) => (float[] y, float[] v, float[] zs) {
        h = MatMul(x, w)
        s, v, zs = Loop<body = l (i, on, p, q) => (on2, p2, q2, z) { on2 = Identity(on)
            m = MatMul(p, w)  r = Relu(m)  o = MatMul(r, u)  p2 = Add(o, p)  q2 = Neg(q)
            z = If<then_branch = a () => (e) { e = MatMul(r, w) },
                else_branch = b () => (f) { f = Identity(r) }>(c) }>(k, "", h, u)
        y = MatMul(s, w) }""")
    for seed, name in enumerate("wu"):
        data = uniform(np.random.default_rng(seed), (96, 96), -0.1, 0.1, "float32")
        model.graph.initializer.append(onnx.numpy_helper.from_array(data, name))
    cases = [{"n": 3, "k": k, "c": c} for k, c in [(0, True), (1, False), (3, True)]]
    engine = agree(model, cases, precision="fp16", atol=3e-3)
    np.testing.assert_array_equal(engine.run(next(feeds(engine, cases)))["v"], data)


def test_results_that_are_constants_counters_and_conditions():
    model = parse("""g (int64 k, bool go, uint8[3] bytes)
        => (float[] a, bool[] b, uint8[] c, float[] d, int64[] e, bool[] f, int64[] h)
        <float[2] start = {1, 2}, float[2] other = {3, 4}, int64 two = {2}> {
        a, b, c, d, e, f, h = Loop<body = l (i, on, p, q, r) => (on2, p2, q2, r2, s, t, u, v) {
            on2 = Less(i, two)  p2 = Identity(other)  q2 = Identity(on2)  r2 = Add(r, r)
            s = Identity(p)  t = Identity(i)  u = Identity(on)  v = Identity(two)
        }>(k, go, start, go, bytes) }""")
    agree(model, [{"k": k, "go": go} for k in (-3, 0, 1, 2, 2**63 - 1) for go in (True, False)])


def test_branches_that_give_inputs_constants_and_one_result_twice():
    model = parse("""g (float[n] x, bool c, bool[1] d) => (float[] p, float[] q, float[] r)
        <float[2] w = {1, 2}> {
        h = Exp(x)
        p, q, r = If<then_branch = a () => (a1, a2, a3) {
            a1 = Identity(x)  a2 = Identity(h)  a3 = Identity(w)
        }, else_branch = b () => (b1, b2, b3) {
            b1 = If<then_branch = e () => (e1) { e1 = Neg(h) },
                else_branch = f () => (f1) { f1 = Identity(x) }>(d)
            b2 = Identity(b1)  b3 = Neg(w) }>(c) }""")
    agree(model, [{"n": n, "c": c, "d": [d]} for n in (3, 0, 70) for c in (0, 1) for d in (0, 1)])


FILLING = """g (float[n, 4] x, int64 k) => (float[] y) <int64[2] shape = {1, 1},
    float[1, 4] row = {1, 2, 3, 4}> {
    y = Loop<body = l (i, on, p) => (on2, p2) { on2 = Identity(on)  at = Reshape(i, shape)
        first = ScatterND<reduction = "add">(p, at, row)  old = GatherND(first, at)
        p2 = ScatterND<reduction = "mul">(first, at, old) }>(k, "", x) }"""


def test_a_chain_of_scatters_copies_no_state():
    (stage,) = stages(agree(parse(FILLING), [{"n": 6, "k": k} for k in (0, 1, 6)]))
    launches = stage.region.layout.launches
    body = launches[[launch.function for launch in launches].index("round") :]
    assert "copy" not in [launch.function for launch in body]
    assert all(isinstance(size, int) for size in stage.region.layout.slots)


def test_results_of_unknown_length_grow():
    model = parse("""g (int64 stop, float[n] x) => (float[] y, int64[] all, float[] rows, int64[] s)
        <bool yes = {1}> {
        y, numbers, rows = Loop<body = l (i, on, p) => (on2, p2, number, row) { on2 = Less(i, stop)
            p2 = Neg(p)  number = Identity(i)  row = Identity(p) }>("", yes, x)
        all = Add(numbers, numbers)  s = Shape(rows) }""")
    engine = fw.compile(model)
    assert is_all_jumps(engine)
    for rounds, n in [(1, 3), (50_000, 2), (7, 40_000), (9000, 0), (2, 3)]:
        x = np.arange(n, dtype=np.float32)
        got = engine.run({"stop": np.array(rounds - 1), "x": x})
        np.testing.assert_array_equal(got["all"], 2 * np.arange(rounds))
        np.testing.assert_array_equal(got["rows"], np.outer((-1) ** np.arange(rounds), x))
        assert got["s"].tolist() == [rounds, n]


RISKS = {
    "unequal lengths": ("t = Add(x, z)", {"n": 3, "m": 2}),
    "no whole rows": ("t = Reshape(x, pairs)", {"n": 3, "m": 2}),
    "a window too long": ("u = Reshape(x, line)  t = Conv(u, taps)", {"n": 1, "m": 2}),
    "rows of no length": (
        "s = Shape(z)  u = Concat<axis = 0>(s, rest)  t = Reshape(x, u)",
        {"n": 3, "m": 0},
    ),
    "a missing element": ("t = Gather(x, third)", {"n": 2, "m": 2}),
    "too many elements": (
        "u = Unsqueeze(x, rest)  v = Mul(u, z)  t = Softmax<axis = 0>(v)",
        {"n": 1 << 21, "m": 1 << 21},
    ),
}
GUARDED = {
    "branch": """y = If<then_branch = a () => (p) { %s  p = ReduceSum<keepdims = 0>(t) },
        else_branch = b () => (q) { q = ReduceSum<keepdims = 0>(z) }>(c)""",
    "loop": """y = Loop<body = l (i, on, p) => (on2, p2) { on2 = Identity(on)  %s
        total = ReduceSum<keepdims = 0>(t)  p2 = Add(p, total) }>(third, c, start)""",
}


@pytest.mark.parametrize("kind", GUARDED)
@pytest.mark.parametrize("risk", RISKS)
def test_what_a_body_needs_matters_only_if_it_is_entered(risk, kind):
    nodes, bad = RISKS[risk]
    model = parse(f"""g (float[n] x, float[m] z, bool c) => (float y)
        <int64[2] pairs = {{-1, 2}}, int64[3] line = {{1, 1, -1}}, int64[1] rest = {{-1}},
        int64 third = {{2}}, float[1, 1, 4] taps = {{1, 2, 3, 4}}, float start = {{1}}>
        {{ {GUARDED[kind] % nodes} }}""")
    good = [{"n": 4, "m": 4, "c": c} for c in (True, False)]
    engine = agree(model, [*good, {**bad, "c": False}], atol=0.01)
    with pytest.raises(fw.FusewrightError):
        engine.run(*feeds(engine, [{**bad, "c": True}]))
    agree(model, good, engine=engine)


def test_only_a_branch_that_is_taken_needs_its_memory(monkeypatch):
    monkeypatch.setattr(layout, "physical_memory", lambda: 1 << 30)
    nodes = "u = Unsqueeze(x, rest)  v = Mul(u, z)  t = Softmax(v)"
    model = parse(f"""g (float[n] x, float[m] z, bool c) => (float y) <int64[1] rest = {{-1}}>
        {{ {GUARDED["branch"] % nodes} }}""")
    large = {"n": 1 << 18, "m": 1 << 18}
    engine = agree(model, [{"n": 3, "m": 4, "c": True}, {**large, "c": False}], atol=0.01)
    with pytest.raises(fw.FusewrightError, match="GiB of memory"):
        engine.run(*feeds(engine, [{**large, "c": True}]))


def test_a_bad_index_in_a_body_names_its_node_and_its_input():
    model = parse("""g (float[n] x1, int64 x2, int64 near, int64 far, int64[1] place, bool c)
        => (float[] y) <float start = {0}, int64[1] shape = {1}> {
        y = Loop<body = l (i, on, p) => (on2, p2) { on2 = Identity(on)
            [by_round] u = Gather(x1, i)
            v = If<then_branch = a () => (e) { [in_then] e = Gather(x1, near) },
                else_branch = b () => (f) { [in_else] f = Gather(x1, far) }>(c)
            new = Reshape(v, shape)  [writing] all = ScatterElements(x1, place, new)
            total = ReduceSum<keepdims = 0>(all)  p2 = Sum(p, u, total) }>(x2, "", start) }""")
    good = {"n": 3, "x2": 3, "near": 1, "far": -3, "place": [2], "c": True}
    engine = agree(model, [good, {**good, "far": 9}, {**good, "near": 9, "c": False}])
    for change, message in [
        ({"x2": 4}, "'x2' holds.*by_round.*got 3"),
        ({"near": 7}, "'near' holds.*in_then.*got 7"),
        ({"far": -4, "c": False}, "'far' holds.*in_else.*got -4"),
        ({"place": [5]}, "'place' holds.*writing.*got 5"),
    ]:
        with pytest.raises(fw.FusewrightError, match=message):
            engine.run(*feeds(engine, [good | change]))
    agree(model, [good], engine=engine)


UNTIL = """g (int64 stop, float[n] x) => (float[] y) <bool yes = {1}> {
    y = Loop<body = l (i, on, p) => (on2, p2) { on2 = Less(i, stop)  p2 = Sin(p) }>("", yes, x) }"""


def test_an_endless_loop_meets_the_limit(monkeypatch):
    monkeypatch.setattr(control, "MAX_ROUNDS", 1000)
    engine = fw.compile(parse(UNTIL))
    with pytest.raises(fw.FusewrightError, match="did not end within 1,000 rounds"):
        engine.run(*feeds(engine, [{"stop": 1000, "n": 2}]))
    agree(parse(UNTIL), [{"stop": 999, "n": 2}], engine=engine)


def ends_on_ctrl_c(engine, short, endless):
    def child():
        quick, slow = feeds(engine, [short, endless])
        before = engine.run(quick)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            engine.run(slow)
        np.testing.assert_equal(engine.run(quick), before)

    return in_child(child) == 0


@forks
@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_ends_a_loop_that_would_run_for_hours(threads):
    engine = fw.compile(parse(UNTIL), threads=threads)
    assert ends_on_ctrl_c(engine, {"stop": 5, "n": 3}, {"stop": 1 << 40, "n": 1 << 20})


@forks
def test_ctrl_c_ends_one_attention_head_that_would_run_for_minutes():
    model = parse("""g (float[1, n, 64] q, float[1, 64, m] k, float[1, m, 64] v) => (float[] y) {
        s = MatMul(q, k)  p = Softmax<axis = -1>(s)  y = MatMul(p, v) }""")
    engine = fw.compile(model, threads=1)
    assert "attention" in str(engine.graph)
    assert ends_on_ctrl_c(engine, {"n": 5, "m": 7}, {"n": 1 << 19, "m": 1 << 17})


NEAR_MISSES = {
    "a state that grows": "p2 = Concat<axis = 0>(p, p)",
    "a state that changes its rank": "p2 = Unsqueeze(p, zero)",
    "an op with no kernel": "d = Det(square)  p2 = Add(p, d)",
    "a shape from data": "at = NonZero(p)  u = Gather(p, at)  s = ReduceSum(u)  t = Squeeze(s)"
    "  p2 = Add(p, t)",
    "branches of two shapes": """c = Less(i, two)  u = If<then_branch = a () => (e) { e = Neg(p) },
        else_branch = b () => (f) { f = Concat<axis = 0>(p, p) }>(c)
        s = ReduceSum(u)  p2 = Add(p, s)""",
    "an inner loop that stacks": """us = Loop<body = m (j, go) => (go2, u) { go2 = Less(j, i)
        u = Sin(p) }>("", on)  p2 = ReduceSum<keepdims = 0>(us, zero)""",
    "a draw in each round": "u = RandomUniformLike<seed = 1.0>(p)  p2 = Add(p, u)",
}


@pytest.mark.parametrize("miss", NEAR_MISSES)
def test_near_misses_step_from_python(miss):
    model = parse(f"""g (float[n] x, float[2, 2] square, int64 k) => (float[] y)
        <int64[1] zero = {{0}}, int64 two = {{2}}, bool yes = {{1}}> {{
        y = Loop<body = l (i, on, p) => (on2, p2) {{ on2 = Identity(on)
            {NEAR_MISSES[miss]} }}>(k, yes, x) }}""")
    agree(model, [{"n": n, "k": k} for n, k in [(3, 0), (1, 1), (3, 4)]], native=False)
