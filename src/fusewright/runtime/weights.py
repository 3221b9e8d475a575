"""Gathering the constants that kernels read into one block of memory."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from fusewright.ir import dims
from fusewright.ir.graph import Clone, Graph, Node, Value
from fusewright.ir.op import Array, DType
from fusewright.ops.control import is_control
from fusewright.runtime.memory import ALIGNMENT, allocate

SHARED_BYTES = 32 << 20
"""A larger block is filled by two threads. Most of the time goes to touching its new pages."""


def gather(
    graph: Graph, stored: Mapping[Value, DType], native: Callable[[Node], bool]
) -> tuple[Graph, Array]:
    """A copy of `graph` in which the constants in `stored` are views of a block, and that block.

    They lie in the given order, so that the next layer's weights follow in memory. The data of
    one that is stored in a narrower dtype than its own stays narrow: see `widened`. The bodies of
    `native` branches and loops read the same block.
    """
    offsets, end = {}, 0
    for value, dtype in stored.items():
        offsets[value] = end
        end += dims.round_up(dims.static([value.size])[0] * dtype.itemsize, ALIGNMENT)
    block = allocate(end)

    def move(value: Value) -> Value:
        home: Array = np.ndarray(dims.static(value.shape), stored[value], block, offsets[value])
        home[...] = value.data
        return _holding(value, home)

    with ThreadPoolExecutor(2, "fusewright weights") as pool:
        each = pool.map if end > SHARED_BYTES else map
        moved = dict(zip(offsets, each(move, offsets), strict=True))

    def reading(graph: Graph) -> Graph:
        return graph.reading(moved).with_bodies(
            lambda node: is_control(node) and native(node), lambda _, body: reading(body)
        )

    return reading(graph), block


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
