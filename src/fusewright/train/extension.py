"""Adding inputs, nodes and outputs to a finished graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from fusewright.ir.builder import Builder
from fusewright.ir.graph import Graph, Value
from fusewright.ir.rebuild import splice


def with_inputs_of(graph: Graph) -> Builder:
    b = Builder()
    for x in graph.inputs:
        b.input(x.name, x.dtype, x.shape if x.ranked else None)
    return b


def reopen(graph: Graph) -> tuple[Builder, dict[str, Value]]:
    """A builder that holds a copy of `graph`, and that copy's outputs."""
    b = with_inputs_of(graph)
    return b, dict(zip(graph.outputs, splice(b, graph, b.inputs[:]), strict=True))


def finish_like(graph: Graph, b: Builder, outputs: Mapping[str, Value]) -> Graph:
    """What `b` holds, with the defaults, hints and metadata of `graph`."""
    result = b.finish(outputs)
    return replace(result, defaults=graph.defaults, hints=graph.hints, metadata=graph.metadata)
