"""What `bench` found, in words: for the terminal and for the page."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from fusewright.cli import terminal
from fusewright.cli.contest import OURS
from fusewright.cli.terminal import counted, show_bytes, show_seconds

COLUMNS = ("CPU/run", "runs", "compile", "error")

Figures: TypeAlias = Mapping[str, Any]
"""What `--json` prints, or a peer's part of it."""


def setting(report: Figures) -> str:
    target = f" ({report['target']})" if report["target"] else ""
    threads = counted(report["threads"], "thread")
    return f"Back end {report['backend']}{target}, {report['precision']}, {threads}"


def engines(report: Figures) -> dict[str, Figures]:
    """Those that were timed."""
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
        for problem in result.get("problems", ()):
            yield f"{name} disagrees with the reference. {problem}"


def verdict(report: Figures) -> list[str]:
    """A headline, and what there is to add."""
    if report["problems"]:
        advice = "`fusewright verify` looks for the cause."
        return ["FAILED: the outputs do not match the reference.", *report["problems"], advice]
    if report["ill_conditioned"]:
        return ["The outputs match the reference as far as rounding lets them."]
    return ["The outputs match the reference."]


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
