"""What a scan counts, and the gaps that it knows of."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, TypeAlias, get_args

from fusewright.errors import InputError
from fusewright.scan.program import Config, Program
from fusewright.scan.trial import Trial

Reason: TypeAlias = Literal["not implemented", "not supported", "accuracy"]


@dataclass(frozen=True, eq=False)
class Gap:
    """Programs that are known to fail. They still run, so that a gap which has closed shows.

    An "accuracy" gap excuses wrong numbers only. The other reasons excuse any failure.
    """

    condition: Callable[[Program, Config], object]
    reason: Reason
    note: str

    def __post_init__(self) -> None:
        if self.reason not in get_args(Reason):
            raise InputError(f"A gap's reason is one of {get_args(Reason)}, not {self.reason!r}.")

    def excuses(self, trial: Trial) -> bool:
        return self.reason != "accuracy" or trial.verdict == "mismatch"


@dataclass
class Statistics:
    """`generated` = `invalid` + `run`. These, `ignored` and `ill_conditioned` count programs."""

    seed: int
    generated: int = 0
    invalid: int = 0
    run: int = 0
    ignored: int = 0
    """Those that a gap covers in some configuration."""
    ill_conditioned: int = 0
    """Those that missed their tolerance by no more than rounding explains."""
    passed: int = 0
    """Those that met everything in some configuration that no gap covers, and failed in none."""
    fired: Counter[str] = field(default_factory=Counter)
    gap_runs: Counter[Gap] = field(default_factory=Counter)
    gap_failures: Counter[Gap] = field(default_factory=Counter)
    seconds: float = 0

    @property
    def closed_gaps(self) -> list[Gap]:
        """The gaps that covered some programs, none of which failed."""
        return [gap for gap in self.gap_runs if not self.gap_failures[gap]]

    def __str__(self) -> str:
        lines = [
            f"seed {self.seed}: {self.generated} generated, {self.invalid} invalid, "
            f"{self.run} run, {self.passed} passed, {self.ignored} ignored, "
            f"{self.ill_conditioned} ill-conditioned, in {self.seconds:.1f} s"
        ]
        lines += [f"  fired {count:6} {name}" for name, count in sorted(self.fired.items())]
        lines += [
            f"  gap ({gap.reason}) failed {self.gap_failures[gap]} of {runs}: {gap.note}"
            for gap, runs in self.gap_runs.items()
        ]
        return "\n".join(lines)
