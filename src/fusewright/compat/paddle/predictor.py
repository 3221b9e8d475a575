"""Predictors: a compiled model with a set of tensor handles."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from fusewright.compat.paddle.compilation import SharedModel
from fusewright.compat.paddle.config import Config
from fusewright.compat.paddle.tensor import Tensor
from fusewright.errors import InputError
from fusewright.formats.paddle.program import LOD_SUFFIX
from fusewright.ir.op import Array

Hook: TypeAlias = Callable[[str, str, Array], object]


class Predictor:
    """A compiled model and its handles, for one thread at a time. `clone` cheaply makes another."""

    def __init__(self, source: Config | Predictor) -> None:
        if not isinstance(source, Config | Predictor):
            raise InputError(f"A predictor is made from a Config, not a {type(source).__name__}.")
        self._model: SharedModel = (
            SharedModel(Config(source).settings) if isinstance(source, Config) else source._model
        )
        model, engine = self._model, self._model.engine
        inputs, outputs = (
            {i.name: i.dtype for i in end} for end in (engine.inputs, engine.outputs)
        )
        self._inputs = {name: Tensor(name, inputs[name]) for name in model.inputs}
        self._outputs = {name: Tensor(name, outputs[name]) for name in model.outputs}
        self._sequences = [name for name in model.inputs if name + LOD_SUFFIX in inputs]
        self._input_hooks: list[Hook] = []
        self._output_hooks: list[Hook] = []
        self._sources: dict[str, list[str]] = {}

    def get_input_names(self) -> list[str]:
        return list(self._inputs)

    def get_output_names(self) -> list[str]:
        return list(self._outputs)

    def get_input_handle(self, name: str) -> Tensor:
        return _handle(self._inputs, name, "input")

    def get_output_handle(self, name: str) -> Tensor:
        return _handle(self._outputs, name, "output")

    def run(self, inputs: Sequence[Any] | None = None) -> list[Array] | None:
        """Run on what the handles hold or, if given, on `inputs`, and then return the outputs."""
        if inputs is not None:
            if not isinstance(inputs, list | tuple) or len(inputs) != len(self._inputs):
                raise InputError(f"run() takes a list with an array for each of {[*self._inputs]}.")
            for handle, array in zip(self._inputs.values(), inputs, strict=True):
                handle.copy_from_cpu(array)
        arrays = {name: handle.held() for name, handle in self._inputs.items()}
        _notify(self._input_hooks, "feed", arrays)
        offsets = {name + LOD_SUFFIX: self._offsets(name) for name in self._sequences}
        results = self._model.run(arrays | offsets)
        for name, handle in self._outputs.items():
            handle.share_external_data(results[name])
            made = results.get(name + LOD_SUFFIX)
            handle.set_lod(self._lod_of(name, results[name]) if made is None else [made])
        _notify(self._output_hooks, "fetch", {name: results[name] for name in self._outputs})
        return None if inputs is None else [h.copy_to_cpu() for h in self._outputs.values()]

    def clone(self) -> Predictor:
        """A predictor with handles of its own, which shares the code and the weights."""
        return Predictor(self)

    def register_input_hook(self, hook: Hook) -> None:
        """`hook("feed", name, array)` for each input. Inner tensors vanish in fusion."""
        self._input_hooks.append(hook)

    def register_output_hook(self, hook: Hook) -> None:
        """`hook("fetch", name, array)` for each output."""
        self._output_hooks.append(hook)

    def clear_intermediate_tensor(self) -> None:
        """Inner tensors live in an arena that each run reuses, so none is left to clear."""

    def try_shrink_memory(self) -> int:
        """The bytes that were released: the arena is kept for the next run."""
        return 0

    def _offsets(self, name: str) -> Array:
        lod = self._inputs[name].lod()
        if len(lod) != 1:
            raise InputError(
                f"The model's sequence ops need a LoD of one level for {name!r}, not {len(lod)}. "
                "Call set_lod on its handle, with offsets such as [[0, 2, 5]]."
            )
        return np.array(lod[0], np.int64)

    def _lod_of(self, output: str, array: Array) -> list[list[int]]:
        """The LoD of the first input that `output` is computed from and has the rows of."""
        given = {name: lod for name, handle in self._inputs.items() if (lod := handle.lod())}
        if not given:
            return []
        if output not in self._sources:
            graph = self._model.graph
            value = graph.outputs[output]
            counts = [v.size - 1 for v in graph.inputs if v.name not in self._inputs]
            pooled = value.rank and value.shape[0] in counts  # It has a row for each sequence.
            self._sources[output] = [] if pooled else graph.sources(value)
        lods = (given[name] for name in self._sources[output] if name in given)
        return next((lod for lod in lods if array.shape[:1] == (lod[-1][-1],)), [])


class PredictorPool:
    def __init__(self, config: Config, size: int = 1) -> None:
        if size < 1:
            raise InputError(f"A pool needs at least one predictor, not {size}.")
        first = Predictor(config)
        self._predictors = [first, *(first.clone() for _ in range(size - 1))]

    def retrieve(self, index: int) -> Predictor:
        if index not in range(len(self._predictors)):
            raise InputError(
                f"The pool has predictors 0 to {len(self._predictors) - 1}, not {index}."
            )
        return self._predictors[index]


def create_predictor(config: Config) -> Predictor:
    return Predictor(config)


def _handle(handles: Mapping[str, Tensor], name: str, role: str) -> Tensor:
    if name not in handles:
        raise InputError(f"The model has no {role} {name!r}. Its {role}s are {list(handles)}.")
    return handles[name]


def _notify(hooks: Sequence[Hook], op_type: str, arrays: Mapping[str, Array]) -> None:
    for hook in hooks:
        for name, array in arrays.items():
            hook(op_type, name, array)
