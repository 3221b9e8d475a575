"""Memory for the results of runs. Fresh pages are slow, so dropped results are used again."""

from __future__ import annotations

import sys

import numpy as np

from fusewright.ir.op import Array, DType
from fusewright.runtime.memory import ALIGNMENT, address_of, out_of_memory

ALIGNED_FROM = 1 << 12
REUSED = range(1 << 17, 1 << 26)
KEPT = 2
"""For each output. A loop that feeds results back holds one while the next is made."""


class Results:
    """For one call at a time."""

    def __init__(self) -> None:
        self._blocks: dict[int, list[Array]] = {}

    def new(self, output: int, shape: tuple[int, ...], dtype: DType, size: int) -> Array:
        """A large result is aligned, so that no vector store straddles two cache lines."""
        try:
            if size < ALIGNED_FROM:
                return np.empty(shape, dtype)
            needed = size + ALIGNMENT
            block = self._block(output, needed) if size in REUSED else np.empty(needed, np.uint8)
        except (MemoryError, ValueError):
            raise out_of_memory(size) from None
        return np.ndarray(shape, dtype, block, -address_of(block) % ALIGNMENT)

    def _block(self, output: int, size: int) -> Array:
        """Every view of a result refers to its block, so the count tells when the last has gone."""
        blocks = self._blocks.setdefault(output, [])
        probe = [np.empty(0)]
        unused = sys.getrefcount(probe[0])
        for number in range(len(blocks)):
            if (
                sys.getrefcount(blocks[number]) == unused
                and size <= len(blocks[number]) <= 2 * size
            ):
                return blocks[number]
        blocks.append(np.empty(size + size // 8, np.uint8))
        del blocks[:-KEPT]
        return blocks[-1]
