"""The kernel for a group with no anchor: elementwise ops and data movement."""

from __future__ import annotations

from fusewright.ir import dims
from fusewright.ir.expr import unflatten
from fusewright.kernels.elements import element, inner_axes, is_contiguous
from fusewright.kernels.kernel import Kernel

TASK_ELEMENTS = 8192
STRIDED_COLUMNS = 32
"""Strided reads go down a narrow band, so that a cache line is used up before it is evicted."""


def elementwise(k: Kernel) -> None:
    (result,) = k.results
    split = result.rank - inner_axes(k, result, result.rank)
    outer, inner = result.shape[:split], result.shape[split:]
    near = next((axis for axis in reversed(range(split)) if outer[axis] != 1), split)
    planes, rows, columns = dims.prod(outer[:near]), dims.prod(outer[near:]), dims.prod(inner)

    band = TASK_ELEMENTS if is_contiguous(k, result, outer, inner) else STRIDED_COLUMNS
    most_rows = TASK_ELEMENTS // dims.clamp(columns, 1, band)
    most_planes = dims.maximum(most_rows // dims.maximum(rows, 1), 1)
    plane_block, row_block, (first, count) = k.blocks(
        [planes, rows, columns], [most_planes, most_rows, band]
    )
    with (
        k.loop(plane_block[1], start=plane_block[0]) as plane,
        k.loop(row_block[1], start=row_block[0]) as row,
    ):
        place = (*unflatten(plane, outer[:near]), *unflatten(row, outer[near:]))
        for span in k.spans(count, first, k.lanes_for(columns)):
            value = element(k, result, (*place, *unflatten(span.position, inner)), span)
            span.store(k.at(result, *place, *unflatten(span.start, inner)), value)
