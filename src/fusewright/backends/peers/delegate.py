"""Back ends that hand subgraphs to another engine, and run the rest on our kernels."""

from __future__ import annotations

import difflib
import functools
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fusewright.backends.cpu import CpuBackend
from fusewright.backends.native import NativeBackend, through_passes
from fusewright.backends.protocol import Backend, Executable
from fusewright.errors import InputError
from fusewright.ir import dims
from fusewright.ir.dims import Atom, Size
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.op import OPS
from fusewright.ir.rebuild import rebuild
from fusewright.ops.draws import is_drawn
from fusewright.passes.fusion import Fusion
from fusewright.passes.partition import is_delegated, partition_pass
from fusewright.passes.pipeline import Context, Pass
from fusewright.runtime.runner import Body, Runner


class Delegate(Backend):
    """A subclass needs a `name` and `build`, and says what it cannot run in `refusal`.

    A cluster is handed over if it has more than `min_subgraph_size` nodes. Ops named in
    `keep_out` never are. What is left runs on `host`.
    """

    precisions = CpuBackend.precisions

    def __init__(self, *, min_subgraph_size: int = 0, keep_out: Iterable[str] = ()) -> None:
        self.host = CpuBackend()
        if not isinstance(min_subgraph_size, int) or min_subgraph_size < 0:
            raise InputError(f"min_subgraph_size must be 0 or more, not {min_subgraph_size!r}.")
        self.min_subgraph_size = min_subgraph_size
        self.keep_out = frozenset([keep_out] if isinstance(keep_out, str) else keep_out)
        for name in self.keep_out - OPS.keys():
            guess = difflib.get_close_matches(str(name), OPS, 1)
            raise InputError(
                f"keep_out names {name!r}, which is no op. "
                + (f"Did you mean {guess[0]!r}?" if guess else "See graph.op_types().")
            )
        self._partition = partition_pass(self.name, self.refusals, min_subgraph_size)

    def refusal(self, node: Node) -> str | None:
        """Why this engine cannot run `node`, or None if it can."""
        return None

    @abstractmethod
    def build(self, graph: Graph, *, threads: int, context: Context) -> Executable:
        """Make one subgraph ready to run. `extent` tells the range of each dynamic axis."""

    def refusals(self, graph: Graph) -> Mapping[Node, str]:
        def why(node: Node) -> str | None:
            if node.op.name in self.keep_out:
                return "it is in keep_out"
            return "it would draw other random numbers" if is_drawn(node) else self.refusal(node)

        return {node: reason for node in graph.nodes if (reason := why(node))}

    def default_passes(self) -> Sequence[Pass]:
        """The other engine gets the graph as it was loaded. Our passes work on what it leaves."""
        return (self._partition, *self.host.default_passes())

    def pipeline(self, chosen: Sequence[Pass]) -> Sequence[Pass]:
        """Passes that the user lists without the partitioner come before it."""
        cut = chosen.index(self._partition) if self._partition in chosen else len(chosen)
        ungroup, *rest = self.host.pipeline(chosen[cut + 1 :])
        return (*chosen[:cut], ungroup, self._partition, *rest)

    @property
    def fusion(self) -> Fusion:
        return self.host.fusion

    def prepare(self, graph: Graph, *, threads: int, context: Context) -> Runner:
        load = functools.partial(self.host.load_region, threads=threads)
        prepare_body = functools.partial(self.prepare_body, threads=threads, context=context)
        return Runner(self.host.schedule(graph, context), load, prepare_body)

    def prepare_body(self, body: Graph, *, threads: int, context: Context) -> Body:
        if not is_delegated(body):
            return self.prepare(through_passes(body, context), threads=threads, context=context)
        graph, carried = self_contained(body)
        typical = {
            atom: max(0, context.estimate(size))
            for value, size in carried.items()
            for atom in dims.symbols_of(value.shape)
        }
        inner = replace(context, typical={**context.typical, **typical})
        executable = self.build(graph, threads=threads, context=inner)

        def run(inputs: Sequence[Any], outer: Mapping[Atom, int]) -> list[Any]:
            lengths = (max(0, dims.evaluate(size, outer)) for size in carried.values())
            return executable([*inputs, *(np.empty((n, 0), np.float32) for n in lengths)])

        return run


def native_part(backend: Backend) -> NativeBackend | None:
    """The back end that generates the kernels of `backend`, if it has any."""
    own = backend.host if isinstance(backend, Delegate) else backend
    return own if isinstance(own, NativeBackend) else None


def self_contained(body: Graph) -> tuple[Graph, dict[Value, Size]]:
    """`body` with every symbol readable off an input's shape, and the inputs added to that end.

    A cut edge may be h//2 long, while a node behind it needs h. Such a size travels as the length
    of an empty tensor, and one that may be negative as the difference of two.
    """
    bare = {dims.symbol_in(size) for value in body.inputs for size in value.shape}
    needed = replace(body, inputs=()).symbols
    lengths: list[tuple[Size, Size]] = []
    signed: dict[Atom, Size] = {}
    for atom in sorted(needed - bare):
        if atom.bounds[0] >= 0:
            lengths.append((atom.dim, atom.dim))
        else:
            above, below = dims.symbol(f"{atom.name}+"), dims.symbol(f"{atom.name}-")
            lengths += [(above, atom.dim), (below, -atom.dim)]
            signed[atom] = above - below
    carried = {
        Value(f"size_{number}", np.dtype(np.float32), (length, 0)): size
        for number, (length, size) in enumerate(lengths)
    }
    body = rebuild(body, sizes=signed) if signed else body
    return replace(body, inputs=(*body.inputs, *carried), metadata={}), carried


def extent(size: Size, context: Context) -> tuple[int, int, int | None]:
    """The least, the typical and the greatest length of an axis. None is for no stated limit."""
    low, high = dims.bounds(size)
    limited = all(atom.bounds[1] < dims.MAX_SIZE for atom in dims.symbols_of([size]))
    return max(low, 0), max(context.estimate(size), 0), high if limited else None
