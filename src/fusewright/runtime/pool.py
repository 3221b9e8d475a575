"""The process's one pool of worker threads.

Workers are native threads that never hold the GIL, grouped in teams. A call borrows a team for
its duration. When concurrent calls already keep every core busy, a further one works alone.
"""

from __future__ import annotations

import ctypes
import math
import operator
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from fusewright.codegen.function import Function
from fusewright.codegen.targets import TARGETS, best_target
from fusewright.errors import InputError
from fusewright.kernels.dispatch import LINE, Board, Member, dispatcher
from fusewright.runtime.loader import Code, Library
from fusewright.runtime.memory import allocate

MAX_THREADS = 1024

_POINTER, _INT = ctypes.c_void_p, ctypes.c_int64


def thread_count(threads: Any) -> int:
    """What the option `threads` stands for."""
    if threads is None:
        return default_threads()
    whole = hasattr(threads, "__index__") and not isinstance(threads, bool)
    if not whole or not 1 <= threads <= MAX_THREADS:
        raise InputError(
            f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}."
        )
    return operator.index(threads)


def default_threads() -> int:
    """The cores that this process may use, going by its affinity mask and its cgroup's quota."""
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    return max(1, min([cores, *_quotas_in(int(time.monotonic()))]))


@lru_cache(1)
def _quotas_in(second: int) -> list[int]:
    """They can change under a running process, but reading them takes a millisecond."""
    return _cgroup_quotas(Path("/"))


def _cgroup_quotas(root: Path) -> list[int]:
    """In cores, rounded up, for this process's cgroup and those above it."""

    def words(*paths: Path) -> list[str]:
        try:
            return [word for path in paths for word in path.read_text().split()]
        except OSError:
            return []

    mount = root / "sys/fs/cgroup"
    limits = []
    for line in words(root / "proc/self/cgroup") or ["::/"]:
        own = Path(line.split(":", 2)[-1].lstrip("/"))
        for folder in (own, *own.parents):
            old = mount / "cpu" / folder
            limits += [words(mount / folder / "cpu.max")]
            limits += [words(old / "cpu.cfs_quota_us", old / "cpu.cfs_period_us")]
    numeric = (pair for pair in limits if len(pair) == 2 and "".join(pair).isdigit())
    return [math.ceil(int(quota) / int(period)) for quota, period in numeric]


def _forever(thing: object) -> None:
    """Workers outlive the interpreter's shutdown, so what they touch must too."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


_dispatchers: list[Library] = []


def load_dispatcher(stored: Code | None = None) -> Library:
    """The pool's own code. If the process has none yet, `stored` saves generating it."""
    if not _dispatchers:
        library = Library(stored or _dispatcher_code())
        _forever(library)
        _dispatchers.append(library)
    return _dispatchers[0]


def _dispatcher_code() -> Code:
    """For the least target of this architecture, so that an engine file can take it anywhere."""
    *_, least = (target for target in TARGETS.values() if target.arch == best_target().arch)
    module = dispatcher(least)
    module.add(Function(least, []), "nothing")
    return Code.of(module)


@cache
def run_function() -> Callable[..., None]:
    """`run` of `kernels.dispatch`. Calling it releases the GIL."""
    signature = ctypes.CFUNCTYPE(
        None, _POINTER, _INT, _POINTER, _POINTER, _INT, _POINTER, _INT, _INT
    )
    return signature(load_dispatcher().addresses["run"])


def _address(function: object) -> int:
    return ctypes.cast(function, _POINTER).value or 0  # type: ignore[arg-type]


def _start_team(size: int) -> int:
    """Start `size - 1` workers, and return the address of their board.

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
    work = load_dispatcher().addresses["work"]
    for number in range(1, size):
        line, lock = board[Board.MEMBERS + number * LINE :], new_lock()
        acquire(lock, 1)
        line[[Member.LOCK, Member.BOARD, Member.NUMBER]] = lock, board.ctypes.data, number
        start(work, line.ctypes.data)  # Without it, others do its share.
    return int(board.ctypes.data)


class Pool:
    def __init__(self) -> None:
        self.reset()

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
                return _start_team(size)

    def give_back(self, size: int, board: int | None) -> None:
        if board is not None:
            self._idle[size].append(board)


POOL = Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=POOL.reset)
