"""A region's table of launches: with symbolic sizes, and filled in for the sizes of a call."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fusewright.backends.cpu.calling import CALL_SYMBOLS, THREADS, wrapped
from fusewright.ir import dims
from fusewright.ir.dims import Atom, Shape, Size
from fusewright.ir.evaluation import evaluator
from fusewright.ir.guards import Guard, GuardError, GuardSet
from fusewright.ir.limits import physical_memory
from fusewright.ir.op import Array, DType
from fusewright.runtime.memory import out_of_memory

PAGE = 4096


@dataclass(frozen=True)
class Place:
    """Where a tensor starts: `offset` bytes into a base or, in the arena, into a slot."""

    base: int
    offset: Size
    slot: int | None = None

    def __add__(self, offset: Size) -> Place:
        return Place(self.base, self.offset + offset, self.slot)


@dataclass(frozen=True)
class Launch:
    """One call of a kernel, or of a routine that steers."""

    function: str
    tasks: Size
    scratch_bytes: Size
    arguments: tuple[Size | Place, ...]
    goal: int | None = None
    """The launch that it may jump to. The way there becomes its last argument."""
    step: int = 0
    """Which of the region's nodes it belongs to."""
    first_lookup: int = 0
    """How many of that node's lookups belong to earlier launches."""


@dataclass(frozen=True)
class Guarded:
    """The body of a branch or a loop, whose guards and memory matter only if it is entered."""

    guards: tuple[Guard, ...]
    launches: tuple[int, int]
    slots: tuple[int, int]
    """The first and the end of each. Their sizes mean nothing where a guard fails."""
    results: Shape
    """The axes of its node's results, on which the launches outside it rely."""


@dataclass(frozen=True)
class Layout:
    """All there is to know about a region, besides its code and weights. It holds no address."""

    launches: tuple[Launch, ...]
    slots: tuple[Size, ...]
    bases: int
    outputs: tuple[tuple[DType, Shape], ...]
    work: Size = 0
    """Roughly how long a run takes, in the time of one operation of a matrix product. A loop counts
    for one round."""
    guarded: tuple[Guarded, ...] = ()
    growing: int = 0
    """So many of the last outputs have a row for each round of a final loop. Their shapes here are
    those of a row."""
    caches: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True)
class Plan:
    """A layout worked out for one set of sizes."""

    table: Array
    address: int
    arena_bytes: int
    scratch_bytes: int
    outputs: list[tuple[tuple[int, ...], DType, int]]
    work: int
    refusals: Mapping[int, Callable[[], Exception]]
    """For each launch that stops the walk: what makes the error to raise."""


class Planner:
    """Fills in the table for given sizes, with one generated function and a little NumPy."""

    def __init__(self, layout: Layout, addresses: Mapping[str, int], threads: int) -> None:
        self.layout, self.threads, self._stop = layout, threads, addresses["stop"]
        self.starts: list[int] = [0]
        """The first cell of each launch, and the end of the last."""
        cells: list[Size] = []
        in_slot: dict[int, int] = {}
        for launch in layout.launches:
            cells += [addresses[launch.function], launch.tasks, 0]
            for argument in launch.arguments:
                cells += (
                    [argument.base, argument.offset] if isinstance(argument, Place) else [argument]
                )
                if isinstance(argument, Place) and argument.slot is not None:
                    in_slot[len(cells) - 1] = argument.slot
            cells += [] if launch.goal is None else [0]
            cells[self.starts[-1] + 2] = len(cells) - self.starts[-1]
            self.starts.append(len(cells))
        for launch, end in zip(layout.launches, self.starts[1:], strict=True):
            if launch.goal is not None:
                cells[end - 1] = self.starts[launch.goal] - end
        self.in_slot = tuple(np.array(list(part), np.intp) for part in (in_slot, in_slot.values()))

        numbers: dict[Size, int] = {}

        def refer(sizes: Sequence[Size]) -> list[int]:
            return [numbers.setdefault(size, len(numbers)) for size in sizes]

        self.cells, self.slots = np.array(refer(cells), np.intp), refer(layout.slots)
        self.scratch = refer([launch.scratch_bytes for launch in layout.launches])
        types: dict[tuple[DType, Shape], int] = {}
        self.outputs = [types.setdefault(output, len(types)) for output in layout.outputs]
        self.types = [(dtype, refer(shape)) for dtype, shape in types]
        (self.work,) = refer([layout.work])
        self.guarded = [
            (body, checks := GuardSet(body.guards), refer([atom.dim for atom in checks.symbols]))
            for body in layout.guarded
        ]
        self.results = [refer(body.results) for body in layout.guarded]
        own = [*THREADS.symbols, *CALL_SYMBOLS]
        self.symbols: list[Atom] = sorted(dims.symbols_of(numbers).difference(own))
        self.evaluate = evaluator([*self.symbols, *own], list(numbers))
        lengths = [layout.outputs[output][1][-2] for _, output in layout.caches[:1]]
        self.cache_length = evaluator(self.symbols, lengths)

    def plan(self, sizes: tuple[int, ...], caching: tuple[int, int, int] = (0, 0, 0)) -> Plan:
        """`caching` has the values of `CALL_SYMBOLS`."""
        values = self.evaluate((*sizes, self.threads, *caching))
        slots, scratch = ([values[n] for n in part] for part in (self.slots, self.scratch))
        refusals: dict[int, Callable[[], Exception]] = {}
        for (body, checks, symbols), results in zip(self.guarded, self.results, strict=True):
            if failure := next(checks.failures([values[n] for n in symbols]), None):
                for (low, high), n in zip(map(dims.bounds, body.results), results, strict=True):
                    if not low <= values[n] <= high:
                        raise failure
                sides = failure.left, failure.right
                refusals[body.launches[0]] = partial(GuardError, failure.guard, *sides)
            elif (needed := sum(slots[slice(*body.slots)])) > physical_memory():
                refusals[body.launches[0]] = partial(out_of_memory, needed)
            else:
                continue
            for lengths, (first, end) in ((slots, body.slots), (scratch, body.launches)):
                lengths[first:end] = [0] * (end - first)
        offsets = [0, *itertools.accumulate(slots)]
        if offsets[-1] >= 2**63:
            raise out_of_memory(offsets[-1])
        try:
            table = np.array(values, np.int64)[self.cells]
        except OverflowError:
            table = np.array(list(map(wrapped, values)), np.int64)[self.cells]
        table[self.in_slot[0]] += np.array(offsets, np.int64)[self.in_slot[1]]
        for launch in refusals:
            table[self.starts[launch] :][:2] = self._stop, 1
        types = []
        for dtype, numbers in self.types:
            shape = tuple([values[number] for number in numbers])
            types.append((shape, dtype, dtype.itemsize * math.prod(shape)))
        outputs = [types[number] for number in self.outputs]
        arena, most = (dims.round_up(n, PAGE) for n in (offsets[-1], max(scratch, default=0)))
        return Plan(table, table.ctypes.data, arena, most, outputs, values[self.work], refusals)
