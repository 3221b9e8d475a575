"""Letting Ctrl-C end a long native call.

Python handles a signal only in the main thread, and only between native calls. So a long call is
made on another thread, while the main one waits in a way that a signal can end.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

POLL_SECONDS = 0.1
"""A signal does not end a wait on every system, or if another thread receives it."""


def can_be_interrupted() -> bool:
    return threading.current_thread() is threading.main_thread()


def call_interruptibly(call: Callable[[], None], cancel: Callable[[], None]) -> None:
    """`cancel` makes `call` end soon, or do nothing if it has not begun. Once this returns or
    raises, `call` touches no memory."""
    running, done = threading.Lock(), threading.Event()
    failures: list[BaseException] = []

    def work() -> None:
        try:
            with running:
                call()
        except BaseException as error:
            failures.append(error)
        done.set()

    try:
        try:
            threading.Thread(target=work, name="fusewright run").start()
        except RuntimeError:  # The process may start no more threads.
            work()
        while not done.wait(POLL_SECONDS):
            pass
    except BaseException:
        while True:
            try:
                cancel()
                with running:
                    break
            except BaseException:  # Impatience must not free memory that kernels still use.
                continue
        raise
    if failures:
        raise failures[0]
