"""Symbolic sizes agree with integer arithmetic, and simplify where shapes need them to."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from fusewright.ir import dims
from fusewright.ir.evaluation import evaluator
from fusewright.ir.expr import flatten, unflatten

a, b, lane = dims.symbol("a"), dims.symbol("b", 1, 40), dims.symbol("lane", 0, 15)
SYMBOLS = [dims.symbol_in(size) for size in (a, b, lane)]
OPERATIONS = {
    operator.add: operator.add,
    operator.sub: operator.sub,
    operator.mul: operator.mul,
    dims.minimum: min,
    dims.maximum: max,
}
leaves = st.sampled_from([a, b, lane]) | st.integers(-20, 40)
divisors = st.sampled_from([2, 3, 4, 7, 16, 32, b, 2 * b, b * b + 1, b + lane])
trees = st.recursive(
    leaves,
    lambda inner: (
        st.tuples(st.sampled_from(list(OPERATIONS)), inner, inner)
        | st.tuples(st.sampled_from([operator.floordiv, operator.mod]), inner, divisors)
    ),
    max_leaves=8,
)


def symbolic(tree):
    return tree[0](*map(symbolic, tree[1:])) if isinstance(tree, tuple) else tree


def numeric(tree, values):
    if not isinstance(tree, tuple):
        return dims.evaluate(tree, values)
    return OPERATIONS.get(tree[0], tree[0])(*(numeric(part, values) for part in tree[1:]))


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(trees, st.tuples(st.integers(0, 300), st.integers(1, 40), st.integers(0, 15)))
def test_simplifying_keeps_the_value_and_bounds_hold(tree, numbers):
    values = dict(zip(SYMBOLS, numbers, strict=True))
    size, expected = symbolic(tree), numeric(tree, values)
    low, high = dims.bounds(size)
    assert dims.evaluate(size, values) == expected
    assert evaluator(SYMBOLS, [size])(numbers) == (expected,)
    assert low <= expected <= high


def test_canonical_forms():
    assert ((a + 1) // 2 + 1) // 2 == (a + 3) // 4
    assert a * b * 96 // (b * 32) == 3 * a
    assert (a + 1) * (b + 2) // (b + 2) == a + 1
    assert (16 * a + lane) // 32 == a // 2
    assert a - a == 0
    assert dims.minimum(b, 512) == b
    assert flatten(unflatten(a, (b, 7, b + 1)), (b, 7, b + 1)) == a


def test_broadcast_keeps_an_axis_that_may_be_one():
    values = dict(zip(SYMBOLS, (1, 9, 0), strict=True))
    assert dims.evaluate(dims.broadcast(a, b), values) == 9
    assert dims.evaluate(dims.broadcast(a, lane), values) == 0
    assert dims.broadcast(a, dims.minimum(a, 512)) == a
    assert dims.broadcast(2 * a, b) == 2 * a


def test_a_name_from_a_model_never_becomes_code():
    hostile = dims.symbol("); raise SystemExit #\n")
    assert evaluator(list(hostile.symbols), [hostile * 2 + 1])([4]) == (9,)


def test_rounding_up_and_printing():
    n = dims.symbol("n")
    assert [dims.round_up(size, 8) for size in (0, 1, 8, 9)] == [0, 8, 8, 16]
    assert dims.round_up(16 * n, 8) == 16 * n
    assert str(dims.round_up(n, 8)) == "8*((n+7)//8)"
    assert str(dims.minimum(n // 2, 5) - 1) == "min((n//2), 5)-1"
