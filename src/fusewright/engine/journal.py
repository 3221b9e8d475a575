"""Undoing what a failed run has scattered into the caches that were lent to it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from fusewright.errors import FusewrightError
from fusewright.ir.graph import Graph
from fusewright.ir.op import Array
from fusewright.ops.evaluator import evaluate
from fusewright.runtime.lending import Lent


class Journal:
    """It works out the places from a run's inputs, so they must follow from whole numbers alone."""

    def __init__(self, graph: Graph, lendable: Iterable[str]) -> None:
        self.lendable = list(lendable)
        inputs = (value for value in graph.inputs if value.name in self.lendable)
        readers = ((value.name, graph.users[value][0]) for value in inputs)
        places = {name: n.inputs[1] for name, n in readers if n and n.op.name == "ScatterND"}
        self._places = graph.with_nodes(graph.nodes, places).with_guards(())
        if any(y.dtype.kind not in "biu" for node in self._places.nodes for y in node.outputs):
            self._places, self.lendable = graph.with_nodes((), {}), []

    @contextmanager
    def undoing(self, inputs: dict[str, Any]) -> Iterator[None]:
        """If `inputs` are too faulty to tell the places, copies take the place of the caches."""
        saved: list[tuple[Array, Any, Array]] = []
        if lent := [name for name in self._places.outputs if type(inputs.get(name)) is Lent]:
            with suppress(FusewrightError, LookupError, ValueError, TypeError, ArithmeticError):
                saved = list(self._old_rows({**self._places.defaults, **inputs}, lent))
            inputs |= {} if saved else {name: np.asarray(inputs[name]) for name in lent}
        try:
            yield
        except BaseException:
            for buffer, at, rows in saved:
                buffer[at] = rows
            raise

    def _old_rows(
        self, inputs: Mapping[str, Any], lent: list[str]
    ) -> Iterator[tuple[Array, Any, Array]]:
        given = ((inputs[value.name], value.dtype) for value in self._places.inputs)
        arrays = [x.buffer if type(x) is Lent else np.asarray(x, dtype) for x, dtype in given]
        places = dict(zip(self._places.outputs, evaluate(self._places, arrays), strict=True))
        for name in lent:
            buffer, at = inputs[name].buffer, tuple(np.moveaxis(places[name], -1, 0))
            yield buffer, at, buffer[at].copy()
