"""precision="fp16": which float32 tensors of a region are kept in 16 bits.

Only storage changes. Kernels widen what they load, and compute and accumulate in float32.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from fusewright.backends.cpu.storage import Storage
from fusewright.ir.graph import Node, Value
from fusewright.ops.fused import FAMILIES, is_group

SMALL_WEIGHTS = 4096
"""Biases, scales and the like take no time to load, and are kept as they are."""
_SUMS = ("line_moments", "line_sums", "packed_filter_gradient", "scatter_sum")


def _parts(node: Node) -> list[Node]:
    return list(node.attrs["body"].nodes) if is_group(node) else [node]


def _sums(node: Node) -> list[Value]:
    """The results of a node that are BatchNorm's statistics or a gradient's partial sums."""
    inner = node.attrs["body"].outputs.values() if is_group(node) else node.outputs
    pairs = zip(node.outputs, inner, strict=True)
    return [value for value, made in pairs if made.node and made.node.op.name in _SUMS]


def _fits(value: Value) -> bool:
    data = value.data
    return data is not None and data.size > SMALL_WEIGHTS and bool(abs(data).max() <= 65504)


def half_precision(storage: Storage, exported: Collection[Value]) -> set[Value]:
    """Large weights, the results of layers, and what is computed from those element by element.

    Masks and sizes, which come from inputs alone, masked scores and reductions often exceed
    float16's range.
    Winograd's transform would amplify the rounding of its filters.
    """
    half: set[Value] = set()
    full = set(exported)
    for node in storage.work:
        ops = {part.op.name for part in _parts(node)}
        families = {FAMILIES.get(name) for name in ops} - {None}
        roots = [storage[value].root for value in node.inputs]
        follows = any(root in half and root.data is None for root in roots)
        narrow = families != {"reduce"} and (bool(families) or follows)
        (half if narrow else full).update(storage[value].root for value in node.outputs)
        full.update(storage[value].root for value in _sums(node))
        full.update(roots if families == {"softmax"} else ())
        if "winograd_conv" not in ops and families != {"attention"}:
            half.update(root for root in roots if root.dtype == np.float32 and _fits(root))
    return {value for value in half - full if value.dtype == np.float32}
