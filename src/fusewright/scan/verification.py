"""`verify`: is the compiled model still the same model?"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fusewright.backends import find_backend
from fusewright.backends.peers.peer import Peer
from fusewright.backends.protocol import Backend
from fusewright.data.samples import sample_inputs, with_zero_regions
from fusewright.data.tensors import read_tensors
from fusewright.engine.api import compile
from fusewright.engine.engine import Engine
from fusewright.engine.options import saved_arguments, saved_backend
from fusewright.engine.shapes import Shapes, constrain
from fusewright.engine.store.engine_file import ORIGINS
from fusewright.engine.stored import from_origin
from fusewright.errors import FusewrightError, InputError, UnsupportedError
from fusewright.ops.draws import is_drawn, repeatable
from fusewright.passes.pipeline import Pass
from fusewright.scan.blame import Culprit, Kernels, find_culprit
from fusewright.scan.compare import Difference
from fusewright.scan.decoding import decoding_steps, with_stream_checked
from fusewright.scan.evidence import default_folder, reduced, write_case
from fusewright.scan.peers import require_safe
from fusewright.scan.program import Config, Feed, Program, pass_name
from fusewright.scan.report import Report
from fusewright.scan.trial import Judge, Trial, attempt, reference_outputs


def verify(
    model: Any,
    inputs: Feed | Iterable[Feed] | None = None,
    *,
    against: str | os.PathLike[str] | Backend | Feed | Sequence[Feed] = "reference",
    shapes: Shapes | None = None,
    threads: int | None = None,
    precision: str = "fp32",
    backend: str | Backend = "cpu",
    passes: Iterable[str | Pass] | None = None,
    skip: Iterable[str] = (),
    atol: float = 1e-6,
    rtol: float | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Report:
    """Compile `model` with these options, run it, and find the cause of any difference.

    `inputs` is a dict, or several for several runs of one engine; without it the data is random,
    and has regions of zeros in a second run.
    `against` is a back end, or saved outputs: a file or a dict, or a list of dicts for several
    runs. A float may be off by `atol`, plus `rtol` times the largest magnitude in its output:
    1e-4, or 1e-2 in fp16. A reduced model that shows a fault is written under `out`.

    A decoder that gets no inputs, or only `input_ids`, is followed over several steps.

    An engine file is checked with its own options and on its own code, unless others are given.
    """
    program = Program(model, [])
    file = ORIGINS.get(program.graph)
    if file and (precision, backend, passes) == ("fp32", "cpu", None) and not skip:
        saved = saved_arguments(file.options, saved_backend(file))
        precision, backend = saved["precision"], saved["backend"]
        passes, skip = saved["passes"], saved["skip"]
    config = Config(
        backend=backend,
        passes=None if passes is None else [passes] if isinstance(passes, str) else list(passes),
        skip=[skip] if isinstance(skip, str) else list(skip),
        shapes=shapes,
        threads=threads,
        precision=precision,
        atol=atol,
        rtol=usual_rtol(precision) if rtol is None else rtol,
    )
    given = {} if inputs is None else inputs
    if isinstance(given, Mapping) and (steps := decoding_steps(program.graph, given, shapes)):
        return Verification(program.with_feeds(steps), config, against, out).report_on_steps()
    made = sample_inputs(program.graph, shapes) if inputs is None else {}
    program = program.with_feeds(_dicts(made if inputs is None else inputs, "inputs"))
    made_up = made.keys() - program.graph.defaults.keys()
    return Verification(program, config, against, out, made_up=made_up).report()


def usual_rtol(precision: str) -> float:
    return {"fp16": 1e-2, "bf16": 8e-2}.get(precision, 1e-4)


def _dicts(given: Any, what: str) -> list[Feed]:
    several = isinstance(given, Iterable) and not isinstance(given, Mapping)
    listed = list(given) if several else [given]
    if not listed or not all(isinstance(item, Mapping) for item in listed):
        raise InputError(f"{what} must be a dict from names to arrays, or a list of such dicts.")
    return listed


def _worst(judges: Sequence[Judge], results: Sequence[Feed]) -> list[Difference]:
    runs = [judge.differences(got) for judge, got in zip(judges, results, strict=True)]
    return [max(each, key=lambda d: (bool(d.problem), d.error)) for each in zip(*runs, strict=True)]


class Verification:
    """`say` is told what is going on. The inputs that were `made_up` get one more run."""

    def __init__(
        self,
        program: Program,
        config: Config,
        against: Any,
        out: str | os.PathLike[str] | None,
        say: Callable[[str], None] = lambda text: None,
        made_up: Collection[str] = (),
    ) -> None:
        self.program, self.config, self.say = program, config, say
        self.out = Path(out or default_folder())
        self.saved: list[Feed] | None = None
        self.other: Config | None = None
        if isinstance(against, os.PathLike) or (isinstance(against, str) and "." in against):
            against = read_tensors(Path(against))
        if not isinstance(against, str | Backend):
            self.saved, self.title = self._checked(_dicts(against, "against")), "the saved outputs"
        elif against == "reference":
            self.title = "the reference"
        else:
            engine = find_backend(against)
            plain = Config(atol=config.atol, rtol=config.rtol, threads=config.threads)
            self.other = replace(plain, backend=against, as_is=isinstance(engine, Peer))
            self.title = getattr(engine, "title", f"the {engine.name} back end")
        zeroed = {} if self.saved else with_zero_regions(program.graph, program.feeds[0], made_up)
        if zeroed:
            self.program = program.with_feeds([*program.feeds, {**program.feeds[0], **zeroed}])
        self.trial = Trial(self.program, config)

    def _checked(self, saved: list[Feed]) -> list[Feed]:
        names, runs = list(self.program.graph.outputs), len(self.program.feeds)
        if len(saved) != runs:
            raise InputError(f"There are inputs for {runs} runs, and outputs for {len(saved)}.")
        saved = [{names[0]: run[""]} if "" in run and len(names) == 1 else run for run in saved]
        for run in saved:
            if not run or not set(run) <= set(names):
                raise InputError(f"The saved outputs are {list(run)}, and the model's are {names}.")
        if any(run.keys() != saved[0].keys() for run in saved):
            raise InputError("The saved outputs must have the same names in every run.")
        return [{name: np.asarray(run[name]) for name in saved[0]} for run in saved]

    def _judges(self, expected: Sequence[Feed]) -> list[Judge]:
        pairs = zip(self.program.feeds, expected, strict=True)
        return [Judge(self.program.graph, feed, wanted, self.config) for feed, wanted in pairs]

    @cached_property
    def by_reference(self) -> list[Judge]:
        self.say("Running the reference")
        return self._judges(reference_outputs(self.program))

    def _by_other(self) -> list[Judge]:
        if self.other is None:
            return self._judges(self.saved) if self.saved else self.by_reference
        self.say(f"Running {self.title}")
        if isinstance(engine := find_backend(self.other.backend), Peer):
            require_safe(engine, self.program)
        return self._judges(list(map(Trial(self.program, self.other).open(), self.program.feeds)))

    @repeatable()
    def report(self) -> Report:
        """Stored code that fails is compared with a fresh compile, which can be taken apart."""
        graph = self.program.graph
        if graph in ORIGINS:
            options = self.trial.options()
            if engine := from_origin(graph, constrain(graph, options.shapes), options):
                return self._of_stored(engine)
        return self._of_compiled()

    def report_on_steps(self) -> Report:
        """For runs that are a decoder's steps."""
        report, program = self.report(), self.program
        if not (report.ok and (engine := self.trial.engine)):
            return report
        self.say("Running a stream")
        return with_stream_checked(report, engine, program.graph, program.feeds, self.config)

    def _of_stored(self, engine: Engine) -> Report:
        self.say("Running the stored code")
        self.trial.engine, error, results = engine, "", []
        try:
            results = list(map(engine.run, self.program.feeds))
        except FusewrightError as raised:
            error = f"{type(raised).__name__}: {raised}"
        outputs = [] if error else _worst(self._by_other(), results)
        if not error and not any(output.problem for output in outputs):
            self.trial.stages += [("input", self.program.graph), ("stored", engine.graph)]
            return Report("agrees", self.title, outputs, stored=True)
        fresh = self._of_compiled()
        verdicts = (judge(got)[0] for judge, got in zip(self.by_reference, results, strict=False))
        if fresh.verdict == "fault":
            return fresh
        if error or "mismatch" in verdicts:
            culprit = Culprit("file", "", (), "")
            return Report("fault", self.title, outputs, culprit, error, stored=True)
        fresh = replace(fresh, verdict="rounding") if fresh.verdict == "agrees" else fresh
        return replace(fresh, outputs=outputs, stored=True)

    def _of_compiled(self) -> Report:
        trial = self.trial
        self.say("Compiling and running")
        results: list[Feed] = []
        try:
            results.extend(map(trial.open(), self.program.feeds))
        except Exception as error:  # Unless the user's input caused it, it is a fault to explain.
            if self._is_users(error):
                raise
            trial.error, text = error, f"{type(error).__name__}: {error}"
            trial.conclude("error", text)
            report = Report("fault", self.title, [], error=text)
            return self._fault(self.by_reference[len(results)], report)
        judges = self._by_other()
        report = Report("agrees", self.title, _worst(judges, results))
        if not any(output.problem for output in report.outputs):
            return report

        self.say("Running in float64")
        for judge, got in zip(self.by_reference, results, strict=True):
            verdict, problem = judge(got)
            culprit = Kernels(trial, judge).alone() if verdict == "rounding" else None
            if verdict == "mismatch" or culprit:
                trial.conclude("mismatch", problem)
                return self._fault(judge, report, culprit)
        if all(judge(got)[0] != "mismatch" for judge, got in zip(judges, results, strict=True)):
            return replace(report, verdict="rounding")
        drawn = any(map(is_drawn, self.program.graph.nodes))
        report = replace(report, verdict="disagrees", random=drawn)
        if self.other is None:
            return report
        return self._with_evidence(report, Trial(self.program, self.other, verdict="mismatch"))[0]

    def _is_users(self, error: Exception) -> bool:
        """Whether the model, the options or the inputs are what is wrong."""
        if isinstance(error, UnsupportedError | MemoryError) or not self.trial.context.passes:
            return isinstance(error, FusewrightError | MemoryError)
        plain = compile(self.program.graph, backend="reference", shapes=self.config.shapes)
        try:
            for feed in self.program.feeds:
                plain.run(feed)
        except FusewrightError:
            return True
        return False

    def _fault(self, judge: Judge, report: Report, culprit: Culprit | None = None) -> Report:
        self.say("Looking for the first guilty pass or kernel")
        culprit = culprit or find_culprit(self.trial, judge)
        report = replace(report, verdict="fault", culprit=culprit)
        report, small = self._with_evidence(report, self.trial)
        self.say("Looking for passes to skip")
        return replace(report, skip=self._skip_that_helps(small, culprit))

    def _with_evidence(self, report: Report, trial: Trial) -> tuple[Report, Trial]:
        """The report with a reduced model and the nodes that it narrows things down to."""
        self.say("Reducing the model")
        nodes, small = report.culprit.nodes if report.culprit else (), trial
        with contextlib.suppress(UnsupportedError):  # The model has no ONNX form.
            small = reduced(trial, nodes)
            if small is not trial:
                kept = dict.fromkeys(n for node in small.program.graph.nodes for n in node.names)
                nodes = tuple(name for name in nodes if name in kept) or tuple(kept)
            note = "\n".join(replace(report, nodes=nodes).diagnosis())
            folder, replay = write_case(small.program, small.config, self.out, note)
            report = replace(report, folder=folder, replay=replay)
        return replace(report, nodes=nodes), small

    def _skip_that_helps(self, small: Trial, culprit: Culprit | None) -> list[str] | None:
        """Tried on the reduced model first, as that is quick, and then on the whole."""
        config, usual = self.config, find_backend(self.config.backend).default_passes()
        chosen = usual if config.passes is None else config.passes
        names = [name for name in dict.fromkeys(map(pass_name, chosen)) if name not in config.skip]
        names.reverse()  # To skip an early pass also stops the later ones that build on it.
        names.sort(key=lambda name: not culprit or name != culprit.name)
        checks = [(self.program, config, [judge.expected for judge in self.by_reference])]
        if small is not self.trial:
            checks.insert(0, (small.program, small.config, reference_outputs(small.program)))
        for more in [*([name] for name in names), *[names[::-1]] * (len(names) > 1)]:
            skip = [*config.skip, *more]
            if not any(attempt(p, replace(c, skip=skip), right).failed for p, c, right in checks):
                return skip
        return None
