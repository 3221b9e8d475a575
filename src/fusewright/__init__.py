"""Fusewright: an inference compiler that checks its own work."""

from fusewright import extend, scan
from fusewright.engine.compiler import compile, optimize
from fusewright.engine.engine import Engine
from fusewright.engine.shapes import Range
from fusewright.errors import FusewrightError
from fusewright.formats import load
from fusewright.ir.graph import Graph

__all__ = [
    "Engine",
    "FusewrightError",
    "Graph",
    "Range",
    "compile",
    "extend",
    "load",
    "optimize",
    "scan",
]
