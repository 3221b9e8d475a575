"""Calling a compiled region: one native call that walks a table of kernels."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusewright.backends.cpu.calling import LAUNCH_HEADER, Base, Status
from fusewright.backends.cpu.layout import PAGE, Layout, Plan, Planner
from fusewright.backends.cpu.loader import Code, mapped
from fusewright.backends.cpu.pool import POOL
from fusewright.errors import InputError
from fusewright.ir.limits import LimitError
from fusewright.ir.op import Array
from fusewright.runtime.interrupts import call_interruptibly, can_be_interrupted
from fusewright.runtime.lending import Lent, room_for
from fusewright.runtime.memory import address_of, allocate, allocate_with_room
from fusewright.runtime.results import Results
from fusewright.runtime.schedule import SHAPES_KEPT, BadIndexError

WARM_BYTES = 1 << 28
LONG_WORK = 5 * 10**10
"""A call with more work than this for each thread takes half a second or so. Ctrl-C can end it."""
LOOP_WORK = LONG_WORK // 10
"""Loops hand back to Python after this much."""
FIRST_ROOM = 1 << 16
"""The bytes that the results of a loop of unknown length start with."""


@dataclass(frozen=True)
class RegionCode:
    kernels: Code
    dispatcher: Code
    layout: Layout
    weights: Array


class _Workspace:
    """What one call needs to itself. That of a call which failed is not used again."""

    def __init__(self, bases: int, weights: Array) -> None:
        self.status = (ctypes.c_int64 * len(Status))()
        self.bases = (ctypes.c_void_p * bases)(ctypes.addressof(self.status), weights.ctypes.data)
        self.results = Results()
        self.reserve(0)

    def reserve(self, size: int) -> None:
        self.memory, self.size = allocate(0), 0
        self.memory = allocate_with_room(size)
        self.size, self.address = len(self.memory), self.memory.ctypes.data
        self.bases[Base.ARENA] = self.address

    def point_at(self, tensors: Sequence[Any]) -> None:
        self.bases[_EXTERNAL : _EXTERNAL + len(tensors)] = [
            address_of(x.buffer if type(x) is Lent else x) for x in tensors
        ]


_EXTERNAL, _STOPPED_BY, _BUDGET = int(Base.EXTERNAL), int(Status.STOPPED_BY), int(Status.BUDGET)


class CpuRegion:
    """The cpu back end's `LoadedRegion`."""

    def __init__(self, code: RegionCode, threads: int) -> None:
        POOL.start(code.dispatcher)
        self.layout = layout = code.layout
        self.weights, self.threads, self._mapped = code.weights, threads, mapped(code.kernels)
        self._planner = Planner(layout, POOL.addresses | self._mapped.addresses, threads)
        self.symbols, self._starts = self._planner.symbols, self._planner.starts
        self._plan = functools.lru_cache(SHAPES_KEPT)(self._planner.plan)
        self._caches = {output: past for past, output in layout.caches}
        self._workspaces: list[_Workspace] = []
        POOL.give_back(threads, POOL.borrow(threads))

    def __call__(
        self, inputs: Sequence[Any], sizes: tuple[int, ...], seconds: list[float] | None = None
    ) -> list[Any]:
        tensors, growing = list(inputs), self.layout.growing
        caching = self._caching(tensors, sizes) if self._caches else (0, 0, 0)
        plan = self._plan(sizes, caching)
        work, lent = self._workspace(plan), self._caches if caching[0] else {}
        tensors += [
            Lent(tensors[lent[i]].buffer, kind[0]) if i in lent else work.results.new(i, *kind)
            for i, kind in enumerate(plan.outputs)
        ]
        if growing:
            row_bytes = sum(size for *_, size in plan.outputs[-growing:])
            self._grow(plan, work, tensors, 0, 1 + FIRST_ROOM // (1 + row_bytes))
        work.point_at(tensors)
        if seconds is None:
            self._run(plan, work, tensors, 0, len(self._starts) - 1)
        else:
            first = 0
            for _, launches in itertools.groupby(launch.step for launch in self.layout.launches):
                end, began = first + len(list(launches)), time.perf_counter()
                self._run(plan, work, tensors, first, first := end)
                seconds.append(time.perf_counter() - began)
        if growing:
            tensors[-growing:] = [x[: work.status[Status.ROUNDS]] for x in tensors[-growing:]]
        self._workspaces.append(work)
        return tensors[len(inputs) :]

    def _caching(self, inputs: list[Any], sizes: tuple[int, ...]) -> tuple[int, int, int]:
        """The values of `CALL_SYMBOLS`. The caches among `inputs` are made to suit them."""
        (length,), places = self._planner.cache_length(sizes), self._caches.values()
        rooms = {inputs[i].buffer.shape[-2] if type(inputs[i]) is Lent else None for i in places}
        if None in rooms:
            for i in places:
                inputs[i] = np.require(inputs[i], requirements=["C", "A"])
            return 0, inputs[i].shape[-2], length
        if len(rooms) > 1 or (room := rooms.pop() or 0) < length:
            room = room_for(length)
            for i in places:
                inputs[i] = inputs[i].with_room(room)
        return 1, room, room

    def warm_up(self, sizes: tuple[int, ...]) -> None:
        """Take the page faults of a first run at `sizes` now, within reason."""
        with contextlib.suppress(InputError):
            plan = self._plan(sizes)
            if (needed := plan.arena_bytes + self.threads * plan.scratch_bytes) <= WARM_BYTES:
                work = self._workspace(plan)
                work.memory[:needed:PAGE] = 0
                self._workspaces.append(work)

    def _workspace(self, plan: Plan) -> _Workspace:
        try:
            work = self._workspaces.pop()
        except IndexError:
            work = _Workspace(self.layout.bases, self.weights)
        if work.size < (needed := plan.arena_bytes + self.threads * plan.scratch_bytes):
            work.reserve(needed)
        return work

    def _run(
        self, plan: Plan, work: _Workspace, tensors: list[Array], first: int, end: int
    ) -> None:
        """Run some launches, and see to whatever stops them."""
        status = work.status
        while True:
            status[_BUDGET] = LOOP_WORK
            table = self._call(plan, work, self._starts[first], self._starts[end])
            if not status[_STOPPED_BY]:
                return
            first = self._starts.index((status[_STOPPED_BY] - table) // 8 - LAUNCH_HEADER)
            launch, index, size = self.layout.launches[first], *status[Status.INDEX :][:2]
            if first in plan.refusals:
                raise plan.refusals[first]()
            if launch.function != "round":
                lookup = launch.first_lookup + status[Status.LOOKUP]
                raise BadIndexError(launch.step, lookup, index, size)
            if index == size:
                raise LimitError(f"A loop did not end within {size:,} rounds")
            if launch.arguments[-1] and index == status[Status.ROOM]:
                self._grow(plan, work, tensors, index, 2 * index)
                work.point_at(tensors)
            status[_STOPPED_BY] = 0

    def _grow(
        self, plan: Plan, work: _Workspace, tensors: list[Array], kept: int, rows: int
    ) -> None:
        for place in range(-self.layout.growing, 0):
            shape, dtype, size = plan.outputs[place]
            old, tensors[place] = (
                tensors[place],
                work.results.new(place, (rows, *shape), dtype, rows * size),
            )
            if kept:
                tensors[place][:kept] = old
        work.status[Status.ROOM] = rows

    def _call(self, plan: Plan, work: _Workspace, start: int, end: int) -> int:
        """Walk the cells from `start` to `end`. Returns the address of the table that served."""
        if plan.work < LONG_WORK * self.threads or not can_be_interrupted():
            self._walk(plan.address, start, end, plan, work)
            return plan.address
        own = plan.table.copy()
        call_interruptibly(
            lambda: self._walk(own.ctypes.data, start, end, plan, work),
            lambda: self._cancel(own, work),
        )
        return own.ctypes.data

    def _walk(self, table: int, start: int, end: int, plan: Plan, work: _Workspace) -> None:
        scratch, board = work.address + plan.arena_bytes, POOL.borrow(self.threads)
        try:
            POOL.run(
                table + 8 * start, table + 8 * end, work.bases, scratch, plan.scratch_bytes, board
            )
        finally:
            POOL.give_back(self.threads, board)

    def _cancel(self, table: Array, work: _Workspace) -> None:
        """No further launch begins, and the tasks that are left find nothing to do."""
        work.status[_STOPPED_BY] = 1
        table[self._starts[:-1]] = POOL.addresses["nothing"]
