"""What the quantizer chose, and why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from fusewright.ir.text import printable

POOR = 0.01
"""The drop in a whole output past which harmful layers are sought, and the report warns."""
COLLAPSED = 0.45
"""The drop in a channel past which the report warns. A constant channel has about 0.5."""


@dataclass(frozen=True)
class Choice:
    """The precision that one convolution or matrix product got, and why."""

    name: str
    op: str
    precision: str
    reason: str


@dataclass(frozen=True)
class Budget:
    max_drop: float
    drop: float
    drop_before_search: float
    measure: str
    held_out_samples: int


@dataclass(frozen=True)
class Fidelity:
    """The agreement with float32, as drops: in the worst output, and in the worst channel."""

    samples: int
    drop: float
    output: str
    channel_drop: float
    channel: str
    scores: str | None
    """The output that may hold class scores."""
    same_top: float | None
    """The share of its rows whose largest entry is where float32 has it."""

    @property
    def warning(self) -> str | None:
        if self.drop > POOR:
            return "the agreement is poor"
        if self.channel_drop > COLLAPSED:
            return f"{self.channel} is mostly rounding error"
        return None

    def lines(self) -> Iterator[str]:
        worst = f", and {1 - self.channel_drop:.4f} in the worst channel"
        yield (
            f"Agreement with float32 on {_samples(self.samples)} of the data: {1 - self.drop:.4f} "
            f"in {self.output}{worst * (self.channel != self.output)}."
        )
        if self.same_top is not None:
            yield f"{self.same_top:.1%} of the rows of {self.scores!r} keep their largest entry."
        if self.warning:
            yield (
                f"Warning: {self.warning}. Check the model on your task, or hold a tighter budget "
                "with max_drop (--max-drop)."
            )


@dataclass(frozen=True)
class Finetuned:
    target: str
    lr: float
    losses: list[float]
    """On the held-out samples: before training, and after each epoch."""
    kept_epoch: int
    held_out_samples: int

    def __str__(self) -> str:
        start = f"Fine-tuning on {self.target}, at a rate of {self.lr:.2g},"
        loss = f"the loss on {_samples(self.held_out_samples)} held out"
        if not self.kept_epoch:
            return f"{start} did not lower {loss}, and was dropped. Try more data or a lower rate."
        return (
            f"{start} lowered {loss} from {self.losses[0]:.3g} to "
            f"{self.losses[self.kept_epoch]:.3g}, in epoch {self.kept_epoch}."
        )


@dataclass(frozen=True)
class QuantReport:
    layers: list[Choice]
    calibration: str | None
    calibration_samples: int
    budget: Budget | None
    weight_bits: int = 8
    finetuned: Finetuned | None = None
    agreement: Fidelity | None = None

    def headline(self) -> str:
        source = f"{self.calibration} calibration on {_samples(self.calibration_samples)}"
        narrow = f", with {self.weight_bits}-bit weights" if self.weight_bits < 8 else ""
        return (
            f"{self._quantized} of {len(self.layers)} layers are int8{narrow} "
            f"({source if self.calibration else 'no calibration'})."
        )

    def reasons(self) -> Iterator[str]:
        """A line for each reason, with the layers that it applies to."""
        counts = Counter((choice.precision, choice.reason) for choice in self.layers)
        first = {(c.precision, c.reason): c.name for c in reversed(self.layers)}
        for key in sorted(counts, key=lambda key: key[0] == "float"):
            others = f" and {counts[key] - 1} more" if counts[key] > 1 else ""
            yield f"  {key[0]:5} {first[key]}{others}: {key[1]}"

    def accuracy(self) -> Iterator[str]:
        if self.finetuned:
            yield str(self.finetuned)
        if budget := self.budget:
            yield (
                f"The drop on {_samples(budget.held_out_samples)} held out is {budget.drop:.3g}, "
                f"within max_drop={budget.max_drop:g}."
            )
            if budget.drop_before_search > budget.max_drop:
                yield f"Before the search it was {budget.drop_before_search:.3g}."
            yield f"Measured by {budget.measure}."
        if self.agreement:
            yield from self.agreement.lines()
        elif self._quantized and not budget:
            yield "Accuracy was not measured. Give data to compare with float32."

    @property
    def _quantized(self) -> int:
        return sum(choice.precision != "float" for choice in self.layers)

    def __str__(self) -> str:
        return "\n".join(map(printable, (self.headline(), *self.reasons(), *self.accuracy())))


def _samples(count: int) -> str:
    return f"{count} sample{'s' * (count != 1)}"
