"""Finding the pass or the kernel that made a result wrong.

Nothing is compiled differently to this end. The graph after each pass is run on the references,
and each node of the executed graph is run alone, as it was fused, on the references' values.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from fusewright.backends import find_backend
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.op import Array
from fusewright.ir.rebuild import rebuild
from fusewright.ops.draws import repeatable
from fusewright.ops.evaluator import evaluate
from fusewright.passes.partition import extract
from fusewright.runtime.threads import thread_count
from fusewright.scan.compare import compare
from fusewright.scan.rounding import trace
from fusewright.scan.trial import Judge, Trial, in_order


@dataclass(frozen=True)
class Culprit:
    """A "pass" or a "kernel"; "kernels" that are each right alone and wrong together; a "file"
    whose stored code is wrong where a fresh compile is right; or a "stream" that departs from plain
    runs."""

    kind: Literal["pass", "kernel", "kernels", "file", "stream"]
    name: str
    nodes: tuple[str, ...]
    """The nodes of the user's model that it was working on."""
    problem: str


def _names(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for node in nodes for name in node.names))


def _raised(error: Exception) -> str:
    return f"It raises {type(error).__name__}: {error}"


def guilty_pass(trial: Trial, judge: Judge) -> Culprit | None:
    """The first pass after which the graph means something else, or the one that raised."""

    @repeatable()
    def problem(number: int) -> str:
        graph = trial.stages[number][1]
        try:
            outputs = evaluate(graph, in_order(graph, judge.feed))
        except Exception as error:  # A faulty pass may leave anything behind.
            return _raised(error)
        verdict, text = judge(dict(zip(graph.outputs, outputs, strict=True)))
        return text if verdict == "mismatch" else ""

    last = len(trial.stages) - 1
    if last and problem(last):
        first = bisect.bisect_left(range(last), True, lo=1, key=lambda n: bool(problem(n)))
        (_, before), (name, after) = trial.stages[first - 1 : first + 1]
        return Culprit("pass", name, _names(_rewritten(before, after, judge)), problem(first))
    if trial.error and last < len(trial.context.passes):
        return Culprit("pass", trial.context.passes[last].name, (), _raised(trial.error))
    return None


def _named_values(graph: Graph, judge: Judge) -> dict[Value, tuple[str, Any]]:
    values, _ = trace(graph, in_order(graph, judge.feed))
    named = {value: (value.name, array) for value, array in values.items() if value.name}
    return named | {value: (name, values[value]) for name, value in graph.outputs.items()}


def _rewritten(before: Graph, after: Graph, judge: Judge) -> list[Node]:
    """The nodes of `before` from the last values that the pass kept to the first that it spoilt."""
    try:
        old, new = _named_values(before, judge), dict(_named_values(after, judge).values())
    except Exception:  # The reduced model will have to tell.
        return []
    pending: dict[Value, list[Node]] = {}
    for node in before.nodes:
        behind = [other for value in node.inputs for other in pending.get(value, ())]
        region = list(dict.fromkeys([*behind, node]))
        for value in node.outputs:
            name, array = old.get(value, ("", None))
            if name not in new:
                pending[value] = region
            elif compare(name, new[name], array, judge.config.atol, judge.config.rtol).problem:
                return region
    return []


class Kernels:
    """Runs stretches of the executed graph's nodes on the back end."""

    def __init__(self, trial: Trial, judge: Judge) -> None:
        self.trial, self.graph = trial, trial.graph
        self.backend = find_backend(trial.config.backend)
        self.values, self.sizes = trace(self.graph, in_order(self.graph, judge.feed))

    @repeatable()
    def problem(self, nodes: Sequence[Node]) -> str:
        """What `nodes` get wrong on the right inputs, beyond rounding."""
        inside, config = set(nodes), self.trial.config
        made = (value for node in nodes for value in node.outputs)
        results = [value for value in made if not inside.issuperset(self.graph.users[value])]
        piece, inputs = extract(nodes, results)
        piece, lengths = self._with_symbols(piece)
        arrays = [*map(self.values.get, inputs), *lengths]
        try:
            threads = thread_count(config.threads)
            got = self.backend.prepare(piece, threads=threads, context=self.trial.context)(arrays)
        except Exception as error:  # Whatever the back end raises is its fault.
            return _raised(error)
        labels = [value.name or name for value, name in zip(results, piece.outputs, strict=True)]
        piece = piece.with_nodes(
            piece.nodes, dict(zip(labels, piece.outputs.values(), strict=True))
        )
        feed = {value.name: array for value, array in zip(piece.inputs, arrays, strict=True)}
        expected = dict(zip(labels, map(self.values.get, results), strict=True))
        verdict, text = Judge(piece, feed, expected, config)(dict(zip(labels, got, strict=False)))
        return text if verdict == "mismatch" else ""

    def _with_symbols(self, piece: Graph) -> tuple[Graph, list[Array]]:
        """Dynamic sizes stay dynamic: each arrives as the length of an empty input.

        One that may be negative cannot, and is fixed at its value.
        """
        if signed := {atom: self.sizes[atom] for atom in piece.symbols if atom.bounds[0] < 0}:
            piece = rebuild(piece, sizes=signed)
        symbols, kind = sorted(piece.symbols), np.dtype(np.float32)
        carriers = (Value(f"size_{i}", kind, (atom.dim, 0)) for i, atom in enumerate(symbols))
        lengths = [np.empty((self.sizes[atom], 0), kind) for atom in symbols]
        return replace(piece, inputs=(*piece.inputs, *carriers)), lengths

    def alone(self) -> Culprit | None:
        for node in self.graph.nodes:
            if problem := self.problem([node]):
                return Culprit("kernel", node.op.name, node.names, problem)
        return None

    def together(self) -> Culprit | None:
        """The shortest stretch that fails. Views and the reuse of memory show only here."""
        nodes = self.graph.nodes
        if not nodes or not self.problem(nodes):
            return None
        ends = range(len(nodes))
        end = bisect.bisect_left(ends, True, lo=1, key=lambda n: bool(self.problem(nodes[:n])))
        start = bisect.bisect_left(ends, True, 1, end, key=lambda n: not self.problem(nodes[n:end]))
        stretch = nodes[start - 1 : end]
        name = ", ".join(node.op.name for node in stretch)
        return Culprit("kernels", name, _names(stretch), self.problem(stretch))


def find_culprit(trial: Trial, judge: Judge) -> Culprit | None:
    """`judge` holds the reference's results for a run in which `trial` failed."""
    if culprit := guilty_pass(trial, judge):
        return culprit
    kernels = Kernels(trial, judge)
    return kernels.alone() or kernels.together()
