"""Evaluating a group's elementwise nodes and data movement, a vector at a time.

This one mechanism loads a kernel's operands, finishes its results, and is the whole of a
stand-alone elementwise kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from fusewright.backends.cpu.codegen import vector_math
from fusewright.backends.cpu.codegen.function import split
from fusewright.backends.cpu.codegen.memory import CACHE_LINE, Pointer
from fusewright.backends.cpu.codegen.vector import I64, Vec, where
from fusewright.backends.cpu.kernels.kernel import Kernel, Span
from fusewright.ir import dims
from fusewright.ir.dims import Dim, Shape, Size
from fusewright.ir.expr import (
    Apply,
    Choose,
    Expr,
    Index,
    Lookup,
    Number,
    Read,
    tracer,
    unflatten,
    walk,
)
from fusewright.ir.graph import Node, Value
from fusewright.ir.op import DType


def trace(k: Kernel, value: Value, at: Index) -> Expr:
    return tracer(k.pointwise)(value, at)


def element(
    k: Kernel, value: Value, at: Index, span: Span, given: Mapping[Value, Vec] | None = None
) -> Vec:
    """`value[at]` for the lanes of `span`. The anchor's result is `given`, not read."""
    return _emit(k, trace(k, value, at), span, given or {}, {}).splat(span.lanes)


def row_index(value: Value, row: Size, column: Size) -> Index:
    return (*unflatten(row, value.shape[:-1]), column) if value.rank else ()


def finish(k: Kernel, row: Size, span: Span, computed: Vec) -> None:
    """Apply the epilogue to part of a row of the anchor's result, and store it."""
    result, anchor = k.results[0], k.anchor.output
    at = row_index(result, row, span.position)
    value = element(k, result, at, span, {anchor: computed.to(anchor.dtype)})
    span.store(k.at(result, *row_index(result, row, span.start)), value)


def padding_row(k: Kernel, fill: Sequence[Value], length: int) -> Pointer:
    """What a convolution's tap reads outside the image: its `fill`, if it has one, or zeros."""
    x = k.anchor.inputs[0]
    if not fill:
        return k.zeros(k.buffer(x).dtype, length)
    row = k.scratch(x.dtype, length + 64)
    for span in k.spans(dims.round_up(length, 64), lanes=4 * k.target.lanes):
        (row + span.start).store(element(k, fill[0], (), span))
    return row


def prefetch_row(k: Kernel, row: Size, start: Size, length: int) -> None:
    """Ask for the cache lines that `finish` will need for part of a row."""
    result, column = k.results[0], dims.fresh()
    at = row_index(result, row, column)
    for read in [Read(result, at), *_plain_reads(k, result, at)]:
        computed = read.value is k.anchor.output and read.value is not result
        if not computed and read.value.size == result.size:
            _prefetch(k, read, column, start, length)


def prefetch(k: Kernel, value: Value, at: Callable[[Size], Index], length: int) -> None:
    """Ask for the cache lines that `value` is made of, at the first `length` positions of `at`."""
    position = dims.fresh(0, length - 1)
    for read in _plain_reads(k, value, at(position)):
        _prefetch(k, read, position, 0, length)


def _plain_reads(k: Kernel, value: Value, at: Index) -> list[Read]:
    parts = list(walk(trace(k, value, at)))
    depends = any(isinstance(part, Choose | Lookup) for part in parts)
    return [part for part in parts if isinstance(part, Read) and not depends]


