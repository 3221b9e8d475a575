"""Loops for the converters whose number of steps is known only at run time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fusewright.formats.converters.control import onnx_loop
from fusewright.formats.converters.importer import Importer
from fusewright.formats.paddle.converters.registry import PaddleImporter, many
from fusewright.ir.graph import Value


def fold(
    b: PaddleImporter, count: Value, state: Value, step: Callable[..., Value], *seen: Value
) -> Value:
    """`state = step(b, i, state, *seen)` for each i below `count`. `step` reads no other value."""
    return onnx_loop(b, count, None, state, body=_Body(step, list(seen)))[0]


def collect(
    b: PaddleImporter,
    count: Value,
    state: Value,
    step: Callable[..., tuple[Value, Value]],
    *seen: Value,
) -> tuple[Value, ...]:
    """As `fold`, for a step with a second result. Those are stacked along a new first axis."""
    return tuple(onnx_loop(b, count, None, state, body=_Body(step, list(seen))))


@dataclass
class _Body:
    step: Callable[..., Value | tuple[Value, Value]]
    captures: list[Value]

    def __call__(
        self, b: Importer, inputs: Sequence[Value], captures: Sequence[Value]
    ) -> list[Value]:
        number, going, state = inputs
        return [going, *many(self.step(b, number, state, *captures))]
