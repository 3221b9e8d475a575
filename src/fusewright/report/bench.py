"""What `fusewright bench` found: the words that the terminal shows too, and the page."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from fusewright.ir.graph import Graph
from fusewright.measure.contest import OURS
from fusewright.measure.profile import Profile
from fusewright.measure.timing import AS_IT_COMES, Times
from fusewright.measure.units import counted, show_bytes, show_seconds
from fusewright.report.engines import engines_section
from fusewright.report.graph import graph_section
from fusewright.report.kernels import kernels_section
from fusewright.report.page import Mood, Page, input_facts

COLUMNS = ("CPU/run", "runs", "compile", "error")

Figures: TypeAlias = Mapping[str, Any]
"""What `--json` prints, or a peer's part of it."""


def setting(report: Figures) -> str:
    target = f" ({report['target']})" if report["target"] else ""
    threads = counted(report["threads"], "thread")
    return f"Back end {report['backend']}{target}, {report['precision']}, {threads}"


def engines(report: Figures) -> dict[str, Figures]:
    """The figures of each engine that was timed, by its name."""
    return {OURS: report} | {name: it for name, it in report["peers"].items() if "p50_ms" in it}


def cells(result: Figures) -> list[str]:
    """The `COLUMNS` of one engine."""
    return [
        show_seconds(result["cpu_seconds_per_run"]),
        f"{result['runs']:,}",
        show_seconds(result["compile_seconds"]),
        f"{result['relative_error']:.1e}",
    ]


def peer_problems(report: Figures) -> Iterator[str]:
    for name, result in report["peers"].items():
        if "failure" in result:
            yield result["failure"]
        elif name != AS_IT_COMES:
            yield from (f"{name} disagrees with the reference. {it}" for it in result["problems"])
        elif result["problems"]:
            yield (
                f"{name} is OpenVINO left to choose its precision. Its error, "
                f"{result['relative_error']:.1e}, is more than is allowed here."
            )


def verdict(report: Figures) -> list[str]:
    """Whether the outputs match the reference: a headline, then any details."""
    if report["problems"]:
        advice = "`fusewright verify` looks for the cause."
        return ["FAILED: the outputs do not match the reference.", *report["problems"], advice]
    if report["ill_conditioned"]:
        return ["The outputs match the reference as far as rounding lets them."]
    return ["The outputs match the reference."]


def bench_page(
    report: Figures,
    times: Mapping[str, Times],
    loaded: Graph,
    graph: Graph,
    profile: Profile | None,
) -> Page:
    mood: Mood = "bad" if report["problems"] else "unsure" if report["ill_conditioned"] else "good"
    figures = [(show_seconds(report["p50_ms"] / 1e3), "median run")]
    figures += [
        (f"{result['speedup']:.2f}\N{MULTIPLICATION SIGN}", f"the speed of {peer}")
        for peer, result in report["peers"].items()
        if "speedup" in result
    ]
    if profile and (used := profile.of_peak(profile.kernels)):
        peak = "units' peaks" if profile.other_units else f"{profile.peak_format} peak"
        figures.append((f"{used:.0%}", f"of the {peak}"))
    figures.append((show_seconds(report["compile_seconds"]), "to compile"))
    if memory := report["peak_memory_bytes"]:
        figures.append((show_bytes(memory), "peak memory"))
    return Page(
        command="bench",
        model=report["model"],
        facts=[setting(report), *input_facts(report["inputs"], report["random_inputs"])],
        mood=mood,
        verdict=verdict(report),
        figures=figures,
        sections=[
            engines_section(
                times,
                "" if report["peers"] else "Add --vs onnxruntime,openvino to time those beside it.",
                peer_problems(report),
                [f"{column}|number.wide" for column in COLUMNS],
                {engine: cells(result) for engine, result in engines(report).items()},
            ),
            kernels_section(graph, profile),
            graph_section(graph, loaded, profile),
        ],
    )
