"""`if`, `while`, and the tensor arrays that loops collect their results in.

An array is one tensor with its elements along a new first axis, so they must have one shape. A new
array has the shape [0], and takes on that of its first element.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright.formats.converters.control import onnx_loop
from fusewright.formats.converters.importer import Importer, Subgraph
from fusewright.formats.paddle.converters.registry import Given, PaddleImporter, converts, many
from fusewright.formats.paddle.program import dtype_or
from fusewright.ir import dims
from fusewright.ir.graph import Value
from fusewright.ops import compose
from fusewright.ops.compose import replaced


@converts("if")
def _if(b: PaddleImporter, cond: Value, *, blocks: Sequence[Subgraph]) -> tuple[Value, ...]:
    yes, no = blocks
    sides = [block(PaddleImporter(b), [], block.captures) for block in blocks]
    like = [max(pair, key=_preference) for pair in zip(*sides, strict=True)]
    branches = {"then_branch": _Fitted(yes, like), "else_branch": _Fitted(no, like)}
    return b.onnx_ops("If", b.scalar(cond, bool), **branches)


def _preference(value: Value) -> tuple[bool, int]:
    """Ranks the two branches' results, to pick their type. A constant may be a placeholder."""
    return value.known is None, value.rank


def _fitted(b: Importer, value: Value, like: Value) -> Value:
    """`value` with the dtype and rank of `like`.

    Paddle gives a variable that is not assigned yet a placeholder of any type, and does not tell
    a scalar from a tensor of one element.
    """
    if value.rank == like.rank or value.size == like.size == 1:
        value = value if value.rank == like.rank else compose.reshape(b, value, like.shape)
        return compose.cast(b, value, like.dtype)
    b.require(value.known is not None or value.size in (0, 1), "a variable changes its rank")
    shape = [size if isinstance(size, int) else 0 for size in like.shape]
    return compose.full(b, replaced(shape, 0, 0) if value.size == 0 else shape, 0, like.dtype)


@dataclass
class _Fitted:
    """A block whose results have the dtypes and ranks of `like`."""

    block: Subgraph
    like: Sequence[Value]
    skipped: int = 0
    """The inputs that ONNX passes to a body and Paddle does not."""

    def __post_init__(self) -> None:
        self.captures = self.block.captures

    def __call__(
        self, b: Importer, inputs: Sequence[Value], captures: Sequence[Value]
    ) -> list[Value]:
        results = self.block(b, inputs[self.skipped :], captures)
        return [_fitted(b, *pair) for pair in zip(results, self.like, strict=True)]


@converts("while")
def _while(
    b: PaddleImporter, cond: Value, *, states: Sequence[Value], blocks: Sequence[Subgraph]
) -> tuple[Value, ...]:
    """A loop. Its body is first converted on trial, to learn the types that the states take on."""
    (body,), going, trial = blocks, b.scalar(cond, bool), PaddleImporter(b)
    unknown = [trial.input("", state.dtype, state.shape) for state in states]
    _, *after = body(trial, unknown, body.captures)
    states = [
        state
        if state.size == like.size == 1 and state.dtype == like.dtype
        else _fitted(b, state, like)
        for state, like in zip(states, after, strict=True)
    ]
    fitted = _Fitted(body, [going, *states], skipped=2)
    return tuple(onnx_loop(b, None, going, *states, body=fitted))


@converts("select_input")
def _select_input(b: PaddleImporter, mask: Value, x: Any, other: Value | None = None) -> Value:
    no, yes = (x, other) if other else many(x)
    return b.Where(b.scalar(mask, bool), yes, no)


@converts("create_array")
def _create_array(b: PaddleImporter, *, dtype: int | str | None = None) -> Value:
    return b.constant([], dtype_or(dtype, np.float32))


@converts("array_length")
def _array_length(b: PaddleImporter, x: Value) -> Value:
    return b.sizes(x.shape[:1])


@converts("array_read", "slice_array_dense")
def _array_read(b: PaddleImporter, array: Value, i: Given) -> Value:
    return b.Gather(array, b.scalar(i, np.int64), axis=0)


@converts("array_write")
def _array_write(b: PaddleImporter, array: Value, x: Value, i: Value) -> Value:
    """Replace an element, or append one."""
    count, (position,) = array.shape[0], b.integers_of(i, 0)
    if count == 0:
        return compose.unsqueeze(b, x, 0)
    array = compose.reshape(b, compose.cast(b, array, x.dtype), (count, *x.shape))
    rest = dims.minimum(position + 1, count)
    before = compose.narrow(b, array, 0, 0, position)
    after = compose.narrow(b, array, 0, rest, count - rest)
    return b.Concat(before, compose.unsqueeze(b, x, 0), after, axis=0)


@converts("array_to_tensor")
def _array_to_tensor(
    b: PaddleImporter, x: Value, *, axis: int = 0, use_stack: bool = False
) -> tuple[Value, Value]:
    axis = b.axis(axis, x.rank - 1 + use_stack)
    y = compose.move_axis(b, x, 0, axis)
    length = 1 if use_stack else x.shape[axis + 1]
    if not use_stack:
        y = compose.reshape(b, y, replaced(x.shape[1:], axis, x.shape[0] * length))
    return y, compose.broadcast_to(b, b.sizes(length, np.int32), x.shape[:1])
