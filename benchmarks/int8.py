"""The command that measures the accuracy and speed of int8 models, and holds them to targets."""

from __future__ import annotations

import json as json_format
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from typer import Option

import fusewright as fw
from benchmarks import command, data, report
from benchmarks.measurements import OURS, PEERS, Row
from benchmarks.zoo import MODELS, Model, from_hub
from fusewright.data.images import SUFFIXES, ImageReader
from fusewright.errors import InputError
from fusewright.formats.folders import files_under
from fusewright.measure.timing import find_peer, left_dynamic, open_peer, race, timed
from fusewright.quant.quantizer import quantize_with_report
from fusewright.quant.ranges import DEFAULT_METHOD
from fusewright.runtime.threads import thread_count

Run = Callable[[data.Inputs], Sequence[Any]]

EXACT = "onnxruntime exact"
MINILM = "Xenova/all-MiniLM-L6-v2"
SENTENCES = Path(__file__).with_name("sentences.txt")
"""Model-written."""
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
NORMALIZATION = {"vit_b": ((0.5,), (0.5,))}


@dataclass
class Bench:
    zoo: Path
    images: Path
    scratch: Path
    threads: int
    seconds: float
    announce: Callable[[str], None] = lambda text: None

    def files(self, part: str) -> list[Path]:
        if files := files_under(self.images / part, SUFFIXES):
            return files
        raise InputError(f"{str(self.images / part)!r} holds no images.")

    def photos(self, name: str, part: str) -> Iterator[data.Inputs]:
        target = fw.load(MODELS[name].file(self.zoo)).inputs[0]
        read = ImageReader(target, None, *NORMALIZATION.get(name, IMAGENET))
        return ({"x": read(path)} for path in self.files(part))

    def labels(self) -> Any:
        starts = [path.name.partition("_")[0] for path in self.files("evaluation")]
        if not all(map(str.isdecimal, starts)):
            raise InputError(
                "An evaluation image's name must start with its class, like 281_a.jpg."
            )
        return np.array(starts, int)

    def classes(self, name: str, run: Run) -> Any:
        self.announce(f"Classifying with {name}")
        return np.array([run(photo)[0].argmax() for photo in self.photos(name, "evaluation")])

    def ours(self, file: Path, inputs: data.Inputs) -> Run:
        graph = fw.load(file)
        engine = fw.compile(graph, shapes=left_dynamic(graph, inputs), threads=self.threads)
        return lambda feed: list(engine.run(feed).values())

    def peers(self, file: Path, inputs: data.Inputs) -> dict[str, Run]:
        """At their defaults, and ONNX Runtime in the mode whose sums do not saturate."""
        peers = {name: find_peer(name) for name in PEERS} | {EXACT: find_peer("onnxruntime")}
        peers[EXACT].config["session.x64quantprecision"] = "1"
        return {name: open_peer(peer, file, inputs, self.threads) for name, peer in peers.items()}

    def race(self, runs: Mapping[str, Run], inputs: data.Inputs) -> dict[str, float]:
        calls = {name: partial(run, inputs) for name, run in runs.items()}
        return {name: 1e3 * t.p50 for name, t in race(calls, self.seconds, self.announce).items()}

    def quantized(self, name: str, samples: Any, max_drop: float | None = None) -> tuple[Path, Any]:
        """The file that our quantizer writes, and its report."""
        self.announce(f"Quantizing {name}")
        source, file = MODELS[name].file(self.zoo), self.scratch / f"{name}.onnx"
        graph, chosen = quantize_with_report(
            source, samples, max_drop, None, DEFAULT_METHOD, self.threads
        )
        fw.save(graph, file)
        return file, chosen


def _figure(
    what: str, value: float, *, least: float | None = None, most: float | None = None
) -> Row:
    target = f">= {least:.4g}" if least is not None else "" if most is None else f"<= {most:.4g}"
    met = (least is None or round(value - least, 9) >= 0) and (most is None or value <= most)
    verdict = ("yes" if met else "NO") if target else ""
    return {"figure": what, "value": f"{value:.4g}", "target": target, "met": verdict}


def _times(ms: Mapping[str, float]) -> Iterator[Row]:
    return (_figure(f"{name}, ms", each) for name, each in ms.items())


def _percent(hits: Any) -> float:
    return float(100 * np.mean(hits))


