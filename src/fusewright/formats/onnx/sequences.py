"""Sequences and optionals at run time. A sequence is a list, and an optional its value or None."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright.formats.onnx.numpy_forms import implements
from fusewright.ir.op import Array


def _place(items: list[Array], position: Array, *, spare: int = 0) -> int:
    if not -len(items) <= (place := int(position.item())) < len(items) + spare:
        raise IndexError(f"position {place} is outside a sequence of {len(items)}")
    return place if place >= 0 else place + len(items)


implements("SequenceEmpty")(lambda dtype=1: [])
implements("SequenceConstruct")(lambda *items: list(items))
implements("SequenceLength")(lambda items: np.array(len(items), np.int64))
implements("SequenceAt")(lambda items, position: items[_place(items, position)])
implements("Optional")(lambda x=None, type=None: x)
implements("OptionalHasElement")(lambda x=None: np.array(x is not None))


@implements("OptionalGetElement")
def _element(x: Any) -> Any:
    if x is None:
        raise ValueError("the optional is empty")
    return x


@implements("SequenceInsert")
def _insert(items: list[Array], x: Array, position: Array | None = None) -> list[Array]:
    place = len(items) if position is None else _place(items, position, spare=1)
    return [*items[:place], x, *items[place:]]


@implements("SequenceErase")
def _erase(items: list[Array], position: Array | None = None) -> list[Array]:
    place = _place(items, np.array(-1) if position is None else position)
    return [*items[:place], *items[place + 1 :]]


@implements("ConcatFromSequence")
def _joined(items: list[Array], *, axis: int, new_axis: int = 0) -> Array:
    return np.stack(items, axis) if new_axis else np.concatenate(items, axis)


def _rows(x: Array) -> list[Array]:
    return list(x) if x.ndim > 1 else [x[i, ...] for i in range(len(x))]


@implements("SplitToSequence")
def _split(x: Array, split: Array | None = None, *, axis: int = 0, keepdims: int = 1) -> Any:
    if split is None and not keepdims:
        return _rows(np.moveaxis(x, axis, 0))
    size = x.shape[axis]
    if split is not None and split.ndim:
        if split.sum() != size or (split < 0).any():
            raise ValueError(f"lengths of {split.tolist()} do not make up an axis of {size}")
        return np.split(x, np.cumsum(split)[:-1], axis)
    if (length := 1 if split is None else int(split)) <= 0:
        raise ValueError("the length of its parts must be positive")
    return np.split(x, range(length, size, length), axis) if size else []


@implements("SequenceExtend")
def _extended(count: Array, _: None, items: list[Array], rows: Array, *, body: Any) -> list[Array]:
    """The Loop that `appending` writes, which adds the rows of a tensor to a sequence."""
    return [*items, *_rows(rows)]
