"""What Paddle Inference has and this does not. Using any of it says so."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

from fusewright.errors import UnsupportedError


def refusal(name: str, remedy: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: object, **named: object) -> NoReturn:
        raise UnsupportedError(f"Fusewright has no {name}. {remedy}")

    return refuse


convert_to_mixed_precision = refusal(
    "convert_to_mixed_precision", 'Keep the float32 files, and compile with precision="fp16".'
)


class XpuConfig:
    __init__ = refusal("XpuConfig", "There is no back end for that device: leave it out.")


class InternalUtils:
    disable_tensorrt_half_ops = set_transformer_maskid = set_transformer_posid = refusal(
        "InternalUtils", "They tune Paddle's own TensorRT plugins: leave them out."
    )
