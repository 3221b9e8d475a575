"""Running sums and products, which are kept in 64 bits, and the running count of `NonZero`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from fusewright.backends.cpu.codegen.vector import I64, Vec
from fusewright.backends.cpu.kernels.elements import element
from fusewright.backends.cpu.kernels.kernel import Kernel, per_task
from fusewright.backends.cpu.kernels.record import kernel
from fusewright.ir import dims
from fusewright.ir.expr import unflatten
from fusewright.ops.compose import replaced

TASK_ELEMENTS = 16384


def _accumulate(combine: Callable[[Vec, Vec], Vec], neutral: int, k: Kernel) -> None:
    """Vectors run along the last axis, unless that is the one to accumulate."""
    (x,), result, axis = k.anchor.inputs, k.anchor.output, k.anchor.attrs["axis"]
    *outer, columns = replaced(x.shape, axis, 1)
    length, wide = x.shape[axis], np.dtype(f"{x.dtype.kind}8")
    lanes = k.lanes_for(columns)
    most = (
        per_task(TASK_ELEMENTS, length * columns),
        per_task(TASK_ELEMENTS, length * lanes) * lanes,
    )
    (first, count), (start, width) = k.blocks([dims.prod(outer), columns], most)
    with k.loop(count, start=first) as row:
        for span in k.spans(width, start, lanes):
            total = k.variable(k.constant(neutral, wide, lanes))
            with k.loop(length) as position:
                source, target = (
                    replaced((*unflatten(row, outer), column), axis, position)
                    for column in (span.position, span.start)
                )
                total.set(combine(total.get(), element(k, x, source, span).to(wide)))
                span.store(k.at(result, *target), total.get().to(result.dtype))


for _name, _combine, _neutral in (("CumSum", Vec.__add__, 0), ("CumProd", Vec.__mul__, 1)):
    kernel(_name, dtypes=("float", "int", "uint"), finishes=False, half_result=False)(
        partial(_accumulate, _combine, _neutral)
    )


@kernel("true_places", dtypes=("int64",), finishes=False)
def true_places(k: Kernel) -> None:
    (x,), result = k.anchor.inputs, k.anchor.output
    places, count = k.buffer(result) + 1, k.variable(k.constant(0, I64))
    for span in k.spans(x.size):
        span.store(places + span.start, k.constant(0, I64))
    with k.loop(x.size) as place:
        holds = element(k, x, (place,), k.span(0, 1)).to(I64)
        (places + count.get()).store(k.index(place) * holds)
        count.set(count.get() + holds)
    k.buffer(result).store(count.get())
