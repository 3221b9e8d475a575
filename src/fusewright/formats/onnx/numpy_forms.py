"""The registry of ONNX ops that have no form in core ops, and run as NumPy code of ours.

A form is `run(*inputs, **attributes)`. An omitted input arrives as None, and its own keyword
defaults are ONNX's. If it has the keyword `node`, it is also told of the node itself.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx
from onnx import helper, numpy_helper

from fusewright.formats.onnx import structure

Function = TypeVar("Function", bound=Callable[..., Any])

NUMPY_FORMS: dict[str, Callable[..., Any]] = {}
"""By the op's name, which is in one domain only."""
DOMAINS: dict[str, str] = {}


def implements(op_type: str, domain: str = "") -> Callable[[Function], Function]:
    def register(run: Function) -> Function:
        NUMPY_FORMS[op_type], DOMAINS[op_type] = run, domain
        return run

    return register


@dataclass(frozen=True, eq=False)
class Lone:
    """The one node of a model."""

    proto: onnx.NodeProto
    version: int
    attrs: dict[str, Any]
    places: list[int | None]
    """Which of the model's inputs it reads: as its own, and then in its bodies."""


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_plain, value))
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value.decode() if isinstance(value, bytes) else value


@functools.lru_cache(4096)
def lone_node(model: bytes) -> Lone:
    proto = onnx.ModelProto.FromString(model)
    (node,), names = proto.graph.node, [info.name for info in proto.graph.input]
    attrs = {each.name: _plain(helper.get_attribute_value(each)) for each in node.attribute}
    places = [names.index(name) if name else None for name in node.input]
    places += map(
        names.index, (n for body in structure.bodies(node) for n in structure.captures(body))
    )
    return Lone(node, structure.opsets_of(proto).get(node.domain, 1), attrs, places)


@functools.lru_cache(4096)
def runner(op_type: str, model: bytes) -> Callable[..., list[Any]]:
    """A function from the model's inputs to its outputs."""
    node, run = lone_node(model), NUMPY_FORMS[op_type]
    attrs = node.attrs | ({"node": node} if "node" in inspect.signature(run).parameters else {})
    named = [number for number, name in enumerate(node.proto.output) if name]

    def results(*arrays: Any) -> list[Any]:
        given = run(*[None if place is None else arrays[place] for place in node.places], **attrs)
        return [given[number] for number in named] if type(given) is tuple else [given]

    return results
