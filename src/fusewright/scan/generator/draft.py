"""An ONNX model that is being made up, and is run as it grows.

Every tensor carries its elements for each of the program's runs. So whatever adds the next node
knows its operand's shapes and range, and keeps it valid without a solver. An axis is dynamic if its
length differs between runs.
"""

from __future__ import annotations

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from string import Template
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper, parser

from fusewright.data.samples import zero_region
from fusewright.engine.models import load
from fusewright.formats.onnx.structure import reads
from fusewright.ir.op import Array, DType
from fusewright.ops.evaluator import evaluate
from fusewright.scan.program import Program, uniform

Length: TypeAlias = "int | tuple[int, ...]"
"""The length of an axis: one for all runs, or one for each."""
Operand: TypeAlias = "Traced | Array | np.generic | float | list[int] | None"

LENGTHS = (1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 24, 31, 33)
LONG_LENGTHS = (48, 63, 64, 65, 100, 130, 301, 1030, 2100, 4200, 8300)
"""Lengths just past each size at which a kernel cuts its work into blocks."""
USUAL_ELEMENTS, MOST_ELEMENTS = 3000, 50_000
ZEROED = 0.12
"""The share of inputs that have a region of zeros."""

_EXACT = """
    Abs Concat Expand Flatten Gather Identity Max MaxPool Min Neg Pad Relu Reshape Slice Split
    Squeeze Tile Transpose Unsqueeze
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Free:
    """What an operand's axis must be like, where its length is free."""

    least: int = 0
    most: int = MOST_ELEMENTS
    static: bool = False

    def admits(self, length: Length) -> bool:
        within = self.least <= least(length) and most(length) <= self.most
        return within and (isinstance(length, int) or not self.static)


ANY, FILLED, FIXED = Free(), Free(1), Free(1, static=True)
Wanted: TypeAlias = "Length | Free"


def least(length: Length) -> int:
    return length if isinstance(length, int) else min(length)


def most(length: Length) -> int:
    return length if isinstance(length, int) else max(length)


def _length(lengths: Iterable[int]) -> Length:
    each = tuple(lengths)
    return each[0] if len(set(each)) == 1 else each


def _in_run(shape: Sequence[Length], run: int) -> list[int]:
    return [length if isinstance(length, int) else length[run] for length in shape]


def _read_by(nodes: Iterable[onnx.NodeProto]) -> dict[str, None]:
    return dict.fromkeys(name for node in nodes for name in reads(node))


@dataclass(eq=False)
class Traced:
    """A tensor of the draft, with its elements in each run."""

    name: str
    arrays: Sequence[Array]
    exact: bool = True
    """Whether every correct engine gets these very elements."""

    @cached_property
    def shape(self) -> tuple[Length, ...]:
        return tuple(map(_length, zip(*(array.shape for array in self.arrays), strict=True)))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> DType:
        return self.arrays[0].dtype

    @property
    def size(self) -> int:
        return max(array.size for array in self.arrays)

    @cached_property
    def elements(self) -> Array:
        """The elements of all runs, as one vector."""
        return np.concatenate([array.ravel() for array in self.arrays]).astype(np.float64)

    @cached_property
    def peak(self) -> float:
        return float(abs(self.elements).max(initial=0))

    def fixed(self, axis: int) -> int:
        length = self.shape[axis]
        assert isinstance(length, int)
        return length

    def info(self, *, lengths: bool = True) -> onnx.ValueInfoProto:
        shape = [n if isinstance(n, int) else "n" + "_".join(map(str, n)) for n in self.shape]
        kind = helper.np_dtype_to_tensor_dtype(self.dtype)
        return helper.make_tensor_value_info(
            self.name, kind, shape if lengths else [None] * self.rank
        )


class UnreadableError(Exception):
    """The reader or a reference failed on the last node. `program` ends with that node."""

    def __init__(self, program: Program) -> None:
        self.program = program


