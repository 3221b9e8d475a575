"""The `paddle` package, as far as programs that only run models use it."""

from __future__ import annotations

import functools
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import NoReturn

from fusewright.backends import has_gpu

VERSION = "3.3.0"
"""The release whose interface this follows, for libraries that ask for a minimum."""


def _module(name: str, **members: object) -> ModuleType:
    def missing(attribute: str) -> NoReturn:
        raise AttributeError(
            f"{name}.{attribute} is not in Fusewright's stand-in, which only runs models through "
            "paddle.inference. For the rest of Paddle, do not call install()."
        )

    module = module_from_spec(ModuleSpec(name, None, is_package=True))
    vars(module).update(members, __getattr__=missing)
    return module


@functools.cache
def modules(inference: ModuleType) -> dict[str, ModuleType]:
    questions = {
        "get_device": lambda: "gpu:0" if has_gpu(0) else "cpu",
        "is_compiled_with_cuda": lambda: has_gpu(0),
        "is_compiled_with_rocm": lambda: False,
        "is_compiled_with_xpu": lambda: False,
    }
    device = _module("paddle.device", **questions)
    paddle = _module("paddle", __version__=VERSION, inference=inference, device=device, **questions)
    return {"paddle": paddle, "paddle.device": device, "paddle.inference": inference}
