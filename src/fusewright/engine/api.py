"""`compile` and `optimize`."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

from fusewright.backends.protocol import Backend
from fusewright.engine.caching import compile_cached
from fusewright.engine.engine import Engine
from fusewright.engine.models import load
from fusewright.engine.options import Options, built_in_passes
from fusewright.engine.shapes import Shapes, guess_sizes
from fusewright.engine.variants import Origin
from fusewright.ir.graph import Graph
from fusewright.passes.pipeline import Context, Pass, run_passes, select
from fusewright.passes.standard import CLEAN_UP, GROUPING
from fusewright.runtime.cache import Cache

PORTABLE = (*CLEAN_UP, "resunit", *GROUPING)
"""The passes whose results suit any machine."""


def optimize(
    model: Any, *, passes: Iterable[str | Pass] | None = None, skip: Iterable[str] = ()
) -> Graph:
    """A faster graph with the same results. `model` is a Graph, or whatever `load` takes."""
    chosen = select((), built_in_passes(), PORTABLE if passes is None else passes, skip)
    graph = load(model)
    return run_passes(graph, chosen, Context(guess_sizes(graph)))


def compile(
    model: Any,
    *,
    shapes: Shapes | None = None,
    threads: int | None = None,
    precision: str = "fp32",
    backend: str | Backend = "cpu",
    passes: Iterable[str | Pass] | None = None,
    skip: Iterable[str] = (),
) -> Engine:
    """Compile `model`, a Graph or whatever `load` takes, once for all of its input shapes.

    `shapes` maps input names to fixed shapes or to a `Range`. `threads` defaults to the cores
    that this process may use. `passes` replaces the back end's list of passes, and `skip` leaves
    some out. The result is kept in the cache on disk.
    """
    options = Options.of(
        shapes=shapes,
        threads=threads,
        precision=precision,
        backend=backend,
        passes=passes,
        skip=skip,
    )
    compiled = partial(compile_cached, options=options, cache=Cache.default())
    origin = Origin(model)
    return origin.allow_variants(compiled(model, read=origin.load), compiled)
