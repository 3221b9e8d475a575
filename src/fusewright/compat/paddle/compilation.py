"""From a configuration to the engine that its predictor and all clones of it share."""

from __future__ import annotations

import itertools
import os
import sys
import threading
import traceback
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fusewright.atomic import make_folder, replacing
from fusewright.backends import find_backend, has_gpu
from fusewright.backends.peers.peer import Peer
from fusewright.backends.protocol import Backend
from fusewright.compat.paddle.config import PrecisionType, Settings
from fusewright.compat.paddle.passes import default_passes
from fusewright.compat.paddle.shape_ranges import Collector, read_ranges
from fusewright.engine.caching import compile_cached
from fusewright.engine.compiler import compile_graph
from fusewright.engine.engine import Engine
from fusewright.engine.options import Options
from fusewright.engine.shapes import Range, constrain
from fusewright.errors import FusewrightError, InputError, ModelError, UnsupportedError
from fusewright.formats.paddle.files import find_program
from fusewright.ir import dims
from fusewright.ir.graph import Graph
from fusewright.ir.op import Array
from fusewright.ops.evaluator import check_guards, input_sizes
from fusewright.passes.pipeline import Context
from fusewright.runtime.cache import Cache
from fusewright.runtime.threads import default_threads, thread_count

RANGES_FILE = "shape_range_info.pbtxt"


class SharedModel:
    """The model that a predictor and its clones run, compiled as `settings` ask."""

    def __init__(self, settings: Settings) -> None:
        from fusewright.formats.paddle import loading, reader

        self.settings, self._lock = settings, threading.Lock()
        self._files = loading.read_files(_program_of(settings), settings.params or None)
        self.inputs, self.outputs = self._files[0].inputs, list(self._files[0].outputs)
        """The names that Paddle gives. The graph has more where it reads or makes a LoD."""
        self.graph = graph = reader.graph_of(*self._files)
        """The model as it was read, before any pass."""
        self._backend = _backend(settings)
        self._precision = _precision(settings, self._backend, graph)
        for call in filter(settings.unmet.get, settings.unmet):
            _warn(f"No back end can follow {call}. The model runs without it.")
        if settings.profile:
            _warn("No profile is printed. Use `fusewright bench --profile` on the model.")
        collect_into = settings.collect_into
        self._collector = None if collect_into is None else Collector(self._place(collect_into))
        self._ranges = self._wanted_ranges([value.name for value in graph.inputs])
        least = {name: r.min for name, r in self._ranges.items()}
        most = {name: r.max for name, r in self._ranges.items()}
        self.graph = self._loosened(least, most) or graph
        self.engine = self._compile(self.graph)

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Any]:
        shapes = {name: array.shape for name, array in inputs.items()}
        try:
            outputs = self.engine.run(inputs)
        except InputError:
            self._adapt(inputs, shapes)
            outputs = self.engine.run(inputs)
        if self._collector:
            self._collector.record(shapes)
        return outputs

    def _adapt(self, inputs: Mapping[str, Array], shapes: Mapping[str, Any]) -> None:
        """Compile again for shapes other than the declared ones, as Paddle accepts them too."""
        with self._lock:
            try:
                if graph := self._loosened(shapes):
                    arrays = [inputs[value.name] for value in graph.inputs]
                    check_guards(graph.guards, input_sizes(graph, arrays, None))
                    self.engine, self.graph = self._compile(graph), graph
            except FusewrightError:
                return  # The present engine says which shape it expects.

    def _loosened(self, *shapes: Mapping[str, Any]) -> Graph | None:
        """The model with each fixed axis that differs from `shapes` made dynamic, if any does.

        An axis that the weights allow only one length for stays fixed.
        """
        from fusewright.formats.paddle import reader

        dynamic, differing = set(), set()
        for value, each in itertools.product(self.graph.inputs, shapes):
            given = each.get(value.name, ())
            for axis, size in enumerate(value.shape):
                if not isinstance(size, int):
                    dynamic.add((value.name, axis))
                elif len(given) == value.rank and given[axis] != size:
                    differing.add((value.name, axis))
        if not differing:
            return None
        graph = reader.build(*self._files, dynamic | differing)
        allowed = {value.name: value.shape for value in constrain(graph, None).inputs}
        free = {(name, i) for name, i in differing if not isinstance(allowed[name][i], int)}
        if free == differing:
            return graph
        return reader.build(*self._files, dynamic | free) if free else None

    def _wanted_ranges(self, inputs: list[str]) -> dict[str, Range]:
        """The configured shape range of each input. Those of inner tensors follow from these."""
        s, ranges = self.settings, {}
        if s.tuned_from is not None and s.collect_into is None:
            ranges = read_ranges(self._place(s.tuned_from), inputs)
        if s.ranges and not s.ranges.keys() & inputs:
            raise InputError(f"The shape ranges name {list(s.ranges)}, but none of {inputs}.")
        return ranges | {name: s.ranges[name] for name in inputs if name in s.ranges}

    def _compile(self, graph: Graph) -> Engine:
        s = self.settings
        shapes = {
            name: _unbounded(r) if s.beyond_ranges and name not in s.ranges else r
            for name, r in self._ranges.items()
        }
        threads = min(thread_count(s.threads or 1), default_threads())
        options = Options.of(
            shapes=shapes,
            threads=threads,
            precision=self._precision,
            backend=self._backend,
            **_passes(s),
        )
        if not s.passes.dumps:
            cache = Cache(Path(s.cache_dir).absolute()) if s.cache_dir else Cache.default()
            return compile_cached(graph, options, cache)
        numbers = itertools.count()

        def dump(name: str, result: Graph) -> None:
            number = next(numbers)
            if name in s.dumped_passes or not s.dumped_passes:
                with replacing(self._folder() / f"{number:02}_ir_{name}.txt") as temporary:
                    temporary.write_text(f"{result}\n", "utf-8")

        dump("origin", graph)
        return compile_graph(graph, options, Context(observe=dump))

    def _folder(self) -> Path:
        return make_folder(Path(self.settings.cache_dir), "Name another cache directory.")

    def _place(self, ranges_file: str) -> Path:
        return Path(ranges_file) if ranges_file else self._folder() / RANGES_FILE


