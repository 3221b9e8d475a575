"""The kernel for a group with no anchor: elementwise ops and data movement."""

from __future__ import annotations

from fusewright.backends.cpu.codegen.vector import transposed
from fusewright.backends.cpu.kernels.elements import element, inner_axes, is_contiguous
from fusewright.backends.cpu.kernels.kernel import Kernel, per_task
from fusewright.ir import dims
from fusewright.ir.dims import Size
from fusewright.ir.expr import unflatten
from fusewright.ir.graph import Value
from fusewright.ops.compose import replaced

TASK_ELEMENTS = 8192
STRIDED_COLUMNS = 32
"""Strided reads go down a narrow band, so that a cache line is used up before it is evicted."""


def elementwise(k: Kernel) -> None:
    (result,) = k.results
    shape, split = (
        result.shape,
        result.rank - inner_axes(k, result, result.rank - 2 * bool(k.lines)),
    )
    if k.lines:
        _by_lines(k, result, split, *k.lines)
        return
    if is_contiguous(k, result, shape[:split], shape[split:]):
        _in_order(k, result, split, TASK_ELEMENTS)
        return
    for axis in reversed(range(result.rank - 1)):
        long_enough = 2 * k.estimate(shape[axis]) >= k.target.lanes and shape[-1] != 1
        if long_enough and is_contiguous(
            k, result, shape[:axis], shape[axis:][:1], shape[axis + 1 :]
        ):
            _transposing(k, result, axis)
            return
    _in_order(k, result, split, STRIDED_COLUMNS)


def _by_lines(k: Kernel, result: Value, split: int, first: Size, count: Size) -> None:
    inner = result.shape[split:]
    with k.loop(count, start=first) as line, k.grid(result.shape[2:split]) as middle:
        place = (*unflatten(line, result.shape[:2]), *middle)
        for span in k.spans(dims.prod(inner)):
            value = element(k, result, (*place, *unflatten(span.position, inner)), span)
            span.store(k.at(result, *place, *unflatten(span.start, inner)), value)


def _in_order(k: Kernel, result: Value, split: int, band: int) -> None:
    """Compute the result in memory order, with the axes from `split` on as one run of vectors."""
    outer, inner = result.shape[:split], result.shape[split:]
    near = next((axis for axis in reversed(range(split)) if outer[axis] != 1), split)
    planes, rows, columns = dims.prod(outer[:near]), dims.prod(outer[near:]), dims.prod(inner)
    most_rows = TASK_ELEMENTS // dims.clamp(columns, 1, band)
    most_planes = per_task(most_rows, rows)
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


def _transposing(k: Kernel, result: Value, axis: int) -> None:
    """Vectors are computed along `axis`, and blocks of them are transposed in registers."""
    *outer, columns = replaced(result.shape, axis, 1)
    rows, lanes, wide = result.shape[axis], k.target.lanes, k.lanes_for(columns)
    most_rows = TASK_ELEMENTS // (STRIDED_COLUMNS if wide == lanes else wide)
    area = dims.clamp(rows, 1, most_rows) * dims.clamp(columns, 1, STRIDED_COLUMNS)
    planes, row_block, column_block = k.blocks(
        [dims.prod(outer), rows, columns], [TASK_ELEMENTS // area, most_rows, STRIDED_COLUMNS]
    )
    # Whole rows that follow each other in memory can be stored several at a time.
    adjacent = axis == result.rank - 2 and k.pitch(result) == columns == wide
    block = k.stack(result.dtype, wide, lanes)
    with k.loop(planes[1], start=planes[0]) as plane:
        place = unflatten(plane, outer)
        for down in k.spans(row_block[1], row_block[0], lanes):
            for across in k.spans(column_block[1], column_block[0], wide):
                with k.loop(across.count) as c:
                    at = (*replaced(place, axis, down.position), across.start + c)
                    (block + c * lanes).store(element(k, result, at, down))
                vectors = transposed([(block + c * lanes).load(lanes) for c in range(wide)])
                if adjacent and down.mask is None:
                    first = k.at(result, *replaced(place, axis, down.start), 0)
                    for c, vector in enumerate(vectors):
                        (first + c * lanes).store(vector)
                    continue
                for c, vector in enumerate(vectors):
                    (block + c * lanes).store(vector)
                with k.loop(down.count) as r:
                    line = k.at(result, *replaced(place, axis, down.start + r), across.start)
                    across.store(line, (block + r * wide).load(wide))
