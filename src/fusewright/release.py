"""Which compiler this is, going by its source and not by a version number."""

from __future__ import annotations

import hashlib
import os
import sys
import time
from functools import cache
from pathlib import Path

_IMPORTED_NS = time.time_ns()


@cache
def _files() -> list[Path]:
    folder = Path(__file__).parent
    return sorted(folder.rglob("*.py")) or sorted(folder.rglob("*.pyc"))


def is_as_imported() -> bool:
    """Whether the files on disk are the code that runs: none has changed under this process."""
    try:
        changes = [file.stat().st_ctime_ns for file in _files()]
    except OSError:
        return False
    now = time.time_ns()
    return bool(changes) and not any(_IMPORTED_NS < change <= now for change in changes)


@cache
def fingerprint() -> str:
    """Equal in two processes only if they run the same compiler on the same kind of system."""
    total = hashlib.sha256(sys.platform.encode())
    try:
        for file in _files():
            total.update(hashlib.sha256(file.read_bytes()).digest())
    except OSError:
        return os.urandom(32).hex()
    return total.hexdigest() if is_as_imported() else os.urandom(32).hex()
