"""The arena never lets two live tensors share memory."""

from hypothesis import given, settings
from hypothesis import strategies as st

from fusewright.runtime.arena import Lifetime, plan_arena

lifetimes = st.builds(
    lambda size, first, length: Lifetime(size, first, first + length),
    st.integers(0, 10**6),
    st.integers(0, 20),
    st.integers(0, 6),
)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(lifetimes, max_size=30))
def test_slots_are_large_enough_and_shared_only_in_turn(tensors):
    slot_of, sizes = plan_arena(tensors, estimate=int)
    placed = list(zip(tensors, slot_of, strict=True))
    for i, (a, slot) in enumerate(placed):
        assert sizes[slot] >= a.size
        assert all(a.last < b.first or b.last < a.first for b, other in placed[:i] if other == slot)


def test_a_chain_needs_two_slots():
    assert plan_arena([Lifetime(640, i, i + 1) for i in range(50)], estimate=int)[1] == [640, 640]


def test_a_result_may_take_the_slot_of_what_it_overwrites():
    tensors = [
        Lifetime(64, 0, 2),
        Lifetime(64, 1, 2),
        Lifetime(64, 2, 4, replaces=0),
        Lifetime(64, 3, 4),
    ]
    assert plan_arena(tensors, estimate=int)[0] == [0, 1, 0, 1]
