"""The table of Paddle's converters, and the builder that they work with.

A converter is `convert(b, *operands, **attributes)`, with PIR's order of operands and its names.
It is given only the arguments that it names, and `b.op_type` says which op it is converting. It
returns a tuple for several results, and a list for one result that is a list of tensors.
A parameter annotated `list[Value]` always gets a list, even where the file holds a lone tensor.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from fusewright.formats.converters import importer
from fusewright.formats.converters.importer import Function, Importer
from fusewright.ir.dims import Dim, Size
from fusewright.ir.graph import Value
from fusewright.ops import compose
from fusewright.ops.reduction import extreme

Given: TypeAlias = "Value | float | Sequence[Value | float]"
"""Numbers that are an attribute in one Paddle version, and one or more tensors in another."""
Ints: TypeAlias = tuple[int, ...]

CONVERTERS: dict[str, Converter] = {}
_OPSET = 23


def converts(
    *kinds: str, operands: Sequence[str] = (), channels_first: bool = False
) -> Callable[[Function], Function]:
    """Register a converter.

    `operands` names the op's operands, where their order is not that of the parameters. With
    `channels_first`, the converter sees and returns [N, C, ...] whatever the op's `data_format`.
    """

    def register(function: Function) -> Function:
        spec = inspect.getfullargspec(function)
        converter = Converter(function, spec, operands or spec.args[1:], channels_first)
        CONVERTERS.update(dict.fromkeys(kinds, converter))
        return function

    return register


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]
    spec: inspect.FullArgSpec
    operands: Sequence[str]
    channels_first: bool

    @functools.cached_property
    def takes(self) -> frozenset[str]:
        """The arguments that it honours. `attributes` accounts for all others."""
        layout = ["data_format"] if self.channels_first else []
        return frozenset(self.spec.args[1:] + self.spec.kwonlyargs + layout)

    def __call__(
        self,
        b: PaddleImporter,
        operands: Sequence[Any],
        keywords: Mapping[str, Any],
        evaluate: Callable[[Any], Any],
    ) -> Any:
        """Call the function, with `evaluate` applied to the arguments that it takes."""
        if self.spec.varargs:
            return self.function(b, *map(evaluate, operands))
        pairs = zip(self.operands, operands, strict=False)
        given = {**keywords, **{name: value for name, value in pairs if value is not None}}
        arguments: dict[str, Any] = {}
        for name in self.spec.args[1:] + self.spec.kwonlyargs:
            if name in given:
                value = evaluate(given[name])
                is_list = self.spec.annotations[name] == "list[Value]"
                arguments[name] = many(value) if is_list else value
        channels_last = self.channels_first and keywords.get("data_format", "").endswith("C")
        if not channels_last or arguments["x"].rank < 3:
            return self.function(b, **arguments)
        arguments["x"] = compose.move_axis(b, arguments["x"], -1, 1)
        return compose.move_axis(b, self.function(b, **arguments), 1, -1)


def many(given: Any) -> list[Any]:
    """An argument as a list. The legacy format stores a list of one as its element alone."""
    return list(given) if isinstance(given, list | tuple) else [given]


class PaddleImporter(Importer):
    """An importer that also reads Paddle's `Given` arguments, and calls ONNX's converters."""

    def __init__(self, outer: Importer | None = None) -> None:
        super().__init__(outer)
        self.lods: dict[Value, Value | str | None] = {}
        """Each tensor's LoD: its offsets, or the name of the input that it shares them with."""
        self.sequences: dict[tuple[Value, Size], Any] = {}
        """What `lod.Sequences` has worked out, by offsets and number of rows."""

    def onnx_op(self, op_type: str, *inputs: Any, **attrs: Any) -> Value:
        """Add an ONNX op, and return its first output."""
        return self.onnx_ops(op_type, *inputs, **attrs)[0]

    def onnx_ops(self, op_type: str, *inputs: Any, **attrs: Any) -> tuple[Value, ...]:
        """Add an ONNX op. A list among `inputs` stands for a tensor that holds those sizes."""
        tensors = [self.sizes(x) if isinstance(x, list | tuple) else x for x in inputs]
        outer = self.op_type
        self.op_type, self.version = op_type, _OPSET
        made = importer.CONVERTERS["", op_type](self, *tensors, **attrs)
        self.op_type = outer
        return tuple(many(made))

    def numbers_of(self, given: Given) -> list[Any]:
        """The elements of an argument that must be constant."""
        items = (item if isinstance(item, Value) else [item] for item in many(given))
        return [number for item in items for number in self.numbers(item)]

    def axes_of(self, given: Given, rank: int) -> list[int]:
        """Axes counted from the front. Paddle lets a scalar have the axes 0 and -1."""
        return [self.axis(int(axis), max(rank, 1)) for axis in self.numbers_of(given)]

    def axis_of(self, given: Given, rank: int) -> int:
        (axis,) = self.axes_of(given, rank)
        return axis

    def integers_of(self, given: Given, least: int | None = None) -> list[Size]:
        """An argument's elements, as symbols where they follow from shapes or arrive as data."""
        sizes: list[Size] = []
        for item in many(given):
            if not isinstance(item, Value):
                sizes.append(int(item))
                continue
            item = item if item.dtype.kind in "iu" else compose.cast(self, item, np.int64)
            sizes += self.integers(item) if least is None else self.lengths(item, least)
        return sizes

    def scalar(self, given: Given | Dim, dtype: DTypeLike) -> Value:
        """One number as a tensor of rank 0. A constant beyond an integer dtype saturates."""
        (item,) = many(given)
        if isinstance(item, Dim):
            return self.sizes(item, dtype)
        if isinstance(item, Value) and item.scalar is None:
            return compose.cast(self, compose.reshape(self, item, ()), dtype)
        number = item.scalar if isinstance(item, Value) else item
        if (kind := np.dtype(dtype)).kind in "iu":
            low, high = extreme(kind, highest=False), extreme(kind, highest=True)
            number = 0 if number != number else max(low, min(number, high))
        with np.errstate(over="ignore"):
            return self.constant(number, dtype)
