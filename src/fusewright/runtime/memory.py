"""Large blocks of memory, for weights and arenas."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import mmap
import sys

import numpy as np

from fusewright.errors import InputError
from fusewright.ir.op import Array

ALIGNMENT = 64
_HUGE_PAGE = 2 << 20
_POINTER_AT, _OBJECT_HEAD = ctypes.c_size_t.from_address, object.__basicsize__


def _is_large(size: int) -> bool:
    return size >= _HUGE_PAGE // 2 and hasattr(mmap, "MADV_HUGEPAGE")


def allocate_with_room(size: int) -> Array:
    """At least `size` bytes. Pages that are never touched cost nothing, and those that were stay
    useful when a larger input comes."""
    if _is_large(size):
        with contextlib.suppress(InputError):
            return allocate(size + min(15 * size, 1 << 30))
    return allocate(size)


def allocate(size: int, *, sparse: bool = False) -> Array:
    """Zeroed, aligned bytes. Large blocks ask for huge pages, which fault in far faster, unless
    they are `sparse` and much of them may never be touched."""
    large = _is_large(size * 16 if sparse else size)
    alignment = _HUGE_PAGE if large and not sparse else ALIGNMENT
    try:
        if large:
            pages = mmap.mmap(-1, size + 2 * alignment, flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):
                pages.madvise(mmap.MADV_NOHUGEPAGE if sparse else mmap.MADV_HUGEPAGE)
            block = np.frombuffer(pages, np.uint8)
        else:
            block = np.zeros(size + alignment, np.uint8)
    except (MemoryError, OSError, OverflowError, ValueError):
        raise out_of_memory(size) from None
    return block[-block.ctypes.data % alignment :][:size]


def address_of(array: Array) -> int:
    """`array.ctypes.data` at a tenth of the cost. In NumPy's ABI it follows the object's head."""
    return _POINTER_AT(id(array) + _OBJECT_HEAD).value


def bytes_at(address: int, size: int) -> Array:
    """A view of memory that something else owns."""
    return np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(address)), np.uint8)


def give_back() -> None:
    """Return what is no longer used to the system, now.

    Graphs are cyclic, so their weights wait for a collection, and glibc keeps what is freed.
    """
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))


def out_of_memory(size: int) -> InputError:
    return InputError(
        f"This needs {size / 2**30:.1f} GiB of memory, which is not available. Use smaller inputs."
    )
