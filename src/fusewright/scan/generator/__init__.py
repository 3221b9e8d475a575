"""Whole random ONNX models, valid by construction: planted patterns in random surroundings."""

from __future__ import annotations

import random
from collections.abc import Sequence

import numpy as np

from fusewright.scan.generator import (  # noqa: F401 (They register their patterns.)
    contrib,
    control,
    identities,
    integers,
    layouts,
    masks,
    old_opsets,
    products,
    spellings,
    tangles,
    transformers,
    windows,
)
from fusewright.scan.generator.draft import Draft, UnreadableError
from fusewright.scan.generator.operands import anything
from fusewright.scan.generator.plants import PLANTS, Plant
from fusewright.scan.generator.surroundings import ORDINARY
from fusewright.scan.program import Program

__all__ = ["PLANTS", "generate"]

OPSETS = (17, 17, 18, 19, 20, 21, 23)
FLOATS = (*[np.float32] * 17, np.float64, np.float64, np.float16)


def generate(rng: random.Random, among: Sequence[Plant], *, float32_only: bool = False) -> Program:
    """A program with up to two of the patterns. Half have dynamic axes, and then several runs."""
    weights = [plant.weight for plant in among]
    planted = rng.choices(among, weights, k=rng.choice((1, 1, 1, 1, 1, 2, 2, 0)))
    single = float32_only or any(plant.float32_only for plant in planted)
    opset = max([rng.choice(OPSETS), *(plant.opset for plant in planted)])
    if old := next((plant for plant in planted if plant.last_opset), None):
        opset = rng.randint(old.opset, old.last_opset or opset)
    d = Draft(
        rng,
        opset=opset,
        dtype=np.float32 if single else rng.choice(FLOATS),
        runs=rng.choice((1, 4)),
    )
    try:
        if old:
            old.grow(d)
            return d.finish()
        for plant in planted:
            _surround(d, d.pick(0, 0, 0, 1))
            plant.grow(d)
        _surround(d, d.pick(0, 1, 1, 2) if planted else d.between(2, 6))
        while not d.nodes:
            _surround(d, 1)
    except UnreadableError as error:
        return error.program
    return d.finish()


def _surround(d: Draft, count: int) -> None:
    """Add ordinary ops, each reading the latest result or, now and then, an earlier one."""
    for _ in range(count):
        usable = d.usable() or [anything(d)]
        d.pick(*ORDINARY)(d, usable[-1] if d.chance(0.8) else d.pick(*usable))
