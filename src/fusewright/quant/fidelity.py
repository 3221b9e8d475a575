"""Without a budget: measuring the agreement with float32, and sparing the layers that ruin it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from fusewright.engine.api import compile
from fusewright.ir.graph import Graph
from fusewright.ir.op import Array
from fusewright.quant.agreement import Agreement
from fusewright.quant.conversion import Quantized, QuantPlan, Simulated
from fusewright.quant.layers import Layer
from fusewright.quant.report import POOR, Fidelity
from fusewright.quant.samples import Sample, Spool, Tracker
from fusewright.quant.search import Run, evenly, multiplications, probe_count, running

MEASURED = 64
"""The most samples that the agreement is measured on."""
FEW_SAMPLES = 8
"""Fewer may be a row each, which say too little of a channel's variance to judge by."""
MOST_PROBES = 16
"""The most samples that rank the layers."""
AIM = 0.003
"""The drop at which no further layer is spared."""
MOST_SPARED = 0.1
"""The share of the layers' work that may stay float."""
OUTSIZED = 2
"""A layer is spared if its share of the remaining error is this many times that of the work."""
NOTICEABLE = 0.02
"""The least share of the remaining error that a layer is spared for."""
WEIGHT_COST = 16
"""The multiplications that take as long as fetching one weight."""


class Comparison:
    """Some of the samples, with their float32 outputs."""

    def __init__(
        self, graph: Graph, samples: Spool, threads: int | None, progress: Tracker
    ) -> None:
        self.threads, self._progress = threads, progress
        self._samples = samples.pick(evenly(range(len(samples)), MEASURED))
        shown = progress(self._samples, "Running in float32")
        self._expected = Spool(map(compile(graph, threads=threads).run, shown))
        self._agreement = Agreement(graph, self._expected, len(samples) >= FEW_SAMPLES)
        self._scores = _class_scores(graph)

    def _pairs(self, run: Run, count: int, task: str) -> Iterator[tuple[Sample, Sample]]:
        for position in self._progress(evenly(range(len(self._samples)), count), task):
            yield self._expected[position], run(self._samples[position])

    def drop(self, run: Run, count: int, task: str) -> float:
        """That of the worst output, on `count` samples."""
        return self._agreement.drop(self._pairs(run, count, task), whole=True)[0]

    def measure(self, graph: Graph) -> Fidelity:
        run = compile(graph, threads=self.threads).run
        outputs = Spool(actual for _, actual in self._pairs(run, MEASURED, "Comparing"))

        def pairs() -> Iterator[tuple[Sample, Sample]]:
            return zip(self._expected, outputs, strict=True)

        name = self._scores
        same = _same_top((want[name], got[name]) for want, got in pairs()) if name else None
        output, channel = (self._agreement.drop(pairs(), whole) for whole in (True, False))
        return Fidelity(len(outputs), *output, *channel, name, same)


def _class_scores(graph: Graph) -> str | None:
    """The first output, if it may hold a score for each class in a row for each sample."""
    name, y = next(iter(graph.outputs.items()))
    is_matrix = y.ranked and y.rank == 2 and y.dtype.kind == "f"
    return name if is_matrix and isinstance(y.shape[1], int) and y.shape[1] > 1 else None


def _same_top(pairs: Iterable[tuple[Array, Array]]) -> float | None:
    """None if there are no rows, or their number depends on the data, as a detector's does."""
    hits = rows = 0
    for want, got in pairs:
        if want.shape != got.shape:
            return None
        hits, rows = hits + int(np.sum(want.argmax(1) == got.argmax(1))), rows + len(want)
    return hits / rows if rows else None


def spare_layers(
    plan: QuantPlan, graph: Graph, comparison: Comparison
) -> tuple[Graph, Fidelity, Sequence[Layer]]:
    """`graph`, in which all of the plan's layers are int8, or a better one with a few in float.

    With it come its agreement, and the layers that were spared.
    """
    first = comparison.measure(graph)
    if first.drop <= POOR or len(plan.weights) < 2:
        return graph, first, []
    simulated, probes = Simulated(plan), min(probe_count(plan), MOST_PROBES)
    engine, harm = compile(simulated.graph, threads=comparison.threads), {}
    for number, layer in enumerate(plan.weights, 1):
        run = running(engine, simulated.feed({layer}, any))
        harm[layer] = comparison.drop(run, probes, f"Ranking layer {number} of {len(plan.weights)}")
    work = {
        layer: count + WEIGHT_COST * layer.filters.size
        for layer, count in multiplications(plan).items()
    }
    if spared := outsized(harm, work):
        better = Quantized(plan, [layer for layer in plan.weights if layer not in spared]).graph
        if (second := comparison.measure(better)).drop < first.drop:
            return better, second, spared
    return graph, first, []


def outsized(harm: Mapping[Layer, float], work: Mapping[Layer, float]) -> Sequence[Layer]:
    """The layers that cause much of the error and do little of the work. Errors add up."""
    total, spared = sum(work.values()), []
    error, allowance = sum(harm.values()), MOST_SPARED * total
    for layer in sorted(harm, key=lambda layer: -harm[layer] / work[layer]):
        if error <= AIM or harm[layer] / error < OUTSIZED * work[layer] / total:
            break
        if work[layer] <= allowance and harm[layer] >= NOTICEABLE * error:
            spared.append(layer)
            error, allowance = error - harm[layer], allowance - work[layer]
    return spared