class Draft:
    """A growing model, to which `d.Add(x, 1)` adds a node.

    A number is a constant of the data's dtype, and a list is one of int64.
    """

    def __init__(self, rng: random.Random, *, opset: int, dtype: DTypeLike, runs: int) -> None:
        self.rng, self.opset, self.dtype, self.runs = rng, opset, np.dtype(dtype), runs
        self.numbers = np.random.default_rng(rng.getrandbits(32))
        (self._holes,) = self.numbers.spawn(1)
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[Traced] = []
        self.results: list[Traced] = []
        self._weights: dict[str, onnx.TensorProto] = {}
        self._dynamic: list[tuple[int, ...]] = []
        self._counts = {letter: itertools.count() for letter in "xtn"}

    def _name(self, letter: str) -> str:
        return f"{letter}{next(self._counts[letter])}"

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def pick(self, *options: Any) -> Any:
        return self.rng.choice(options)

    def between(self, low: int, high: int) -> int:
        return self.rng.randint(low, high)

    def shuffled(self, items: Iterable[Any]) -> list[Any]:
        listed = list(items)
        return self.rng.sample(listed, len(listed))

    def rank(self, low: int = 0, high: int = 5) -> int:
        return self.rng.choice([n for n in (0, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5) if low <= n <= high])

    def shape(self, *wanted: Wanted) -> tuple[Length, ...]:
        """Lengths for the free axes: mostly small and odd, and now and then one that is long."""
        free = self.shuffled(i for i, axis in enumerate(wanted) if isinstance(axis, Free))
        long = self.chance(0.08)
        shape = [max(axis.least, 1) if isinstance(axis, Free) else axis for axis in wanted]
        for i in free:
            axis, others = wanted[i], math.prod(max(most(n), 1) for n in shape[:i] + shape[i + 1 :])
            assert isinstance(axis, Free)
            room = (MOST_ELEMENTS if long else USUAL_ELEMENTS) // others
            limit = max(min(room, axis.most), axis.least, 1)
            lengths = LONG_LENGTHS if long and i == free[0] else LENGTHS
            shape[i] = self._draw_length(Free(axis.least, limit, axis.static), lengths)
        return tuple(shape)

    def _draw_length(self, axis: Free, lengths: Sequence[int]) -> Length:
        def one(among: Sequence[int]) -> int:
            shifted = (max(axis.least - 1, 0) + n for n in among)
            return self.rng.choice([n for n in shifted if n <= axis.most] or [axis.most])

        if self.runs == 1 or axis.static or self.chance(0.5):
            return 0 if axis.least == 0 and self.chance(0.02) else one(lengths)
        if (known := list(filter(axis.admits, self._dynamic))) and self.chance(0.5):
            return self.rng.choice(known)
        edges = [max(axis.least, 1), *[axis.least] * self.chance(0.6)]
        each = [*edges, *(one(LENGTHS) for _ in range(self.runs))][: self.runs - 1]
        self._dynamic.append((one(lengths), *self.shuffled(each)))
        return _length(self._dynamic[-1])

    def given(self, arrays: Sequence[Array]) -> Traced:
        """An input that holds these arrays."""
        self.inputs.append(Traced(self._name("x"), arrays))
        return self.inputs[-1]

    def input(
        self, *wanted: Wanted, low: float = -2, high: float = 2, dtype: DTypeLike | None = None
    ) -> Traced:
        shape, kind = self.shape(*wanted), self.dtype if dtype is None else dtype
        shapes = (_in_run(shape, run) for run in range(self.runs))
        arrays = [uniform(self.numbers, each, low, high, kind) for each in shapes]
        for array in arrays if low <= 0 <= high and self._holes.random() < ZEROED else ():
            array[zero_region(array.shape)] = 0
        return self.given(arrays)

    def weights(
        self, *shape: Length, low: float = -1, high: float = 1, dtype: DTypeLike | None = None
    ) -> Array:
        """Data for a constant. It has length 1 along a dynamic axis, and so broadcasts."""
        sizes = [length if isinstance(length, int) else 1 for length in shape]
        return uniform(self.numbers, sizes, low, high, self.dtype if dtype is None else dtype)

    def usable(self) -> list[Traced]:
        """The tensors that any float op may read."""
        return [
            x
            for x in (*self.inputs, *self.results)
            if x.dtype == self.dtype
            and x.size <= MOST_ELEMENTS
            and x.rank <= 5
            and (0.05 < x.peak < 30 or not x.size)
        ]

    def op(self, op_type: str, /, *inputs: Operand, **attrs: Any) -> Traced:
        return self.ops(op_type, 1, *inputs, **attrs)[0]

    def __getattr__(self, op_type: str) -> Any:
        if not op_type[0].isupper():
            raise AttributeError(op_type)
        return lambda *inputs, **attrs: self.op(op_type, *inputs, **attrs)

    def ops(self, op_type: str, count: int, /, *inputs: Operand, **attrs: Any) -> list[Traced]:
        """Add a node with `count` outputs. An attribute of None is left out."""
        tensors = list(dict.fromkeys(x for x in inputs if isinstance(x, Traced)))
        dtype = tensors[-1].dtype if tensors else self.dtype
        names = [x.name if isinstance(x, Traced) else self._constant(x, dtype) for x in inputs]
        outputs = [self._name("t") for _ in range(count)]
        node = helper.make_node(op_type, names, outputs, **attrs)
        return self._add([node], outputs, op_type in _EXACT and all(x.exact for x in tensors))

    def written(self, text: str, **operands: Operand) -> Traced:
        """Add nodes in ONNX's text form, for values that are no tensors.

        `$x` is an operand or a name of their own, and `$y` the result.
        """
        names: dict[str, str] = defaultdict(lambda: self._name("t"))
        for key, x in operands.items():
            names[key] = x.name if isinstance(x, Traced) else self._constant(x, self.dtype)
        graph = parser.parse_graph(f"g () => () {{ {Template(text).substitute(names)} }}")
        return self._add(graph.node, [names["y"]], exact=False)[0]

    @contextmanager
    def body(self, *starts: Sequence[Array]) -> Iterator[tuple[onnx.GraphProto, list[Traced]]]:
        """The nodes that are added meanwhile go into a nested graph, which `gives` its outputs.

        It has an input for each of `starts`, which hold the elements of its first round.
        """
        nodes, results, own = len(self.nodes), len(self.results), list(map(self.given, starts))
        for x in own:
            x.exact = False
        graph = helper.make_graph([], "body", [x.info(lengths=False) for x in own], [])
        yield graph, own
        graph.node.extend(self.nodes[nodes:])
        del self.nodes[nodes:], self.results[results:]
        self.inputs = [x for x in self.inputs if x not in own]

    def gives(self, body: onnx.GraphProto, *results: Traced) -> None:
        body.output.extend(self.op("Identity", x).info(lengths=False) for x in results)

    def _add(
        self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], exact: bool
    ) -> list[Traced]:
        for node in nodes:
            node.name = f"{node.op_type}_{next(self._counts['n'])}"
        self.nodes += nodes
        read = _read_by(nodes)
        tensors = [x for x in (*self.inputs, *self.results) if x.name in read]
        untyped = [onnx.ValueInfoProto(name=name) for name in outputs]
        try:
            graph = load(self._model(nodes, tensors, untyped))
            runs = [evaluate(graph, [x.arrays[run] for x in tensors]) for run in range(self.runs)]
        except Exception as error:  # The node is valid, so this is a finding like any other.
            raise UnreadableError(self._program(untyped)) from error
        results = zip(outputs, zip(*runs, strict=True), strict=True)
        self.results += [Traced(name, arrays, exact) for name, arrays in results]
        return self.results[-len(outputs) :]

    def _constant(self, data: Operand, dtype: DType) -> str:
        if data is None:
            return ""
        typed = isinstance(data, np.ndarray | np.generic)
        array = np.asarray(data, None if typed else np.int64 if isinstance(data, list) else dtype)
        name = f"c{len(self._weights)}"
        self._weights[name] = numpy_helper.from_array(array, name)
        return name

    def _model(
        self,
        nodes: Sequence[onnx.NodeProto],
        inputs: Iterable[Traced],
        outputs: Sequence[onnx.ValueInfoProto],
    ) -> onnx.ModelProto:
        weights = [self._weights[name] for name in _read_by(nodes) if name in self._weights]
        graph = helper.make_graph(nodes, "generated", [x.info() for x in inputs], outputs, weights)
        opsets = [helper.make_opsetid("", self.opset)]
        opsets += [helper.make_opsetid(name, 1) for name in {node.domain for node in nodes} - {""}]
        return helper.make_model(graph, ir_version=10 + (self.opset > 22), opset_imports=opsets)

    def _program(self, outputs: Sequence[onnx.ValueInfoProto]) -> Program:
        read = _read_by(self.nodes)
        inputs = [x for x in self.inputs if x.name in read]
        feeds = [{x.name: x.arrays[run] for x in inputs} for run in range(self.runs)]
        return Program(self._model(self.nodes, inputs, outputs), feeds, {"dtype": self.dtype})

    def finish(self) -> Program:
        """The program. Its outputs are the unread results and, now and then, an inner one."""
        read = _read_by(self.nodes)
        inner = self.rng.choices(self.results, k=self.pick(0, 0, 0, 0, 0, 1, 1, 2))
        outputs = [x for x in self.results if x.name not in read or x in inner]
        # Two results that agree in these runs need not agree in all.
        return self._program([x.info(lengths=self.runs == 1) for x in outputs])
