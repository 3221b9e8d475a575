"""Paddle Inference's Python interface, on our kernels.

Write `import fusewright.compat.paddle as paddle_infer` in place of `paddle.inference`, or call
`install()` for the sake of other libraries.
"""

from __future__ import annotations

import sys
import warnings
from importlib.metadata import version

from fusewright.backends.peers.imports import stand_in
from fusewright.compat.paddle import package
from fusewright.compat.paddle.absent import InternalUtils, XpuConfig, convert_to_mixed_precision
from fusewright.compat.paddle.config import Config, PrecisionType
from fusewright.compat.paddle.predictor import Predictor, PredictorPool, create_predictor
from fusewright.compat.paddle.tensor import DataType, PlaceType, Tensor, get_num_bytes_of_data_type

__all__ = [
    "Config",
    "DataType",
    "InternalUtils",
    "PlaceType",
    "PrecisionType",
    "Predictor",
    "PredictorPool",
    "Tensor",
    "XpuConfig",
    "convert_to_mixed_precision",
    "create_predictor",
    "get_num_bytes_of_data_type",
    "get_trt_compile_version",
    "get_trt_runtime_version",
    "get_version",
    "install",
]


def install() -> None:
    """Make `import paddle.inference` give this module, from now on and in this process."""
    if stand_in("paddle", package.modules(sys.modules[__name__])):
        warnings.warn(
            "paddle was imported before install(). Whatever imported it goes on using it.",
            stacklevel=2,
        )


def get_version() -> str:
    return f"version: fusewright {version('fusewright')}"


def get_trt_compile_version() -> tuple[int, int, int]:
    """Zeros, as from a Paddle built without TensorRT, which is reached through ONNX Runtime."""
    return 0, 0, 0


get_trt_runtime_version = get_trt_compile_version
