"""`fusewright verify`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from fusewright.cli import options, terminal
from fusewright.cli.inputs import describe_made_up, gather_inputs, read_inputs
from fusewright.generate.decoder import caches_of
from fusewright.report.verify import verify_page
from fusewright.scan.decoding import decoding_steps
from fusewright.scan.program import Config, Program
from fusewright.scan.verification import Verification, usual_rtol


def verify(
    model: options.Model,
    input: options.Input = None,
    then: Annotated[
        list[str] | None,
        Option(metavar="FILE", help="The inputs of a further run of the engine. May be repeated."),
    ] = None,
    against: Annotated[
        str, Option(metavar="WHAT", help="reference, onnxruntime, openvino, or a file of outputs.")
    ] = "reference",
    shape: options.Shape = None,
    backend: options.BackendName = "cpu",
    device: options.Device = None,
    arch: options.Arch = None,
    threads: options.Threads = None,
    precision: options.Precision = "fp32",
    passes: options.Passes = None,
    skip: options.Skip = None,
    atol: Annotated[float, Option(metavar="X", help="The absolute error allowed.")] = 1e-6,
    rtol: Annotated[
        float | None,
        Option(metavar="X", help="And this much of an output's range: 1e-4, or 1e-2 in fp16."),
    ] = None,
    output: Annotated[
        Path | None,
        Option(
            "--output", "-o", metavar="FOLDER", help="For a reduced model: fusewright-failures."
        ),
    ] = None,
    seed: options.Seed = 0,
    html: options.HtmlFile = None,
    json: options.Json = False,
) -> None:
    """Check that the compiled model is still the same model, and if not, find out why.

    \b
    Example:
      fusewright verify model.onnx --input x=image.npy --against onnxruntime
    """
    options.require_page_path(html, model, against, *(input or ()), *(then or ()))
    with terminal.progress(f"Loading {model}") as announce:
        program = Program(model, [])
        shapes = options.parse_shapes(program.graph, shape)
        graph, steps = program.graph, []
        if caches_of(graph) and not then:
            steps = decoding_steps(graph, read_inputs(graph, input, shapes), shapes, seed)
        inputs, made_up = ({}, []) if steps else gather_inputs(program.graph, input, shapes, seed)
        later = [gather_inputs(program.graph, [text], shapes, seed)[0] for text in then or ()]
        config = Config(
            backend=options.parse_device(backend, device, arch),
            **options.parse_passes(passes, skip),
            shapes=shapes,
            threads=threads,
            precision=precision,
            atol=atol,
            rtol=usual_rtol(precision) if rtol is None else rtol,
        )
        program = program.with_feeds(steps or [inputs, *later])
        verification = Verification(program, config, against, output, announce, made_up)
        report = verification.report_on_steps() if steps else verification.report()
        if html:
            verify_page(report, verification.trial, against, made_up, announce).write(html)
    if json:
        terminal.print_json({"ok": report.ok, **asdict(report), "random_inputs": made_up})
    else:
        if steps:
            terminal.say(f"Followed the decoder over {len(steps)} steps.\n")
        if made_up:
            terminal.say(describe_made_up(inputs, made_up) + "\n")
        if rows := [(d.name, *d.figures()) for d in report.outputs if d.numeric]:
            columns = ["output", "error", "allowed", "largest value"]
            terminal.table(columns, rows, numeric=columns[1:])
            terminal.say()
        terminal.say("\n".join(report.explanation()), "green" if report.ok else "red")
        if html:
            terminal.say(f"Wrote {html}.")
    if not report.ok:
        raise Exit(1)
