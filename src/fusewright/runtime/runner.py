"""Running a compiled graph: native regions, and NumPy for any node between them."""

from __future__ import annotations

import copy
import functools
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from fusewright.errors import IndexRangeError, ModelError
from fusewright.ir import dims
from fusewright.ir.builder import bind
from fusewright.ir.dims import Atom
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.guards import Guard, GuardSet
from fusewright.ir.text import show_shape
from fusewright.ops.evaluator import Sizes, input_sizes, locate, run_node
from fusewright.runtime.schedule import (
    HOST,
    SHAPES_KEPT,
    BadIndexError,
    KernelInfo,
    LoadedRegion,
    Region,
    Residence,
    Schedule,
)

Body: TypeAlias = Callable[[Sequence[Any], Mapping[Atom, int]], list[Any]]
"""A nested graph, ready to run on its inputs and the sizes of the graph around it."""


@dataclass(frozen=True)
class Timing:
    """One kernel, or one node that ran in NumPy, in one run."""

    node: Node
    native: bool
    seconds: float
    flops: int


class _Guards:
    """Checks guards once for each combination of their symbols' values."""

    def __init__(self, guards: Sequence[Guard]) -> None:
        together = GuardSet(guards)
        self._symbols = together.symbols
        self._check = functools.lru_cache(SHAPES_KEPT)(together.check)

    def __call__(self, sizes: Sizes) -> None:
        self._check(tuple([sizes[atom] for atom in self._symbols]))


