"""Caches whose buffers are lent to a run, which adds to them in place."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright.ir.op import Array
from fusewright.runtime.memory import allocate

LEAST_ROOM = 256


class Lent:
    """The first positions of a dense `buffer`, along its last axis but one. It never changes.

    A run writes beyond those positions, and gives a longer one. So if it fails, this one holds.
    Only a scatter writes among them, which `engine.journal` can undo.
    """

    __slots__ = ("buffer", "dtype", "shape")

    def __init__(self, buffer: Array, shape: tuple[int, ...] | None = None) -> None:
        self.buffer, self.dtype, self.shape = buffer, buffer.dtype, shape or buffer.shape

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.buffer[..., : self.shape[-2], :], dtype, copy=copy)

    def cut(self, positions: int) -> Lent:
        *outer, length, columns = self.shape
        return Lent(self.buffer, (*outer, min(length, positions), columns))

    def with_room(self, room: int) -> Lent:
        """A copy. Pages that it has not grown into cost nothing."""
        *outer, length, columns = self.shape
        shape = (*outer, room, columns)
        memory = allocate(int(np.prod(shape, dtype=object)) * self.dtype.itemsize, sparse=True)
        buffer = memory.view(self.dtype).reshape(shape)
        buffer[..., :length, :] = np.asarray(self)
        return Lent(buffer, self.shape)


def room_for(positions: int) -> int:
    return max(2 * positions, LEAST_ROOM)
