"""Leaving a forked child able to compile, whatever the parent's other threads were doing."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
import threading
import weakref
from typing import Any

_PACKAGES = ("fusewright", "llvmlite", "onnx")

_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_forking = threading.local()


def new_lock() -> threading.RLock:
    """A re-entrant lock that is free in a forked child."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def _before() -> None:
    """An import or a call into LLVM cannot be left half done, so the fork waits for them."""
    for name, module in sys.modules.copy().items():
        spec = getattr(module, "__spec__", None) if name.startswith(_PACKAGES) else None
        if getattr(spec, "_initializing", False):
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
    _forking.held = contextlib.ExitStack()
    if llvm := getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None):
        _forking.held.enter_context(llvm._lock)


def _after() -> None:
    _forking.held.close()


def _in_child() -> None:
    _after()
    for lock in (*_locks, *_property_locks()):
        lock._at_fork_reinit()


def _property_locks() -> list[Any]:
    """Before Python 3.12, each `cached_property` has a lock that all instances share."""
    modules = [m for name, m in sys.modules.items() if name.startswith("fusewright.") and m]
    classes = {x for module in modules for x in vars(module).values() if isinstance(x, type)}
    members = (member for each in classes for member in vars(each).values())
    cached = (member for member in members if isinstance(member, functools.cached_property))
    return [vars(member)["lock"] for member in cached if "lock" in vars(member)]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_in_child)
