"""Gathering the constants that kernels read into one block of memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from fusewright.ir import dims
from fusewright.ir.graph import Clone, Graph, Node, Value
from fusewright.ir.op import Array, DType
from fusewright.ops.control import is_control
from fusewright.runtime.memory import ALIGNMENT, allocate

LARGE_BYTES = 1 << 18
"""A larger constant is copied by other threads. Most of the time goes to touching new pages."""


@contextmanager
def gathering(
    graph: Graph, stored: Mapping[Value, DType], native: Callable[[Node], bool], *, wait: bool
) -> Iterator[tuple[Graph, Array]]:
    """A copy of `graph` in which the constants in `stored` are views of a block, and that block.

    They lie in the given order, so that the next layer's weights follow in memory. The data of
    one that is stored in a narrower dtype than its own stays narrow: see `widened`. The bodies of
    `native` branches and loops read the same block. Without `wait`, large floating-point constants
    are still being copied until the `with` block ends.
    """
    offsets, end = {}, 0
    for value, dtype in stored.items():
        offsets[value] = end
        end += dims.round_up(dims.static([value.size])[0] * dtype.itemsize, ALIGNMENT)
    block = allocate(end)

    homes: dict[Value, Array] = {
        value: np.ndarray(dims.static(value.shape), stored[value], block, offset)
        for value, offset in offsets.items()
    }
    moved = {value: _holding(value, home.view()) for value, home in homes.items()}
    large = [v for v, home in homes.items() if home.nbytes > LARGE_BYTES and v.dtype.kind == "f"]

    def copy(value: Value) -> None:
        homes[value][...] = value.data

    def reading(graph: Graph) -> Graph:
        return graph.reading(moved).with_bodies(
            lambda node: is_control(node) and native(node), lambda _, body: reading(body)
        )

    with ThreadPoolExecutor(1 + wait, "fusewright weights") as pool:
        copies = pool.map(copy, large)
        for value in homes.keys() - large:
            copy(value)
        if wait:
            list(copies)
        yield reading(graph), block
        list(copies)


def widened(graph: Graph) -> Graph:
    """`graph` with the data of each constant in that constant's own dtype again."""
    narrow = (
        (v, v.data) for v in graph.constants if v.data is not None and v.data.dtype != v.dtype
    )
    wide = {value: _holding(value, data.astype(value.dtype)) for value, data in narrow}
    bodies = {body: widened(body) for node in graph.nodes for body in node.bodies}
    if not wide and all(new is old for old, new in bodies.items()):
        return graph
    clone = Clone(wide)
    clone.extend(node.with_bodies(bodies.__getitem__) for node in graph.nodes)
    return clone.finish(graph)


def _holding(value: Value, data: Array) -> Value:
    data.flags.writeable = False
    return replace(value, data=data, known=data, made_by=None)
