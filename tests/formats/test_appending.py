"""Known sequences and loops that only append, and their near misses, against ONNX Runtime."""

import numpy as np
import pytest

import fusewright as fw
from tests.formats.models import assert_same, floats, in_onnxruntime, parse

rng = np.random.default_rng(0)
CONSTANTS = """zero = Constant<value_int = 0>()  two = Constant<value_int = 2>()
    last = Constant<value_int = -1>()  lengths = Constant<value_ints = [1, 0, 2]>()
    yes = Constant<value = bool {1}>()  none = SequenceEmpty()"""
FEEDS = [{"x": floats(rng, m, 3), "n": np.array(n)} for m, n in [(2, 1), (4, 3), (1, 0)]]


def agrees(nodes, outputs, tmp_path, feeds=FEEDS):
    model = parse(f"g (float[m, 3] x, int64 n) => ({outputs}) {{ {CONSTANTS} {nodes} }}")
    graph = fw.load(model)
    fw.save(graph, path := tmp_path / "saved.onnx")
    engines = [fw.compile(graph), fw.compile(path), fw.compile(graph, backend="reference")]
    engines[0].save(tmp_path / "saved.fwe")
    engines.append(fw.load_engine(tmp_path / "saved.fwe"))
    for feed in feeds:
        expected = in_onnxruntime(model, feed)
        for engine in engines:
            assert_same(engine.run(feed).values(), expected)
        assert_same(in_onnxruntime(path, feed), expected)
    return graph


@pytest.mark.parametrize(
    ("made", "folds"),
    [
        ("s = SplitToSequence<axis = 1>(x)", True),
        ("s = SplitToSequence<axis = -1, keepdims = 0>(x)", True),
        ("s = SplitToSequence<axis = 1>(x, two)", True),
        ("s = SplitToSequence<axis = 1>(x, lengths)", True),
        ("e = Neg(x)  t = SequenceConstruct(x, e)  s = SequenceInsert(t, x)", True),
        ("e = Neg(x)  t = SequenceInsert(none, e)  s = SequenceInsert(t, x)", True),
        ("t = SplitToSequence<axis = 1>(x)  s = SequenceInsert(t, x)", False),
        ("e = Neg(x)  t = SequenceConstruct(x, x)  s = SequenceInsert(t, e, zero)", False),
        ("e = Neg(x)  t = SequenceConstruct(e, x, e)  s = SequenceErase(t)", False),
    ],
)
def test_a_known_sequence(made, folds, tmp_path):
    read = """a = SequenceAt(s, last)  b = SequenceAt(s, zero)  c = SequenceLength(s)
        d = ConcatFromSequence<axis = -1>(s)"""
    graph = agrees(f"{made} {read}", "a, b, c, d", tmp_path)
    assert ("onnx_numpy" not in graph.op_types()) == folds


@pytest.mark.parametrize(("axis", "new_axis"), [(0, 0), (1, 0), (0, 1), (-1, 1), (-2, 1)])
def test_rows_are_joined_again(axis, new_axis, tmp_path):
    nodes = f"""s = SplitToSequence(x)  a = SequenceAt(s, n)
        b = ConcatFromSequence<axis = {axis}, new_axis = {new_axis}>(s)"""
    assert "onnx_numpy" not in agrees(nodes, "a, b", tmp_path).op_types()


def looping(first, kind, step):
    return f"""{first}  total, s, each = Loop(n, yes, x, first) <body = b (
        int64 i, bool going, float[?, 3] sum, {kind} old) => (
        bool on, float[?, 3] more, {kind} new, float[?, 3] row) {{
        more = Add(sum, x)  row = Neg(more)  {step} }}>"""


def states(graph):
    return next(node.attrs["states"] for node in graph.nodes if node.op.name == "Loop")


ON, ONE = "on = Identity(going)", "first = SequenceConstruct(x)"
GROWS = "a = Reshape(i, one)  b = Slice(x, origin, a)"
BOUNDS = "one = Constant<value_ints = [1]>()  origin = Constant<value_ints = [0]>()"


@pytest.mark.parametrize(
    ("step", "stacks"),
    [
        (f"{ON}  new = SequenceInsert(old, more)", True),
        ("on = Less(i, zero)  new = SequenceInsert(old, x)", True),
        (f"{ON}  new = SequenceInsert(old, more, zero)", False),
        (f"{ON}  a = SequenceAt(old, last)  b = Add(a, more)  new = SequenceInsert(old, b)", False),
        ("new = SequenceInsert(old, more)  a = SequenceLength(new)  on = Less(a, two)", False),
        (f"{ON}  a = SequenceInsert(old, more)  new = SequenceInsert(a, x)", False),
        (f"{ON}  {BOUNDS}  {GROWS}  new = SequenceInsert(old, b)", False),
    ],
)
def test_a_loop_that_inserts(step, stacks, tmp_path):
    read = "y = ConcatFromSequence<axis = 0>(s)  z = SequenceLength(s)  w = SequenceAt(s, last)"
    nodes = f"{looping(ONE, 'seq(float[?, 3])', step)} {read}"
    assert states(agrees(nodes, "total, s, y, z, w", tmp_path)) == 2 - stacks


def test_an_empty_sequence_grows_or_stays_empty(tmp_path):
    step = f"{ON}  new = SequenceInsert(old, more)"
    nodes = looping("first = SequenceEmpty()", "seq(float[?, 3])", step)
    agrees(f"{nodes}  z = SequenceLength(s)", "s, z", tmp_path)
    nodes += "y = ConcatFromSequence<axis = 1, new_axis = 1>(s)"
    assert "onnx_numpy" not in agrees(nodes, "y, each", tmp_path, FEEDS[:2]).op_types()


@pytest.mark.parametrize(
    ("step", "stacks"),
    [
        (f"{ON}  new = Concat<axis = 0>(old, more)", True),
        (f"{ON}  new = Concat<axis = -1>(old, more)", True),
        ("on = Less(i, zero)  new = Concat<axis = 1>(old, x)", True),
        (f"{ON}  new = Concat<axis = 0>(more, old)", False),
        (f"{ON}  new = Concat<axis = 0>(old, old)", False),
        (f"{ON}  a = ReduceSum(old)  b = Add(a, more)  new = Concat<axis = 0>(old, b)", False),
        ("new = Concat<axis = 0>(old, x)  a = Size(old)  b = Div(a, two)  on = Less(b, n)", False),
        ("new = Concat<axis = 0>(old, x)  a = Size(new)  b = Div(a, two)  on = Less(n, b)", False),
        (f"{ON} a = Size(old) c = Cast<to = 1>(a) b = Add(x, c) new = Concat<axis = 0>(old, b)", 0),
        (f"{ON}  {BOUNDS}  {GROWS}  new = Concat<axis = 0>(old, b)", False),
    ],
)
def test_a_loop_that_concatenates(step, stacks, tmp_path):
    nodes = looping("first = Abs(x)", "float[?, ?]", step)
    assert states(agrees(nodes, "total, s", tmp_path)) == 2 - stacks


def test_a_piece_that_does_not_fit_is_an_error():
    step = f"{ON}  new = Concat<axis = 0>(old, more)"
    nodes = looping("first = Transpose(x)", "float[?, ?]", step)
    engine = fw.compile(parse(f"g (float[m, 3] x, int64 n) => (s) {{ {CONSTANTS} {nodes} }}"))
    with pytest.raises(fw.FusewrightError, match="must be 3, not 2"):
        engine.run(FEEDS[0])
