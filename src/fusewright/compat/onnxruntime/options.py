"""The settings of a session and of a run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NoReturn

from fusewright.compat.onnxruntime import errors
from fusewright.compat.onnxruntime.values import OrtValue


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass
class SessionOptions(errors.Partial):
    """A session's settings. The first four take effect, and the others are accepted and ignored."""

    intra_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    optimized_model_filepath: str = ""
    enable_profiling: bool = False

    profile_file_prefix: str = "onnxruntime_profile_"
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""

    _entries: dict[str, str] = field(default_factory=dict)
    _fixed_axes: dict[str, int] = field(default_factory=dict)
    _denoted_axes: dict[str, int] = field(default_factory=dict)
    _initializers: dict[str, OrtValue] = field(default_factory=dict)
    _required: set[str] = field(default_factory=set)
    """The initializers that the model must have."""
    _providers: list[tuple[str, Mapping[str, Any]]] = field(default_factory=list)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"The session options have no entry {key!r}.")
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, value: int) -> None:
        self._fixed_axes[name] = value

    def add_free_dimension_override_by_denotation(self, denotation: str, value: int) -> None:
        self._denoted_axes[denotation.lower()] = value

    def add_initializer(self, name: str, ort_value: OrtValue) -> None:
        """Use this in place of the stored value, in any model that has one of that name."""
        if name in self._initializers:
            raise errors.InvalidArgument(f"An initializer {name!r} has been added already.")
        self._initializers[name] = ort_value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        if len(names) != len(values):
            raise errors.InvalidArgument(f"There are {len(names)} names for {len(values)} values.")
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)
        self._required.update(names)

    def add_provider(self, name: str, options: Mapping[str, Any]) -> None:
        self._providers.append((name, dict(options)))

    def has_providers(self) -> bool:
        return bool(self._providers)

    def register_custom_ops_library(self, path: str) -> NoReturn:
        raise errors.NotImplemented(
            "A library of custom ops needs ONNX Runtime itself. Define the ops with "
            "fusewright.extend, or run this model there."
        )


@dataclass
class RunOptions(errors.Partial):
    """A run's settings. `terminate` is read as the run starts, and the others have no effect."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"The run options have no entry {key!r}.")
        return self._entries[key]
