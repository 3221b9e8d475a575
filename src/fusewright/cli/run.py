"""`fusewright run`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import numpy as np
from typer import Option

from fusewright.cli import options, terminal
from fusewright.cli.inputs import describe_made_up, gather_inputs
from fusewright.cli.timing import timed
from fusewright.engine.compiler import compile
from fusewright.formats import load
from fusewright.formats.tensors import write_tensors
from fusewright.ir.text import show_shape

VALUES_IN_JSON = 4096
VALUES_SHOWN = 4


def run(
    model: options.Model,
    input: options.Input = None,
    shape: options.Shape = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Write the outputs: .npz, .npy or .json."),
    ] = None,
    backend: options.BackendName = "cpu",
    keep_out: options.KeepOut = None,
    min_subgraph_size: options.MinSubgraphSize = None,
    threads: options.Threads = None,
    precision: options.Precision = "fp32",
    passes: options.Passes = None,
    skip: options.Skip = None,
    seed: options.Seed = 0,
    json: options.Json = False,
) -> None:
    """Compile a model and run it once.

    \b
    Example:
      fusewright run model.onnx --input x=image.npy -o outputs.npz
    """
    runner = options.parse_backend(backend, keep_out, min_subgraph_size)
    with terminal.progress(f"Loading {model}") as step:
        graph = load(model)
        shapes = options.parse_shapes(graph, shape)
        inputs, made_up = gather_inputs(graph, input, shapes, seed)
        step("Compiling")
        engine = compile(
            graph,
            shapes=shapes,
            threads=threads,
            precision=precision,
            backend=runner,
            passes=options.pass_names(passes),
            skip=options.names(skip),
        )
        step("Running")
        outputs, seconds = timed(lambda: engine.run(inputs))
        if output:
            write_tensors(output, outputs)
    summaries = {name: _summary(result) for name, result in outputs.items()}
    if json:
        terminal.print_json(
            {
                "inputs": {name: array.shape for name, array in inputs.items()},
                "random_inputs": made_up,
                "seconds": seconds,
                "outputs": summaries,
                "file": output,
            }
        )
        return
    if made_up:
        terminal.say(describe_made_up(inputs, made_up) + "\n")
    terminal.table(
        ["output", "type", "min", "mean", "max", "first values"],
        [_row(name, outputs[name], summary) for name, summary in summaries.items()],
        numeric=["min", "mean", "max"],
    )
    written = f" Wrote {output}." if output else ""
    terminal.say(f"\nThe first run took {terminal.show_seconds(seconds)}.{written}")


def _summary(result: Any) -> dict[str, Any]:
    if not isinstance(result, np.ndarray):
        return {"dtype": type(result).__name__, "shape": None, "values": result}
    summary: dict[str, Any] = {"dtype": str(result.dtype), "shape": result.shape}
    if result.size and result.dtype.kind not in "OSUc":
        wide = result.astype(np.float64)
        with np.errstate(all="ignore"):
            summary |= {"min": wide.min(), "mean": wide.mean(), "max": wide.max()}
    return summary | ({"values": result} if result.size <= VALUES_IN_JSON else {})


def _row(name: str, result: Any, summary: dict[str, Any]) -> list[str]:
    if not isinstance(result, np.ndarray):
        return [name, summary["dtype"], "", "", "", ""]
    numbers = [f"{summary[key]:.4g}" if key in summary else "" for key in ("min", "mean", "max")]
    first = result.flat[:VALUES_SHOWN].tolist()
    shown = [f"{item:.4g}" if isinstance(item, float) else str(item) for item in first]
    shown += ["..."] * (result.size > VALUES_SHOWN)
    return [name, f"{result.dtype}{show_shape(result.shape)}", *numbers, " ".join(shown)]
