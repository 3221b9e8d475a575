"""Fusewright: an inference compiler that checks its own work."""

from fusewright import extend, quant, scan
from fusewright.engine.compiler import compile, optimize
from fusewright.engine.engine import Engine
from fusewright.engine.shapes import Range
from fusewright.errors import FusewrightError
from fusewright.formats import load, save
from fusewright.ir.graph import Graph
from fusewright.quant.quantizer import quantize
from fusewright.scan.verification import verify

__all__ = [
    "Engine",
    "FusewrightError",
    "Graph",
    "Range",
    "compile",
    "extend",
    "load",
    "optimize",
    "quant",
    "quantize",
    "save",
    "scan",
    "verify",
]
