"""Which of a region's inputs are caches that can be updated in place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence

from fusewright.backends.common.storage import Storage
from fusewright.backends.cpu.kernels import KERNELS
from fusewright.ir.graph import Node, Value
from fusewright.ops.cache import WRITE_CACHE
from fusewright.ops.control import is_control
from fusewright.passes.groups import is_pointwise

_READERS = ("attention", "split_attention", "write_cache")
"""The anchors whose kernels find each element by `Kernel.offset`, which knows of a cache's room."""


def find_caches(
    storage: Storage, nodes: Sequence[Node], exported: Collection[Value]
) -> dict[Value, Value]:
    """The result that each becomes. All have the same lengths, so one room can serve them all."""
    readers: defaultdict[Value, list[Node]] = defaultdict(list)
    for node in nodes:
        for value in node.inputs:
            readers[value].append(node)

    def anchors(node: Node) -> list[Node]:
        return (
            [node]
            if is_control(node)
            else [p for p in KERNELS.opened(node)[0] if not is_pointwise(p)]
        )

    def reads_any_room(node: Node) -> bool:
        return node in work and all(anchor.op.name in _READERS for anchor in anchors(node))

    made, work, found = {v for node in nodes for v in node.outputs}, set(storage.work), {}
    overwritten = {}  # These keep their length, so they are dense for any reader.
    for node in (node for node in storage.work if node.output in exported):
        match anchors(node):
            case [Node(op=op, inputs=(past, *_))] if op is WRITE_CACHE and past in node.inputs:
                given = past not in made and past.data is None and readers[past] == [node]
                if given and all(map(reads_any_room, readers[node.output])):
                    found[past] = node.output
            case [Node(op=op, inputs=(past, *_))] if op is node.op and op.name == "ScatterND":
                given = past not in made and past.data is None and readers[past] == [node]
                if given and past.rank > 2:
                    overwritten[past] = node.output
    found = found or overwritten
    lengths = [(past.shape[-2], present.shape[-2]) for past, present in found.items()]
    usual = max(lengths, key=lengths.count, default=None)
    return {past: found[past] for past, own in zip(found, lengths, strict=True) if own == usual}