def _prefetch(k: Kernel, read: Read, position: Size, start: Size, length: int) -> None:
    stride, base = linear(k.offset(read.value, read.at), position)
    if stride == 1 and read.value not in k.in_cache:
        buffer = k.buffer(read.value)
        for ahead in range(0, length, CACHE_LINE // buffer.dtype.itemsize):
            (buffer + (base + start) + ahead).prefetch()


def linear(size: Size, variable: Size) -> tuple[Size | None, Size]:
    """(stride, base) such that size = variable * stride + base. No stride if there is none."""
    name = dims.symbol_in(variable)
    if name is None:
        return 0, size
    stride, base = split(size, name)
    return (None if name in dims.symbols_of([stride, base]) else stride), base


def is_contiguous(k: Kernel, value: Value, outer: Shape, inner: Shape, beyond: Shape = ()) -> bool:
    """Whether plain vector loads serve for `value`, with its `inner` axes taken as one.

    `outer` and `beyond` are its axes before and after those.
    """

    def anywhere(shape: Shape) -> Index:
        return tuple(0 if n == 1 else dims.fresh(0, max(dims.bounds(n)[1] - 1, 0)) for n in shape)

    lanes = k.lanes_for(dims.prod(inner))
    lane, (vector,) = k.lane(lanes), anywhere((dims.ceildiv(dims.prod(inner), lanes),))
    at = (*anywhere(outer), *unflatten(vector * lanes + lane, inner), *anywhere(beyond))
    stored = [Read(value, at)] if value in k.results and not beyond else []
    for part in walk(trace(k, value, at), *stored):
        match part:
            case Read(source, place):
                stride = linear(k.offset(source, place), lane)[0]
                if stride is None or not _is_zero_or_one(stride):
                    return False
            case Choose(position):
                if len(inner) > 1 and linear(position // lanes, lane)[0] != 0:
                    return False
            case Lookup(_, found):
                reads = (part for part in walk(found) if isinstance(part, Read))
                if any(linear(read.offset, lane)[0] != 0 for read in reads):
                    return False
            case Number(Dim() as size):
                if len(inner) > 1 and linear(size, lane)[0] is None:
                    return False
    return True


def inner_axes(k: Kernel, value: Value, most: int) -> int:
    """How many of the last axes of `value`, up to `most`, to walk as one run of vectors."""
    shape = value.shape
    count = min(1, most)
    for more in range(2, most + 1):
        length = dims.prod(shape[-count:])
        if k.estimate(length) >= (256 if length % k.target.lanes == 0 else 4096):
            break
        trivial = length == 1 and k.pitch(value) == shape[-1]
        if not trivial and not is_contiguous(k, value, shape[:-more], shape[-more:]):
            break
        count = more
    return count


def apply_formula(node: Node, operands: Sequence[Vec]) -> Vec:
    assert node.op.formula
    result: Vec = node.op.formula(vector_math, *operands, **node.attrs)
    return vector_math.cast(result, node.output.dtype)


def _is_zero_or_one(stride: Size) -> bool:
    low, high = dims.bounds(stride)
    return low >= 0 and high <= 1


def _dtype(expr: Expr) -> DType:
    match expr:
        case Read(value):
            return value.dtype
        case Apply(node):
            return node.output.dtype
        case Number(_, dtype):
            return dtype
    return _dtype(expr.below if isinstance(expr, Choose) else expr.body)


def _emit(
    k: Kernel, expr: Expr, span: Span, given: Mapping[Value, Vec], done: dict[Expr, Vec]
) -> Vec:
    """Emit `expr` for the lanes of `span`. It gives a scalar if all lanes are the same."""
    if expr not in done:
        match expr:
            case Read(value, at):
                done[expr] = given[value] if value in given else _load(k, value, at, span)
            case Number(Dim() as size, dtype):
                done[expr] = k.index(size).to(dtype)
            case Number(number, dtype):
                done[expr] = k.constant(number, dtype)
            case Apply(node, operands):
                done[expr] = apply_formula(node, [_emit(k, x, span, given, done) for x in operands])
            case Choose():
                done[expr] = _choose(k, expr, span, given, done)
            case Lookup():
                _bind_index(k, expr, _emit(k, expr.found, span, given, done).to(I64), span)
                done[expr] = _emit(k, expr.body, span, given, done)
    return done[expr]


def _neighbours(k: Kernel, offset: Size, span: Span) -> tuple[Size, list[int]] | None:
    """The lowest offset and each lane's distance from it, if those are fixed and short."""
    lane = dims.symbol_in(k.lane(span.lanes))
    if lane is None or isinstance(span.count, Dim) or span.count < 4:
        return None
    first, distances = dims.substitute(offset, {lane: 0}), [0]
    for number in range(1, span.count):
        distance = dims.substitute(offset, {lane: number}) - first
        if isinstance(distance, Dim) or abs(distance) >= 2 * span.lanes:
            return None
        distances.append(distance)
    fits = 0 < max(distances) - (least := min(distances)) < 2 * span.lanes
    return (
        (first + least, [n - least for n in distances]) if fits and k.lanes_of(first) == 1 else None
    )


def _load(k: Kernel, value: Value, at: Index, span: Span) -> Vec:
    offset, buffer = k.offset(value, at), k.buffer(value)
    stride, base = linear(offset, k.lane(span.lanes))
    if stride not in (0, 1) and (near := _neighbours(k, offset, span)):
        lowest, picks = near
        read = k.span(0, 1 << max(picks).bit_length(), max(picks) + 1)
        return read.load(buffer + lowest).shuffle(picks + [0] * (span.lanes - len(picks)))
    if stride is None or k.lanes_of(base) > 1 or k.lanes_of(stride) > 1:
        return buffer.gather(k.index(offset), span.mask)
    first = buffer + base
    if stride in (0, 1):
        return span.load(first) if stride else first.load()
    if _is_zero_or_one(stride):
        loaded = k.variable(k.constant(0, value.dtype, span.lanes))
        for broadcast in k.branches(k.less(stride, 1)):
            loaded.set(first.load() if broadcast else span.load(first))
        return loaded.get()
    if isinstance(span.count, Dim):
        return first.gather(k.index(stride * k.lane(span.lanes)), span.mask)
    gathered = k.constant(0, value.dtype, span.lanes)
    for lane in range(span.count):
        gathered = gathered.with_lane(lane, (first + stride * lane).load())
    return gathered


def _choose(
    k: Kernel, expr: Choose, span: Span, given: Mapping[Value, Vec], done: dict[Expr, Vec]
) -> Vec:
    result = k.variable(k.constant(0, _dtype(expr), span.lanes))
    coarse = expr.position // span.lanes
    position = expr.position if k.lanes_of(expr.position) == 1 else coarse
    if k.lanes_of(position) == 1:
        for below in k.branches(k.less(position, 0)):
            result.set(_emit(k, expr.below if below else expr.above, span, given, dict(done)))
        return result.get()
    negative = k.index(expr.position) < 0
    for side, chosen in ((expr.below, negative), (expr.above, ~negative)):
        mask = chosen if span.mask is None else chosen & span.mask
        with k.when(mask.any()):
            some = replace(span, mask=mask, count=dims.fresh())
            result.set(where(mask, _emit(k, side, some, given, dict(done)), result.get()))
    return result.get()


def _bind_index(k: Kernel, lookup: Lookup, index: Vec, span: Span) -> None:
    """Bind a lookup's index. One out of range is reported, and 0 is used so the run can end."""
    size = k.index(lookup.size)
    wrapped = where(index < 0, index + size, index)
    valid = wrapped.binary(size, "", "icmp ult")
    bad = ~valid if span.mask is None or index.lanes == 1 else ~valid & span.mask
    with k.when(bad.any()):
        marked = where(bad, index, -(2**63))
        k.report(lookup, vector_math.across_lanes(marked, vector_math.maximum))
    k.bind(lookup.name, where(valid, wrapped, 0))
