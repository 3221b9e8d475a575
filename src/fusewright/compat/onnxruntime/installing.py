"""Taking ONNX Runtime's place among the modules, and among the installed packages."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from importlib import metadata
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from fusewright.backends.peers.imports import stand_in
from fusewright.compat.onnxruntime import io_binding_helper

NAME = "onnxruntime"

_CAPI = ("_pybind_state", "onnxruntime_pybind11_state", "onnxruntime_inference_collection")
"""The modules of `onnxruntime.capi` from which programs import the exceptions and classes."""


def take_name(ours: ModuleType) -> bool:
    """True if the real package was in use until now."""
    modules = {NAME: ours}
    inner = {
        "capi": dict.fromkeys(_CAPI, ours),
        "transformers": {"io_binding_helper": io_binding_helper},
    }
    for name, members in inner.items():
        spec = ModuleSpec(f"{NAME}.{name}", None, is_package=True)
        modules[spec.name] = vars(ours).setdefault(name, module_from_spec(spec))
        vars(modules[spec.name]).update(members)
        modules |= {f"{spec.name}.{member}": module for member, module in members.items()}
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.append(_Finder(ours))
    return stand_in(NAME, modules)


class _Finder(metadata.DistributionFinder):
    """Answers those who ask for the package by name, after all that is really installed."""

    def __init__(self, ours: ModuleType) -> None:
        self._ours = ours

    def find_spec(self, *_: Any, **__: Any) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[metadata.Distribution]:
        if context and (context.name or "").lower() == NAME and sys.modules.get(NAME) is self._ours:
            yield _Distribution(self._ours.__version__)


class _Distribution(metadata.Distribution):
    def __init__(self, version: str) -> None:
        self._text = f"Metadata-Version: 2.1\nName: {NAME}\nVersion: {version}\n"

    def read_text(self, filename: str) -> str | None:
        return self._text if filename == "METADATA" else None

    def locate_file(self, path: str | os.PathLike[str]) -> Any:
        return Path(__file__).parents[1] / path
