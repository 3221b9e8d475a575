"""`optimize` and `compile`."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

from fusewright.backends import find_backend
from fusewright.backends.cpu import CpuBackend
from fusewright.backends.protocol import Backend
from fusewright.engine.engine import Engine
from fusewright.engine.shapes import Shapes, constrain, guess_sizes
from fusewright.errors import InputError, UnsupportedError
from fusewright.formats import load
from fusewright.ir.graph import Graph
from fusewright.passes import PORTABLE
from fusewright.passes.pipeline import Context, Pass, run_passes, select
from fusewright.runtime.pool import default_threads

MAX_THREADS = 1024


def built_in_passes() -> list[Pass]:
    """Every pass that `passes=` and `skip=` can name."""
    return list(dict.fromkeys((*PORTABLE, *CpuBackend().default_passes())))


def optimize(
    model: Any, *, passes: Iterable[str | Pass] | None = None, skip: Iterable[str] = ()
) -> Graph:
    """A faster graph with the same results. `model` is a Graph, or whatever `load` takes."""
    chosen = select(PORTABLE, built_in_passes(), passes, skip)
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
    some out.
    """
    runner, count = find_backend(backend), thread_count(threads)
    graph, context = prepare_graph(
        model, runner, shapes=shapes, precision=precision, passes=passes, skip=skip
    )
    return Engine(graph, runner.prepare(graph, threads=count, context=context))


def prepare_graph(
    model: Any,
    backend: Backend,
    *,
    shapes: Shapes | None = None,
    precision: str = "fp32",
    passes: Iterable[str | Pass] | None = None,
    skip: Iterable[str] = (),
    context: Context | None = None,
) -> tuple[Graph, Context]:
    """The first half of `compile`: the graph as `backend` would execute it."""
    if precision not in backend.precisions:
        raise UnsupportedError(
            f"The {backend.name} back end has no precision {precision!r}. "
            f"Use {' or '.join(backend.precisions)}; int8 comes from a model's own Q/DQ nodes."
        )
    chosen = select(backend.default_passes(), built_in_passes(), passes, skip)
    context = context or Context()
    context.precision = precision
    graph, context.typical = constrain(load(model), shapes)
    context.can_fuse, context.passes = backend.can_fuse, backend.pipeline(chosen)
    return run_passes(graph, context.passes, context), context


def thread_count(threads: Any) -> int:
    if threads is None:
        return default_threads()
    whole = hasattr(threads, "__index__") and not isinstance(threads, bool)
    if not whole or not 1 <= threads <= MAX_THREADS:
        raise InputError(
            f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}."
        )
    return operator.index(threads)
