"""ONNX Runtime's Python interface, on our kernels.

Write `import fusewright.compat.onnxruntime as ort`, or call `install()` for the sake of other
libraries.
"""

from __future__ import annotations

import sys
import warnings
from typing import TYPE_CHECKING

from fusewright.compat.onnxruntime import errors, installing
from fusewright.compat.onnxruntime.errors import (
    EngineError,
    EPFail,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    NoSuchFile,
    NotImplemented,
    RuntimeException,
)
from fusewright.compat.onnxruntime.interface import ModelMetadata, NodeArg
from fusewright.compat.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from fusewright.compat.onnxruntime.providers import CUDA, available
from fusewright.compat.onnxruntime.session import InferenceSession, set_seed
from fusewright.compat.onnxruntime.values import IOBinding, OrtDevice, OrtValue, copy_tensors

__version__ = "1.22.0"
"""The release whose interface this follows, for libraries that ask for a minimum."""
version, package_name, cuda_version = __version__, "onnxruntime", ""

__all__ = [
    "EPFail",
    "EngineError",
    "ExecutionMode",
    "ExecutionOrder",
    "Fail",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "ModelMetadata",
    "NoSuchFile",
    "NodeArg",
    "NotImplemented",
    "OrtDevice",
    "OrtValue",
    "RunOptions",
    "RuntimeException",
    "SessionOptions",
    "copy_tensors",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "has_collective_ops",
    "install",
    "preload_dlls",
    "set_default_logger_callback",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]


def install() -> None:
    """Make `import onnxruntime` give this module, from now on and in this process."""
    if installing.take_name(sys.modules[__name__]):
        warnings.warn(
            "onnxruntime was imported before install(). Whatever imported it goes on using it.",
            stacklevel=2,
        )


def get_available_providers() -> list[str]:
    return available()


get_all_providers = get_available_providers


def get_device() -> str:
    return "GPU" if CUDA in available() else "CPU"


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return f"Fusewright, standing in for ONNX Runtime {__version__}"


def has_collective_ops() -> bool:
    return False


def _nothing_to_do(*settings: object, **named: object) -> None:
    """Accept a call and ignore it: there is no log, usage report, library or pool to set up."""


set_default_logger_severity = set_default_logger_verbosity = _nothing_to_do
disable_telemetry_events = enable_telemetry_events = preload_dlls = _nothing_to_do
set_default_logger_callback = set_global_thread_pool_sizes = _nothing_to_do

if not TYPE_CHECKING:

    def __getattr__(name):
        raise errors.absent("onnxruntime", name)
