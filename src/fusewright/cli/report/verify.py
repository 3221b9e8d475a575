"""The page of `fusewright verify`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fusewright.cli.profile import Profile
from fusewright.cli.report.graph import graph_section, row_numbers
from fusewright.cli.report.kernels import kernels_section
from fusewright.cli.report.markup import Content, Html, bar, name, note, table, tag
from fusewright.cli.report.page import Mood, Page, Section
from fusewright.cli.terminal import show_seconds
from fusewright.ir.graph import Graph
from fusewright.scan.compare import Difference
from fusewright.scan.report import Report

DECADES = 4
"""How far a bar reaches to either side of the tolerance."""

_HEADLINES: dict[str, tuple[Mood, str]] = {
    "agrees": ("good", "Passed."),
    "rounding": ("unsure", "Passed, as far as rounding lets it."),
    "fault": ("bad", "Failed: the compiled model is not the same model."),
    "disagrees": ("bad", "Failed: the two results disagree."),
}


def verify_page(
    report: Report,
    model: str,
    facts: Sequence[str],
    loaded: Graph,
    graph: Graph,
    profile: Profile | None,
) -> Page:
    mood, headline = _HEADLINES[report.verdict]
    suspects = set(report.nodes) if report.verdict == "fault" else set()
    marked = [n for node, n in row_numbers(graph).items() if not suspects.isdisjoint(node.names)]
    link = [tag("a", "See it in the graph.", href=f"#node-{marked[0]}")] if marked else []
    figures = []
    if report.outputs:
        right = sum(not output.problem for output in report.outputs)
        worst = max(output.error / (output.scale or 1) for output in report.outputs)
        figures += [
            (f"{right} of {len(report.outputs)}", "outputs within tolerance"),
            (f"{worst:.1e}", "largest relative error"),
        ]
    figures.append((f"{len(loaded.nodes):,} \N{RIGHTWARDS ARROW} {len(graph.nodes):,}", "nodes"))
    if profile and profile.seconds:
        figures.append((show_seconds(profile.seconds), "in kernels"))
    return Page(
        command="verify",
        model=model,
        facts=facts,
        mood=mood,
        verdict=[headline, *report.explanation(), *link],
        figures=figures,
        sections=[
            _outputs_section(report),
            kernels_section(graph, profile),
            graph_section(graph, loaded, profile, suspects),
        ],
    )


def _outputs_section(report: Report) -> Section | None:
    if not report.outputs:
        return None
    columns = [
        "output|label",
        "|bars",
        "error|number",
        "allowed|number",
        "largest value|number.wide",
    ]
    content = (
        note(
            "The largest difference in each output. The mark is at the tolerance, and a bar is "
            f"on a log scale that reaches {DECADES} powers of ten to either side."
        ),
        table(columns, map(_row, report.outputs)),
    )
    return Section("outputs", f"Outputs against {report.against}", content)


def _row(output: Difference) -> list[Content]:
    numbers = (f"{number:.3g}" for number in (output.error, output.allowed, output.scale))
    return [name(output.name), _gauge(output), *(numbers if output.numeric else ["", "", ""])]


def _gauge(output: Difference) -> Html:
    if output.error and 0 < output.allowed < math.inf:
        decades = math.log10(output.error) - math.log10(output.allowed)
        share = max(0.5 + decades / (2 * DECADES), 0.01)
    else:
        share = float(bool(output.problem))
    return bar(share, "gauge.bad" if output.problem else "gauge.good")