@dataclass(frozen=True)
class _Stage:
    """A region, or else one `node`. A region's `node` is a last one that defines symbols."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    region: LoadedRegion | None = None
    kernels: tuple[KernelInfo, ...] = ()
    node: Node | None = None
    guards: _Guards | None = None


class Runner:
    """Runs a schedule. `load` is given the `code` of each region.

    `prepare_body` is for nested graphs that the schedule lacks, such as the graph that a node
    makes once its axes or its rank arrive as data.
    """

    def __init__(
        self,
        schedule: Schedule,
        load: Callable[[Any], LoadedRegion],
        prepare_body: Callable[[Graph], Body],
        residence: Residence = HOST,
    ) -> None:
        self.schedule, self._prepare_body, self.residence = schedule, prepare_body, residence
        self.graph = graph = schedule.graph
        self._bodies: weakref.WeakKeyDictionary[Graph, Body] = weakref.WeakKeyDictionary()
        self._stages: list[_Stage] = []
        defined_at = {atom: i for i, node in enumerate(graph.nodes) for atom in node.defines}
        due: dict[Node | None, list[Guard]] = {}
        for guard in graph.guards:
            latest = max((defined_at.get(atom, -1) for atom in guard.symbols), default=-1)
            due.setdefault(graph.nodes[latest] if latest >= 0 else None, []).append(guard)
        self._guards = _Guards(due[None]) if None in due else None

        for part in schedule.stages:
            if isinstance(part, Region):
                region = load(part.code)
                region.warm_up(tuple(schedule.typical.get(atom, 0) for atom in region.symbols))
                last = next((k.node for k in part.kernels[-1:] if k.node.defines), None)
                guards = _Guards(due[last]) if last and last in due else None
                stage = _Stage(part.inputs, part.outputs, region, part.kernels, last, guards)
                self._stages.append(stage)
                continue
            guards = _Guards(due[part]) if part in due else None
            self._stages.append(_Stage(part.inputs, part.outputs, node=part, guards=guards))
            for body in part.bodies if part.op.reference else ():
                inner = schedule.bodies.get(body)
                self._bodies[body] = (
                    Runner(inner, load, prepare_body, residence) if inner else prepare_body(body)
                )

        results = list(graph.outputs.values())
        last_read = {value: i for i, stage in enumerate(self._stages) for value in stage.inputs}
        self._spent: list[list[Value]] = [[] for _ in self._stages]
        for value in last_read.keys() - set(results):
            self._spent[last_read[value]] += [value] if value.data is None else []
        fresh = {value for stage in self._stages if stage.region for value in stage.outputs}
        self._results = [(v, v in fresh and v not in results[:i]) for i, v in enumerate(results)]
        axes = ((i, axis, n) for i, x in enumerate(graph.inputs) for axis, n in enumerate(x.shape))
        self._axes = {atom: (i, axis) for i, axis, n in axes if (atom := dims.symbol_in(n))}
        names = {value: name for name, value in graph.outputs.items()}
        self.lendable = {
            past.name: names[present]
            for part in schedule.stages
            if isinstance(part, Region)
            for past, present in ((part.inputs[i], part.outputs[o]) for i, o in part.caches)
            if past in graph.inputs and len(graph.users[past]) == 1
            if results.count(present) == 1 and present not in last_read
        }
        """The inputs that may be `Lent`, each with the output that may then be too."""

    def __call__(
        self,
        inputs: Sequence[Any],
        outer: Mapping[Atom, int] | None = None,
        timings: list[Timing] | None = None,
    ) -> list[Any]:
        sizes = {atom: inputs[i].shape[axis] for atom, (i, axis) in self._axes.items()}
        sizes = {**outer, **sizes} if outer else sizes
        if self._guards:
            self._guards(sizes)
        values = dict(zip(self.graph.inputs, inputs, strict=True))
        for stage, spent in zip(self._stages, self._spent, strict=True):
            arrays = [values.get(value, value.data) for value in stage.inputs]
            run = self._run_region if stage.region else self._run_node
            values.update(zip(stage.outputs, run(stage, arrays, sizes, timings), strict=True))
            for value in spent:
                del values[value]
        outputs = [
            values[value] if fresh else _copied(values.get(value, value.data))
            for value, fresh in self._results
        ]
        if self.residence is not HOST and any(map(self.residence.holds, inputs)):
            return list(map(self.residence.take_in, outputs))
        return outputs

    def _run_region(
        self, stage: _Stage, arrays: list[Any], sizes: Sizes, timings: list[Timing] | None
    ) -> list[Any]:
        region = stage.region
        assert region
        dense = _dense(arrays)
        seconds: list[float] | None = None if timings is None else []
        try:
            results = region(dense, tuple([sizes[atom] for atom in region.symbols]), seconds)
        except BadIndexError as bad:
            gather = stage.kernels[bad.kernel].lookups[bad.lookup]
            error = IndexRangeError(bad.index, bad.size)
            raise locate(error, self.graph, gather, gather.inputs[1:2]) from None
        if stage.node:
            bind(stage.node, results[-len(stage.node.outputs) :], sizes)
        if stage.guards:
            stage.guards(sizes)
        if timings is not None and seconds is not None:
            for info, elapsed in zip(stage.kernels, seconds, strict=True):
                timings.append(Timing(info.node, True, elapsed, dims.evaluate(info.flops, sizes)))
        return results

    def _run_node(
        self, stage: _Stage, arrays: list[Any], sizes: Sizes, timings: list[Timing] | None
    ) -> list[Any]:
        assert stage.node
        began = time.perf_counter()
        arrays = [np.asarray(x) if self.residence.holds(x) else x for x in arrays]
        results = run_node(self.graph, stage.node, arrays, sizes, self._run_body)
        if stage.guards:
            stage.guards(sizes)
        _check_types(stage.node, stage.outputs, results, sizes)
        if timings is not None:
            timings.append(Timing(stage.node, False, time.perf_counter() - began, 0))
        return results

    def _run_body(self, body: Graph, inputs: Sequence[Any], outer: Mapping[Atom, int]) -> list[Any]:
        prepared = self._bodies.get(body)
        if prepared is None:
            prepared = self._bodies[body] = self._prepare_body(body)
        _check_types(None, body.inputs, inputs, input_sizes(body, inputs, outer))
        return prepared(inputs, outer)


def _check_types(
    maker: Node | None, values: Sequence[Value], arrays: Sequence[Any], sizes: Sizes
) -> None:
    """Kernels trust their types, so what comes from NumPy or another engine is checked."""
    for value, array in zip(values, arrays, strict=True):
        if value.ranked and value.dtype != object:
            shape = tuple([n if type(n) is int else dims.evaluate(n, sizes) for n in value.shape])
            if array.shape != shape or array.dtype != value.dtype:
                what = f"{maker.label} gave" if maker else "A nested graph was given"
                raise ModelError(
                    f"{what} {array.dtype}{show_shape(array.shape)}, where the model's types "
                    f"call for {value.dtype}{show_shape(shape)}."
                )


def _dense(arrays: Sequence[Any]) -> list[Any]:
    """An array on a device always is."""
    return [
        x.copy()
        if isinstance(x, np.ndarray) and not (x.flags.c_contiguous and x.flags.aligned)
        else x
        for x in arrays
    ]


def _copied(result: Any) -> Any:
    """The maps of a sequence hold only numbers, and are made for the call."""
    if isinstance(result, list):
        return [item.copy() if isinstance(item, np.ndarray) else item for item in result]
    return result.copy() if isinstance(result, np.ndarray) else copy.deepcopy(result)
