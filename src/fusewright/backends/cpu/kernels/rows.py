"""Softmax and the normalizations: a few passes over a row that is kept in scratch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from fusewright.backends.cpu.codegen import vector_math
from fusewright.backends.cpu.codegen.memory import Pointer
from fusewright.backends.cpu.codegen.vector import Vec, fma, where
from fusewright.backends.cpu.kernels.elements import element, finish, prefetch_row, row_index
from fusewright.backends.cpu.kernels.kernel import Kernel, Span, per_task
from fusewright.backends.cpu.kernels.record import kernel
from fusewright.ir import dims
from fusewright.ir.dims import Size
from fusewright.passes.fusion import loads_whole_rows

TASK_ELEMENTS = 4096
SUM_BLOCK = 4096
"""Longer rows are summed in blocks, so that rounding errors do not grow with their length."""


@contextmanager
def _each_row(k: Kernel) -> Iterator[tuple[Size, Size, Pointer]]:
    """The row's number, its length, and room for a copy of it."""
    x = k.anchor.inputs[0]
    length = x.shape[-1]
    rows = dims.prod(x.shape[:-1]) * dims.minimum(length, 1)
    ((first, count),) = k.blocks([rows], [per_task(TASK_ELEMENTS, length)])
    copy = k.scratch(x.dtype, length + k.target.lanes)
    with k.loop(count, start=first) as row:
        yield row, length, copy


def _fetch(k: Kernel, row: Size, span: Span) -> Vec:
    """Part of the input row. It is stored too, if something outside the group reads it."""
    x = k.anchor.inputs[0]
    value = element(k, x, row_index(x, row, span.position), span)
    if x in k.results:
        span.store(k.at(x, *row_index(x, row, span.start)), value)
    return value


def masked(span: Span, value: Vec, otherwise: float) -> Vec:
    return value if span.mask is None else where(span.mask, value, otherwise)


def row_sum(k: Kernel, length: Size, term: Callable[[Span], Vec]) -> Vec:
    lanes = k.lanes_for(length)
    zero = k.constant(0, k.anchor.output.dtype, lanes)
    total, short = k.variable(zero), dims.proves_at_most(length, SUM_BLOCK)
    with k.loop(1 if short else dims.ceildiv(length, SUM_BLOCK), step=SUM_BLOCK) as start:
        part = k.variable(zero)
        count = length if short else dims.within(dims.minimum(SUM_BLOCK, length - start), 0)
        for span in k.spans(count, start, lanes):
            part.set(part.get() + masked(span, term(span), 0))
        total.set(total.get() + part.get())
    return vector_math.across_lanes(total.get(), Vec.__add__)


def larger(a: Vec, b: Vec) -> Vec:
    """A cheap maximum that may drop a NaN. Use it only if the NaN reaches the result anyway."""
    return where(a > b, a, b)


def softmax(k: Kernel, *, logarithm: bool) -> None:
    with _each_row(k) as (row, length, copy):
        best = k.variable(k.constant(-math.inf, copy.dtype, k.lanes_for(length)))
        for span in k.spans(length):
            value = _fetch(k, row, span)
            (copy + span.start).store(value)
            best.set(larger(best.get(), masked(span, value, -math.inf)))
        peak = vector_math.across_lanes(best.get(), larger)

        def weight(span: Span) -> Vec:
            shifted = (copy + span.start).load(span.lanes) - peak
            result = vector_math.decay(shifted)
            prefetch_row(k, row, span.start, span.lanes)
            (copy + span.start).store(shifted if logarithm else result)
            return where(shifted == 0, 0, result) if logarithm else result

        def is_peak(span: Span) -> Vec:
            return ((copy + span.start).load(span.lanes) == 0).to(copy.dtype)

        total = row_sum(k, length, weight)
        if logarithm:  # The maximum's term, 1, is left out of the sum so small terms survive.
            correction = vector_math.log1p(total + (row_sum(k, length, is_peak) - 1))
        else:
            correction = 1 / total
        for span in k.spans(length):
            value = (copy + span.start).load(span.lanes)
            finish(k, row, span, value - correction if logarithm else value * correction)


# The operand stays float32, because masked scores lie outside float16's range.
for _name, _logarithm in (("Softmax", False), ("LogSoftmax", True)):
    kernel(_name, loads=loads_whole_rows, half_operands="never")(
        partial(softmax, logarithm=_logarithm)
    )


@kernel("RMSNormalization", loads=loads_whole_rows, stores_input=True)
@kernel(
    "LayerNormalization",
    lowered_from=("layernorm_shift_partition",),
    loads=loads_whole_rows,
    stores_input=True,
)
def normalization(k: Kernel) -> None:
    """Layer or RMS norm. Layer norm subtracts a row's first element, in case its mean is large."""
    x, scale, *bias = k.anchor.inputs
    with _each_row(k) as (row, length, copy):
        count = k.index(length).to(x.dtype)
        if bias:
            origin = element(k, x, row_index(x, row, 0), k.span(0, 1))

            def shifted(span: Span) -> Vec:
                value = _fetch(k, row, span) - origin
                (copy + span.start).store(value)
                return value

            mean = row_sum(k, length, shifted) / count

        def square(span: Span) -> Vec:
            value = (copy + span.start).load(span.lanes) - mean if bias else _fetch(k, row, span)
            (copy + span.start).store(value)
            return value * value

        factor = 1 / vector_math.sqrt(
            row_sum(k, length, square) / count + k.anchor.attrs["epsilon"]
        )
        for span in k.spans(length):
            normal = (copy + span.start).load(span.lanes) * factor
            gain, *shift = (element(k, value, (span.position,), span) for value in (scale, *bias))
            finish(k, row, span, fma(normal, gain, shift[0]) if bias else normal * gain)
