"""Further engines for calls that break what an ONNX file claims.

An engine is compiled on the file's word that axes with one name are equal, and that an input with a
stored value is not fed. A call that shows otherwise gets the model read and compiled without that.
"""

from __future__ import annotations

import contextlib
import copy
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fusewright.engine.engine import Engine
from fusewright.engine.models import load
from fusewright.engine.store.container import is_container
from fusewright.errors import FusewrightError, InputError
from fusewright.forking import new_lock
from fusewright.formats import sources
from fusewright.formats.doubts import Doubts
from fusewright.ir import dims
from fusewright.ir.graph import Graph
from fusewright.runtime.cache import stamp

if TYPE_CHECKING:
    import onnx

    from fusewright.formats.onnx.files import Stored

KEPT = 4
"""Each variant holds the weights again."""


class Origin:
    """An ONNX model that can be read again, for as long as its files stay as they are.

    Make it before the model is first read, and read that through it. `prepare` amends each reading.
    """

    def __init__(self, source: Any, prepare: Callable[[Stored], None] = lambda _: None) -> None:
        self._prepare = prepare
        self._again: object = None
        """A file, or a model in memory that nobody else can change."""
        self._stamps: dict[Path, object] = {}
        # The cache may know this file, and then it is not read.
        if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() == ".onnx":
            self._keep_file(Path(source))

    def load(self, source: Any) -> Graph:
        if isinstance(source, Graph) or is_container(source) or sources.is_paddle(source):
            self._again = None
            return load(source)
        from fusewright.formats.onnx import reader

        return reader.read_model(self.open(source))

    def open(self, source: object) -> Stored:
        stored = sources.open_onnx(source, self._note)
        if stored.path:
            self._keep_file(stored.path)
        elif _has_claims(stored.model.graph):
            self._again = source if isinstance(source, bytes) else copy.deepcopy(stored.model)
        self._prepare(stored)
        return stored

    def allow_variants(self, engine: Engine, compile: Callable[[Graph], Engine]) -> Engine:
        if self._again is not None:
            engine._variant = _Variants(engine._graph, partial(self._compiled, compile))
        return engine

    def _keep_file(self, file: Path) -> None:
        if os.path.isfile(file):
            self._again = file.absolute()
            self._note(file)

    def _note(self, file: Path) -> None:
        self._stamps.setdefault(file.absolute(), _stamp(file))

    def _require_unchanged(self) -> None:
        for file, as_read in self._stamps.items():
            if _stamp(file) != as_read:
                raise InputError(
                    f"Whether it runs otherwise depends on {str(file)!r}, which has changed or "
                    "gone. Compile the model again."
                )

    def _compiled(self, compile: Callable[[Graph], Engine], doubts: Doubts) -> Engine | None:
        from fusewright.formats.onnx import reader

        self._require_unchanged()
        try:
            self._prepare(stored := sources.open_onnx(self._again))
            if not doubts.fed <= {info.name for info in stored.model.graph.input}:
                return None
            return compile(reader.read_model(stored, doubts))
        except FusewrightError:  # The engine's own complaint about the inputs says more.
            return None
        finally:
            self._require_unchanged()


def _stamp(file: Path) -> object:
    with contextlib.suppress(OSError, ValueError):
        return stamp(file)
    return None


def _has_claims(graph: onnx.GraphProto) -> bool:
    axes = [a.dim_param for i in graph.input for a in i.type.tensor_type.shape.dim if a.dim_param]
    held = {t.name for t in graph.initializer} | {t.values.name for t in graph.sparse_initializer}
    return len(set(axes)) < len(axes) or any(info.name in held for info in graph.input)


def _doubts(graph: Graph, inputs: Mapping[str, Any]) -> Doubts:
    lengths = defaultdict(set)
    for value in graph.inputs:
        shape = getattr(inputs.get(value.name), "shape", ())
        for size, length in zip(value.shape, shape, strict=False):
            if len(shape) == value.rank and (atom := dims.symbol_in(size)):
                lengths[atom.name].add(length)
    unequal = frozenset(name for name, seen in lengths.items() if len(seen) > 1)
    return Doubts(unequal, frozenset(inputs.keys() - {value.name for value in graph.inputs}))


class _Variants:
    def __init__(self, graph: Graph, make: Callable[[Doubts], Engine | None]) -> None:
        self._graph, self._make = graph, make
        self._engines: dict[Doubts, Engine | None] = {}
        self._lock = new_lock()

    def __call__(self, inputs: Mapping[str, Any]) -> Engine | None:
        """The engine for `inputs`, or None if no claim of the file's is in their way."""
        if not any(doubts := _doubts(self._graph, inputs)):
            return None
        with self._lock:
            known = doubts in self._engines
            self._engines[doubts] = self._engines.pop(doubts) if known else self._make(doubts)
            if len(self._engines) > KEPT:
                del self._engines[next(iter(self._engines))]
            return self._engines[doubts]
