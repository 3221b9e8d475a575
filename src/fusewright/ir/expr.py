"""One element of a tensor as an expression of other tensors' elements.

Elementwise ops and data movement compose into such a tree, with symbolic sizes for indices. A
kernel evaluates it wherever it needs an operand or finishes a result, which is how both kinds of
op fuse into their neighbours.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from fusewright.ir import dims
from fusewright.ir.dims import Dim, Shape, Size
from fusewright.ir.graph import Node, Value
from fusewright.ir.op import DType

Index: TypeAlias = tuple[Size, ...]
Expr: TypeAlias = "Read | Number | Apply | Choose | Lookup"
Reader: TypeAlias = Callable[[Value, Index], Expr]


@dataclass(frozen=True, eq=False)
class Read:
    """An element of a tensor that is computed elsewhere."""

    value: Value
    at: Index

    @property
    def offset(self) -> Size:
        return flatten(self.at, self.value.shape)


@dataclass(frozen=True, eq=False)
class Number:
    """A literal or a symbolic size."""

    number: Any
    dtype: DType


@dataclass(frozen=True, eq=False)
class Apply:
    """The formula of an elementwise node."""

    node: Node
    operands: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Choose:
    """`below` where `position` < 0, else `above`. The other side must not be read."""

    position: Size
    below: Expr
    above: Expr


@dataclass(frozen=True, eq=False)
class Lookup:
    """`body`, with `name` standing for the checked, non-negative form of the index `found`."""

    name: Dim
    found: Expr
    size: Size
    body: Expr
    indices: Value


def choose(position: Size, below: Callable[[], Expr], above: Callable[[], Expr]) -> Expr:
    low, high = dims.bounds(position)
    if high < 0:
        return below()
    return above() if low >= 0 else Choose(position, below(), above())


def flatten(at: Sequence[Size], shape: Sequence[Size]) -> Size:
    """The row-major offset of element `at`."""
    offset: Size = 0
    for position, size in zip(at, shape, strict=True):
        offset = offset * size + position
    return offset


def unflatten(offset: Size, shape: Sequence[Size]) -> Index:
    """The inverse of `flatten`, in a form that cancels exactly when flattened again."""
    at: list[Size] = [0] * len(shape)
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    for axis in reversed(axes[1:]):
        quotient = dims.floordiv(offset, shape[axis])
        at[axis] = dims.within(offset - quotient * shape[axis], 0, dims.bounds(shape[axis])[1] - 1)
        offset = quotient
    if axes:
        at[axes[0]] = offset
    return tuple(at)


def broadcast_index(at: Index, shape: Shape, source: Shape) -> Index:
    """Where element `at` of a result of `shape` finds its operand, of shape `source`."""
    skipped = len(shape) - len(source)
    return tuple(
        position if size == full else position * _stride(size)
        for position, full, size in zip(at[skipped:], shape[skipped:], source, strict=True)
    )


def _stride(size: Size) -> Size:
    """0 for an axis that is broadcast, which for a dynamic one shows only at run time."""
    return dims.clamp(size - 1, 0, 1) if dims.may_be_one(size) else 1


def tracer(nodes: Collection[Node]) -> Reader:
    """A function that gives any element's expression, looking through `nodes` and no others."""
    done: dict[tuple[Value, Index], Expr] = {}

    def read(value: Value, at: Index) -> Expr:
        if (value, at) not in done:
            done[value, at] = trace(value, at)
        return done[value, at]

    def trace(value: Value, at: Index) -> Expr:
        node = value.node
        if value.scalar is not None:
            return Number(value.scalar, value.dtype)
        if value.size == 0:
            return Number(0, value.dtype)
        if node is None or node not in nodes:
            return Read(value, at)
        if node.op.index:
            result: Expr = node.op.index(read, at, *node.inputs, **node.attrs)
            return result
        operands = (read(x, broadcast_index(at, value.shape, x.shape)) for x in node.inputs)
        return Apply(node, tuple(operands))

    return read


def walk(*roots: Expr) -> Iterator[Expr]:
    """Each distinct part of the expressions."""
    seen: set[Expr] = set()
    pending = list(roots)
    while pending:
        expr = pending.pop()
        if expr not in seen:
            seen.add(expr)
            yield expr
            match expr:
                case Apply(_, operands):
                    pending += operands
                case Choose(_, below, above):
                    pending += [below, above]
                case Lookup(_, found, _, body):
                    pending += [found, body]
