"""Fusewright: an inference compiler that checks its own work."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from fusewright import release  # noqa: F401  (It notes the time, so it comes before the rest.)
from fusewright.ir.collector import collections_put_off as _collections_put_off

with _collections_put_off():
    from fusewright import forking, ops  # noqa: F401  (They act as they are imported.)
    from fusewright.engine.models import load, save
    from fusewright.errors import FusewrightError
    from fusewright.ir.graph import Graph

if TYPE_CHECKING:
    from fusewright import extend, quant, scan, train
    from fusewright.engine.api import compile, optimize
    from fusewright.engine.engine import Engine
    from fusewright.engine.saving import load_engine
    from fusewright.engine.shapes import Range
    from fusewright.generate.generator import Generator
    from fusewright.quant.quantizer import quantize
    from fusewright.scan.verification import verify

__all__ = [
    "Engine",
    "FusewrightError",
    "Generator",
    "Graph",
    "Range",
    "compile",
    "extend",
    "load",
    "load_engine",
    "optimize",
    "quant",
    "quantize",
    "save",
    "scan",
    "train",
    "verify",
]

_HOMES = {
    "Engine": "engine.engine",
    "Generator": "generate.generator",
    "Range": "engine.shapes",
    "compile": "engine.api",
    "load_engine": "engine.saving",
    "optimize": "engine.api",
    "quantize": "quant.quantizer",
    "verify": "scan.verification",
}
"""These names, and the subpackages, are imported on first use: a server starts sooner."""


def _on_first_use(name: str) -> Any:
    if name in _HOMES:
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]
    if name.isidentifier() and name[0] != "_" and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # A type checker would accept any name.
    __getattr__ = _on_first_use
