"""Which way each ONNX op is read."""

from __future__ import annotations

import enum
import functools
from typing import Any

import onnx

from fusewright.formats.converters.importer import CONVERTERS
from fusewright.formats.onnx import (  # noqa: F401  (They register converters and NumPy forms.)
    appending,
    casts,
    counting,
    labels,
    numerics,
    oddments,
    sequences,
    strings,
    wrapped,
)
from fusewright.formats.onnx.numpy_forms import DOMAINS
from fusewright.formats.onnx.structure import all_nodes, schema_of

OLDEST_OPSET = 7
THROUGH_REFERENCE = """
    Col2Im DequantizeLinear DequantizePacked MaxUnpool MelWeightMatrix QuantizeLinear RoiAlign
""".split()  # noqa: SIM905
"""The only ops that may run in `onnx.reference`. Tests compare each with another implementation."""
SCALARS_FROM = {"DFT": 1, "MelWeightMatrix": 0}
"""From which input on a whole node takes scalars, where ONNX's inference refuses the shape [1]."""


class Route(enum.Enum):
    CONVERTER = enum.auto()
    FUNCTION = enum.auto()
    NUMPY = enum.auto()
    REFERENCE = enum.auto()
    UNSUPPORTED = enum.auto()


@functools.lru_cache(4096)
def route(domain: str, op_type: str, version: int) -> Route:
    if (domain, op_type) in CONVERTERS:
        return Route.CONVERTER
    schema: Any = schema_of(domain, op_type, version)
    if schema is None:
        return Route.UNSUPPORTED
    if schema.has_function or schema.has_context_dependent_function:
        return Route.FUNCTION
    return route_without_core_form(domain, op_type)


def route_without_core_form(domain: str, op_type: str) -> Route:
    if DOMAINS.get(op_type) == domain:
        return Route.NUMPY
    return Route.REFERENCE if not domain and op_type in THROUGH_REFERENCE else Route.UNSUPPORTED


def is_recent(node: onnx.NodeProto, version: int) -> bool:
    """Whether the node means, in opset `version`, what it does in an opset that is supported."""
    if version >= OLDEST_OPSET:
        return True
    schemas = [schema_of("", each.op_type, OLDEST_OPSET) for each in all_nodes([node])]
    return all(schema is None or schema.since_version <= version for schema in schemas)
