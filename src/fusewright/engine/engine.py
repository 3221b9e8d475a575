"""A compiled model."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from fusewright.backends.protocol import Backend, Executable
from fusewright.engine.admission import Admission, blame
from fusewright.engine.store.engine_file import StoredOptions
from fusewright.engine.stream import Stream
from fusewright.errors import InputError
from fusewright.ir.graph import Graph, Value
from fusewright.ir.guards import GuardError
from fusewright.ir.op import DType
from fusewright.ops.draws import Streams, drawing_from
from fusewright.ops.fused import is_group
from fusewright.runtime.memory import give_back
from fusewright.runtime.runner import Runner
from fusewright.runtime.schedule import HOST
from fusewright.runtime.weights import widened

LARGE = 1 << 24
"""With this many bytes of weights, it is worth a collection to free them at once."""


@dataclass(frozen=True)
class TensorInfo:
    """An input or an output. A dynamic axis is a string; a shape of unknown rank is None."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...] | None

    @classmethod
    def of(cls, name: str, value: Value) -> TensorInfo:
        shape = tuple(size if isinstance(size, int) else str(size) for size in value.shape)
        return cls(name, value.dtype, shape if value.ranked else None)


@dataclass(frozen=True)
class Recipe:
    """How to compile an engine again, on any machine."""

    backend: Backend
    options: StoredOptions
    threads: int | None
    source: Graph | Callable[[], Graph]
    """The model before the passes, with the shapes that were asked for, or what reads it."""


class Engine:
    """A compiled model. Get one from `fusewright.compile` or `fusewright.load_engine`."""

    def __init__(self, graph: Graph, executable: Executable, recipe: Recipe | None = None) -> None:
        self._graph, self._widened = graph, cache(partial(widened, graph))
        self.inputs = [TensorInfo.of(value.name, value) for value in graph.inputs]
        self.outputs = [TensorInfo.of(name, value) for name, value in graph.outputs.items()]
        self._executable = executable
        self._residence = executable.residence if isinstance(executable, Runner) else HOST
        self._lendable = executable.lendable if isinstance(executable, Runner) else {}
        self._admission = Admission(graph, self._residence, self._lendable)
        self._recipe = recipe
        self._streams: Streams = {}
        self._variant: Callable[[Mapping[str, Any]], Engine | None] = lambda inputs: None
        """Finds another engine for inputs that this one refuses."""
        self._sweeper = _Sweeper() if weight_bytes(graph) >= LARGE else None

    @property
    def graph(self) -> Graph:
        """The graph as it is executed."""
        return self._widened()

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """New arrays for the outputs, in the model's order. Threads may call this at once."""
        try:
            return self._run(inputs)
        except MemoryError as error:
            raise InputError(
                f"An input or a result is too large to copy ({error}). Use smaller inputs."
            ) from None

    def _run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        try:
            arrays = self._admission.admit(inputs)
        except InputError as refusal:
            try:
                if isinstance(inputs, Mapping) and (variant := self._variant(inputs)):
                    return variant.run(inputs)
            except InputError as error:
                raise InputError(f"{refusal} {error}") from None
            raise
        try:
            results = drawing_from(self._streams, self._executable, arrays)
            return dict(zip(self._graph.outputs, results, strict=True))
        except GuardError as error:
            raise blame(self._graph, arrays, error) from None

    def stream(self, *, carry: Mapping[str, str]) -> Stream:
        """Runs with state. `carry` maps outputs to the inputs that they feed in the next run."""
        return Stream(self._graph, self.run, carry, self._lendable)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an engine file for `fusewright.load_engine`. If this fails, `path` is as it was."""
        _saving().save(self, path)

    def __reduce__(self) -> tuple[Any, ...]:
        saving = _saving()
        return saving.from_bytes, (saving.to_bytes(self), self._recipe and self._recipe.threads)

    def __repr__(self) -> str:
        return f"<Engine of {len(self._graph.nodes)} nodes, inputs {list(self._graph.inputs)}>"


def _saving() -> Any:
    """That module makes engines, so it stands above this one."""
    return importlib.import_module("fusewright.engine.saving")


class _Sweeper:
    """As an engine's last attribute it is dropped last, when the graph is no longer held."""

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            give_back()


def weight_bytes(graph: Graph) -> int:
    """With those of nested graphs. A group's constants are among its node's inputs."""
    nodes = (node for node in graph.walk(lambda node: not is_group(node)) if not is_group(node))
    graphs = [graph, *(body for node in nodes for body in node.bodies)]
    return sum(v.data.nbytes for each in graphs for v in each.constants if v.data is not None)
