"""The cpu back end's passes, in their order."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fusewright.backends.cpu.lowering import UNGROUP, lowering
from fusewright.backends.cpu.program import Program
from fusewright.backends.cpu.storage import concatenates_in_place
from fusewright.backends.cpu.support import is_native
from fusewright.backends.protocol import Backend
from fusewright.codegen.targets import Target, current_target
from fusewright.ir.graph import Graph, Node
from fusewright.passes import CLEAN_UP, GROUPING
from fusewright.passes.layout import CHANNELS_LAST
from fusewright.passes.pipeline import Context, Pass, run_passes
from fusewright.passes.simplify import SIMPLIFY


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self, target: Target | None = None) -> None:
        self.target = target or current_target()

    def default_passes(self) -> Sequence[Pass]:
        return (*CLEAN_UP, CHANNELS_LAST, SIMPLIFY, *GROUPING)

    def pipeline(self, chosen: Sequence[Pass]) -> Sequence[Pass]:
        early = [step for step in chosen if step not in GROUPING]
        return (UNGROUP, *early, lowering(self.target), *(p for p in GROUPING if p in chosen))

    def can_fuse(self, node: Node) -> bool:
        return is_native(node) and not concatenates_in_place(node)

    def prepare(self, graph: Graph, *, threads: int, context: Context) -> Program:
        def compile_body(body: Graph) -> Program:
            inner = replace(context, observe=lambda name, graph: None)
            optimized = run_passes(body, context.passes, inner)
            return self.prepare(optimized, threads=threads, context=inner)

        return Program(graph, self.target, threads, context.estimate, compile_body)
