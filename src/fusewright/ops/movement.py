"""Ops that only move or name elements. Each has an index map, so kernels read through it.

Shapes, offsets and axes are attributes, and may be symbolic. A reader gets them from a tensor by
way of its known elements, or through `Bind` where they arrive as data.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright.errors import IndexRangeError
from fusewright.ir import dims
from fusewright.ir.builder import Builder
from fusewright.ir.dims import Shape, Size
from fusewright.ir.expr import (
    Choose,
    Expr,
    Index,
    Lookup,
    Number,
    Read,
    Reader,
    broadcast_index,
    choose,
    flatten,
    unflatten,
)
from fusewright.ir.graph import Value
from fusewright.ir.guards import Checks
from fusewright.ir.op import Array, DType, Type, define
from fusewright.ops import adjoints, compose
from fusewright.ops.compose import replaced
from fusewright.ops.elementwise import same_dtype

INT64 = np.dtype(np.int64)


def _movement(name: str, infer: Any, reference: Any, index: Any, gradient: Any) -> None:
    define(
        name, infer=infer, reference=reference, index=index, symbolic=reference, gradient=gradient
    )


def _sizes(c: Checks, shape: Shape) -> Shape:
    return tuple(c.size(size, "an output axis") for size in shape)


def _reshape_type(c: Checks, x: Value, *, shape: Shape) -> Type:
    c.equal(x.size, dims.prod(shape), "the number of elements")
    return Type(x.dtype, _sizes(c, shape))


def reshape_groups(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """The shortest runs of old and new axes that provably hold the same elements."""
    ends = {dims.prod(new[:end]): end for end in range(1, len(new))}
    cuts = [(0, 0)]
    for end in range(1, len(old)):
        other = ends.get(dims.prod(old[:end]), 0)
        if other > cuts[-1][1]:
            cuts.append((end, other))
    following = [*cuts[1:], (len(old), len(new))]
    return [(slice(a, c), slice(b, d)) for (a, b), (c, d) in zip(cuts, following, strict=True)]


def _reshape_index(read: Reader, at: Index, x: Value, *, shape: Shape) -> Expr:
    source: list[Size] = []
    for old, new in reshape_groups(x.shape, shape):
        source += unflatten(flatten(at[new], shape[new]), x.shape[old])
    return read(x, tuple(source))


_movement(
    "Reshape",
    _reshape_type,
    lambda x, *, shape: x.reshape(shape),
    _reshape_index,
    lambda b, dy, y, x, *, shape: compose.reshape(b, dy, x.shape),
)


def inverse(perm: Sequence[int]) -> tuple[int, ...]:
    return tuple(perm.index(axis) for axis in range(len(perm)))


def _transpose_type(c: Checks, x: Value, *, perm: tuple[int, ...]) -> Type:
    c.require(sorted(perm) == list(range(x.rank)), f"{perm} is no order of {x.rank} axes")
    return Type(x.dtype, tuple(x.shape[axis] for axis in perm))


_movement(
    "Transpose",
    _transpose_type,
    lambda x, *, perm: x.transpose(perm),
    lambda read, at, x, *, perm: read(x, tuple(at[axis] for axis in inverse(perm))),
    lambda b, dy, y, x, *, perm: b.Transpose(dy, perm=inverse(perm)),
)


def _slice_type(c: Checks, x: Value, *, starts: Shape, steps: Shape, shape: Shape) -> Type:
    """Along every axis, `shape` elements are taken from `starts` on, `steps` apart."""
    c.require(len(starts) == len(steps) == len(shape) == x.rank, "it needs a range for each axis")
    c.require(dims.is_static(steps) and 0 not in steps, "its steps must be constant and not 0")
    for start, step, count, size in zip(starts, steps, shape, x.shape, strict=True):
        if (start, step, count) != (0, 1, size):
            any_taken, ends = dims.minimum(count, 1), (start, start + (count - 1) * step)
            first, last = ends if dims.bounds(step)[0] > 0 else ends[::-1]
            c.size(any_taken * first, "the start of the slice")
            c.at_most(any_taken * (last + 1), size, "the end of the slice")
    return Type(x.dtype, _sizes(c, shape))


def _slice(x: Any, *, starts: Sequence[int], steps: Sequence[int], shape: Sequence[int]) -> Any:
    moved = x[(*(slice(start, None, step) for start, step in zip(starts, steps, strict=True)), ...)]
    return moved[(*map(slice, shape), ...)]


def _slice_index(
    read: Reader, at: Index, x: Value, *, starts: Shape, steps: Shape, **_: Any
) -> Expr:
    return read(x, tuple(s + i * step for s, i, step in zip(starts, at, steps, strict=True)))


def _slice_gradient(
    b: Builder, dy: Value, y: Value, x: Value, *, starts: Shape, steps: Sequence[int], **_: Any
) -> Value:
    for axis, place in enumerate(zip(starts, steps, x.shape, strict=True)):
        dy = adjoints.spread(b, dy, axis, *place)
    return dy


_movement("Slice", _slice_type, _slice, _slice_index, _slice_gradient)


def _concat_type(c: Checks, first: Value, *others: Value, axis: int) -> Type:
    c.require(0 <= axis < first.rank, f"axis {axis} does not exist in a rank-{first.rank} tensor")
    c.require(all(x.rank == first.rank for x in others), "its inputs must have one rank")
    shape = first.shape
    for x in others:
        shape = tuple(
            size + other if i == axis else c.equal(other, size, f"axis {i} of an input")
            for i, (size, other) in enumerate(zip(shape, x.shape, strict=True))
        )
    return Type(same_dtype(c, first, *others), shape)


def _concat_index(read: Reader, at: Index, *parts: Value, axis: int) -> Expr:
    if len(parts) == 1:
        return read(parts[0], at)
    front, back = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    beyond = at[axis] - sum(part.shape[axis] for part in front)
    chosen = choose(
        beyond,
        lambda: _concat_index(read, at, *front, axis=axis),
        lambda: _concat_index(read, replaced(at, axis, beyond), *back, axis=axis),
    )
    match chosen:
        case Choose(_, Read(x, first), Read(y, second)) if x is y and axis < len(at) - 1:
            # Two parts of one tensor, as in a roll: a single read, with no branch.
            jumps = [b - a for a, b in zip(first, second, strict=True)]
            if dims.is_static(jumps):
                past = dims.clamp(beyond + 1, 0, 1)
                return Read(x, tuple(a + n * past for a, n in zip(first, jumps, strict=True)))
    return chosen


_movement(
    "Concat",
    _concat_type,
    lambda *xs, axis: np.concatenate(xs, axis),
    _concat_index,
    lambda b, dy, y, *xs, axis: compose.split(b, dy, axis, [x.shape[axis] for x in xs]),
)


def _expand_type(c: Checks, x: Value, *, shape: Shape) -> Type:
    return Type(x.dtype, c.broadcast(x.shape, _sizes(c, shape)))


def _expand_index(read: Reader, at: Index, x: Value, *, shape: Shape) -> Expr:
    return read(x, broadcast_index(at, Checks("").broadcast(x.shape, shape), x.shape))


_movement(
    "Expand",
    _expand_type,
    lambda x, *, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, shape)),
    _expand_index,
    lambda b, dy, y, x, *, shape: adjoints.unbroadcast(b, dy, x.shape),
)


def _pad_type(c: Checks, x: Value, fill: Value, *, before: Shape, after: Shape, mode: str) -> Type:
    """`before` and `after` are never negative: cropping is a Slice."""
    c.require(mode in ("constant", "edge", "reflect", "wrap"), f"there is no mode {mode!r}")
    c.require(len(before) == len(after) == x.rank, "it needs two amounts for each axis")
    c.require(fill.rank == 0, "its fill value must be a scalar")
    shape = []
    for front, size, back in zip(before, x.shape, after, strict=True):
        added = c.size(front, "the padding") + c.size(back, "the padding")
        if mode != "constant":
            c.at_most(dims.minimum(added, 1), size, f"the elements that {mode} padding needs")
        shape.append(size + added)
    return Type(same_dtype(c, x, fill), tuple(shape))


def _pad(x: Array, fill: Array, *, before: Any, after: Any, mode: Any) -> Any:
    options: dict[str, Any] = {"constant_values": fill} if mode == "constant" else {}
    return np.pad(x, list(zip(before, after, strict=True)), mode, **options) if x.ndim else x


def _pad_index(
    read: Reader, at: Index, x: Value, fill: Value, *, before: Shape, after: Shape, mode: str
) -> Expr:
    source = [position - front for position, front in zip(at, before, strict=True)]
    padded = [axis for axis in range(x.rank) if (before[axis], after[axis]) != (0, 0)]
    for axis in padded:
        position, size = source[axis], x.shape[axis]
        if mode == "edge":
            source[axis] = dims.clamp(position, 0, size - 1)
        elif mode == "wrap":
            source[axis] = dims.mod(position, size)
        elif mode == "reflect":
            period = dims.maximum(2 * size - 2, 1)
            phase = dims.mod(position, period)
            source[axis] = dims.minimum(phase, period - phase)

    def inside(axes: list[int]) -> Expr:
        if not axes:
            return read(x, tuple(source))
        axis = axes[0]
        beyond = source[axis] - x.shape[axis] if after[axis] != 0 else -1
        return choose(
            source[axis] if before[axis] != 0 else 0,
            lambda: read(fill, ()),
            lambda: choose(beyond, lambda: inside(axes[1:]), lambda: read(fill, ())),
        )

    return inside(padded if mode == "constant" else [])


def _pad_gradient(
    b: Builder, dy: Value, y: Value, x: Value, fill: Value, *, before: Any, after: Any, mode: str
) -> tuple[Value, Value | None]:
    if mode == "constant":
        dx = compose.pad(b, dy, [-n for n in before], [-n for n in after])
        return dx, b.Sub(*(adjoints.unbroadcast(b, part, ()) for part in (dy, dx)))
    for axis, size in enumerate(x.shape):
        if (before[axis], after[axis]) != (0, 0):
            places = compose.pad(b, b.Iota(count=size), [before[axis]], [after[axis]], mode=mode)
            dy = adjoints.scatter_along(b, dy, places, axis, size)
    return dy, None


define("Pad", infer=_pad_type, reference=_pad, index=_pad_index, gradient=_pad_gradient)


def check_indices(indices: Array, size: int) -> None:
    wrong = indices[(indices < -size) | (indices >= size)]
    if wrong.size:
        raise IndexRangeError(int(wrong.flat[0]), size)


def look_up(read: Reader, indices: Value, at: Index, size: Size, body: Any) -> Expr:
    """`body(index)` for the index that the tensor `indices` holds at `at`."""
    found = read(indices, at)
    literal = found.number if isinstance(found, Number) else None
    if isinstance(literal, int) and dims.proves_at_most(max(literal + 1, -literal), size):
        result: Expr = body(literal if literal >= 0 else literal + size)
        return result
    name = dims.fresh(0, max(dims.bounds(size)[1] - 1, 1))
    return Lookup(name, found, size, body(name), indices)


def _indexed_type(c: Checks, x: Value, indices: Value, axis: int, shape: Shape) -> Type:
    c.require(indices.dtype in (np.int32, np.int64), "its indices must be int32 or int64")
    c.require(0 <= axis < x.rank, f"axis {axis} does not exist in a rank-{x.rank} tensor")
    return Type(x.dtype, shape)


def _gather_type(c: Checks, x: Value, indices: Value, *, axis: int) -> Type:
    return _indexed_type(c, x, indices, axis, replaced(x.shape, axis, *indices.shape))


def _gather(x: Any, indices: Array, *, axis: int) -> Any:
    check_indices(indices, x.shape[axis])
    return x[(*[slice(None)] * axis, indices.astype(np.int64), ...)]


def _gather_sizes(x: Array, indices: Array, *, axis: int) -> Any:
    size = x.shape[axis]
    valid = all(isinstance(index, int) and -size <= index < size for index in indices.flat)
    return _gather(x, indices, axis=axis) if valid else None


def _gather_index(read: Reader, at: Index, x: Value, indices: Value, *, axis: int) -> Expr:
    end = axis + indices.rank
    return look_up(
        read, indices, at[axis:end], x.shape[axis], lambda i: read(x, (*at[:axis], i, *at[end:]))
    )


def _gather_gradient(
    b: Builder, dy: Value, y: Value, x: Value, indices: Value, *, axis: int
) -> Any:
    size = x.shape[axis]
    dy = compose.reshape(b, dy, replaced(x.shape, axis, indices.size))
    if (place := indices.scalar) is not None:
        return adjoints.spread(b, dy, axis, place if place >= 0 else place + size, 1, size), None
    places = compose.reshape(b, indices, [indices.size])
    return adjoints.scatter_along(b, dy, places, axis, size), None


define(
    "Gather",
    infer=_gather_type,
    reference=_gather,
    index=_gather_index,
    symbolic=_gather_sizes,
    gradient=_gather_gradient,
)


def _gather_elements_type(c: Checks, x: Value, indices: Value, *, axis: int) -> Type:
    c.require(x.rank == indices.rank, "its data and indices must have one rank")
    for other in set(range(x.rank)) - {axis}:
        c.at_most(indices.shape[other], x.shape[other], f"axis {other} of the indices")
    return _indexed_type(c, x, indices, axis, indices.shape)


def _gather_elements(x: Array, indices: Array, *, axis: int) -> Any:
    check_indices(indices, x.shape[axis])
    return x[replaced(np.indices(indices.shape, sparse=True), axis, indices)]


def _gather_elements_index(read: Reader, at: Index, x: Value, indices: Value, *, axis: int) -> Expr:
    return look_up(read, indices, at, x.shape[axis], lambda i: read(x, replaced(at, axis, i)))


def _gather_elements_gradient(
    b: Builder, dy: Value, y: Value, x: Value, indices: Value, *, axis: int
) -> Any:
    sums = adjoints.scatter_along(b, dy, indices, axis, x.shape[axis])
    unread = [size - read for size, read in zip(x.shape, sums.shape, strict=True)]
    return compose.pad(b, sums, [0] * x.rank, unread), None


define(
    "GatherElements",
    infer=_gather_elements_type,
    reference=_gather_elements,
    index=_gather_elements_index,
    gradient=_gather_elements_gradient,
)

define(
    "Iota",  # 0, 1, ..., count - 1, as int64.
    infer=lambda c, *, count: Type(INT64, (c.size(count, "the count"),)),
    reference=lambda *, count: np.arange(count),
    index=lambda read, at, *, count: Number(at[0], INT64),
)


def _sizes_index(read: Reader, at: Index, *, values: Shape, shape: Shape, dtype: DType) -> Expr:
    def pick(position: Size, among: Shape) -> Expr:
        if len(among) == 1:
            return Number(among[0], dtype)
        half = len(among) // 2
        return choose(
            position - half,
            lambda: pick(position, among[:half]),
            lambda: pick(position - half, among[half:]),
        )

    return pick(flatten(at, shape), values)


define(
    "Sizes",  # A small tensor of symbolic sizes, as a Shape node and arithmetic on it give.
    infer=lambda c, *, values, shape, dtype: Type(
        dtype, shape, known=np.array(values, object).reshape(shape)
    ),
    reference=lambda *, values, shape, dtype: np.array(values).reshape(shape),
    index=_sizes_index,
)


def _bind_type(c: Checks, x: Value) -> Type:
    """The input itself, with a new symbol for each element, so that sizes can depend on them."""
    c.require(x.dtype.kind in "iub", "sizes must be integers")
    c.require(dims.is_static(x.shape), "the number of sizes must be constant")
    shape = dims.static(x.shape)
    low, high = (0, 1) if x.dtype.kind == "b" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    symbols = [c.fresh(low, high) for _ in np.ndindex(shape)]
    return Type(x.dtype, shape, known=np.array(symbols, object).reshape(shape))


define("Bind", infer=_bind_type, reference=lambda x: x)
