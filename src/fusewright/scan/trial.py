"""Compiling one program in one way, and checking what comes out."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np

from fusewright.backends import find_backend
from fusewright.backends.peers.peer import Peer
from fusewright.engine.admission import as_declared
from fusewright.engine.api import compile
from fusewright.engine.compiler import compile_graph
from fusewright.engine.engine import Engine
from fusewright.engine.options import Options
from fusewright.errors import InputError, UnsupportedError
from fusewright.ir.graph import Graph, Value
from fusewright.ops.draws import repeatable
from fusewright.passes.pipeline import Context
from fusewright.runtime.threads import thread_count
from fusewright.scan.compare import Difference, compare_all
from fusewright.scan.peers import open_as_is
from fusewright.scan.program import Config, Feed, Program, pass_name
from fusewright.scan.rounding import Rounding

Verdict: TypeAlias = Literal["ok", "rounding", "mismatch", "error", "unsupported", "unexpected"]


@dataclass
class Trial:
    """What happened. `stages` starts with the graph as it was given, under the name "input"."""

    program: Program
    config: Config
    context: Context = field(default_factory=Context)
    stages: list[tuple[str, Graph]] = field(default_factory=list)
    verdict: Verdict = "ok"
    problem: str = ""
    error: Exception | None = None
    engine: Engine | None = None

    @property
    def failed(self) -> bool:
        return self.verdict not in ("ok", "rounding")

    @property
    def graph(self) -> Graph:
        """As the last pass that finished left it."""
        return self.stages[-1][1]

    def options(self) -> Options:
        c = self.config
        return Options.of(
            shapes=c.shapes,
            threads=c.threads,
            precision=c.precision,
            backend=c.backend,
            passes=c.passes,
            skip=c.skip,
        )

    def compile(self) -> Engine:
        """Afresh, noting the graph after each pass."""
        self.stages.append(("input", self.program.graph))
        self.context.observe = self._observe
        self.engine = compile_graph(self.program.graph, self.options(), self.context)
        return self.engine

    def open(self) -> Callable[[Feed], dict[str, Any]]:
        """What runs the program in this configuration."""
        if not self.config.as_is:
            return self.compile().run
        peer = find_backend(self.config.backend)
        if not isinstance(peer, Peer):
            raise InputError(f"as_is needs an engine that reads ONNX files, not {peer.name!r}.")
        self.stages.append(("input", self.program.graph))
        return open_as_is(peer, self.program, thread_count(self.config.threads))

    def _observe(self, name: str, graph: Graph) -> None:
        """A pass that counts no rewrites of its own has fired if it changed the listing."""
        before = self.graph
        silent = any(step.name == name and not step.rewrites for step in self.context.passes)
        if silent and graph is not before and str(graph) != str(before):
            self.context.fired[name] += 1
        self.stages.append((name, graph))

    def conclude(self, verdict: Verdict, problem: str) -> None:
        if not self.failed:
            self.verdict, self.problem = verdict, problem


@repeatable()
def reference_outputs(program: Program) -> list[Feed]:
    """What the unoptimized program gives on the reference back end, for each run."""
    engine = compile(program.graph, backend="reference", passes=())
    return [engine.run(feed) for feed in program.feeds]


def in_order(graph: Graph, feed: Feed) -> list[Any]:
    def as_input(value: Value, data: Any) -> Any:
        return as_declared(value, np.asarray(data, value.dtype)) if value.ranked else data

    given = {**graph.defaults, **feed}
    return [as_input(value, given[value.name]) for value in graph.inputs]


@repeatable()
def attempt(
    program: Program,
    config: Config,
    expected: Sequence[Feed],
    under_test: Sequence[str] = (),
) -> Trial:
    trial = Trial(program, config)
    try:
        results = list(map(trial.open(), program.feeds))
    except Exception as error:  # Whatever the code under test raises is a finding.
        trial.error = error
        verdict: Verdict = "unsupported" if isinstance(error, UnsupportedError) else "error"
        trial.conclude(verdict, f"{type(error).__name__}: {error}")
        return trial
    for number, (feed, got) in enumerate(zip(program.feeds, results, strict=True)):
        verdict, problem = Judge(program.graph, feed, expected[number], config)(got)
        if problem:
            trial.conclude(verdict, f"Run {number}: {problem}" if len(results) > 1 else problem)
    if problem := _unmet_expectation(trial, under_test):
        trial.conclude("unexpected", problem)
    return trial


class Judge:
    """Compares results of one run of `graph` with `expected`, within the tolerances of `config`."""

    def __init__(self, graph: Graph, feed: Feed, expected: Feed, config: Config) -> None:
        self.feed, self.expected, self.config = feed, expected, config
        self.rounding = Rounding(graph, in_order(graph, feed), precision=config.precision)

    def differences(self, got: Feed) -> list[Difference]:
        return compare_all(got, self.expected, self.config.atol, self.config.rtol)

    def __call__(self, got: Feed) -> tuple[Verdict, str]:
        differences = self.differences(got)
        problem = " ".join(str(difference) for difference in differences if difference.problem)
        if not problem:
            return "ok", ""
        explained = self.rounding.explains(differences, got, self.expected)
        return "rounding" if explained else "mismatch", problem


def _unmet_expectation(trial: Trial, under_test: Sequence[str]) -> str:
    config, executed = trial.config, trial.graph
    if config.ops is not None:
        tested = {name.partition(".")[0] for name in under_test}
        stages = [stage for stage in trial.stages if stage[0] in tested]
        if not stages and config.passes is not None:
            chosen = {"input", *map(pass_name, config.passes)}
            stages = [stage for stage in trial.stages if stage[0] in chosen]
        name, graph = (stages or trial.stages)[-1]
        if graph.op_types() != list(config.ops):
            declined = "".join(
                f"\n{d.rewrite} declined at {d.node}: {d.reason}." for d in trial.context.declined
            )
            return (
                f"After {name!r} the ops are {graph.op_types()}, "
                f"expected {list(config.ops)}.{declined}"
            )
    subgraphs = executed.op_types().count("engine")
    for what, got, wanted in (
        ("delegated subgraphs", subgraphs, config.subgraphs),
        ("nodes left over", len(executed.nodes) - subgraphs, config.left_over),
    ):
        if wanted is not None and got != wanted:
            return f"There are {got} {what}, expected {wanted}: {executed.op_types()}."
    return ""