def _write_qdq(bench: Bench, name: str, path: Path) -> None:
    """With ONNX Runtime's quantizer: uint8 activations, and int8 weights per channel."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        photos = bench.photos(name, "calibration")

        def get_next(self) -> data.Inputs | None:
            return next(self.photos, None)

    kinds = quantization.QuantType
    quantization.quantize_static(
        MODELS[name].file(bench.zoo),
        path,
        Reader(),
        per_channel=True,
        activation_type=kinds.QUInt8,
        weight_type=kinds.QInt8,
    )


def resnet(bench: Bench, name: str) -> Iterator[Row]:
    model, photo = MODELS[name], next(bench.photos(name, "evaluation"))
    source = model.file(bench.zoo)
    qdq = Model(f"{name}_qdq", partial(_write_qdq, bench, name), model.inputs, model.shape)
    theirs = qdq.file(bench.zoo)
    (own, _), seconds = timed(lambda: bench.quantized(name, bench.photos(name, "calibration")))
    runs = {
        "float32": bench.ours(source, photo),
        "our file": bench.ours(own, photo),
        OURS: bench.ours(theirs, photo),
        **bench.peers(theirs, photo),
    }
    found, labels = {key: bench.classes(name, run) for key, run in runs.items()}, bench.labels()
    agreement = {key: _percent(classes == found["float32"]) for key, classes in found.items()}
    ms = bench.race(runs, photo)
    fastest = min(ms[peer] for peer in PEERS)
    yield from _times(ms)
    for key in (*PEERS, EXACT):
        yield _figure(f"Q/DQ file, {key}: top-1 agreement, %", agreement[key])
    yield _figure("Q/DQ file: top-1 agreement, %", agreement[OURS], least=agreement[EXACT] - 1)
    yield _figure("Q/DQ file: speed over the exact mode", ms[EXACT] / ms[OURS], least=1.3)
    yield _figure("Q/DQ file: speed over the faster peer", fastest / ms[OURS], least=1.1)
    yield from _top_1(found["float32"], found["our file"], labels)
    yield _figure("our file: speed over the faster peer", fastest / ms["our file"], least=1.2)
    yield _figure("our file: times smaller", source.stat().st_size / own.stat().st_size, least=3.5)
    per_hundred = 100 * seconds / len(bench.files("calibration"))
    yield _figure("our file: seconds to quantize, per 100 images", per_hundred, most=60)
    elsewhere = bench.classes(name, bench.peers(own, photo)["onnxruntime"])
    yield _figure("our file in onnxruntime: top-1, %", _percent(elsewhere == labels))


def _top_1(floats: Any, integers: Any, labels: Any, loss: float = 1) -> Iterator[Row]:
    yield _figure("float32: top-1, %", before := _percent(floats == labels))
    yield _figure("our file: top-1, %", _percent(integers == labels), least=before - loss)
    yield _figure("our file: top-1 agreement, %", _percent(integers == floats))


def mobilenet(bench: Bench, name: str) -> Iterator[Row]:
    photo, labels = next(bench.photos(name, "evaluation")), bench.labels()
    (own, chosen), seconds = timed(lambda: bench.quantized(name, bench.photos(name, "calibration")))
    runs = {"float32": bench.ours(MODELS[name].file(bench.zoo), photo)}
    runs["our file"] = bench.ours(own, photo)
    ms = bench.race(runs, photo)
    yield from _times(ms)
    yield _figure("our file: int8 layers", sum(c.precision == "int8" for c in chosen.layers))
    yield _figure("our file: seconds to quantize", seconds)
    yield from _top_1(*(bench.classes(name, run) for run in runs.values()), labels, loss=2)
    yield _figure("our file: speed over float32", ms["float32"] / ms["our file"], least=1.3)
    elsewhere = bench.classes(name, open_peer(find_peer("onnxruntime"), own, photo, bench.threads))
    yield _figure("our file in onnxruntime: top-1, %", _percent(elsewhere == labels))


def _word_pieces(line: str, vocabulary: Mapping[str, int]) -> Iterator[int]:
    """BERT's tokens for ASCII text: the longest known piece first."""
    for word in ["[CLS]", *re.findall(r"[a-z0-9]+|\S", line.lower()), "[SEP]"]:
        while word != "##":
            end = max(end for end in range(len(word) + 1) if word[:end] in vocabulary)
            yield vocabulary[word[:end]]
            word = f"##{word[end:]}"


