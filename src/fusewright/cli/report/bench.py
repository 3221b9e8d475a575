"""The page of `fusewright bench`."""

from __future__ import annotations

from fusewright.cli.bench_results import (
    COLUMNS,
    OURS,
    Figures,
    cells,
    engines,
    peer_problems,
    setting,
    verdict,
)
from fusewright.cli.profile import Profile
from fusewright.cli.report.graph import graph_section
from fusewright.cli.report.kernels import kernels_section
from fusewright.cli.report.markup import Content, bar, note, table, tag
from fusewright.cli.report.page import Mood, Page, Section, input_facts
from fusewright.cli.terminal import show_bytes, show_seconds
from fusewright.ir.graph import Graph


def bench_page(report: Figures, loaded: Graph, graph: Graph, profile: Profile | None) -> Page:
    mood: Mood = "bad" if report["problems"] else "unsure" if report["ill_conditioned"] else "good"
    figures = [(show_seconds(report["p50_ms"] / 1e3), "median run")]
    figures += [
        (f"{result['speedup']:.2f}\N{MULTIPLICATION SIGN}", f"the speed of {peer}")
        for peer, result in report["peers"].items()
        if "speedup" in result
    ]
    if profile and (used := profile.of_peak(profile.kernels)):
        figures.append((f"{used:.0%}", "of the float32 peak"))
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
            _engines_section(report),
            kernels_section(graph, profile),
            graph_section(graph, loaded, profile),
        ],
    )


def _engines_section(report: Figures) -> Section:
    timed = engines(report)
    longest = max(result["p50_ms"] for result in timed.values())
    rows: list[list[Content]] = [
        [
            engine,
            bar(result["p50_ms"] / longest, "accent" if engine == OURS else "other"),
            *cells(result),
        ]
        for engine, result in timed.items()
    ]
    first, *others = COLUMNS
    columns = ["engine|engine", "|bars", f"{first}|number", *(f"{c}|number.wide" for c in others)]
    warnings = [tag("p.verdict.unsure", text) for text in peer_problems(report)]
    method = (
        "Timed in alternating rounds, on the same data and threads. A shorter bar is faster."
        if report["peers"]
        else "Add --vs onnxruntime,openvino to time those beside it."
    )
    return Section(
        "engines", "Engines side by side", (note(method), table(columns, rows), warnings)
    )
