"""`InferenceSession`."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fusewright.compat.onnxruntime import errors
from fusewright.compat.onnxruntime.amendments import Amendments
from fusewright.compat.onnxruntime.interface import ModelMetadata, NodeArg, declared_argument
from fusewright.compat.onnxruntime.options import GraphOptimizationLevel, RunOptions, SessionOptions
from fusewright.compat.onnxruntime.providers import Choice, ProviderOptions, Providers, choose
from fusewright.compat.onnxruntime.values import IOBinding, OrtValue
from fusewright.engine.api import compile, optimize
from fusewright.engine.engine import Engine
from fusewright.engine.models import save
from fusewright.engine.variants import Origin
from fusewright.errors import FusewrightError, ModelError
from fusewright.formats.onnx import reader as onnx_reader
from fusewright.formats.onnx.files import Stored
from fusewright.ir import dims
from fusewright.ir.graph import Graph
from fusewright.ir.rebuild import rebuild
from fusewright.ops.draws import UNSEEDED

Names = Sequence[str] | None


_seed: int | None = None


def set_seed(seed: int) -> None:
    """Sessions made from now on start their random ops from this, unless those have a seed."""
    global _seed
    _seed = seed % 2**32


class InferenceSession(errors.Partial):
    """A model, compiled once for all of its shapes. Threads may share a session."""

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        **_: Any,
    ) -> None:
        self._source, self._options = path_or_bytes, sess_options or SessionOptions()
        provider = choose(providers or self._options._providers, provider_options)
        if self._options.enable_profiling:
            warnings.warn("No profile is written. Use `fusewright bench --profile`.", stacklevel=2)
        self._open(provider)

    def _open(self, provider: Choice) -> None:
        options, seed = self._options, _seed
        _refuse_ort_format(options)
        origin = Origin(self._source, Amendments(options).apply)
        stored = _read(origin, self._source)
        self._model_path = stored.path and str(stored.path)
        plain = options.graph_optimization_level == GraphOptimizationLevel.ORT_DISABLE_ALL
        passes = () if plain else None
        threads, lengths = max(options.intra_op_num_threads, 0) or None, dict(options._fixed_axes)

        def compiled(graph: Graph) -> Engine:
            engine = compile(graph, threads=threads, passes=passes, **provider.arguments())
            if seed is not None:
                engine._streams[UNSEEDED] = np.random.RandomState(seed)
            return engine

        try:
            graph = _with_lengths(onnx_reader.read_model(stored), lengths)
            if options.optimized_model_filepath:
                save(optimize(graph, passes=passes), options.optimized_model_filepath)
            self._engine = origin.allow_variants(
                compiled(graph), lambda other: compiled(_with_lengths(other, lengths))
            )
        except FusewrightError as error:
            raise errors.translated(error) from error
        self._provider = provider
        declared, inputs = stored.model.graph, {value.name: value for value in graph.inputs}
        self._inputs = [NodeArg.of(i, inputs[i.name]) for i in declared.input if i.name in inputs]
        self._outputs = [NodeArg.of(info, graph.outputs[info.name]) for info in declared.output]
        self._overridable = [declared_argument(i) for i in declared.input if i.name not in inputs]
        self._metadata = ModelMetadata.of(stored.model)

    def run(
        self,
        output_names: Names,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        if run_options and run_options.terminate:
            raise errors.Fail("The run was not started, because RunOptions.terminate is set.")
        feed = {k: x.numpy() if isinstance(x, OrtValue) else x for k, x in input_feed.items()}
        try:
            outputs = self._engine.run(feed)
        except FusewrightError as error:
            raise errors.translated(error) from error
        try:
            return [outputs[name] for name in output_names or [arg.name for arg in self._outputs]]
        except KeyError as missing:
            raise errors.InvalidArgument(
                f"The model has no output {missing}. Its outputs are {list(outputs)}."
            ) from None

    def run_with_ort_values(
        self,
        output_names: Names,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return list(map(OrtValue, self.run(output_names, input_dict_ort_values, run_options)))

    def run_async(
        self,
        output_names: Names,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run on another thread, and call `callback(outputs, user_data, error_text)` there."""

        def work() -> None:
            try:
                outputs, problem = self.run(output_names, input_feed, run_options), ""
            except FusewrightError as error:
                outputs, problem = [], str(error)
            callback(outputs, user_data, problem)

        threading.Thread(target=work).start()

    def create_ortvalue_from_shape_and_type(
        self,
        shape: Sequence[int],
        element_type: Any,
        device_type: str,
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type)

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        if not iobinding._buffers:
            raise errors.InvalidArgument("No output is bound. Call bind_output first.")
        feed = iobinding._feed(self._engine._lendable)
        iobinding._deliver(self.run(list(iobinding._buffers), feed, run_options))

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Feeding one compiles the model again, once."""
        return list(self._overridable)

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def get_session_options(self) -> SessionOptions:
        return self._options

    def get_providers(self) -> list[str]:
        return list(self._provider.in_use)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider.in_use

    def set_providers(
        self,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
    ) -> None:
        """As in ONNX Runtime, the model is read and compiled again for another provider."""
        if (provider := choose(providers, provider_options)) != self._provider:
            self._open(provider)
        self._provider = provider

    def end_profiling(self) -> str:
        """The name of the profile, which is empty when there is none."""
        return ""

    def get_profiling_start_time_ns(self) -> int:
        return 0

    def disable_fallback(self) -> None:
        """A run that fails is never tried again on another provider."""

    enable_fallback = disable_fallback


def _with_lengths(graph: Graph, lengths: Mapping[str, int]) -> Graph:
    axes = dims.symbols_of(size for value in graph.inputs for size in value.shape)
    fixed = {axis: lengths[axis.name] for axis in axes if axis.name in lengths}
    return rebuild(graph, sizes=fixed) if fixed else graph


def _refuse_ort_format(options: SessionOptions) -> None:
    path = os.fspath(options.optimized_model_filepath)
    by_name = "ORT" if path.lower().endswith(".ort") else "ONNX"
    if path and (options._entries.get("session.save_model_format") or by_name) == "ORT":
        raise errors.NotImplemented(
            f"Cannot write {path!r} in the ORT format. Name an .onnx file, or for a quick start "
            "save an engine file with `fusewright compile`."
        )


def _read(origin: Origin, source: object) -> Stored:
    if not isinstance(source, bytes | str | os.PathLike):
        raise TypeError(f"A session takes a path or bytes, not a {type(source).__name__}.")
    try:
        return origin.open(source if isinstance(source, bytes) else Path(source))
    except ModelError as error:
        absent = not isinstance(source, bytes) and not os.path.exists(source)
        raise (errors.NoSuchFile if absent else errors.InvalidProtobuf)(str(error)) from error
