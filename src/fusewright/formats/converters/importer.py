"""The registry of converters, and the builder that they work with.

A converter is `convert(b, *inputs, **attributes)`. An omitted input arrives as None, and its own
keyword defaults are ONNX's. It returns the node's outputs, built from core ops.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import onnx

from fusewright.ir import dims
from fusewright.ir.builder import KNOWN_LIMIT, Builder, Operand
from fusewright.ir.dims import Dim, Shape, Size
from fusewright.ir.graph import Value
from fusewright.ir.guards import Checks
from fusewright.ir.limits import (
    MAX_CONVERSIONS,
    MAX_ELEMENTS,
    MAX_EXPANSION,
    MAX_NESTING,
    LimitError,
)
from fusewright.ir.op import Array, Op
from fusewright.ops import compose

MICROSOFT = "com.microsoft"
ML = "ai.onnx.ml"
OBJECT = np.dtype(object)

Ints = tuple[int, ...]
Function = TypeVar("Function", bound=Callable[..., Any])

CONVERTERS: dict[tuple[str, str], Callable[..., Any]] = {}
ACCEPTS_UNRANKED: set[Callable[..., Any]] = set()


def converts(
    *op_types: str, domain: str = "", unranked: bool = False
) -> Callable[[Function], Function]:
    """Register a converter. Unless `unranked`, it only ever sees tensors of known rank."""

    def register(convert: Function) -> Function:
        CONVERTERS.update({(domain, op_type): convert for op_type in op_types})
        if unranked:
            ACCEPTS_UNRANKED.add(convert)
        return convert

    return register


class NeedsData(Exception):
    """The node can be converted only once the elements of `value`, or all shapes, are known."""

    def __init__(self, value: Value | None = None) -> None:
        self.value = value
        self.input: int | None = None
        """Which of the node's inputs `value` comes from, once that has been worked out."""


class NoCoreForm(Exception):
    """This use of the op has no form in core ops. The message says which use that is."""


class Subgraph(Protocol):
    """A graph attribute, which can be converted any number of times."""

    captures: list[Value]
    """The values of enclosing graphs that it reads."""

    def __call__(
        self, b: Importer, inputs: Sequence[Value], captures: Sequence[Value]
    ) -> list[Value]: ...


