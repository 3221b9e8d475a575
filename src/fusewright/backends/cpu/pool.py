"""The process's one pool of worker threads.

Workers are native threads that never hold the GIL, grouped in teams. A call borrows a team for
its duration. When concurrent calls already keep every core busy, a further one works alone.
"""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from fusewright.backends.cpu.calling import LINE, Board, Member
from fusewright.backends.cpu.loader import Code, MappedCode
from fusewright.runtime.memory import allocate
from fusewright.runtime.threads import default_threads

_POINTER, _INT = ctypes.c_void_p, ctypes.c_int64
_RUN = ctypes.CFUNCTYPE(None, _POINTER, _INT, _POINTER, _POINTER, _INT, _POINTER)


def _forever(thing: object) -> None:
    """Workers outlive the interpreter's shutdown, so what they touch must too."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def _address(function: object) -> int:
    return ctypes.cast(function, _POINTER).value or 0  # type: ignore[arg-type]


def _start_team(size: int, work: int) -> int:
    """Start `size - 1` workers in the function at `work`, and return the address of their board.

    CPython's own thread and lock functions serve, as they need no GIL and exist everywhere.
    """
    api = ctypes.pythonapi
    new_lock = ctypes.PYFUNCTYPE(_POINTER)(("PyThread_allocate_lock", api))
    acquire = ctypes.PYFUNCTYPE(ctypes.c_int, _POINTER, ctypes.c_int)(
        ("PyThread_acquire_lock", api)
    )
    start = ctypes.PYFUNCTYPE(ctypes.c_ulong, _POINTER, _POINTER)(
        ("PyThread_start_new_thread", api)
    )
    if sys.platform == "win32":
        give_way = ctypes.windll.kernel32.SwitchToThread
    else:
        give_way = ctypes.CDLL(None).sched_yield
    board = allocate(8 * (Board.MEMBERS + size * LINE)).view(np.int64)
    _forever(board)
    board[[Board.SIZE, Board.YIELD]] = size, _address(give_way)
    board[[Board.ACQUIRE, Board.RELEASE]] = _address(acquire), _address(api.PyThread_release_lock)
    for number in range(1, size):
        line, lock = board[Board.MEMBERS + number * LINE :], new_lock()
        acquire(lock, 1)
        line[[Member.LOCK, Member.BOARD, Member.NUMBER]] = lock, board.ctypes.data, number
        start(work, line.ctypes.data)  # Without it, others do its share.
    return int(board.ctypes.data)


class Pool:
    run: Callable[..., None]
    """`run` of `kernels.dispatch`. Calling it releases the GIL."""

    def __init__(self) -> None:
        self.addresses: dict[str, int] = {}
        self.reset()

    def start(self, dispatcher: Code) -> None:
        """Load the pool's own code, if the process has none yet."""
        if not self.addresses:
            _forever(mapped := MappedCode(dispatcher))
            self.run = _RUN(mapped.addresses["run"])
            self.addresses = mapped.addresses

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._idle: defaultdict[int, list[int]] = defaultdict(list)
        self._teams: defaultdict[int, int] = defaultdict(int)
        self._cores = 0

    def borrow(self, size: int) -> int | None:
        """The board of an idle team of `size`, or None to work alone."""
        if size == 1:
            return None
        try:
            return self._idle[size].pop()
        except IndexError:
            with self._lock:
                self._cores = self._cores or default_threads()
                if self._teams[size] >= max(1, self._cores // size):
                    return None
                self._teams[size] += 1
                return _start_team(size, self.addresses["work"])

    def give_back(self, size: int, board: int | None) -> None:
        if board is not None:
            self._idle[size].append(board)


POOL = Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL.reset)
