"""`fusewright bench`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

from typer import Exit, Option

from fusewright.backends.peers.delegate import native_part
from fusewright.cli import options, terminal
from fusewright.cli.bench_results import show_profile, show_results
from fusewright.cli.inputs import describe_made_up, gather_inputs
from fusewright.engine.api import compile
from fusewright.errors import InputError
from fusewright.measure.contest import OURS, PEERS, hold_contest, named_peers
from fusewright.measure.profile import take_profile
from fusewright.measure.timing import Times, left_dynamic, peak_memory, timed
from fusewright.ops.draws import repeatable
from fusewright.report.bench import bench_page
from fusewright.runtime.threads import thread_count
from fusewright.scan.program import Config, Program
from fusewright.scan.trial import Judge
from fusewright.scan.verification import usual_rtol


def bench(
    model: options.Model,
    input: options.Input = None,
    shape: options.Shape = None,
    vs: Annotated[
        list[str] | None,
        Option("--vs", metavar="A,B", help=f"Also time these engines: {', '.join(PEERS)}."),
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
    device: options.Device = None,
    arch: options.Arch = None,
    keep_out: options.KeepOut = None,
    min_subgraph_size: options.MinSubgraphSize = None,
    threads: options.Threads = None,
    precision: options.Precision = "fp32",
    passes: options.Passes = None,
    skip: options.Skip = None,
    seed: options.Seed = 0,
    html: options.HtmlFile = None,
    json: options.Json = False,
) -> None:
    """Compile a model, check it against the reference, and time it.

    \b
    Examples:
      fusewright bench hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
      fusewright bench model.onnx --shape x=8x3x224x224 --vs onnxruntime,openvino --profile
      fusewright bench model.onnx --vs onnxruntime --html report.html
    """
    on_device = options.parse_device(backend, device, arch)
    runner = options.parse_backend(on_device, keep_out, min_subgraph_size)
    chosen = options.parse_passes(passes, skip)
    chosen.update(backend=runner, precision=precision)
    count = thread_count(threads)
    rtol = usual_rtol(precision) if rtol is None else rtol
    options.require_page_path(html, model, *(input or ()))
    native = native_part(runner)
    if profile and not native:
        raise InputError("This back end has no kernels to profile. Use --backend cpu.")
    with terminal.progress(f"Loading {model}") as announce:
        peers = named_peers(options.names(vs))
        program = Program(model, [])
        graph, load_seconds = timed(lambda: program.graph)
        shapes = options.parse_shapes(graph, shape)
        inputs, made_up = gather_inputs(graph, input, shapes, seed)
        announce("Compiling")
        tuned = {**left_dynamic(graph, inputs), **shapes}
        engine, compile_time = timed(lambda: compile(graph, shapes=tuned, threads=count, **chosen))
        _, first_seconds = timed(lambda: engine.run(inputs))
        memory = peak_memory()  # Before the reference and the peers add theirs.
        kernels = None
        if profile or html:
            announce("Profiling")
            kernels = take_profile(engine, inputs, count, seconds)

        announce("Checking against the reference")
        reference = compile(graph, shapes=shapes, backend="reference")
        with repeatable():
            expected, ours = reference.run(inputs), engine.run(inputs)
        judge = Judge(reference.graph, inputs, expected, Config(atol=atol, rtol=rtol))
        program = program.with_feeds([inputs])
        contest = hold_contest({OURS: engine}, peers, program, count, seconds, announce)
        compiling = {OURS: compile_time, **contest.start_seconds}
        outputs = {**contest.outputs, OURS: ours}
        results = {
            name: _check(judge, outputs[name]) | _figures(times, compiling[name])
            for name, times in contest.times.items()
        }

    report: dict[str, Any] = {
        "model": model,
        "backend": runner.name,
        "target": native and native.target_name,
        "precision": precision,
        "threads": count,
        "inputs": {name: array.shape for name, array in inputs.items()},
        "random_inputs": made_up,
        "load_seconds": load_seconds,
        "first_run_seconds": first_seconds,
        "peak_memory_bytes": memory,
        **results.pop(OURS),
        "peers": results | {name: {"failure": why} for name, why in contest.failures.items()},
    }
    for result in results.values():
        result["speedup"] = result["p50_ms"] / report["p50_ms"]
    if html:
        bench_page(report, contest.times, graph, engine.graph, kernels).write(html)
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


def _check(judge: Judge, outputs: Mapping[str, Any]) -> dict[str, Any]:
    """Compare with the reference. An error that the model's own rounding explains passes."""
    differences, (verdict, _) = judge.differences(outputs), judge(outputs)
    problems = [str(difference) for difference in differences if difference.problem]
    return {
        "ok": verdict != "mismatch",
        "relative_error": max((d.relative_error for d in differences), default=0.0),
        "ill_conditioned": verdict == "rounding",
        "problems": problems if verdict == "mismatch" else [],
    }


def _figures(times: Times, compile_seconds: float) -> dict[str, Any]:
    runs = len(times.samples)
    return {
        "compile_seconds": compile_seconds,
        "runs": runs,
        "p50_ms": times.p50 * 1e3,
        "p99_ms": times.p99 * 1e3,
        "cpu_seconds": times.cpu_seconds,
        "cpu_seconds_per_run": times.cpu_seconds / runs,
    }
