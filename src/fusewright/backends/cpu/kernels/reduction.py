"""Reductions over any axes. Sums and products are accumulated in 64 bits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from fusewright.backends.cpu.codegen import vector_math
from fusewright.backends.cpu.codegen.memory import Register
from fusewright.backends.cpu.codegen.vector import Vec
from fusewright.backends.cpu.kernels.elements import element, finish, inner_axes
from fusewright.backends.cpu.kernels.kernel import Kernel, Span, per_task
from fusewright.backends.cpu.kernels.record import kernel
from fusewright.backends.cpu.kernels.rows import masked
from fusewright.ir import dims
from fusewright.ir.dims import Size
from fusewright.ir.expr import Index, unflatten
from fusewright.ir.op import DType
from fusewright.ops.reduction import extreme

TASK_ELEMENTS = 16384


@dataclass(frozen=True)
class _Reduction:
    combine: Callable[[Vec, Vec], Vec]
    neutral: Callable[[DType], float]
    accumulates: bool = False
    averages: bool = False


def _reduce(how: _Reduction, k: Kernel) -> None:
    (x,), axes = k.anchor.inputs, k.anchor.attrs["axes"]
    kept, combine = k.anchor.output.shape, how.combine
    dtype = np.dtype(x.dtype.kind.replace("b", "i") + "8") if how.accumulates else x.dtype
    neutral = how.neutral(dtype)
    count = dims.prod(x.shape[axis] for axis in axes)

    # Vectors run along the trailing reduced axes if there are any, and else along the last axis.
    trailing = next(n for n in range(x.rank + 1) if x.rank - 1 - n not in axes)
    split = x.rank - (inner_axes(k, x, trailing) if trailing else min(x.rank, 1))
    inner = x.shape[split:]
    walked = [size if axis in axes else 1 for axis, size in enumerate(x.shape[:split])]
    length = dims.prod(inner)
    # Several registers side by side hide the latency of adding to a total.
    roomy = k.estimate(length) >= 16 * k.target.lanes if trailing else k.estimate(count) >= 64
    lanes = k.lanes_for(length, 16 // max(dtype.itemsize, 4) if roomy else 1)

    def add(total: Register, row: Size, turn: Size, span: Span) -> None:
        outer = zip(unflatten(row, kept[:split]), unflatten(turn, walked), strict=True)
        at: Index = (*(i + j for i, j in outer), *unflatten(span.position, inner))
        total.set(combine(total.get(), masked(span, element(k, x, at, span).to(dtype), neutral)))

    def conclude(total: Vec) -> Vec:
        return vector_math.divide(total, k.index(count).to(dtype)) if how.averages else total

    columns = 1 if trailing else length
    vectors = per_task(TASK_ELEMENTS, count * lanes)
    most_rows = per_task(TASK_ELEMENTS, count * columns)
    rows, (first, width) = k.blocks(
        [dims.prod(kept[:split]), columns], [most_rows, vectors * lanes]
    )
    with k.loop(rows[1], start=rows[0]) as row:
        if trailing:
            total = k.variable(k.constant(neutral, dtype, lanes))
            with k.loop(dims.prod(walked)) as turn:
                for span in k.spans(length, lanes=lanes):
                    add(total, row, turn, span)
            finish(k, row, k.span(0, 1), conclude(vector_math.across_lanes(total.get(), combine)))
        else:
            for span in k.spans(width, first, lanes):
                total = k.variable(k.constant(neutral, dtype, lanes))
                with k.loop(count) as turn:
                    add(total, row, turn, span)
                finish(k, row, span, conclude(total.get()))


for _name, _how in {
    "ReduceSum": _Reduction(Vec.__add__, lambda _: 0, accumulates=True),
    "ReduceMean": _Reduction(Vec.__add__, lambda _: 0, accumulates=True, averages=True),
    "ReduceProd": _Reduction(Vec.__mul__, lambda _: 1, accumulates=True),
    "ReduceMax": _Reduction(vector_math.maximum, partial(extreme, highest=False)),
    "ReduceMin": _Reduction(vector_math.minimum, partial(extreme, highest=True)),
}.items():
    kernel(_name, dtypes=("float", "int", "uint", "bool"), half_result=False)(
        partial(_reduce, _how)
    )
