"""The conventions that generated code and the Python that calls it agree on.

    void kernel(int64 *arguments, void **bases, int64 task, void *scratch, int64 previous)

A kernel does one of the tasks that it declared. `previous` is the task of this launch that the
thread did just before, or -1. A tensor takes two arguments, an index into `bases` and a byte
offset, so the code holds no address and no dynamic size.

A region is a table of launches, each (function, tasks, length in cells, arguments...). They run in
order, unless one of them asks through the `Status` for a jump or a stop.
"""

from __future__ import annotations

from enum import IntEnum

from fusewright.ir import dims

THREADS = dims.symbol("\0threads", 1, 1 << 16)
"""The number of threads. It may steer how work is split, and never the order of a sum."""

LENT = dims.symbol("\0lent", 0, 1)
"""Whether the region's caches grow in place."""
PAST_ROOM, ROOM = dims.symbol("\0past room"), dims.symbol("\0room")
"""For how many positions each head of a cache has room, on its way in and on its way out."""
CALL_SYMBOLS = [atom for size in (LENT, PAST_ROOM, ROOM) for atom in size.symbols]
"""Their values come from the call itself, and not from the shapes of its tensors."""

LAUNCH_HEADER = 3
LINE = 16
"""Cells that different threads write lie this far apart."""


class Base(IntEnum):
    """The first entries of `bases`. The region's inputs follow, then its outputs, and then the
    rows that its loops are at."""

    STATUS = 0
    WEIGHTS = 1
    ARENA = 2
    EXTERNAL = 3


class Status(IntEnum):
    """The cells through which the launches of one call steer it, and report to Python."""

    STOPPED_BY = 0
    """The address of the arguments of the launch that ended the walk early, or 0."""
    LOOKUP = 1
    INDEX = 2
    SIZE = 3
    """After a bad index: which of the kernel's lookups met it, and the length of the axis. After
    a loop has paused: the number of its next round, and how many rounds it may have."""
    JUMP = 4
    """By how many cells the next launch lies beyond the one that follows in the table."""
    BUDGET = 5
    """The work that loops may do before they pause, so that Python can see a Ctrl-C."""
    ROOM = 6
    """The rows that the results of a loop of unknown length have so far."""
    ROUNDS = 7
    """How many rounds the loop had that ended last."""
    SCRATCH = 8
    """That of the first thread, where the tasks of a launch can leave results for each other."""
    ARRIVED = 9
    """How many of them have done so."""


class Counter(IntEnum):
    """The cells of one loop."""

    ROUND = 0
    LIMIT = 1
    GOING = 2
    """Its first byte is the loop's condition."""


class Board(IntEnum):
    """The cells that a team of threads shares. The members' lines follow."""

    SIZE = 0
    ACQUIRE = 1
    RELEASE = 2
    YIELD = 3
    EPOCH = LINE
    LAUNCH = LINE + 1
    BASES = LINE + 2
    SCRATCH = LINE + 3
    SCRATCH_BYTES = LINE + 4
    DONE = 2 * LINE
    MEMBERS = 3 * LINE


class Member(IntEnum):
    """The cells of one member's line. Member 0 is the caller."""

    RANGE = 0
    """The next task in its low half, and the end in its high half."""
    ASLEEP = LINE // 2
    LOCK = LINE // 2 + 1
    BOARD = LINE // 2 + 2
    NUMBER = LINE // 2 + 3


def wrapped(number: int) -> int:
    """A coefficient may pass 64 bits where terms cancel. Their sum is right all the same."""
    return (number + 2**63) % 2**64 - 2**63
