"""Holding an accuracy budget: ranking layers by their harm, and returning the worst to float."""

from __future__ import annotations

import bisect
import inspect
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeAlias

from fusewright.engine.api import compile
from fusewright.engine.engine import Engine
from fusewright.engine.shapes import guess_sizes
from fusewright.errors import FusewrightError, InputError
from fusewright.ir.graph import Graph
from fusewright.passes.pipeline import Context
from fusewright.quant.agreement import Agreement
from fusewright.quant.conversion import QuantPlan, Simulated
from fusewright.quant.layers import Layer, layer_name
from fusewright.quant.report import Budget
from fusewright.quant.samples import Sample, Spool, Tracker

Metric: TypeAlias = Callable[..., float]
Run: TypeAlias = Callable[[Sample], Sample]

HELD_OUT = 4
"""One sample in this many is kept out of calibration."""
PROBES = range(2, 33)
"""How many calibration samples may rank the layers."""
RANKING_WORK = 1e12
"""The multiplications that ranking may spend, where `PROBES` leaves a choice."""


class BudgetError(FusewrightError):
    """No choice of int8 layers was found that holds the accuracy budget."""


def split(count: int) -> tuple[list[int], list[int]]:
    """The positions of the samples that calibrate, and of those that are held out."""
    if count < 2:
        raise InputError(
            "max_drop and finetune need at least 2 samples, as they hold some out. "
            "Give more, or split a batch into its rows."
        )
    held_out = list(range(min(HELD_OUT, count) - 1, count, HELD_OUT))
    return sorted(set(range(count)) - set(held_out)), held_out


class _DropMeter:
    """Compares a way to run the model with float32, on some of the samples."""

    def __init__(
        self,
        graph: Graph,
        samples: Sequence[Sample],
        positions: Sequence[int],
        metric: Metric | None,
        threads: int | None,
        progress: Tracker,
    ) -> None:
        engine = compile(graph, threads=threads)
        shown = progress(positions, "Running in float32")
        self._references = Spool(engine.run(samples[position]) for position in shown)
        self._slots = {position: slot for slot, position in enumerate(positions)}
        self._samples, self._metric, self._progress = samples, metric, progress
        self._agreement = Agreement(graph, self._references)

    def drops(self, run: Run, positions: Sequence[int], task: str) -> tuple[float, float, str]:
        """The drop in the metric, the drop in agreement, and what the first one measures."""
        losses: list[float] = []

        def pairs() -> Iterator[tuple[Sample, Sample]]:
            for position in self._progress(positions, task):
                expected = self._references[self._slots[position]]
                actual = run(self._samples[position])
                yield expected, actual
                if self._metric:
                    losses.append(_loss(self._metric, expected, actual, position))

        disagreement, where = self._agreement.drop(pairs())
        if self._metric:
            return sum(losses) / len(losses), disagreement, "the given metric"
        return disagreement, disagreement, f"agreement with float32, worst at {where}"


def _loss(metric: Metric, expected: Sample, actual: Sample, position: int) -> float:
    extra = {"index": position} if "index" in inspect.signature(metric).parameters else {}
    scores = [metric(expected, outputs, **extra) for outputs in (expected, actual)]
    try:
        best, got = map(float, scores)
    except (TypeError, ValueError):
        best = got = math.nan
    if not math.isfinite(best):
        raise InputError(
            f"The metric must return one finite number, but for the float32 outputs of sample "
            f"{position} it returned {scores[0]!r}."
        )
    return best - got if math.isfinite(got) else math.inf


def require_metric(metric: Metric) -> None:
    try:
        signature = inspect.signature(metric)
        signature.bind({}, {}, **({"index": 0} if "index" in signature.parameters else {}))
    except (TypeError, ValueError):
        raise InputError(
            "metric= takes a function of (float32 outputs, quantized outputs), two dicts, that "
            f"returns a number where higher is better, not {metric!r}."
        ) from None


def hold_budget(
    plan: QuantPlan,
    make: Callable[[QuantPlan, Collection[Layer]], Graph],
    samples: Sequence[Sample],
    max_drop: float,
    metric: Metric | None,
    threads: int | None,
    progress: Tracker,
) -> tuple[Graph, Budget, dict[Layer, float]]:
    """Return the most harmful layers to float until the metric drops by at most `max_drop`.

    `make` gives the graph in which some layers are int8. A simulation only guides the search: what
    is returned has been measured as it will run. With it come the layers that went back to float,
    and the drop that each causes alone.
    """
    calibrating, held_out = split(len(samples))
    known = evenly(calibrating, PROBES[-1])
    judge = _DropMeter(plan.graph, samples, [*held_out, *known], metric, threads, progress)

    def measured(layers: Collection[Layer]) -> tuple[Graph, float, str]:
        graph = make(plan, layers)
        run = compile(graph, threads=threads).run
        drop, _, measure = judge.drops(run, held_out, f"Checking {len(layers)} int8 layers")
        return graph, drop, measure

    graph, first_drop, measure = measured(plan.weights)
    if first_drop <= max_drop:
        return graph, Budget(max_drop, first_drop, first_drop, measure, len(held_out)), {}

    simulated = Simulated(plan)
    engine = compile(simulated.graph, threads=threads)

    probes, harm = evenly(known, probe_count(plan)), {}
    for number, layer in enumerate(plan.weights, 1):
        task = f"Ranking layer {number} of {len(plan.weights)}"
        drop, disagreement, _ = judge.drops(
            running(engine, simulated.feed({layer}, any)), probes, task
        )
        harm[layer] = max(drop, 0), disagreement
    ranked = sorted(harm, key=harm.__getitem__, reverse=True)

    def holds(count: int) -> bool:
        run, task = (
            running(engine, simulated.feed(set(ranked[count:]))),
            f"Trying {count} layers in float",
        )
        return judge.drops(run, held_out, task)[0] <= max_drop

    drop, last = first_drop, len(ranked) - 1
    count, stride = bisect.bisect(range(last), False, lo=min(1, last), key=holds), 1
    while count:
        graph, drop, measure = measured(ranked[count:])
        if drop <= max_drop:
            returned = {layer: harm[layer][0] for layer in ranked[:count]}
            return graph, Budget(max_drop, drop, first_drop, measure, len(held_out)), returned
        if count == last:
            break
        count, stride = min(count + stride, last), 2 * stride
    raise BudgetError(
        f"Cannot hold max_drop={max_drop:g}: with only the least harmful layer, "
        f"{layer_name(ranked[-1].node)!r}, in int8, the drop on {len(held_out)} held-out samples "
        f"is {drop:.3g} ({measure}). Allow a larger drop, give more or more typical data, or keep "
        "the model in float32."
    )


def running(engine: Engine, feed: Sample) -> Run:
    return lambda sample: engine.run({**sample, **feed})


def multiplications(plan: QuantPlan) -> dict[Layer, int]:
    """Those of each layer in a run, at a guess of the dynamic sizes."""
    estimate = Context(guess_sizes(plan.graph)).estimate
    return {y: estimate(y.node.output.size) * y.filters[0, 0].size for y in plan.weights}


def probe_count(plan: QuantPlan) -> int:
    work = sum(multiplications(plan).values())
    return min(max(int(RANKING_WORK / max(work * len(plan.weights), 1)), PROBES[0]), PROBES[-1])


def evenly(items: Sequence[int], count: int) -> list[int]:
    count = min(count, len(items))
    return [items[i * len(items) // count] for i in range(count)]
