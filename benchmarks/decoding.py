"""The command that times decoders beside onnxruntime-genai, ONNX Runtime and llama.cpp."""

from __future__ import annotations

import json
import math
import os
import re
import runpy
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import numpy as np
import typer
from typer import Argument, Option

import fusewright as fw
from benchmarks import command, report
from benchmarks.measurements import OURS, Row, spread
from fusewright.errors import InputError, UnsupportedError
from fusewright.generate.decoder import POSITIONS, Decoder
from fusewright.generate.folder import Folder
from fusewright.generate.text import Tokenizer
from fusewright.measure.timing import PAUSE, ROUNDS, timed
from fusewright.runtime.threads import thread_count

HERE = Path(__file__).parent
GENAI, ORT, LLAMA = "onnxruntime-genai", "onnxruntime", "llama.cpp"
PROBE_BYTES = 1 << 30
"""Far more than any processor's caches hold."""


@dataclass(frozen=True)
class Case:
    way: str
    """`generator`, `plain` runs, or `whisper` through Optimum."""
    file: str
    context: int = 0

    def __str__(self) -> str:
        return f"{self.way} {self.file} {self.context or ''}".strip()


CASES = [
    Case("generator", "genai_int4/model.onnx", 32),
    Case("generator", "genai_int4/model.onnx", 1000),
    Case("generator", "genai_fp32/model.onnx", 1000),
    Case("plain", "smollm2/model_q4.onnx", 1000),
    Case("plain", "genai_int4/model.onnx", 32),
    *(Case("plain", f"{at}/model.onnx", n) for at in ("smollm2", "genai_fp32") for n in (32, 1000)),
    Case("whisper", "whisper"),
]


