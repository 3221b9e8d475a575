"""What every kernel shares: its tasks, its loops, and access to its tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from fusewright.backends.cpu.calling import Base, Status
from fusewright.backends.cpu.codegen.function import Function
from fusewright.backends.cpu.codegen.memory import CACHE_LINE, Pointer
from fusewright.backends.cpu.codegen.vector import I32, I64, Vec, computed
from fusewright.backends.cpu.targets import Target
from fusewright.ir import dims
from fusewright.ir.dims import Dim, Size
from fusewright.ir.expr import Index, Lookup, flatten, unflatten
from fusewright.ir.graph import Node, Value
from fusewright.ir.op import DType


@dataclass(frozen=True)
class Span:
    """Up to `lanes` neighbouring positions along an axis, handled as one vector."""

    start: Size
    lanes: int
    count: Size
    mask: Vec | None
    """The first `count` lanes, or None for all of them."""
    position: Size
    """`start` plus the symbol for the lane."""

    def load(self, pointer: Pointer) -> Vec:
        return pointer.load(self.lanes, self.mask)

    def store(self, pointer: Pointer, value: Vec) -> None:
        """Store the span's lanes. A short constant count is stored in unmasked pieces.

        That avoids a mask of one lane, for which LLVM stores a narrowed lane at its full width.
        """
        value, count = value.splat(self.lanes), self.count
        masks_well = pointer.f.target.masked_stores
        if self.mask is None or isinstance(count, Dim) or (masks_well and count > 4):
            pointer.store(value, self.mask)
            return
        done = 0
        while done < count:
            piece = 1 << (count - done).bit_length() - 1
            (pointer + done).store(value.shuffle(range(done, done + piece)))
            done += piece


class Kernel(Function):
    """The function for `nodes`, a group in execution order, that stores `results`."""

    def __init__(
        self,
        target: Target,
        nodes: Sequence[Node],
        results: Sequence[Value],
        estimate: Callable[[Size], int],
        pitch: Callable[[Value], Size],
        stored: Callable[[Value], DType] = lambda value: value.dtype,
        room: Callable[[Value], Size | None] = lambda value: None,
    ) -> None:
        super().__init__(target, [None, None, I64, None, I64])
        self.nodes, self.results, self.estimate = nodes, results, estimate
        self.lines: tuple[Size, Size] | None = None
        """In a chain, where tasks are settled already: the first of the result's lines to make,
        counted through all the images, and how many."""
        self.in_cache: set[Value] = set()
        self._stored, self._room = stored, room
        self.pitch = pitch
        """How many elements apart the rows of a tensor lie in memory."""
        self.pointwise = {node for node in nodes if node.op.formula or node.op.index}
        self.anchors = [node for node in nodes if node not in self.pointwise]
        self.arguments: list[Size | Value] = []
        self.tasks: Size = 1
        self.scratch_bytes: Size = 0
        self.lookups: list[Lookup] = []
        self.routines: dict[str, Callable[[], bytes]] = {}
        """By name, a function that gives the object code of each shared routine that it calls."""
        self._cells = 0
        self._buffers: dict[Value, Pointer] = {}
        self._lane: dict[int, Dim] = {}

    @property
    def anchor(self) -> Node:
        (anchor,) = self.anchors
        return anchor

    def begin_link(self, nodes: Sequence[Node], result: Value, lines: tuple[Size, Size]) -> None:
        """From here on, be the kernel of one link of a chain."""
        self.results, self.lines = [result], lines
        self.pointwise = {node for node in nodes if node.op.formula or node.op.index}
        self.anchors = [node for node in nodes if node not in self.pointwise]

    def keep_at(self, value: Value, start: Pointer) -> None:
        """Give a tensor that is no argument a place."""
        self._buffers[value] = start
        self.in_cache.add(value)

    def rows(self) -> tuple[Size, Size]:
        """`lines`, counted in rows of the result."""
        assert self.lines
        first, count = (n * dims.prod(self.results[0].shape[2:-1]) for n in self.lines)
        return self.settle(first), self.settle(count)

    def _next_cell(self) -> Vec:
        self._cells += 1
        cell: Pointer = self.parameters[0].of(I64) + (self._cells - 1)
        return cell.load()

    def argument(self, size: Dim) -> Vec:
        self.arguments.append(size)
        return self._next_cell()

    def _base(self, number: Vec | int) -> Pointer:
        bases: Pointer = self.parameters[1].of(I64)
        return (bases + number).load_pointer()

    def buffer(self, value: Value) -> Pointer:
        if value not in self._buffers:
            with self._hoisted(frozenset()):
                self.arguments.append(value)
                base = self._base(self._next_cell())
                self._buffers[value] = (base + self._next_cell()).of(self._stored(value))
        return self._buffers[value]

    def offset(self, value: Value, at: Index) -> Size:
        rows = (
            value.shape[:-1] if (room := self._room(value)) is None else (*value.shape[:-2], room)
        )
        return flatten(at[:-1], rows) * self.pitch(value) + at[-1] if at else 0

    def at(self, value: Value, *at: Size) -> Pointer:
        return self.buffer(value) + self.offset(value, at)

    def scratch(self, dtype: DType, count: Size) -> Pointer:
        """Memory that belongs to the running thread."""
        dtype = computed(dtype)
        start: Pointer = self.parameters[3] + self.scratch_bytes
        self.scratch_bytes += dims.round_up(count * dtype.itemsize, CACHE_LINE)
        return start.of(dtype)

    def shared(self, dtype: DType, count: Size) -> Pointer:
        """Memory that all the tasks see. See `last_to_arrive`."""
        start = (self._base(int(Base.STATUS)).of(I64) + Status.SCRATCH).load_pointer()
        start, _ = start + self.scratch_bytes, self.scratch(dtype, count)
        return start.of(dtype)

    @contextmanager
    def last_to_arrive(self, tasks: Size) -> Iterator[None]:
        """A block for the one task that gets here after all others, and sees what they wrote."""
        arrived = self._base(int(Base.STATUS)).of(I64) + Status.ARRIVED
        with self.when(arrived.atomic("add", 1) == self.index(tasks - 1)):
            arrived.store(0)
            yield

    @contextmanager
    def grid(self, counts: Sequence[Size]) -> Iterator[Index]:
        """Nested loops."""
        with ExitStack() as loops:
            yield tuple(loops.enter_context(self.loop(count)) for count in counts)

    def task(self, *counts: Size) -> Index:
        """Declare a grid of tasks, and return the place of this one in it.

        A thread takes neighbouring tasks in order, unless it runs out and helps another.
        """
        self.tasks = dims.prod(counts)
        if self.tasks == 1:
            return (0,) * len(counts)
        highest = min(max(dims.bounds(self.tasks)[1], 1), dims.MAX_SIZE) - 1
        place = unflatten(self.name(self.parameters[2], 0, highest), counts)
        return tuple(
            self.settle(size, 0, dims.bounds(n)[1] - 1)
            for size, n in zip(place, counts, strict=True)
        )

    def begins_run(self, length: Size) -> Vec:
        """Whether this thread's last task, if any, was in another run of `length` tasks.

        If not, what that task left in scratch is still there.
        """
        own, previous = self.name(self.parameters[2], 0), self.name(self.parameters[4], -1)
        return self.index(own // length) != self.index(previous // length)

    def settle(self, size: Size, low: int = 0, high: int = dims.MAX_SIZE**2) -> Size:
        """`size` as one symbol, so that the expressions built on it stay small."""
        if isinstance(size, int):
            return size
        least, most = dims.bounds(size)
        return self.name(self.index(size), max(low, least), max(low, min(high, most)))

    def blocks(self, sizes: Sequence[Size], longest: Sequence[Size]) -> list[tuple[Size, Size]]:
        """Cut a grid into tasks, and return this one's (start, count) along each axis."""
        pairs = list(zip(sizes, longest, strict=True))
        counts = [
            dims.minimum(n, 1) if dims.proves_at_most(n, most) else dims.ceildiv(n, most)
            for n, most in pairs
        ]
        return [
            (0, n) if dims.proves_at_most(n, most) else (i * most, _block_length(n, most, i))
            for i, (n, most) in zip(self.task(*counts), pairs, strict=True)
        ]

    def share(self, total: Size, parts: Size, part: Size) -> tuple[Size, Size]:
        """The (start, count) of one of `parts` runs that differ in length by one at most."""
        start = dims.within(part * total // parts, 0)
        return self.settle(start), self.settle(dims.within((part + 1) * total // parts - start, 0))

    def shares(self, total: Size, parts: Size) -> Iterator[tuple[Size, Size, Size]]:
        """A loop over the (number, start, count) of runs that differ in length by one at most."""
        short, longer = self.settle(total // parts), self.settle(dims.mod(total, parts))
        with self.loop(parts) as i:
            start = self.settle(i * short + dims.minimum(i, longer))
            yield i, start, self.settle(short + dims.clamp(longer - i, 0, 1))

    def lane(self, lanes: int) -> Size:
        """The symbol for a lane's number, in a vector of `lanes`."""
        if lanes > 1 and lanes not in self._lane:
            self._lane[lanes] = dims.symbol("\0lane", 0, lanes - 1)
            self.bind(self._lane[lanes], self.constants(range(lanes), I64), everywhere=True)
        return self._lane.get(lanes, 0)

    def span(self, start: Size, lanes: int, count: Size | None = None) -> Span:
        count, mask = lanes if count is None else count, None
        if count != lanes:
            mask = self.constants(range(lanes), I32) < self.index(count).to(I32)
        return Span(start, lanes, count, mask, start + self.lane(lanes))

    def spans(self, length: Size, start: Size = 0, lanes: int | None = None) -> Iterator[Span]:
        """Emits the body for a loop over whole vectors, and again for what is left over."""
        lanes = lanes or self.lanes_for(length)
        whole, rest = length // lanes, dims.mod(length, lanes)
        if whole != 0:
            with self.loop(whole, step=lanes, start=start) as first:
                yield self.span(first, lanes)
        if rest != 0:
            with self.when(self.less(0, rest)):
                yield self.span(start + whole * lanes, lanes, rest)

    def lanes_for(self, length: Size, vectors: int = 1) -> int:
        """The lanes of `vectors` registers, unless fewer cover all of `length`."""
        return min(
            vectors * self.target.lanes, 1 << max(dims.bounds(length)[1] - 1, 0).bit_length()
        )

    def report(self, lookup: Lookup, index: Vec) -> None:
        status = self._base(int(Base.STATUS)).of(I64)
        first = status.compare_and_swap(self.constant(0, I64), self.parameters[0].address())
        with self.when(first):
            for cell, value in enumerate((len(self.lookups), index, lookup.size), Status.LOOKUP):
                (status + cell).store(value)
        self.lookups.append(lookup)


def _block_length(size: Size, longest: Size, block: Size) -> Size:
    if isinstance(longest, int) and size % longest == 0:
        return longest
    return dims.within(dims.minimum(longest, size - block * longest), 0)


def per_task(budget: Size, work: Size) -> Size:
    """How many items of `work` each fit in a task's `budget`: one at least."""
    return dims.maximum(budget // dims.maximum(work, 1), 1)