class Importer(Builder):
    """A builder that knows which ONNX node it is converting."""

    def __init__(self, outer: Importer | None = None) -> None:
        super().__init__()
        self.names = outer.names if outer else ()
        self.op_type: str = outer.op_type if outer else ""
        self.version: int = outer.version if outer else 0
        self.containers: dict[Value, onnx.TypeProto] = outer.containers if outer else {}
        """The ONNX type of each value that is a sequence, a map or an optional."""
        self.wanted: list[bool] = []
        """For each output of the node, whether the model names it."""
        self.in_blocks: dict[Value, Any] = {}
        """The blockwise weights behind a float matrix, which a product reads instead."""
        self._bound: dict[Value, Array] = {}
        self._spelling, self._spelling_from = self.names, 0
        """The names of the node that is being converted, and where its own nodes start."""
        self._depth: int = outer._depth + 1 if outer else 0
        self._conversions: Iterator[int] = (
            outer._conversions if outer and outer._depth else itertools.count()
        )
        if self._depth > MAX_NESTING or next(self._conversions) > MAX_CONVERSIONS:
            raise LimitError(f"{self.check.where}: its bodies are nested too deeply")

    def ops(self, op: Op | str, /, *inputs: Operand, **attrs: Any) -> tuple[Value, ...]:
        """Add a node, with a guard on the size of a result that can be larger than the inputs."""
        self._count_node()
        results = super().ops(op, *inputs, **attrs)
        shapes = [x.shape for x in inputs if isinstance(x, Value)]
        for shape in (value.shape for value in results if value.shape not in shapes):
            size = _elements(shape)
            if isinstance(size, Dim) and size not in map(_elements, shapes):
                checks = self.check
                checks.at_most(size, MAX_ELEMENTS, "the number of elements in its result")
                self.keep(checks)
        return results

    def _count_node(self) -> None:
        if self._spelling is not self.names:
            self._spelling, self._spelling_from = self.names, len(self.nodes)
        if len(self.nodes) - self._spelling_from > MAX_EXPANSION:
            raise LimitError(f"{self.check.where} expands to over {MAX_EXPANSION:,} nodes")

    @property
    def check(self) -> Checks:
        """New checks whose errors name this node. Pass them to `keep` to retain their guards."""
        return self.checks(self.op_type)

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            self.check.require(False, problem)

    def equal(self, got: Size, expected: Size, what: str) -> None:
        checks = self.check
        checks.equal(got, expected, what)
        self.keep(checks)

    def wants(self, output: int) -> bool:
        return any(self.wanted[output : output + 1])

    def axis(self, axis: int, rank: int) -> int:
        axis = operator.index(axis)
        return axis % rank if -rank <= axis < rank else self.check.axis(axis, rank)

    def axes(self, axes: Value | Iterable[int], rank: int) -> list[int]:
        """Distinct axes counted from the front, from an input or an attribute."""
        found = [self.axis(axis, rank) for axis in self.numbers(axes)]
        self.require(len(set(found)) == len(found), "it names an axis twice")
        return found

    def numbers(self, source: Value | Iterable[Any]) -> list[Any]:
        """The elements of an input or an attribute that the conversion itself depends on."""
        if not isinstance(source, Value):
            return list(source)
        if source.size == 0:
            return []
        if source.known is None or source.known.dtype == object:
            raise NeedsData(source)
        return list(source.known.ravel().tolist())

    def number(self, source: Value) -> Any:
        self.require(source.size == 1, f"{source!r} must hold one number")
        return self.numbers(source)[0]

    def integers(self, source: Value | Iterable[Size]) -> list[Size]:
        """The elements of an input or an attribute, as symbols where they arrive as data."""
        if not isinstance(source, Value):
            return list(source)
        known, node = source.known, source.node
        if known is None:
            short = dims.bounds(source.size)[0] <= KNOWN_LIMIT
            self.require(short, f"{source!r} is too long for a list of sizes")
        if known is None and node and node.op.name == "Concat" and source.rank == 1:
            return [size for part in node.inputs for size in self.integers(part)]
        if known is None:
            if not dims.is_static(source.shape):
                raise NeedsData
            known = self._bound.get(source)
        if known is None:
            known = self.Bind(source).known
            assert known is not None
            self._bound[source] = known
        self.require(source.dtype.kind in "iub" or not known.size, f"{source!r} must be integers")
        return list(known.ravel().tolist())

    def lengths(self, source: Value | Iterable[Size], least: int = 0) -> list[Size]:
        """`integers` that must be at least `least`, and fit the length of an axis."""
        checks = self.check
        sizes = self.integers(source)
        for number, size in enumerate(sizes):
            checks.size(size - least, "a size")
            if is_data(size):
                checks.at_most(size, dims.MAX_SIZE, "a size")
                sizes[number] = dims.clamp(size, least, dims.MAX_SIZE)
        self.keep(checks)
        return sizes

    def length(self, source: Value) -> Size:
        self.require(source.size == 1, f"{source!r} must hold one number")
        return self.lengths(source)[0]

    def flat(self, x: Value) -> Value:
        return compose.reshape(self, x, [x.size])

    def matrix(self, x: Value, axis: int) -> Value:
        """`x` with the axes before `axis` merged into rows, and the others into columns."""
        return compose.reshape(self, x, (dims.prod(x.shape[:axis]), dims.prod(x.shape[axis:])))


_elements: Callable[[Shape], Size] = functools.lru_cache(1024)(dims.prod)


def is_data(size: Size) -> bool:
    """Whether `size` comes from the elements of a tensor, and not from shapes alone."""
    return any(symbol.bounds[0] < 0 for symbol in dims.symbols_of([size]))
