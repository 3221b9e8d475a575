"""The registry of patterns that are planted in generated graphs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from fusewright.scan.generator.draft import Draft


@dataclass(frozen=True)
class Plant:
    name: str
    grow: Callable[[Draft], object]
    kinds: tuple[str, ...]
    """The kinds of fault, known from other engines, that it would show."""
    opset: int
    weight: int
    float32_only: bool
    last_opset: int | None
    """If given, it is written for the opsets up to this one, and so stands alone in its graph."""


PLANTS: dict[str, Plant] = {}


def plant(
    kinds: str = "",
    *,
    opset: int = 17,
    weight: int = 1,
    float32_only: bool = False,
    last_opset: int | None = None,
) -> Callable[[Callable[[Draft], object]], Plant]:
    """Register a function that adds a pattern, or by a slip a near miss of it, to a draft."""

    def register(grow: Callable[[Draft], object]) -> Plant:
        name = grow.__name__
        PLANTS[name] = Plant(
            name, grow, tuple(kinds.split()), opset, weight, float32_only, last_opset
        )
        return PLANTS[name]

    return register
