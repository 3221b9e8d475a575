"""Where the time of a run goes, kernel by kernel."""

from __future__ import annotations

import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from fusewright.backends.cpu.program import Program, Timing
from fusewright.cli import terminal
from fusewright.engine.engine import Engine
from fusewright.errors import InputError
from fusewright.ir.graph import Node
from fusewright.ops.fused import is_group

LEAST_RUNS, MOST_RUNS = 3, 200


@dataclass(frozen=True)
class Kernel:
    """One step of a run, under the names of the model's nodes that it stands for."""

    nodes: tuple[str, ...]
    op: str
    ops: tuple[str, ...]
    native: bool
    seconds: float
    flops: int


def profile(engine: Engine, inputs: Mapping[str, Any], seconds: float) -> list[Kernel]:
    """The median time of each step, in execution order."""
    program = engine._executable
    if not isinstance(program, Program):
        raise InputError("This back end has no kernels to profile. Use --backend cpu.")
    arrays, deadline = engine._admission.admit(inputs), time.perf_counter() + seconds
    runs: list[list[Timing]] = []
    while len(runs) < LEAST_RUNS or (len(runs) < MOST_RUNS and time.perf_counter() < deadline):
        runs.append([])
        program(arrays, None, runs[-1])
    return [
        _kernel(steps[0], statistics.median(step.seconds for step in steps))
        for steps in zip(*runs, strict=True)
    ]


def _kernel(step: Timing, seconds: float) -> Kernel:
    parts: tuple[Node, ...] = step.node.attrs["body"].nodes if is_group(step.node) else (step.node,)
    main = next((part for part in parts if not part.op.formula and not part.op.index), step.node)
    names = tuple(dict.fromkeys((*main.names, *step.node.names)))
    ops = tuple(part.op.name for part in parts)
    return Kernel(names, main.op.name, ops, step.native, seconds, step.flops)


def show_profile(kernels: list[Kernel], peak: float, top: int) -> None:
    total = sum(kernel.seconds for kernel in kernels)
    if not total:
        terminal.say("\nThe model runs no kernels.")
        return

    def figures(group: list[Kernel]) -> list[str]:
        seconds, flops = sum(k.seconds for k in group), sum(k.flops for k in group)
        rate = flops / seconds if seconds else 0
        speed = [f"{rate / 1e9:.1f}", f"{rate / peak:.0%}"] if flops else ["", ""]
        return [terminal.show_seconds(seconds), f"{seconds / total:.1%}", *speed]

    numeric = ["time", "share", "GFLOP/s", "of peak"]
    by_op: dict[str, list[Kernel]] = {}
    for kernel in kernels:
        by_op.setdefault(kernel.op, []).append(kernel)
    ranked = sorted(by_op.items(), key=lambda item: -sum(k.seconds for k in item[1]))
    terminal.heading(f"Time by op. The measured peak is {peak / 1e9:.0f} GFLOP/s.")
    terminal.table(
        ["op", "count", *numeric],
        [[op, len(group), *figures(group)] for op, group in [*ranked, ("all", kernels)]],
        numeric=["count", *numeric],
    )

    slowest = sorted(kernels, key=lambda kernel: -kernel.seconds)[: top or None]
    terminal.heading(
        f"The slowest {len(slowest)} of {len(kernels)} kernels. --top 0 shows all."
        if len(slowest) < len(kernels)
        else "Time by kernel"
    )
    terminal.table(
        ["node", "op", *numeric],
        [[_title(kernel), kernel.op, *figures([kernel])] for kernel in slowest],
        numeric=numeric,
        optional="op",
        shorten="node",
    )


def _title(kernel: Kernel) -> str:
    first, *others = kernel.nodes or ("(unnamed)",)
    return f"{first} +{len(others)}" if others else first
