"""What `verify` found."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from fusewright.ir.text import printable
from fusewright.scan.blame import Culprit
from fusewright.scan.compare import Difference

NODES_SHOWN = 12


@dataclass(frozen=True)
class Report:
    """`verdict` is one of:

    "agrees"     every output is within its tolerance
    "rounding"   some are not, but a float64 run shows that rounding alone explains it
    "fault"      the compiled model departs from the reference
    "disagrees"  it keeps to the reference, and what it was compared against does not
    """

    verdict: Literal["agrees", "rounding", "fault", "disagrees"]
    against: str
    outputs: Sequence[Difference]
    """For each output, the run in which it did worst. Empty if the model did not run."""
    culprit: Culprit | None = None
    error: str = ""
    """What the compiler or the engine raised."""
    nodes: Sequence[str] = ()
    """The nodes of the model at which things go wrong."""
    skip: Sequence[str] | None = None
    """Passes without which the model was seen to be right."""
    folder: Path | None = None
    """Where the reduced model and its inputs are."""
    replay: str | None = None
    stored: bool = False
    """Whether what ran was the code in an engine file."""
    random: bool = False
    """Whether the other side disagrees on a model that draws random numbers."""

    @property
    def ok(self) -> bool:
        return self.verdict in ("agrees", "rounding")

    def diagnosis(self) -> Iterator[str]:
        yield from (str(output) for output in self.outputs if output.problem)
        yield from filter(None, [self.error])
        match self.verdict:
            case "agrees":
                what = "stored code" if self.stored else "compiled model"
                yield f"The {what} agrees with {self.against}."
            case "rounding":
                yield (
                    "This is rounding and no fault: both results are as near to a float64 run as "
                    "the model's own precision allows."
                )
            case "disagrees":
                yield (
                    f"No pass or kernel is at fault: the reference differs from {self.against} "
                    "too, by more than rounding explains."
                )
                if self.random:
                    yield "The model draws random numbers, and the other side has drawn its own."
            case _:
                yield self._blame()
        if self.nodes:
            more = len(self.nodes) - NODES_SHOWN
            shown = ", ".join(map(repr, self.nodes[:NODES_SHOWN]))
            yield f"In the model: {shown}{f' and {more} more' * (more > 0)}."

    def explanation(self) -> Iterator[str]:
        """The verdict in sentences, and what to do about it."""
        yield from self.diagnosis()
        if self.skip:
            yield f"Avoid it with: --skip {','.join(self.skip)}"
        elif self.verdict == "fault" and not self.stored:
            yield "No --skip avoids it. --backend reference does."
        if self.folder:
            yield f"A model that shows it, and its inputs, are in {self.folder}."
        if self.replay:
            yield f"Replay: {self.replay}"

    def _blame(self) -> str:
        culprit = self.culprit
        if culprit is None:
            return "The back end is at fault, though no pass or kernel fails when run again."
        if culprit.kind == "file":
            return "The code in the file is wrong, and a fresh compile is right. Compile it again."
        if culprit.kind == "stream":
            return (
                f"Plain runs are right, and a stream differs in {culprit.name}. {culprit.problem}"
            )
        if culprit.kind == "kernels":
            return (
                f"The kernels {culprit.name} are right alone and wrong together. {culprit.problem}"
            )
        return f"The first guilty {culprit.kind} is {culprit.name!r}. {culprit.problem}"

    def __str__(self) -> str:
        fine = (output for output in self.outputs if not output.problem)
        errors = (f"{d.name}: error {d.error:.3g}, in values up to {d.scale:.3g}" for d in fine)
        return "\n".join(map(printable, (*errors, *self.explanation())))
