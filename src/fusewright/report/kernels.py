"""The time of each kernel, against the arithmetic that the machine can do."""

from __future__ import annotations

from collections.abc import Mapping

from fusewright.ir.graph import Graph, Node
from fusewright.measure.profile import KernelTime, Profile
from fusewright.measure.units import show_seconds
from fusewright.report.graph import row_numbers
from fusewright.report.kinds import is_integer, kind_of, kinds_legend
from fusewright.report.markup import Content, Html, bar, name, note, percent, shortened, table, tag
from fusewright.report.page import Section

SLOWEST_SHOWN = 10
HEADROOM, PAST_THE_PEAK = 1.12, 1.03
COLUMNS = ("|bars", "time|number", "share|number.wide", "GFLOP/s|number.wide", "of peak|number")


def kernels_section(graph: Graph, profile: Profile | None) -> Section | None:
    if not profile or not profile.seconds:
        return None
    links = {node: f"#node-{number}" for node, number in row_numbers(graph).items()}

    def rows(groups: list[tuple[Content, list[KernelTime]]]) -> list[list[Content]]:
        times = [sum(kernel.seconds for kernel in group) for _, group in groups]
        return [
            [label, bar(seconds / times[0], kind_of(group[0].node)), *profile.figures(group)]
            for (label, group), seconds in zip(groups, times, strict=True)
        ]

    by_op: list[tuple[Content, list[KernelTime]]] = [
        ((name(op), tag("span.dim", f" \N{MULTIPLICATION SIGN}{len(group)}")), group)
        for op, group in profile.by_op()
    ]
    slowest: list[tuple[Content, list[KernelTime]]] = [
        (tag("a", name(kernel.title), href=links.get(kernel.node)), [kernel])
        for kernel in profile.slowest(SLOWEST_SHOWN)
    ]
    content = (
        note(
            "Each block is a kernel, in the order of the run. Its width is its time, and its "
            "height is its speed. Kernels that multiply no matrices lie on the floor. ",
            _why_past_the_peak(profile),
        ),
        _chart(profile, links),
        kinds_legend(kernel.node for kernel in profile.kernels),
        tag("h3", "By op"),
        table(["op|label", *COLUMNS], rows(by_op)),
        tag("h3", "The slowest kernels"),
        note("Each has the name of a node of the model. +2 counts the others fused into it."),
        table(["node|label", *COLUMNS], rows(slowest)),
    )
    return Section("kernels", "Time per kernel", content)


def _why_past_the_peak(profile: Profile) -> list[str]:
    def reason(kernel: KernelTime) -> str:
        if is_integer(kernel.node) and kernel.node not in profile.other_units:
            return f"int8 kernels can pass the peak, which is that of {profile.peak_format}. "
        if profile.peak_format != "float32":
            return "The peak is that of one large product of our own, which others can pass. "
        if kind_of(kernel.node) == "conv":
            return (
                "A convolution can pass the peak, with an algorithm that skips some of the "
                "products counted here. "
            )
        return "The peak came out too low: the machine was probably busy with other work. "

    return sorted({reason(k) for k in profile.kernels if profile.of_peak([k]) > PAST_THE_PEAK})


def _chart(profile: Profile, links: Mapping[Node, str]) -> Html:
    top = HEADROOM * max(1, *(profile.of_peak([kernel]) for kernel in profile.kernels))

    def block(kernel: KernelTime) -> Html:
        time, _, _, used = profile.figures([kernel])
        speed = f", {used} of the peak" if used else ""
        size = f"flex:{kernel.seconds / profile.seconds * 1e3:.3f}"
        return tag(
            f"a.{kind_of(kernel.node)}",
            tag("i", style=f"height:{percent(profile.of_peak([kernel]) / top)}"),
            href=links.get(kernel.node),
            style=size,
            tabindex=-1,
            title=f"{shortened(kernel.title)} ({kernel.op}): {time}{speed}",
        )

    step = 0.5 if top < 2.5 else 1 if top < 6 else int(top / 3)
    levels = sorted({1, *(step * n for n in range(1, int(top / step) + 1))})
    lines = (
        tag(
            "div.level.peak" if level == 1 else "div.level",
            tag("span", f"{level:.0%}"),
            style=f"bottom:{percent(level / top)}",
        )
        for level in levels
    )
    marks = ["0", *(show_seconds(profile.seconds * n / 4) for n in range(1, 5))]
    return tag(
        "figure.chart",
        tag("figcaption", f"measured peak: {profile.peaks()}"),
        tag("div.plot", lines, map(block, profile.kernels)),
        tag("div.axis", (tag("span", mark) for mark in marks)),
    )
