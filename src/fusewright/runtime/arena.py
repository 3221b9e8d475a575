"""Planning where a region's intermediate tensors live.

Tensors whose lifetimes do not overlap share a slot. Slots are assigned once, by typical sizes,
and their offsets are symbolic, so that a new input shape needs no planning.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from fusewright.ir import dims
from fusewright.ir.dims import Size
from fusewright.runtime.memory import ALIGNMENT


@dataclass(frozen=True)
class Lifetime:
    size: Size
    """In bytes."""
    first: int
    last: int
    """The steps that first write it and last read it."""
    replaces: int | None = None
    """A tensor that step `first` reads for the last time, and may overwrite with this one."""


def plan_arena(
    tensors: Sequence[Lifetime], estimate: Callable[[Size], int]
) -> tuple[list[int], list[Size]]:
    """The slot of each tensor, and the size of each slot."""
    slot_of = [0] * len(tensors)
    members: list[dict[Size, None]] = []
    typical: list[int] = []
    free: list[int] = []
    expiring: defaultdict[int, list[int]] = defaultdict(list)
    step = 0
    for number, tensor in sorted(enumerate(tensors), key=lambda item: item[1].first):
        for over in range(step, tensor.first):
            free += expiring.pop(over, ())
        step, needed = tensor.first, estimate(tensor.size)
        # The slot that was freed last is likeliest to be in cache, unless it must grow.
        fitting = (slot for slot in reversed(free) if needed <= typical[slot] <= 16 * needed + 4096)
        slot = next(fitting, None)
        if tensor.replaces is not None:
            slot = slot_of[tensor.replaces]
            expiring[step].remove(slot)
            free.append(slot)
        elif slot is None:
            smaller = [slot for slot in free if typical[slot] < needed]
            slot = max(smaller or free, key=typical.__getitem__, default=None)
        if slot is None:
            slot = len(members)
            members.append({})
            typical.append(0)
        else:
            free.remove(slot)
        members[slot][tensor.size] = None
        typical[slot] = max(typical[slot], needed)
        expiring[tensor.last].append(slot)
        slot_of[number] = slot
    sizes = [dims.round_up(reduce(dims.maximum, sizes), ALIGNMENT) for sizes in members]
    return slot_of, sizes