def bandwidth(threads: int) -> float:
    """The most bytes that so many threads were seen to read in a second."""
    parts = np.array_split(np.ones(PROBE_BYTES // 8, np.int64), threads)
    with ThreadPoolExecutor(threads) as pool:
        return PROBE_BYTES / min(timed(lambda: [*pool.map(np.max, parts)])[1] for _ in range(7))


@dataclass(frozen=True)
class Model:
    """What the workers and the table need to know of a decoder."""

    job: dict[str, Any]
    file_bytes: int
    read_bytes: int
    """Of the weights that each token reads: all but the tables that it only looks up."""
    position_bytes: int
    is_quantized: bool

    @classmethod
    def of(cls, file: Path) -> Model:
        graph = Folder(file).graph()
        decoder = Decoder(graph)
        inputs, caches, position_bytes = {v.name: v for v in graph.inputs}, {}, 0
        for output, name in decoder.carry.items():
            _, *sizes = graph.outputs[output].shape
            shape = [1, *(size if isinstance(size, int) else 0 for size in sizes)]
            caches[output] = name, shape, inputs[name].dtype.name
            position_bytes += math.prod(filter(None, shape)) * inputs[name].dtype.itemsize
        read = {
            value.data.ctypes.data: value.data.nbytes
            for value in graph.constants
            if any(user and user.op.name != "Gather" for user in graph.users[value])
        }
        return cls(
            {"caches": caches, "positions": POSITIONS in inputs},
            sum(path.stat().st_size for path in file.parent.glob(f"{file.name}*")),
            sum(read.values()),
            position_bytes,
            "dequantize_blocks" in graph.op_types(),
        )


class Worker:
    def __init__(self, stack: ExitStack, engine: str, python: Path, job: dict[str, Any]) -> None:
        self.engine, self.answers = engine, list[dict[str, Any]]()
        self._log = stack.enter_context(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        ours = str(Path(fw.__file__).parents[1])
        quiet = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1", "OPENBLAS_NUM_THREADS": "1"}
        self._process = subprocess.Popen(
            [python, "-P", HERE / "decoding_worker.py"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env={**os.environ, **quiet, "PYTHONPATH": ours},
        )
        stack.enter_context(self._process)
        stack.callback(self._process.kill)
        self.ask(job | {"engine": engine})

    def ask(self, request: Any) -> dict[str, Any]:
        print(json.dumps(request), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            status, _ = self._process.wait(), self._log.seek(0)
            said = "\n".join(self._log.read().splitlines()[-3:])
            raise UnsupportedError(f"{self.engine} ended with status {status}:\n{said}")
        return json.loads(line)

    def seconds(self, part: slice) -> list[float]:
        """For each round."""
        return [median(answer["seconds"][part]) for answer in self.answers]


def take_turns(workers: list[Worker], prompts: list[list[int]]) -> None:
    """The first prompt only warms up."""
    for prompt in prompts:
        for worker in workers:
            time.sleep(PAUSE)
            worker.answers.append(worker.ask(prompt))
    for worker in workers:
        del worker.answers[0]


def prompts_for(file: Path, length: int, count: int) -> list[list[int]]:
    """Each starts otherwise than the last, so that no engine can keep a prefix."""
    ids = Tokenizer(Folder(file)).encode((HERE / "sentences.txt").read_text(encoding="utf-8"))
    starts = [ids.index(token) for token in dict.fromkeys(ids)]
    return [list(islice(cycle(ids), at, at + length)) for at in islice(cycle(starts), count)]


def compared(case: Case, ours: Worker, peer: Worker, part: slice) -> Row:
    mine, theirs = ours.seconds(part), peer.seconds(part)
    return {
        "case": str(case),
        "peer": peer.engine,
        f"{OURS} ms": 1e3 * median(mine),
        "peer ms": 1e3 * median(theirs),
        "speed-up": median(theirs) / median(mine),
        "spread": spread(theirs, mine),
    }


def same_answers(ours: Worker, peer: Worker) -> int:
    return sum(a["tokens"] == b["tokens"] for a, b in zip(ours.answers, peer.answers, strict=True))


def whisper_features(folder: Path, audio: Path | None) -> np.ndarray:
    example = runpy.run_path(str(HERE.parent / "examples/whisper_transcript.py"))
    length = example["SECONDS"] * example["RATE"]
    noise = np.random.default_rng(0).normal(0, 0.1, length)
    sound = example["read_audio"](str(audio))[:length] if audio else noise
    return example["log_mel"](sound, Folder(folder).settings("config.json")["num_mel_bins"])


Python = Annotated[
    Path, Option(metavar="FILE", help="The Python that has it. By default this one.")
]


def main(
    folder: Annotated[Path, Argument(help="With genai_int4, genai_fp32, smollm2 and whisper.")],
    filter: Annotated[str, Option(metavar="REGEX", help="Only the cases that match.")] = "",
    genai: Python = Path(sys.executable),
    optimum: Python = Path(sys.executable),
    llama: Python = Path(sys.executable),
    gguf: Annotated[Path | None, Option(metavar="FILE", help="Q4_0, for llama.cpp.")] = None,
    audio: Annotated[Path | None, Option(metavar="FILE", help="A WAV file, for Whisper.")] = None,
    tokens: Annotated[int, Option(min=1, help="How many to time after each prompt.")] = 32,
    rounds: Annotated[int, Option(min=1)] = ROUNDS,
    threads: command.Threads = 2,
    json_file: Annotated[Path | None, Option("--json", metavar="FILE")] = None,
) -> None:
    """Time tokens, prompts and a transcript. Exits with 1 if a float model's tokens differ."""
    try:
        cases = [c for c in CASES if re.search(filter, str(c)) and (folder / c.file).exists()]
    except re.error as error:
        raise InputError(f"--filter {filter!r} is no regular expression: {error}.") from None
    if not cases:
        raise InputError(f"{str(folder)!r} has none of the models. See benchmarks/README.md.")
    count, python, failed = thread_count(threads), Path(sys.executable), False
    rate = bandwidth(count)
    print(f"{report.processor(count)}; memory is read at {rate / 1e9:.1f} GB/s.\n", flush=True)
    tables: dict[str, list[Row]] = {
        "A token": [],
        "The prompt": [],
        "A transcript": [],
        "Memory": [],
    }
    for case in cases:
        file = folder / case.file
        job = {"way": case.way, "model": str(file), "threads": count, "count": tokens}
        with command.progress(f"Timing {case}"), ExitStack() as stack:
            if case.way == "whisper":
                features = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "sound.npy"
                np.save(features, whisper_features(file, audio))
                job |= {"audio": str(features), "count": 0 if audio else tokens}
                ours, peer = (Worker(stack, engine, optimum, job) for engine in (OURS, ORT))
                take_turns([ours, peer], [[]] * (rounds + 1))
                same = same_answers(ours, peer)
                row = compared(case, ours, peer, slice(1)) | {"same answers": f"{same} of {rounds}"}
                tables["A transcript"].append(row)
                failed |= same < rounds
                continue
            model = Model.of(file)
            sides = [(OURS, python, job | model.job)]
            if case.way == "plain":
                sides.append((ORT, python, job | model.job))
            else:
                sides.append((GENAI, genai, job | {"way": "genai"}))
                if gguf and model.is_quantized:
                    sides.append((LLAMA, llama, job | {"way": "llama_cpp", "model": str(gguf)}))
            ours, *peers = (Worker(stack, *side) for side in sides)
            take_turns([ours, *peers], prompts_for(file, case.context, rounds + 1))
        cache = model.position_bytes * (case.context + tokens // 2)
        for peer in peers:
            row, same = compared(case, ours, peer, slice(1, None)), same_answers(ours, peer)
            least = 1e3 * (model.read_bytes + cache) / rate
            row["share of bandwidth"] = least / row[f"{OURS} ms"]
            row["share for the peer"] = least / row["peer ms"]
            tables["A token"].append(row | {"same answers": f"{same} of {rounds}"})
            tables["The prompt"].append(compared(case, ours, peer, slice(1)))
            failed |= same < rounds and not model.is_quantized
        sizes = {
            "file MB": model.file_bytes,
            "cache MB": cache,
            f"{OURS} MB": ours.answers[-1]["resident"],
            "peer MB": peers[0].answers[-1]["resident"],
        }
        beyond = (sizes[f"{OURS} MB"] - cache - 100e6) / model.file_bytes
        megabytes = {name: size / 1e6 for name, size in sizes.items()}
        tables["Memory"].append({"case": str(case), **megabytes, "files": beyond})
    for title, rows in tables.items():
        if rows:
            print(report.markdown(title, rows))
    if json_file:
        json_file.write_text(json.dumps({"bytes per second": rate, **tables}, indent=1))
    if failed:
        print("FAILED: a float model's tokens differ from the peer's.")
        raise typer.Exit(1)


app = command.app_of(main)


if __name__ == "__main__":
    app(prog_name="python -m benchmarks.decoding")
