"""The back end that everything else is checked against: NumPy, one node at a time."""

from __future__ import annotations

import copy

from fusewright.backends.protocol import Backend, Executable
from fusewright.ir.graph import Graph
from fusewright.ops.evaluator import evaluate
from fusewright.passes.pipeline import Context


class ReferenceBackend(Backend):
    name = "reference"
    precisions = ("fp32", "fp16")  # Lower precision is a permission, which it does not use.

    def prepare(self, graph: Graph, *, threads: int, context: Context) -> Executable:
        return lambda inputs: [copy.deepcopy(output) for output in evaluate(graph, inputs)]
