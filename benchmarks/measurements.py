"""What is measured. Each function gives the rows that one model adds to one table."""

from __future__ import annotations

import multiprocessing
import os
import random
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx

import fusewright as fw
from benchmarks.data import Inputs
from benchmarks.zoo import Model, Shape
from fusewright.backends import CpuBackend
from fusewright.backends.peers.peer import Session
from fusewright.measure.counts import all_nodes
from fusewright.measure.profile import profile
from fusewright.measure.timing import (
    AS_IT_COMES,
    PAUSE,
    find_peer,
    left_dynamic,
    open_peer,
    race,
    timed,
)
from fusewright.scan.compare import compare
from fusewright.scan.verification import usual_rtol

Row = dict[str, Any]

OURS, ORACLE = "fusewright", "onnxruntime"
PEERS = (ORACLE, "openvino")
SAMPLES = 24
STREAM_BLOCK = 20
"""Shapes that one engine runs before the next takes its turn."""


@dataclass
class Bench:
    zoo: Path
    threads: int
    seconds: float
    stream_length: int
    announce: Callable[[str], None] = lambda text: None
    failures: list[str] = field(default_factory=list)
    precision: str = "fp32"
    as_it_comes: bool = False
    """Whether OpenVINO also runs in the precision that it chooses."""

    @property
    def rivals(self) -> tuple[str, ...]:
        """The peers that a speed-up is over. In 16 bits, the peers may round too."""
        return PEERS if self.precision == "fp32" else (*PEERS, AS_IT_COMES)

    def tolerance(self, model: Model) -> float:
        if self.precision == "fp32":
            return model.tolerance
        return max(model.tolerance, usual_rtol(self.precision))

    def compile(self, model: Model, shape: Shape, threads: int) -> fw.Engine:
        self.announce(f"Compiling {model.name}")
        return _compile(model.file(self.zoo), model.inputs(shape), threads, self.precision)

    def peers(self, model: Model, inputs: Inputs, threads: int) -> dict[str, Session]:
        """With the shapes of `inputs` fixed. Without any inputs, the shapes stay dynamic."""
        file = model.file(self.zoo)
        names = (*PEERS, AS_IT_COMES) if self.as_it_comes else self.rivals
        return {name: open_peer(find_peer(name), file, inputs, threads) for name in names}

    def error(self, model: Model, got: dict[str, Any], expected: Sequence[Any]) -> float:
        """Against ONNX Runtime's outputs, over their largest magnitude. Too much is a failure."""
        pairs = zip(got.items(), expected, strict=True)
        differences = [compare(*ours, theirs, 0, self.tolerance(model)) for ours, theirs in pairs]
        self.failures += [f"{model.name}: {d}" for d in differences if d.problem]
        return max(d.error / (d.scale or 1) for d in differences)

    def race(self, model: Model, inputs: Inputs, threads: int, **ours: fw.Engine) -> Row:
        """Median times, the speed over the faster peer's with its spread, and the error."""
        peers = self.peers(model, inputs, threads)
        runs = {name: engine.run for name, engine in ours.items()} | peers
        calls = {name: partial(run, inputs) for name, run in runs.items()}
        times = race(calls, self.seconds, lambda text: self.announce(f"{model.name}: {text}"))
        row = self.standings({name: 1e3 * each.p50 for name, each in times.items()}, "ms")
        faster = min((times[name] for name in self.rivals), key=lambda each: each.p50)
        row["spread"] = spread(faster.round_medians, times[OURS].round_medians)
        expected = peers[ORACLE](inputs)
        row["error"] = self.error(model, ours[OURS].run(inputs), expected)
        if AS_IT_COMES in peers:
            for name in ("openvino", AS_IT_COMES):
                row[f"{name} error"] = _peer_error(peers[name](inputs), expected)
        return row

    def standings(self, times: dict[str, float], unit: str) -> Row:
        lead = min(times[name] for name in self.rivals) / times[OURS]
        return {f"{name} {unit}": each for name, each in times.items()} | {"speed-up": lead}


def _peer_error(got: Sequence[Any], expected: Sequence[Any]) -> float:
    differences = (compare("", *pair, 0, 0) for pair in zip(got, expected, strict=True))
    return max(d.error / (d.scale or 1) for d in differences)


def _compile(file: Path, inputs: Inputs, threads: int, precision: str) -> fw.Engine:
    graph = fw.load(file)
    return fw.compile(
        graph, shapes=left_dynamic(graph, inputs), threads=threads, precision=precision
    )


def spread(dividends: Iterable[float], divisors: Iterable[float]) -> tuple[float, float]:
    """The least and the greatest ratio of two figures that were measured in the same round."""
    ratios = [dividend / divisor for dividend, divisor in zip(dividends, divisors, strict=True)]
    return min(ratios), max(ratios)


def speed(bench: Bench, model: Model) -> Iterator[Row]:
    """Latency at batch 1"""
    inputs, engine = model.inputs(model.shape), bench.compile(model, model.shape, bench.threads)
    row = bench.race(model, inputs, bench.threads, fusewright=engine)
    time.sleep(PAUSE)
    rate = sum(kernel.flops for kernel in profile(engine, inputs, 0)) / row[f"{OURS} ms"] * 1e3
    share = rate / CpuBackend().peak_flops(bench.threads)
    yield {"shape": model.shape, **row, "GFLOP/s": rate / 1e9, "share of peak": share}


def one_thread(bench: Bench, model: Model) -> Iterator[Row]:
    """Latency on one thread, and what more threads gain"""
    alone, team = (bench.compile(model, model.shape, count) for count in (1, bench.threads))
    row = bench.race(model, model.inputs(model.shape), 1, fusewright=alone, team=team)
    together = row.pop("team ms")
    yield row | {f"{bench.threads} threads' gain": row[f"{OURS} ms"] / together}


