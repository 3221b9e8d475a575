"""Single layers beside the peers, to find the shapes that fall off a tuned path."""

from __future__ import annotations

import json as json_format
import math
import os
import re
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import onnx
import typer
from typer import Option

import fusewright as fw
from benchmarks import command, report
from benchmarks.layer_shapes import LAYERS, Layer
from benchmarks.measurements import ORACLE, OURS, PEERS, Row
from fusewright.backends import OnnxRuntimeBackend, OpenVinoBackend
from fusewright.errors import InputError
from fusewright.measure.profile import main_part
from fusewright.measure.timing import open_peer, race
from fusewright.runtime.threads import thread_count

SHORT = 2
"""The copies of a layer in the model whose time is subtracted."""
WORK = 2e8
"""What the further copies should add up to, in operations: about a millisecond."""
PER_NUMBER = 40
"""The operations that reading or writing one number counts as."""
PAUSE = 0.003
"""Enough between engines, because ONNX Runtime is told to stop spinning after a run."""
TOLERANCE = 1e-4


def measure(layer: Layer, threads: int, seconds: float) -> Row:
    """The time of one more copy of `layer`, in which calls and changes of layout cancel."""
    work = layer.flops + PER_NUMBER * (math.prod(layer.shape) + layer.weights)
    more = min(max(round(WORK / work), 3), 16)
    inputs = {"x": np.random.default_rng(0).standard_normal(layer.input_shape, np.float32)}
    calls: dict[str, Callable[[], Any]] = {}
    kernels = []
    with tempfile.TemporaryDirectory() as folder:
        for length, copies in (("short", SHORT), ("long", SHORT + more)):
            onnx.save(layer.model(copies), file := Path(folder, f"{length}.onnx"))
            engine = fw.compile(file, threads=threads)
            kernels.append(Counter(main_part(node).op.name for node in engine.graph.nodes))
            calls[f"{OURS} {length}"] = partial(engine.run, inputs)
            for peer in (OnnxRuntimeBackend(), OpenVinoBackend()):
                session = open_peer(peer, file, inputs, threads)
                calls[f"{peer.name} {length}"] = partial(session, inputs)
    (got,), (expected,) = calls[f"{OURS} short"]().values(), calls[f"{ORACLE} short"]()
    best = {name: min(t.round_medians) for name, t in race(calls, seconds, pause=PAUSE).items()}
    times = {}
    for name in (OURS, *PEERS):
        added = best[f"{name} long"] - best[f"{name} short"]
        times[name] = added / more if added > 0 else best[f"{name} long"] / (SHORT + more)
    peer_time = min(times[name] for name in PEERS)
    return {
        "layer": layer.name,
        **{f"{name} µs": 1e6 * each for name, each in times.items()},
        "speed-up": peer_time / times[OURS],
        "GFLOP/s": layer.flops / times[OURS] / 1e9,
        "peer's GFLOP/s": layer.flops / peer_time / 1e9,
        "error": float(np.abs(got - expected).max() / np.abs(expected).max()),
        "kernels": ", ".join(kernels[1] - kernels[0]),
    }


def _matching(pattern: str) -> list[Layer]:
    try:
        chosen = [layer for name, layer in LAYERS.items() if re.search(pattern, name)]
    except re.error as error:
        raise InputError(f"--filter {pattern!r} is no regular expression: {error}.") from None
    if not chosen:
        raise InputError(f"No layer's name matches {pattern!r}. --list shows the names.")
    return chosen


def main(
    pattern: Annotated[
        str, Option("--filter", "-k", metavar="REGEX", help="Only layers whose names match.")
    ] = "",
    names: Annotated[bool, Option("--list", help="Print the names, and time nothing.")] = False,
    worst: Annotated[int, Option(min=0, metavar="N", help="Rows in the last table.")] = 15,
    threads: command.Threads = 2,
    seconds: command.Seconds = 0.1,
    json: command.JsonFile = None,
) -> None:
    """Time single layers beside ONNX Runtime and OpenVINO, and list those furthest behind.

    \b
    Example:
      python -m benchmarks.layers --filter 'depthwise 5x5|narrow' --seconds 0.5
    """
    layers, threads, rows = _matching(pattern), thread_count(threads), []
    if names:
        print(*(layer.name for layer in layers), sep="\n")
        return
    print(report.machine(threads) + "\n")
    with command.progress() as announce:
        for number, layer in enumerate(layers, 1):
            announce(f"{number} of {len(layers)}: {layer.name}")
            rows.append(measure(layer, threads, seconds))
    print(report.markdown("Time of one layer", rows))
    if 0 < worst < len(rows):
        behind = sorted(rows, key=lambda row: row["speed-up"])[:worst]
        print(report.markdown("The least speed-ups", behind))
    if json:
        json.write_text(json_format.dumps(rows, indent=1))
    if wrong := [row["layer"] for row in rows if not row["error"] <= TOLERANCE]:
        print("FAILED: these differ from ONNX Runtime:", *wrong, sep="\n")
        raise typer.Exit(1)


app = command.app_of(main)

if __name__ == "__main__":
    os.environ["FUSEWRIGHT_CACHE"] = "off"
    app(prog_name="python -m benchmarks.layers")
