"""The command that times speech models, an LSTM and bare loops beside ONNX Runtime."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx.parser
import typer

from benchmarks import command, report, zoo
from benchmarks.tabular import PEER, TOLERANCE, measure
from fusewright.runtime.threads import thread_count

PIPER = "piper, 100 phonemes"
TOLERANCES = {PIPER: 1e-3}
LOOP = """<ir_version: 10, opset_import: ["": 20]>
loop (int64 rounds, float[64] x, float[1000, 64] table) => (float[%s] y)
    <bool yes = {1}, float half = {0.5}, int64 rows = {1000}, int64[2] one = {1, 1},
     int64[1] first = {0}> { %s }"""
BODY = """<body = round (int64 i, bool going, %s before) => (bool on, %s after) {
    on = Identity(going) %s }>"""
LOOPS = {
    "loop": (100_000, "64", "y = Loop(rounds, yes, x) %s", "float[64]",
             "scaled = Mul(before, half)  after = Add(scaled, x)"),
    "loop with a scatter": (20_000, "1000, 64", "y = Loop(rounds, yes, table) %s",
             "float[1000, 64]",
             "row = Mod(i, rows)  at = Reshape(row, one)  n = Cast<to = 1>(i)  new = Add(x, n) "
             "update = Unsqueeze(new, first)  after = ScatterND(before, at, update)"),
    "loop that appends": (2_000, "?, 64",
             "none = SequenceEmpty()  all = Loop(rounds, yes, none) %s "
             "y = ConcatFromSequence<axis = 0, new_axis = 1>(all)", "seq(float[64])",
             "n = Cast<to = 1>(i)  new = Add(x, n)  after = SequenceInsert(before, new)"),
}  # fmt: skip
"""The rounds, the result's shape, the nodes around the body, the state's type, and the body."""


def cases(folder: Path) -> Iterator[tuple[str, bytes, dict[str, Any]]]:
    rng = np.random.default_rng(0)
    noise = partial(rng.standard_normal, dtype=np.float32)
    frame = {"input": noise((1, 576)) / 10, "state": noise((2, 1, 128)) / 10, "sr": np.array(16000)}
    yield "silero_vad, one frame", zoo.silero(folder).read_bytes(), frame
    text = {"input": rng.integers(1, 100, (1, 100)), "input_lengths": np.array([100])}
    no_noise = {"scales": np.array([0, 1, 0], np.float32)}
    yield PIPER, zoo.piper(folder).read_bytes(), text | no_noise
    yield "lstm, 100 steps", zoo.lstm(folder).read_bytes(), {"x": noise((1, 100, 128))}
    for name, (rounds, shape, around, state, body) in LOOPS.items():
        model = onnx.parser.parse_model(LOOP % (shape, around % (BODY % (state, state, body))))
        inputs = {"rounds": np.array(rounds), "x": noise(64), "table": noise((1000, 64))}
        yield f"{name}, {rounds:,} rounds", model.SerializeToString(), inputs


def main(
    zoo: command.Zoo = command.DEFAULT_ZOO,
    threads: command.Threads = 2,
    seconds: command.Seconds = 3.0,
) -> None:
    """Time models with branches and loops. Exits with 1 if the outputs differ."""
    count = thread_count(threads)
    print(report.machine(count, peers=[PEER]) + "\n")
    table = [measure(*each, count, seconds) for each in list(cases(zoo))]
    print(report.markdown("Latency", table))
    if not all(row["error"] <= TOLERANCES.get(row["model"], TOLERANCE) for row in table):
        raise typer.Exit(1)


app = command.app_of(main)


if __name__ == "__main__":
    app(prog_name="python -m benchmarks.control")
