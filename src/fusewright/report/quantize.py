"""The page of `fusewright quantize`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from fusewright.data.samples import sample_inputs
from fusewright.engine.api import compile
from fusewright.ir.graph import Graph
from fusewright.measure.contest import OURS, Contest, hold_contest, installed_peers
from fusewright.measure.profile import take_profile
from fusewright.measure.timing import left_dynamic
from fusewright.measure.units import counted, show_bytes
from fusewright.quant.layer_errors import LayerError, measure_errors, worst_error
from fusewright.quant.report import QuantReport
from fusewright.quant.samples import Sample
from fusewright.report import engines
from fusewright.report.graph import graph_section
from fusewright.report.kernels import kernels_section
from fusewright.report.markup import Content, bar, legend, name, note, table, tag
from fusewright.report.page import Page, Section, input_facts
from fusewright.runtime.threads import thread_count
from fusewright.scan.program import Program

SAMPLES = 8
"""How many samples of the data the errors are measured on."""
INT8, FLOAT = f"{OURS} int8", f"{OURS} float32"


def quantize_page(
    report: QuantReport,
    model: str,
    loaded: Graph,
    quantized: Graph,
    weight_bytes: Sequence[int],
    samples: Sequence[Sample],
    threads: int | None,
    announce: Callable[[str], None],
) -> Page:
    """Measure the errors and the speeds, on `samples` or else on random data, for the page."""
    count, source = thread_count(threads), f"{counted(len(samples), 'sample')} of the data"
    made_up = {} if samples else sample_inputs(loaded)
    if not samples:
        samples, source = [made_up], "random data, which may tell little about real data"
    inputs = {**loaded.defaults, **samples[0]}

    announce("Measuring the error of each layer")
    layers, outputs = measure_errors(loaded, quantized, samples, count)
    announce("Compiling")
    shapes = left_dynamic(loaded, inputs)
    ours = {
        label: compile(graph, shapes=shapes, threads=count)
        for label, graph in ((INT8, quantized), (FLOAT, loaded))
    }
    peers = {f"{key} int8": peer for key, peer in installed_peers().items()}
    program = Program(quantized, [inputs])
    contest = hold_contest(ours, peers, program, count, engines.SECONDS, announce)
    graph, profile = ours[INT8].graph, take_profile(ours[INT8], inputs, count, engines.SECONDS)

    speedup = contest.times[FLOAT].p50 / contest.times[INT8].p50
    figures = [
        (f"{speedup:.2f}\N{MULTIPLICATION SIGN}", "the speed of float32"),
        (show_bytes(weight_bytes[1]), f"of weights, from {show_bytes(weight_bytes[0])}"),
    ]
    if outputs:
        figures.append((_show_error(max(outputs.values())), "error in the worst output"))
    if report.budget:
        figures.append(
            (f"{report.budget.drop:.3g}", f"drop, of {report.budget.max_drop:g} allowed")
        )
    doubtful = report.agreement and report.agreement.warning
    return Page(
        command="quantize",
        model=model,
        facts=[
            counted(count, "thread"),
            *input_facts({key: array.shape for key, array in samples[0].items()}, made_up),
        ],
        mood="good" if report.budget and not doubtful else "unsure",
        verdict=[report.headline(), *report.accuracy()],
        figures=figures,
        sections=[
            _engines_section(contest),
            _layers_section(report, layers, source),
            kernels_section(graph, profile),
            graph_section(graph, quantized, profile),
        ],
    )


def _engines_section(contest: Contest) -> Section:
    errors = {
        engine: [_show_error(worst_error(contest.outputs[FLOAT], outputs))]
        for engine, outputs in contest.outputs.items()
    }
    remark = (
        "The error is that of the worst output against float32, on the first sample. ONNX Runtime "
        "and OpenVINO, where installed, run the quantized model at their default settings."
    )
    problems = contest.failures.values()
    return engines.engines_section(contest.times, remark, problems, ["error|number"], errors)


def _layers_section(
    report: QuantReport, errors: Sequence[LayerError], source: str
) -> Section | None:
    if not errors:
        return None
    in_float = {c.name: c.reason for c in report.layers if c.precision != "int8"}
    measured = (e for layer in errors for e in (layer.own, layer.accumulated) if math.isfinite(e))
    largest = max(measured, default=0) or 1

    def row(layer: LayerError) -> list[Content]:
        reason = in_float.get(layer.name)
        return [
            (name(layer.name), tag("small", f"In float: {reason}.") if reason else None),
            (
                bar(layer.own / largest, "thin.matmul"),
                bar(layer.accumulated / largest, "thin.conv"),
            ),
            _show_error(layer.own),
            _show_error(layer.accumulated),
        ]

    columns = ["layer|label", "|bars", "own|number", "total|number"]
    content = (
        note(
            "The root mean square of the error in each layer's result, over that of the float32 "
            f"result. Measured on {source}."
        ),
        legend(
            [
                ("matmul", "own: with the layers before it in float32"),
                ("conv", "total: in the quantized model"),
            ]
        ),
        table(columns, map(row, errors)),
    )
    return Section("layers", "Quantization error per layer", content)


def _show_error(error: float) -> str:
    return "unknown" if math.isnan(error) else f"{error:.2%}"
