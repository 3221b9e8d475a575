"""The command that builds the models, measures them and prints the tables."""

from __future__ import annotations

import json as json_format
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from benchmarks import command, report
from benchmarks.measurements import PER_MODEL, Bench, Row, overhead
from benchmarks.zoo import MODELS
from fusewright.runtime.threads import thread_count

MEASUREMENTS = {**PER_MODEL, "overhead": overhead}


def main(
    models: Annotated[
        list[str] | None, Option(metavar="A,B", help=f"Of {', '.join(MODELS)}. By default, all.")
    ] = None,
    measure: Annotated[
        list[str] | None,
        Option(metavar="A,B", help=f"all, or of {', '.join(MEASUREMENTS)}. By default, speed."),
    ] = None,
    zoo: command.Zoo = command.DEFAULT_ZOO,
    threads: command.Threads = 2,
    seconds: command.Seconds = 3.0,
    precision: Annotated[
        Literal["fp32", "fp16", "bf16"],
        Option(help="Fusewright's. In 16 bits, OpenVINO as it comes counts among the peers."),
    ] = "fp32",
    as_it_comes: Annotated[
        bool, Option("--as-it-comes", help="Also show OpenVINO in the precision that it chooses.")
    ] = False,
    stream_length: Annotated[int, Option(min=1, help="The shapes in a stream.")] = 200,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw the speeds as SVG.")] = None,
    json: command.JsonFile = None,
) -> None:
    """Time Fusewright beside ONNX Runtime and OpenVINO, check its outputs, and print Markdown.

    \b
    Example:
      python -m benchmarks --models resnet18,minilm --measure all --plot speed.svg
    """
    chosen = command.choose(models or ["all"], MODELS)
    wanted = command.choose([*(measure or ["speed"]), *["speed"] * bool(plot)], MEASUREMENTS)
    bench = Bench(
        zoo,
        thread_count(threads),
        seconds,
        stream_length,
        precision=precision,
        as_it_comes=as_it_comes,
    )
    if PER_MODEL.keys() & wanted:
        for name in chosen:
            with command.progress(f"Building {name}"):
                MODELS[name].file(zoo)

    print(report.machine(bench.threads, "float32" if precision == "fp32" else precision) + "\n")
    tables: dict[str, list[Row]] = {}
    for key in wanted:
        with command.progress() as bench.announce:
            if key in PER_MODEL:
                rows = [{"model": n} | r for n in chosen for r in PER_MODEL[key](bench, MODELS[n])]
            else:
                rows = list(overhead(bench))
        tables[key] = rows
        if rows:
            print(report.markdown(str(MEASUREMENTS[key].__doc__), rows))
    if plot:
        plot.write_text(report.plot(tables["speed"]))
    if json:
        json.write_text(json_format.dumps(tables, indent=1))
    if bench.failures:
        print("FAILED:", *bench.failures, sep="\n")
        raise typer.Exit(1)


app = command.app_of(main)

if __name__ == "__main__":
    app(prog_name="python -m benchmarks")
