"""`fusewright quantize`."""

from __future__ import annotations

import runpy
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Annotated, TypeVar

from typer import Exit, Option

from fusewright.atomic import require_writable
from fusewright.cli import images, options, terminal
from fusewright.data import datasets
from fusewright.data.tensors import read_tensors
from fusewright.engine.engine import weight_bytes
from fusewright.engine.models import load, save
from fusewright.errors import InputError
from fusewright.ir.op import Array
from fusewright.measure.units import show_bytes
from fusewright.quant.finetuning import EPOCHS, Finetuning
from fusewright.quant.quantizer import quantize_with_report
from fusewright.quant.ranges import DEFAULT_METHOD, METHODS
from fusewright.quant.search import BudgetError, Metric
from fusewright.report.quantize import SAMPLES, quantize_page

T = TypeVar("T")


def quantize(
    model: options.Model,
    output: options.OnnxFile = None,
    data: Annotated[
        list[Path] | None,
        Option(
            "--data",
            "-d",
            metavar="PATH",
            help="Calibration data: a .npy or .npz file, an image, or a folder of either kind. "
            "May be repeated. Without data, only matrix products are quantized.",
        ),
    ] = None,
    resize: images.Resize = None,
    mean: images.Mean = None,
    std: images.Std = None,
    calibration: Annotated[
        str, Option(metavar="METHOD", help=f"One of {', '.join(METHODS)}.")
    ] = DEFAULT_METHOD,
    max_drop: Annotated[
        float | None,
        Option(
            metavar="AMOUNT",
            help="Return layers to float until the metric falls by no more than this on a "
            "quarter of the data that is held out. Exits with 1 if that cannot be done.",
        ),
    ] = None,
    metric: Annotated[
        str | None,
        Option(
            metavar="FILE.py:NAME",
            help="A function of (float32 outputs, quantized outputs); higher is better. "
            "By default, agreement in the worst output channel.",
        ),
    ] = None,
    weight_bits: Annotated[
        int,
        Option(metavar="N", help="Round weights to 2 to 8 bits. Without --block, int8 holds them."),
    ] = 8,
    block: Annotated[
        int | None,
        Option(
            metavar="N",
            help="Round only the weights of matrix products, to 4 or 8 bits with a scale for each "
            "N of them, and store them packed. This is for decoders, and takes no data.",
        ),
    ] = None,
    finetune: Annotated[
        bool,
        Option(
            "--finetune",
            help="Train the quantized model on the data: to give the float model's outputs, or "
            "else on --labels.",
        ),
    ] = False,
    labels: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="A .npy or JSON array with an entry for each image or row of the data, in order: "
            "classes, or floats for the first output.",
        ),
    ] = None,
    epochs: Annotated[
        int | None, Option(metavar="N", help=f"Rounds of fine-tuning. By default {EPOCHS}.")
    ] = None,
    lr: Annotated[
        float | None,
        Option(metavar="RATE", help="The learning rate. By default it follows the weights' steps."),
    ] = None,
    threads: options.Threads = None,
    html: options.HtmlFile = None,
    json: options.Json = False,
) -> None:
    """Make an int8 model, and say what was chosen for each layer.

    \b
    Examples:
      fusewright quantize encoder.onnx -o int8.onnx
      fusewright quantize resnet.onnx -o int8.onnx --data photos --max-drop 0.01 \\
          --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225
      fusewright quantize net.onnx -o int8.onnx --data x.npy --finetune --labels y.npy
      fusewright quantize decoder/model.onnx -o decoder/q4.onnx --weight-bits 4 --block 32
    """
    if html and block is not None:
        raise InputError("--html reports on int8 models. Leave it out, or else --block.")
    if output:
        require_writable(output)
    options.require_page_path(html, model, output, *(data or ()))
    files, scorer = datasets.list_files(data or ()), _load_metric(metric) if metric else None
    tuning = Finetuning.of(finetune, _load_labels(labels) if labels else None, epochs, lr)
    try:
        with terminal.progress(f"Loading {model}") as announce:

            def counting(items: Sequence[T], task: str) -> Iterator[T]:
                for number, item in enumerate(items, 1):
                    announce(f"{task}: {number} of {len(items)}")
                    yield item

            graph = load(model)
            reader = images.image_reader(graph, files, resize, mean, std)
            samples = datasets.read_samples(graph, counting(files, "Reading files"), reader)
            result, report = quantize_with_report(
                graph,
                samples if data else None,
                max_drop,
                scorer,
                calibration,
                threads,
                counting,
                weight_bits=weight_bits,
                block=block,
                tuning=tuning,
            )
            if output:
                announce(f"Writing {output}")
                save(result, output)
            before, after = weight_bytes(graph), weight_bytes(result)
            if html:
                spread = files[:: max(len(files) // SAMPLES, 1)]
                some = list(islice(datasets.read_samples(graph, spread, reader), SAMPLES))
                page = quantize_page(
                    report, model, graph, result, (before, after), some, threads, announce
                )
                page.write(html)
    except BudgetError as error:
        if json:
            terminal.print_json({"ok": False, "problem": str(error), "file": None})
        else:
            terminal.say(f"{error} Nothing was written.", "red")
        raise Exit(1) from None

    if json:
        sizes = {"weight_bytes_before": before, "weight_bytes_after": after}
        terminal.print_json({"ok": True, **asdict(report), **sizes, "file": output})
        return
    terminal.say(str(report))
    terminal.say(f"Weights: {show_bytes(before)}, now {show_bytes(after)}.")
    if html:
        terminal.say(f"Wrote {html}.")
    missing = "The model was not written." if html else "Nothing was written."
    terminal.say(f"Wrote {output}." if output else f"{missing} Name a file with -o.")


def _load_labels(path: Path) -> Array:
    first, *others = (tensors := read_tensors(path)).values()
    if others:
        raise InputError(f"--labels takes a file with one array, not one with {list(tensors)}.")
    return first


def _load_metric(text: str) -> Metric:
    file, _, name = text.rpartition(":")
    if not Path(file).is_file():
        raise InputError(f"--metric {text!r} names no file. Write it like metrics.py:accuracy.")
    try:
        function: Metric | None = runpy.run_path(file).get(name)
    except Exception as error:  # It is the user's code.
        raise InputError(f"--metric: running {file!r} failed with {error!r}.") from None
    if not callable(function):
        raise InputError(f"--metric: {file!r} defines no function {name!r}.")
    return function
