"""Where the time of a run goes, kernel by kernel."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fusewright.backends import CpuBackend
from fusewright.backends.peers.delegate import native_part
from fusewright.engine.engine import Engine
from fusewright.ir.dims import Atom
from fusewright.ir.graph import Node
from fusewright.measure.units import show_seconds
from fusewright.ops.evaluator import input_sizes
from fusewright.ops.fused import is_group
from fusewright.runtime.runner import Runner, Timing

LEAST_RUNS, MOST_RUNS = 3, 200
FIGURES = ("time", "share", "GFLOP/s", "of peak")


def parts(node: Node) -> tuple[Node, ...]:
    """The nodes that were fused into `node`, or else itself."""
    return node.attrs["body"].nodes if is_group(node) else (node,)


def main_part(node: Node) -> Node:
    """The part that a kernel is built around."""
    anchors = [part for part in parts(node) if not part.op.formula and not part.op.index]
    return min(anchors, key=lambda part: not part.op.family, default=node)


def model_names(node: Node) -> tuple[str, ...]:
    """The model's nodes that `node` stands for, those of its main part first."""
    return tuple(dict.fromkeys((*main_part(node).names, *node.names)))


@dataclass(frozen=True)
class KernelTime:
    """The time and the arithmetic of one node in a run."""

    node: Node
    native: bool
    seconds: float
    flops: int

    @property
    def op(self) -> str:
        return main_part(self.node).op.name

    @property
    def title(self) -> str:
        first, *others = model_names(self.node) or ("(unnamed)",)
        return f"{first} +{len(others)}" if others else first

    def as_json(self) -> dict[str, Any]:
        return {
            "nodes": model_names(self.node),
            "op": self.op,
            "ops": [part.op.name for part in parts(self.node)],
            "native": self.native,
            "seconds": self.seconds,
            "flops": self.flops,
        }


@dataclass(frozen=True)
class Profile:
    kernels: list[KernelTime]
    """In execution order, each with its median time."""
    seconds: float
    peak: float
    """The operations that this machine does in a second, on as many threads."""
    sizes: Mapping[Atom, int]
    """The lengths that the inputs' dynamic axes had."""
    peak_format: str = "float32"
    """The numbers that the peak was measured with."""
    other_units: Mapping[Node, tuple[str, float]] = field(default_factory=dict)
    """The name and the peak of the unit, for each kernel that uses another."""

    def of_peak(self, kernels: Iterable[KernelTime]) -> float:
        """Each is measured against the peak of the unit that it uses."""
        kernels = list(kernels)
        least = sum(k.flops / self.other_units.get(k.node, ("", self.peak))[1] for k in kernels)
        return least / seconds if (seconds := _totals(kernels)[0]) else 0

    def peaks(self) -> str:
        units = {self.peak_format: self.peak, **dict(self.other_units.values())}
        return ", ".join(f"{peak / 1e9:.0f} GFLOP/s in {unit}" for unit, peak in units.items())

    def figures(self, kernels: list[KernelTime]) -> list[str]:
        """The `FIGURES` of `kernels` together."""
        (seconds, flops), used = _totals(kernels), self.of_peak(kernels)
        speed = [f"{flops / seconds / 1e9:.1f}", f"{used:.0%}"] if flops else ["", ""]
        return [show_seconds(seconds), f"{seconds / self.seconds:.1%}", *speed]

    def by_op(self) -> list[tuple[str, list[KernelTime]]]:
        """The kernels grouped by their op, slowest group first."""
        groups: dict[str, list[KernelTime]] = {}
        for kernel in self.kernels:
            groups.setdefault(kernel.op, []).append(kernel)
        return sorted(groups.items(), key=lambda item: -_totals(item[1])[0])

    def slowest(self, count: int | None) -> list[KernelTime]:
        return sorted(self.kernels, key=lambda kernel: -kernel.seconds)[:count]


def _totals(kernels: Iterable[KernelTime]) -> tuple[float, int]:
    figures = [(kernel.seconds, kernel.flops) for kernel in kernels]
    return sum(seconds for seconds, _ in figures), sum(flops for _, flops in figures)


def profile(engine: Engine, inputs: Mapping[str, Any], seconds: float) -> list[KernelTime]:
    """The median time of each kernel, in execution order. Empty if the back end has none."""
    runner = engine._executable
    if not isinstance(runner, Runner):
        return []
    arrays, deadline = engine._admission.admit(inputs), time.perf_counter() + seconds
    runs: list[list[Timing]] = []
    while len(runs) < LEAST_RUNS or (len(runs) < MOST_RUNS and time.perf_counter() < deadline):
        runs.append([])
        runner(arrays, None, runs[-1])
    return [
        KernelTime(step.node, step.native, statistics.median(s.seconds for s in steps), step.flops)
        for step, steps in zip(runs[0], zip(*runs, strict=True), strict=True)
    ]


def take_profile(
    engine: Engine, inputs: Mapping[str, Any], threads: int, seconds: float = 1.0
) -> Profile:
    kernels = profile(engine, inputs, seconds)
    sizes = input_sizes(engine._graph, engine._admission.admit(inputs), None)
    native = (engine._recipe and native_part(engine._recipe.backend)) or CpuBackend()
    peak = native.peak_flops(threads)
    others = native.other_units([kernel.node for kernel in kernels if kernel.flops], threads)
    return Profile(kernels, _totals(kernels)[0], peak, sizes, native.peak_format, others)
