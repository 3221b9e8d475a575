"""Adding to a cache. Where the past lies in the result's buffer already, it is left there."""

from __future__ import annotations

from collections.abc import Callable

from fusewright.backends.cpu.calling import LENT
from fusewright.backends.cpu.codegen.vector import Vec
from fusewright.backends.cpu.kernels.elements import element
from fusewright.backends.cpu.kernels.kernel import Kernel, Span, per_task
from fusewright.backends.cpu.kernels.record import kernel
from fusewright.ir import dims
from fusewright.ir.dims import Size
from fusewright.ir.expr import unflatten

TASK_ELEMENTS = 8192


@kernel(
    "write_cache",
    dtypes=("float", "bfloat", "int", "uint", "bool"),
    loads=lambda anchor, position, node: position == 1,
    finishes=False,
    half_operands="never",
    half_result=False,
)
def write_cache(k: Kernel) -> None:
    (past, new, starts), result = k.anchor.inputs, k.anchor.output
    *outer, length, columns = result.shape
    held, count = past.shape[-2], new.shape[-2]
    written = count + (1 - LENT) * length
    ((first, heads),) = k.blocks([dims.prod(outer)], [per_task(TASK_ELEMENTS, written * columns)])
    with k.loop(heads, start=first) as number:
        head = unflatten(number, outer)

        def fill(first: Size, end: Size, value: Callable[[Size, Span], Vec]) -> None:
            with k.loop(k.settle(dims.maximum(end - first, 0)), start=first) as row:
                for span in k.spans(columns):
                    span.store(k.at(result, *head, row, span.start), value(row, span))

        def zero(row: Size, span: Span) -> Vec:
            return k.constant(0, result.dtype)

        given = element(k, starts, (0 if starts.size == 1 else head[0],), k.span(0, 1))
        start = k.name(given.call("smin", k.index(length)).call("smax", k.index(-count)))
        begin, end = (k.settle(dims.clamp(n, 0, length)) for n in (start, start + count))
        apart = k.buffer(past).address() != k.buffer(result).address()
        with k.when(apart):
            kept = k.settle(dims.minimum(begin, held))
            fill(0, kept, lambda row, span: element(k, past, (*head, row, span.position), span))
            fill(end, held, zero)
        fill(held, begin, zero)
        fill(k.settle(dims.maximum(end, held)), length, zero)

        def fresh(row: Size, span: Span) -> Vec:
            place = k.name(k.index(row - start), 0, max(dims.bounds(count)[1] - 1, 0))
            return element(k, new, (*head, place, span.position), span)

        fill(begin, end, fresh)
