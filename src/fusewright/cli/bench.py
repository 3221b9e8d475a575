"""`fusewright bench`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, TypeAlias

from typer import Exit, Option

from fusewright.backends.cpu import CpuBackend
from fusewright.backends.peer import Peer, Session, exported
from fusewright.cli import options, terminal
from fusewright.cli.bench_results import OURS, show_results
from fusewright.cli.inputs import describe_made_up, gather_inputs
from fusewright.cli.profile import show_profile, take_profile
from fusewright.cli.report import HtmlFile, require_page_path
from fusewright.cli.report.bench import bench_page
from fusewright.cli.timing import (
    Times,
    find_peer,
    left_dynamic,
    open_peer,
    peak_memory,
    race,
    timed,
)
from fusewright.engine.compiler import compile, thread_count
from fusewright.errors import FusewrightError, InputError
from fusewright.formats.sources import load, onnx_path
from fusewright.ir.graph import Graph
from fusewright.scan.compare import compare_all
from fusewright.scan.rounding import Rounding
from fusewright.scan.verification import usual_rtol

Figures: TypeAlias = dict[str, Any]


def bench(
    model: options.Model,
    input: options.Input = None,
    shape: options.Shape = None,
    vs: Annotated[
        list[str] | None,
        Option("--vs", metavar="A,B", help="Also time these engines: onnxruntime, openvino."),
    ] = None,
    profile: Annotated[
        bool, Option("--profile", help="Show the time and the GFLOP/s of each kernel.")
    ] = False,
    top: Annotated[
        int, Option(min=0, metavar="N", help="How many kernels --profile lists. 0 is all.")
    ] = 15,
    seconds: Annotated[
        float, Option(min=0, max=86400, metavar="S", help="How long to time each engine.")
    ] = 2.0,
    rtol: Annotated[
        float | None,
        Option(
            min=0,
            metavar="X",
            help="The error allowed, over an output's largest magnitude: 1e-4, or 1e-2 in fp16.",
        ),
    ] = None,
    atol: Annotated[float, Option(min=0, metavar="X", help="The error allowed besides.")] = 1e-6,
    backend: options.BackendName = "cpu",
    keep_out: options.KeepOut = None,
    min_subgraph_size: options.MinSubgraphSize = None,
    threads: options.Threads = None,
    precision: options.Precision = "fp32",
    passes: options.Passes = None,
    skip: options.Skip = None,
    seed: options.Seed = 0,
    html: HtmlFile = None,
    json: options.Json = False,
) -> None:
    """Compile a model, check it against the reference, and time it.

    \b
    Examples:
      fusewright bench hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
      fusewright bench model.onnx --shape x=8x3x224x224 --vs onnxruntime,openvino --profile
      fusewright bench model.onnx --vs onnxruntime --html report.html
    """
    runner = options.parse_backend(backend, keep_out, min_subgraph_size)
    count = thread_count(threads)
    rtol = usual_rtol(precision) if rtol is None else rtol
    require_page_path(html, model)
    if profile and not isinstance(runner, CpuBackend):
        raise InputError("This back end has no kernels to profile. Use --backend cpu.")
    with terminal.progress(f"Loading {model}") as step:
        peers = {name: find_peer(name) for name in options.names(vs)}
        graph, load_seconds = timed(lambda: load(model))
        shapes = options.parse_shapes(graph, shape)
        inputs, made_up = gather_inputs(graph, input, shapes, seed)
        step("Compiling")
        engine, compile_seconds = timed(
            lambda: compile(
                graph,
                shapes={**left_dynamic(graph, inputs), **shapes},
                threads=count,
                precision=precision,
                backend=runner,
                passes=options.pass_names(passes),
                skip=options.names(skip),
            )
        )
        outputs, first_seconds = timed(lambda: engine.run(inputs))
        memory = peak_memory()  # Before the reference and the peers add theirs.
        kernels = None
        if profile or html:
            step("Profiling")
            kernels = take_profile(engine, inputs, count, seconds)

        step("Checking against the reference")
        reference = compile(graph, shapes=shapes, backend="reference")
        expected = reference.run(inputs)
        check = partial(_check, reference.graph, inputs, expected, atol, rtol)
        results = {OURS: check(outputs) | {"compile_seconds": compile_seconds}}
        calls: dict[str, Callable[[], object]] = {OURS: partial(engine.run, inputs)}
        for name, peer in peers.items():
            step(f"Starting {name}")
            try:
                session, start_seconds = _start(peer, model, graph, inputs, count)
                answer = dict(zip(graph.outputs, session(inputs), strict=False))
            except FusewrightError as error:
                results[name] = {"failure": str(error)}
            else:
                results[name] = check(answer) | {"compile_seconds": start_seconds}
                calls[name] = partial(session, inputs)
        for name, times in race(calls, seconds, step).items():
            results[name] |= _figures(times)

    report: Figures = {
        "model": model,
        "backend": runner.name,
        "target": runner.target.name if isinstance(runner, CpuBackend) else None,
        "precision": precision,
        "threads": count,
        "inputs": {name: array.shape for name, array in inputs.items()},
        "random_inputs": made_up,
        "load_seconds": load_seconds,
        "first_run_seconds": first_seconds,
        "peak_memory_bytes": memory,
        **results.pop(OURS),
        "peers": results,
    }
    for result in filter(lambda result: "p50_ms" in result, results.values()):
        result["speedup"] = result["p50_ms"] / report["p50_ms"]
    if html:
        bench_page(report, graph, engine.graph, kernels).write(html)
    if json:
        if profile and kernels:
            report |= {
                "peak_flops": kernels.peak,
                "kernels": [k.as_json() for k in kernels.kernels],
            }
        terminal.print_json(report)
    else:
        show_results(report, describe_made_up(inputs, made_up) if made_up else "")
        if profile and kernels:
            show_profile(kernels, top)
        if html:
            terminal.say(f"Wrote {html}.")
    if not report["ok"]:
        raise Exit(1)


def _check(
    graph: Graph,
    inputs: Mapping[str, Any],
    expected: Mapping[str, Any],
    atol: float,
    rtol: float,
    outputs: Mapping[str, Any],
) -> Figures:
    """A difference past the tolerance still passes if the model's own rounding accounts for it."""
    differences = compare_all(outputs, expected, atol, rtol)
    problems = [str(difference) for difference in differences if difference.problem]
    arrays = [inputs[value.name] for value in graph.inputs]
    rounding = bool(problems) and Rounding(graph, arrays).explains(differences, outputs)
    return {
        "ok": rounding or not problems,
        "relative_error": max((d.error / (d.scale or 1) for d in differences), default=0.0),
        "ill_conditioned": rounding,
        "problems": [] if rounding else problems,
    }


def _start(
    peer: Peer, model: str, graph: Graph, inputs: Mapping[str, Any], threads: int
) -> tuple[Session, float]:
    """A peer gets the user's own file if that is ONNX, and else our export of it."""
    original = onnx_path(model)
    with contextlib.nullcontext(original) if original else exported(graph) as file:
        return timed(lambda: open_peer(peer, file, inputs, threads))


def _figures(times: Times) -> Figures:
    runs = len(times.samples)
    return {
        "runs": runs,
        "p50_ms": times.p50 * 1e3,
        "p99_ms": times.p99 * 1e3,
        "cpu_seconds": times.cpu_seconds,
        "cpu_seconds_per_run": times.cpu_seconds / runs,
    }