def batch(bench: Bench, model: Model) -> Iterator[Row]:
    """Latency at batch 8"""
    engine = bench.compile(model, model.batch(8), bench.threads)
    yield bench.race(model, model.inputs(model.batch(8)), bench.threads, fusewright=engine)


def accuracy(bench: Bench, model: Model) -> Iterator[Row]:
    """Error against ONNX Runtime, over the output's largest magnitude, from one compile"""
    engine = bench.compile(model, model.shape, bench.threads)
    oracle = open_peer(find_peer(ORACLE), model.file(bench.zoo), {}, bench.threads)
    for shape in sorted({model.shape, model.batch(3), *model.also_checked_at}):
        inputs = model.inputs(shape)
        error = bench.error(model, engine.run(inputs), oracle(inputs))
        yield {"shape": shape, "error": error, "allowed error": bench.tolerance(model)}


def rounding(bench: Bench, model: Model) -> Iterator[Row]:
    """Errors over many inputs: the median of the largest in each, and the root mean square"""
    engine = bench.compile(model, model.shape, bench.threads)
    many = model.inputs(model.batch(SAMPLES))
    samples = [{name: x[i : i + 1] for name, x in many.items()} for i in range(SAMPLES)]
    peers = bench.peers(model, samples[0], bench.threads)
    expected = np.array([np.array(peers[ORACLE](each)[0]).ravel() for each in samples])
    runs = {OURS: lambda inputs: list(engine.run(inputs).values()), "openvino": peers[[*peers][-1]]}
    row = {}
    for name, run in runs.items():
        errors = np.array([np.array(run(each)[0]).ravel() for each in samples]) - expected
        row[f"{name} largest error"] = float(np.median(abs(errors).max(1) / abs(expected).max(1)))
        row[f"{name} mean error"] = float(np.linalg.norm(errors) / np.linalg.norm(expected))
    yield row


def compiling(bench: Bench, model: Model) -> Iterator[Row]:
    """Loading and compiling in a new process, and the first run at a new shape"""
    bench.announce(f"Compiling {model.name}")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        file = model.file(bench.zoo)
        yield fresh.submit(_cold_start, model, file, bench.threads, bench.precision).result()


def _cold_start(model: Model, file: Path, threads: int, precision: str) -> Row:
    os.environ["FUSEWRIGHT_CACHE"] = "off"
    inputs = model.inputs(model.shape)
    engine, seconds = timed(lambda: _compile(file, inputs, threads, precision))
    engine.run(inputs)
    stalls = []
    for shape in (model.batch(2), model.batch(3), *model.also_checked_at):
        run = partial(engine.run, model.inputs(shape))
        stalls.append(timed(run)[1] - timed(run)[1])
    nodes = list(all_nodes(engine.graph))
    commonest = Counter(node.op.name for node in nodes).most_common()
    return {
        "load and compile s": seconds,
        "new shape's worst extra ms": 1e3 * max(stalls),
        "fallback nodes": sum(not CpuBackend().is_native(node) for node in nodes),
        "nodes": ", ".join(f"{count} {op}" for op, count in commonest),
    }


def stream(bench: Bench, model: Model) -> Iterator[Row]:
    """Total time for a stream of different shapes, each seen once"""
    if not model.stream:
        return
    shapes = random.Random(0).sample(model.stream, min(bench.stream_length, len(model.stream)))
    engine = bench.compile(model, model.shape, bench.threads)
    runs: dict[str, Callable[[Inputs], Any]] = {OURS: engine.run}
    runs |= bench.peers(model, {}, bench.threads)
    totals, worst = dict.fromkeys(runs, 0.0), 0.0
    with mock.patch.object(
        CpuBackend, "compile_regions", autospec=True, side_effect=CpuBackend.compile_regions
    ) as loading_code:
        for start in range(0, len(shapes), STREAM_BLOCK):
            bench.announce(f"{model.name}: shape {start + 1} of {len(shapes)}")
            block = [model.inputs(shape) for shape in shapes[start : start + STREAM_BLOCK]]
            outputs = {}
            for name, run in runs.items():
                time.sleep(PAUSE)
                outputs[name], seconds = timed(partial(list, map(run, block)))
                totals[name] += seconds
            worst = max(worst, *map(partial(bench.error, model), outputs[OURS], outputs[ORACLE]))
    compiled = loading_code.call_count
    standings = bench.standings(totals, "s")
    yield {"shapes": len(shapes), **standings, "error": worst, "compiles": compiled}


def overhead(bench: Bench) -> Iterator[Row]:
    """One call of a one-node model"""
    header = '<ir_version: 8, opset_import: ["" : 17]>'
    proto = onnx.parser.parse_model(
        f"{header} g (float[n, 8] x) => (float[n, 8] y) {{y = Relu(x)}}"
    )
    inputs = {"x": np.linspace(-1, 1, 8, dtype=np.float32)[None]}
    model = Model("relu", lambda path: onnx.save(proto, path, "protobuf"), lambda _: inputs, (1, 8))
    with tempfile.TemporaryDirectory() as folder:
        own = replace(bench, zoo=Path(folder))
        engine = own.compile(model, model.shape, bench.threads)
        row = own.race(model, inputs, bench.threads, fusewright=engine)
    times = {name: 1e3 * row[f"{name} ms"] for name in (OURS, *bench.rivals)}
    yield bench.standings(times, "µs") | {"spread": row["spread"]}


PER_MODEL = {
    "speed": speed,
    "threads": one_thread,
    "batch": batch,
    "accuracy": accuracy,
    "rounding": rounding,
    "compile": compiling,
    "stream": stream,
}
