"""Writing or adding elements at given places, always in the order of the indices."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from fusewright.backends.cpu.codegen import vector_math
from fusewright.backends.cpu.codegen.vector import I64, Vec, where
from fusewright.backends.cpu.kernels.elements import element
from fusewright.backends.cpu.kernels.kernel import Kernel, Span, per_task
from fusewright.backends.cpu.kernels.record import kernel
from fusewright.ir import dims
from fusewright.ir.dims import Size
from fusewright.ir.expr import Index, Lookup, Read, unflatten
from fusewright.ops.compose import replaced

TASK_COLUMNS = 64
TASK_ELEMENTS = 16384
UPDATED_COLUMNS = 1024
_REDUCTIONS: dict[str, Callable[[Vec, Vec], Vec]] = {
    "add": Vec.__add__,
    "mul": Vec.__mul__,
    "max": vector_math.maximum,
    "min": vector_math.minimum,
}


@kernel("scatter_sum", dtypes=("float", "int", "uint"), finishes=False, half_result=False)
def scatter_sum(k: Kernel) -> None:
    (x, places), result = k.anchor.inputs, k.anchor.output
    (planes, rows, columns), length = x.shape, result.shape[1]
    whole_rows = places.shape != x.shape
    most = per_task(TASK_ELEMENTS, (rows + length) * columns)
    (first, count), (start, width) = k.blocks([planes, columns], [most, TASK_COLUMNS])
    lanes = k.lanes_for(columns)
    with k.loop(count, start=first) as plane:
        with k.loop(length) as row:
            for span in k.spans(width, start, lanes):
                span.store(k.at(result, plane, row, span.start), k.constant(0, result.dtype))
        with k.loop(rows) as row, k.loop(1 if whole_rows else width, start=start) as column:
            at = (0, row, 0) if whole_rows else (plane, row, column)
            found = k.at(places, *at).load().to(I64)
            place = k.name(where(found < 0, found + k.index(length), found))
            with k.when(k.inside(place, length)):
                for span in k.spans(width, start, lanes) if whole_rows else [k.span(column, 1)]:
                    total = k.at(result, plane, place, span.start)
                    added = span.load(k.at(x, plane, row, span.start))
                    span.store(total, span.load(total) + added)


def _start_from_data(k: Kernel, first: Size, width: Size) -> None:
    """Copy some columns of the data into the result, unless the two are one."""
    x, result = k.anchor.inputs[0], k.anchor.output
    apart = k.buffer(x).address() != k.buffer(result).address()
    with k.when(apart), k.loop(dims.prod(x.shape[:-1])) as row:
        at = unflatten(row, x.shape[:-1])
        for span in k.spans(width, first, k.lanes_for(x.shape[-1])):
            span.store(k.at(result, *at, span.start), span.load(k.at(x, *at, span.start)))


@contextmanager
def _position(k: Kernel, at: Index, size: Size) -> Iterator[Size]:
    """The index at `at`, counted from the front. One that is out of range is reported instead."""
    indices = k.anchor.inputs[1]
    found = element(k, indices, at, k.span(0, 1)).to(I64)
    place, read = k.name(where(found < 0, found + k.index(size), found)), Read(indices, at)
    with k.when(~k.inside(place, size)):
        k.report(Lookup(place, read, size, read, indices), found)
    with k.when(k.inside(place, size)):
        yield place


def _update(k: Kernel, target: Index, source: Index, span: Span) -> None:
    place, value = k.at(k.anchor.output, *target), span.load(k.at(k.anchor.inputs[2], *source))
    combine = _REDUCTIONS.get(k.anchor.attrs["reduction"])
    span.store(place, combine(span.load(place), value) if combine else value)


def _scatter(name: str) -> Callable[[Callable[[Kernel], None]], object]:
    return kernel(
        name,
        dtypes=("float", "int", "uint", "bool"),
        accepts=lambda node: node.attrs["reduction"] == "none" or node.output.dtype.itemsize >= 4,
        finishes=False,
        updates=True,
        half_operands="never",
        half_result=False,
    )


@_scatter("ScatterND")
def scatter_slices(k: Kernel) -> None:
    x, indices, _ = k.anchor.inputs
    (depth,), columns = dims.static(indices.shape[-1:]), x.shape[-1]
    whole = depth == x.rank
    first, width = (0, columns) if whole else k.blocks([columns], [UPDATED_COLUMNS])[0]
    _start_from_data(k, first, width)
    with k.grid(indices.shape[:-1]) as entry, ExitStack() as checks:
        found = [checks.enter_context(_position(k, (*entry, i), x.shape[i])) for i in range(depth)]
        if whole:
            _update(k, tuple(found), entry, k.span(0, 1))
            return
        with k.grid(x.shape[depth:-1]) as row:
            for span in k.spans(width, first, k.lanes_for(columns)):
                _update(k, (*found, *row, span.start), (*entry, *row, span.start), span)


@_scatter("ScatterElements")
def scatter_elements(k: Kernel) -> None:
    (x, indices, _), axis = k.anchor.inputs, k.anchor.attrs["axis"]
    _start_from_data(k, 0, x.shape[-1])
    with k.grid(indices.shape) as at, _position(k, at, x.shape[axis]) as place:
        _update(k, replaced(at, axis, place), at, k.span(0, 1))
