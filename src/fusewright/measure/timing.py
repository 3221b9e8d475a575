"""Timing engines fairly: in alternating rounds, in one process, on the same data."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fusewright.backends import OnnxRuntimeBackend, OpenVinoBackend, find_backend
from fusewright.backends.peers.peer import Peer, Session
from fusewright.engine.shapes import Range
from fusewright.errors import InputError
from fusewright.ir.dims import MAX_SIZE
from fusewright.ir.graph import Graph

ROUNDS = 5
PAUSE = 0.2
"""Seconds between engines, for the threads of the last one to stop spinning."""
AS_IT_COMES = "openvino default"
"""OpenVINO left to choose its number formats: bfloat16, where the processor multiplies that."""


@dataclass
class Times:
    """The seconds of each call, and the processor time of all threads over all calls."""

    samples: list[float] = field(default_factory=list)
    cpu_seconds: float = 0.0
    round_medians: list[float] = field(default_factory=list)

    @property
    def p50(self) -> float:
        return statistics.median(self.samples)

    @property
    def p99(self) -> float:
        return float(np.percentile(self.samples, 99))


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    began = time.perf_counter()
    result = call()
    return result, time.perf_counter() - began


def race(
    calls: Mapping[str, Callable[[], object]],
    seconds: float,
    announce: Callable[[str], None] = lambda text: None,
    pause: float | None = None,
) -> dict[str, Times]:
    """Time each of `calls` for about `seconds` in all. A round's first call only warms up."""
    times, pause = {name: Times() for name in calls}, PAUSE if pause is None else pause
    for number in range(ROUNDS):
        for name, call in calls.items():
            announce(f"Timing {name}, round {number + 1} of {ROUNDS}")
            time.sleep(pause if len(calls) > 1 else 0)
            call()
            samples, clock = list[float](), time.perf_counter
            cpu, deadline = time.process_time(), clock() + seconds / ROUNDS
            while True:
                began = clock()
                call()
                ended = clock()
                samples.append(ended - began)
                if ended >= deadline:
                    break
            times[name].cpu_seconds += time.process_time() - cpu
            times[name].samples += samples
            times[name].round_medians.append(statistics.median(samples))
    return times


def left_dynamic(graph: Graph, inputs: Mapping[str, Any]) -> dict[str, Range]:
    """A `shapes=` that tunes the code for `inputs` and leaves every dynamic axis dynamic."""
    return {
        v.name: Range(min=[0] * v.rank, opt=inputs[v.name].shape, max=[MAX_SIZE] * v.rank)
        for v in graph.inputs
        if v.ranked and v.rank == inputs[v.name].ndim
    }


def find_peer(name: str) -> Peer:
    """The installed peer of this name, in float32 and otherwise as its users get it."""
    peer = find_backend("openvino" if name == AS_IT_COMES else name)
    if not isinstance(peer, Peer):
        raise InputError(f"Cannot time against {name!r}. Use onnxruntime or openvino.")
    if isinstance(peer, OnnxRuntimeBackend):
        peer.config["session.force_spinning_stop"] = "0"
    if isinstance(peer, OpenVinoBackend) and name == AS_IT_COMES:
        peer.config.clear()
    peer.identity()
    return peer


def open_peer(peer: Peer, file: Path, inputs: Mapping[str, Any], threads: int) -> Session:
    """`peer` on `file`, told that the shapes are those of `inputs`."""
    extents = {name: [(n, n, n) for n in array.shape] for name, array in inputs.items()}
    return peer.open(file, extents, threads)


def peak_memory() -> int | None:
    """The most bytes that this process has had resident, where the system tells."""
    if sys.platform == "win32":
        return None
    if (status := Path("/proc/self/status")).exists():  # ru_maxrss would count the parent's too.
        for line in status.read_text(errors="replace").splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