def _sentences() -> list[data.Inputs]:
    from huggingface_hub import hf_hub_download

    tokenizer = json_format.loads(Path(hf_hub_download(MINILM, "tokenizer.json")).read_bytes())
    vocabulary, lines = tokenizer["model"]["vocab"], SENTENCES.read_text().splitlines()
    rows = [np.array([list(_word_pieces(line, vocabulary))], np.int64) for line in lines]
    return [
        {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        for ids in rows
    ]


def minilm(bench: Bench, name: str) -> Iterator[Row]:
    model, sentences = MODELS[name], _sentences()
    tokens, download = (
        model.inputs(model.shape),
        partial(from_hub, MINILM, "onnx/model_quantized.onnx"),
    )
    theirs = Model("minilm_int8", download, model.inputs, model.shape).file(bench.zoo)
    runs = {
        "float32": bench.ours(model.file(bench.zoo), tokens),
        "our file, no data": bench.ours(bench.quantized(name, None)[0], tokens),
        "our file, calibrated": bench.ours(bench.quantized(name, sentences[::2])[0], tokens),
        OURS: bench.ours(theirs, tokens),
    }

    def embeddings(run: Run) -> Any:
        means = np.array([run(sentence)[0][0].mean(0) for sentence in sentences[1::2]])
        return means / np.linalg.norm(means, axis=1, keepdims=True)

    ms = bench.race(runs | bench.peers(theirs, tokens), tokens)
    yield from _times(ms)
    yield _figure("minilm_int8: speed over onnxruntime", ms["onnxruntime"] / ms[OURS], least=1)
    expected = embeddings(runs.pop("float32"))
    for key, run in runs.items():
        lowest = float((embeddings(run) * expected).sum(1).min())
        label, least = ("minilm_int8", None) if key == OURS else (key, 0.99)
        yield _figure(f"{label}: lowest cosine with float32", lowest, least=least)


def vit_b(bench: Bench, name: str) -> Iterator[Row]:
    photo, budget = next(bench.photos(name, "evaluation")), 0.01
    (own, chosen), seconds = timed(
        lambda: bench.quantized(name, bench.photos(name, "calibration"), budget)
    )
    runs = {"float32": bench.ours(MODELS[name].file(bench.zoo), photo)}
    runs["our file"] = bench.ours(own, photo)
    ms = bench.race(runs, photo)
    yield from _times(ms)
    yield _figure("our file: int8 layers", sum(c.precision == "int8" for c in chosen.layers))
    yield _figure("our file: seconds to quantize", seconds)
    yield _figure("our file: drop on held-out images", chosen.budget.drop, most=budget)
    yield from _top_1(*(bench.classes(name, run) for run in runs.values()), bench.labels())
    yield _figure("our file: speed over float32", ms["float32"] / ms["our file"], least=1.4)


MEASUREMENTS = {
    "resnet18": resnet,
    "resnet50": resnet,
    "mobilenet": mobilenet,
    "minilm": minilm,
    "vit_b": vit_b,
}


def main(
    images: Annotated[
        Path,
        typer.Argument(
            help="A folder that holds the folders calibration and evaluation, of ImageNet "
            "photographs. The name of each evaluation image starts with its class index and _."
        ),
    ],
    models: Annotated[
        list[str] | None,
        Option(metavar="A,B", help=f"Of {', '.join(MEASUREMENTS)}. By default, all."),
    ] = None,
    zoo: command.Zoo = command.DEFAULT_ZOO,
    threads: command.Threads = 2,
    seconds: command.Seconds = 3.0,
    json: command.JsonFile = None,
) -> None:
    """Measure int8 accuracy and speed beside the peers. Exits with 1 if a target is missed.

    \b
    Example:
      python -m benchmarks.int8 imagenet --models resnet18,minilm
    """
    chosen = command.choose(models or ["all"], MEASUREMENTS)
    tables: dict[str, list[Row]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(zoo, images, Path(scratch), thread_count(threads), seconds)
        print(report.machine(bench.threads, "int8") + "\n")
        for name in chosen:
            with command.progress(name) as bench.announce:
                tables[name] = list(MEASUREMENTS[name](bench, name))
            print(report.markdown(name, tables[name]))
    if json:
        json.write_text(json_format.dumps(tables, indent=1))
    if any(row["met"] == "NO" for rows in tables.values() for row in rows):
        raise typer.Exit(1)


app = command.app_of(main)

if __name__ == "__main__":
    app(prog_name="python -m benchmarks.int8")
