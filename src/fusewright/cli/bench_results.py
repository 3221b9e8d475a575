"""What `bench` prints: the timings, the verdict and the profile."""

from __future__ import annotations

from fusewright.cli import terminal
from fusewright.measure.contest import OURS
from fusewright.measure.profile import FIGURES, Profile
from fusewright.measure.units import show_bytes, show_seconds
from fusewright.report.bench import (
    COLUMNS,
    Figures,
    cells,
    engines,
    peer_problems,
    setting,
    verdict,
)


def show_results(report: Figures, note: str) -> None:
    terminal.say(report["model"], "bold")
    terminal.say(f"{setting(report)}.")
    if note:
        terminal.say(note)
    terminal.say()
    timed = engines(report)
    rows = [
        [name, *(show_seconds(result[key] / 1e3) for key in ("p50_ms", "p99_ms")), *cells(result)]
        for name, result in timed.items()
    ]
    figures = ["p50", "p99", *COLUMNS]
    terminal.table(["engine", *figures], rows, numeric=figures)
    terminal.say()
    for name, result in timed.items():
        if name != OURS:
            terminal.say(f"Fusewright runs at {result['speedup']:.2f}x the speed of {name}.")
    for problem in peer_problems(report):
        terminal.say(problem, "yellow")
    memory = report["peak_memory_bytes"]
    terminal.say(
        f"Loading took {show_seconds(report['load_seconds'])}, and the first run "
        f"{show_seconds(report['first_run_seconds'])}."
        + (f" Peak memory was {show_bytes(memory)}." if memory else "")
    )
    headline, *more = verdict(report)
    terminal.say(
        headline, "bold red" if more else "yellow" if report["ill_conditioned"] else "green"
    )
    for line in more:
        terminal.say(line)


def show_profile(profile: Profile, top: int) -> None:
    if not profile.seconds:
        terminal.say("\nThe model runs no kernels.")
        return
    groups = [*profile.by_op(), ("all", profile.kernels)]
    terminal.heading(f"Time by op. The measured peak is {profile.peaks()}.")
    terminal.table(
        ["op", "count", *FIGURES],
        [[op, len(group), *profile.figures(group)] for op, group in groups],
        numeric=["count", *FIGURES],
    )
    slowest, count = profile.slowest(top or None), len(profile.kernels)
    terminal.heading(
        f"The slowest {len(slowest)} of {count} kernels. --top 0 shows all."
        if len(slowest) < count
        else "Time by kernel"
    )
    terminal.table(
        ["node", "op", *FIGURES],
        [[kernel.title, kernel.op, *profile.figures([kernel])] for kernel in slowest],
        numeric=FIGURES,
        optional="op",
        shorten="node",
    )
