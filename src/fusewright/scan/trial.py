"""Compiling one program in one way, and checking what comes out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from fusewright.backends import find_backend
from fusewright.engine.compiler import compile, prepare_graph, thread_count
from fusewright.engine.engine import Engine
from fusewright.errors import UnsupportedError
from fusewright.ir.graph import Graph
from fusewright.passes.pipeline import Context
from fusewright.scan.compare import compare_all
from fusewright.scan.program import Config, Feed, Program, pass_name
from fusewright.scan.rounding import is_rounding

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

    @property
    def failed(self) -> bool:
        return self.verdict not in ("ok", "rounding")

    def compile(self) -> Engine:
        """As `fusewright.compile` does, but noting the graph after each pass."""
        config, graph = self.config, self.program.graph
        backend, threads = find_backend(config.backend), thread_count(config.threads)
        self.stages.append(("input", graph))
        self.context.observe = self._observe
        graph, _ = prepare_graph(
            graph,
            backend,
            shapes=config.shapes,
            passes=config.passes,
            skip=config.skip,
            context=self.context,
        )
        return Engine(graph, backend.prepare(graph, threads=threads, context=self.context))

    def _observe(self, name: str, graph: Graph) -> None:
        """A pass that counts no rewrites of its own has fired if it changed the listing."""
        before = self.stages[-1][1]
        silent = any(step.name == name and not step.rewrites for step in self.context.passes)
        if silent and graph is not before and str(graph) != str(before):
            self.context.fired[name] += 1
        self.stages.append((name, graph))

    def conclude(self, verdict: Verdict, problem: str) -> None:
        if not self.failed:
            self.verdict, self.problem = verdict, problem


def reference_outputs(program: Program) -> list[dict[str, Any]]:
    """What the unoptimized program gives on the reference back end, for each run."""
    engine = compile(program.graph, backend="reference", passes=())
    return [engine.run(feed) for feed in program.feeds]


def in_order(graph: Graph, feed: Feed) -> list[Any]:
    return [feed.get(value.name, graph.defaults.get(value.name)) for value in graph.inputs]


def attempt(
    program: Program,
    config: Config,
    expected: Sequence[dict[str, Any]],
    under_test: Sequence[str] = (),
) -> Trial:
    trial = Trial(program, config)
    try:
        engine = trial.compile()
        results = [engine.run(feed) for feed in program.feeds]
    except Exception as error:  # Whatever the code under test raises is a finding.
        trial.error = error
        verdict: Verdict = "unsupported" if isinstance(error, UnsupportedError) else "error"
        trial.conclude(verdict, f"{type(error).__name__}: {error}")
        return trial
    for number, run in enumerate(zip(program.feeds, results, expected, strict=True)):
        verdict, problem = judge(program.graph, config, *run)
        if problem:
            trial.conclude(verdict, f"Run {number}: {problem}" if len(results) > 1 else problem)
    if problem := _unmet_expectation(trial, engine.graph, under_test):
        trial.conclude("unexpected", problem)
    return trial


def judge(
    graph: Graph, config: Config, feed: Feed, got: dict[str, Any], expected: dict[str, Any]
) -> tuple[Verdict, str]:
    differences = compare_all(got, expected, config.atol, config.rtol)
    problem = " ".join(str(difference) for difference in differences if difference.problem)
    if not problem:
        return "ok", ""
    rounding = is_rounding(graph, in_order(graph, feed), [got, expected], differences)
    return "rounding" if rounding else "mismatch", problem


def _unmet_expectation(trial: Trial, executed: Graph, under_test: Sequence[str]) -> str:
    config = trial.config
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
