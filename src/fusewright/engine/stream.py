"""Running a model that has state: some outputs of each run are inputs of the next."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from fusewright.engine.journal import Journal
from fusewright.errors import InputError
from fusewright.forking import new_lock
from fusewright.ir import dims
from fusewright.ir.dims import Atom, Dim, Size
from fusewright.ir.graph import Graph, Value
from fusewright.runtime.lending import Lent


class Stream:
    """Runs of one engine that share carried tensors. Get one from `Engine.stream`."""

    def __init__(
        self,
        graph: Graph,
        run: Callable[[Mapping[str, Any]], dict[str, Any]],
        carry: Mapping[str, str],
        lendable: Mapping[str, str],
    ) -> None:
        self._graph, self._run = graph, run
        self._inputs = {value.name: value for value in graph.inputs}
        self._carry = _checked(carry, self._inputs, graph.outputs)
        lent = (name for output, name in self._carry.items() if lendable.get(name) == output)
        self._journal = Journal(graph, lent)
        self._ties = _ties(graph)
        fed = (value for value in graph.inputs if value.name not in carry.values())
        self._fed = dims.symbols_of(size for value in fed for size in value.shape)
        self._growing = {
            name: self._growing_axes(self._inputs[name], graph.outputs[output])
            for output, name in self._carry.items()
        }
        self._held: dict[str, Any] = {}
        self._lock = new_lock()

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs that are not carried. A run that fails leaves the stream as it was.

        A carried input that is among `inputs` takes the place of what the stream holds.
        """
        if not isinstance(inputs, Mapping):
            raise InputError(f"run() takes a dict of inputs, not a {type(inputs).__name__}.")
        with self._lock:
            feed = {**(self._held or self._zeros(inputs)), **inputs}
            with self._journal.undoing(feed):
                outputs = self._run(feed)
                held = {name: outputs.pop(output) for output, name in self._carry.items()}
                for name in self._journal.lendable:
                    held[name] = held[name] if type(held[name]) is Lent else Lent(held[name])
                self._held = held
            return outputs

    def reset(self) -> None:
        """Forget the carried tensors, so that the next run is a first one."""
        with self._lock:
            self._held = {}

    def _cut(self, positions: int) -> None:
        """Keep only the first `positions` of each carried tensor, along the axis that grows."""
        with self._lock:
            held = dict(self._held)
            for name, array in self._held.items():
                if type(array) is Lent:
                    held[name] = array.cut(positions)
                    continue
                for axis in self._growing[name]:
                    held[name] = array[(slice(None),) * axis + (slice(positions),)]
            self._held = held

    def _growing_axes(self, past: Value, present: Value) -> list[int]:
        def grows(before: Size, after: Size) -> bool:
            if not (atom := dims.symbol_in(before)) or not isinstance(after, Dim):
                return False
            if self._ties.get(atom, {atom}).isdisjoint(self._fed):
                return after != before
            added = after - before  # A file may give the past and the new positions one name.
            return added != 0 and dims.bounds(added)[0] >= 0

        after = present.shape if present.ranked else [dims.fresh() for _ in past.shape]
        return [axis for axis, size in enumerate(past.shape) if grows(size, after[axis])]

    def _zeros(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """What the carried inputs hold before a first run on `inputs`."""
        lengths = dict(self._lengths(inputs))

        def length(past: Value, present: Value, axis: int) -> int:
            for size in (past.shape[axis], *present.shape[axis : axis + 1]):
                if isinstance(size, int):
                    return size
            if axis in self._growing[past.name]:
                return 0
            if (atom := dims.symbol_in(past.shape[axis])) in lengths:
                return lengths[atom]
            if atom and not self._ties.get(atom, {atom}).isdisjoint(self._fed):
                return 1  # The input that would tell is missing or unfit, and the engine says so.
            raise _unseeded(past, f"the length of its axis {axis}")

        zeros = {}
        for output, name in self._carry.items():
            past, present = self._inputs[name], self._graph.outputs[output]
            if name not in inputs and name not in self._graph.defaults:
                if not past.ranked:
                    raise _unseeded(past, "its shape")
                shape = [length(past, present, axis) for axis in range(past.rank)]
                zeros[name] = np.zeros(shape, past.dtype)
        return zeros

    def _lengths(self, inputs: Mapping[str, Any]) -> Iterator[tuple[Atom, int]]:
        for name in filter(self._inputs.__contains__, inputs):
            try:
                shape = np.shape(inputs[name])
            except (ValueError, TypeError, RuntimeError):
                continue
            for size, length in zip(self._inputs[name].shape, shape, strict=False):
                if atom := dims.symbol_in(size):
                    yield from ((tied, length) for tied in self._ties.get(atom, {atom}))


def _unseeded(past: Value, what: str) -> InputError:
    return InputError(
        f"Input {past.name!r} is carried, and nothing tells {what}. Give it in the first run."
    )


def _checked(
    carry: Mapping[str, str], inputs: Mapping[str, Value], outputs: Mapping[str, Value]
) -> dict[str, str]:
    if not isinstance(carry, Mapping):
        raise InputError(f"`carry` is a dict of output: input, not a {type(carry).__name__}.")
    sources: dict[str, str] = {}
    for output, name in carry.items():
        for kind, wanted, known in (("output", output, outputs), ("input", name, inputs)):
            if not isinstance(wanted, str) or wanted not in known:
                raise InputError(
                    f"`carry` maps outputs to inputs, and the model has no {kind} {wanted!r}. "
                    f"Its {kind}s are {list(known)}."
                )
        if sources.setdefault(name, output) != output:
            raise InputError(
                f"`carry` feeds input {name!r} from both {sources[name]!r} and {output!r}. "
                "Keep one of them."
            )
        past, present = inputs[name], outputs[output]
        pairs = zip(past.shape, present.shape, strict=False)
        unequal = any(a != b and dims.is_static((a, b)) for a, b in pairs)
        other_rank = past.ranked and present.ranked and past.rank != present.rank
        if unequal or other_rank or past.dtype != present.dtype:
            shown = Value(output, present.dtype, present.shape, present.ranked)
            raise InputError(
                f"Output {shown!r} cannot be carried into input {past!r}. "
                "Pair each output with an input of its type."
            )
    return dict(carry)


def _ties(graph: Graph) -> dict[Atom, set[Atom]]:
    """For each symbol, those that the graph requires to equal it, or broadcasts with it."""
    groups = [(g.left, g.right) for g in graph.guards if g.test != "at_most"]
    sizes = [size for value in graph.outputs.values() for size in value.shape]
    atoms = (size.atom for size in sizes if isinstance(size, Dim) and size.atom)
    ties: dict[Atom, set[Atom]] = {}
    for group in (*groups, *(atom.args for atom in atoms if atom.kind == "broadcast")):
        symbols = [atom for size in group if (atom := dims.symbol_in(size))]
        merged = set(symbols).union(*(ties.get(atom, ()) for atom in symbols))
        ties.update(dict.fromkeys(merged, merged))
    return ties
