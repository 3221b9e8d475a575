"""Keeping Python's garbage collector from walking a large graph over and over as it is copied."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

NODES_PER_STEP = 200
"""This spaces full collections a few copies of the graph apart."""


@contextlib.contextmanager
def collections_spaced_for(nodes: int) -> Iterator[None]:
    """Make full collections rarer in proportion to `nodes`. A small graph changes nothing."""
    extra = nodes // NODES_PER_STEP if nodes >= 10 * NODES_PER_STEP else 0
    _raise_threshold(extra)
    try:
        yield
    finally:
        _raise_threshold(-extra)


def _raise_threshold(extra: int) -> None:
    """Adding and taking away again lets uses on several threads overlap."""
    if extra:
        young, middle, old = gc.get_threshold()
        gc.set_threshold(young, middle, max(old + extra, 0))