def _warn(text: str) -> None:
    """Warn, pointing at the user's line that made the predictor."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    ours = itertools.takewhile(lambda file: Path(file).parent == Path(__file__).parent, files)
    warnings.warn(text, stacklevel=1 + len(list(ours)))


def _program_of(s: Settings) -> Path | bytes:
    if isinstance(s.program, bytes):
        return s.program
    if not (name := s.program or s.model_dir):
        raise InputError("The Config names no model. Call set_model or set_model_buffer.")
    found = find_program(Path(name))
    if found is None and os.path.isdir(name):
        raise ModelError(f"The folder {name!r} holds no .pdmodel or .json program. Name one.")
    return found or Path(name)


def _unbounded(wanted: Range) -> Range:
    return Range(min=[0] * len(wanted.min), opt=wanted.opt, max=[dims.MAX_SIZE] * len(wanted.min))


def _passes(s: Settings) -> dict[str, Any]:
    """The `passes` or `skip` option for the configured passes.

    Mere deletions become a `skip`, which leaves another engine the graph as it was read.
    """
    chosen, usual = s.passes.all_passes() if s.optimizes else [], default_passes()
    if chosen == [name for name in usual if name in chosen]:
        return {"skip": [name for name in usual if name not in chosen]}
    return {"passes": chosen}


def _backend(s: Settings) -> Backend:
    """The first of TensorRT, CUDA and the processor's engine that is both asked for and there.

    Our own GPU kernels stand for CUTLASS, and for the first two where ONNX Runtime lacks them.
    """
    for name in dict.fromkeys(s.accelerators):
        _warn(f"There is no back end for {name!r} devices. The model runs without one.")
    ours = (s.cutlass or s.gpu or s.tensorrt) and has_gpu(s.device)
    if s.cutlass and not ours:
        _warn("CUTLASS was asked for, and our GPU kernels need a GPU and 'fusewright[gpu]'.")
    cache = s.cache_dir or True
    wishes: dict[str, dict[str, Any]] = {}
    if s.tensorrt:
        wishes["tensorrt"] = {
            "device": s.device,
            "workspace_size": s.workspace_size,
            "fp16": s.tensorrt_precision == PrecisionType.Half,
            "int8": s.tensorrt_precision == PrecisionType.Int8,
            "optimization_level": s.builder_level,
            "min_subgraph_size": s.min_subgraph_size,
            "cache": s.keeps_engines and cache,
        }
    if s.gpu:
        wishes["cuda"] = {"device": s.device, "cache": cache}
    if ours and s.cutlass:
        wishes.clear()
    if s.engine != "cpu" and not ours:
        wishes[s.engine] = {"cache": cache}
    for name, options in wishes.items():
        try:
            backend = find_backend(name, **options)
            assert isinstance(backend, Peer)
            backend.identity()
            return backend
        except UnsupportedError as error:
            what = {"tensorrt": "TensorRT", "cuda": "A GPU"}.get(name, name)
            if not ours:
                _warn(
                    f"{what} was asked for and is not available. The model runs without it. {error}"
                )
    return find_backend("gpu", device=s.device) if ours else find_backend("cpu")


def _precision(s: Settings, backend: Backend, graph: Graph) -> str:
    asked = s.tensorrt_precision if s.tensorrt else s.precision
    if asked == PrecisionType.Half and "fp16" in backend.precisions:
        return "fp16"
    if asked == PrecisionType.Bfloat16 and "bf16" in backend.precisions:
        return "bf16"
    if asked == PrecisionType.Int8 and "DequantizeLinear" not in graph.op_types():
        _warn(
            "Int8 needs a model with quantization ops, and this one runs in float32. "
            "`fusewright quantize` calibrates one."
        )
    elif asked == PrecisionType.Bfloat16 or (
        asked == PrecisionType.Half and backend.name != "tensorrt"
    ):
        _warn(f"The {backend.name} back end has no {asked.name}. The model runs in float32.")
    return "fp32"
