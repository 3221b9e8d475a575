"""The routines that make branches and loops of a table's launches.

Each is called as a kernel with one task is, and its parameters here are the launch's arguments.
"""

from __future__ import annotations

from collections.abc import Callable

from fusewright.backends.cpu.calling import Base, Counter, Status
from fusewright.backends.cpu.codegen.function import Function
from fusewright.backends.cpu.codegen.memory import CACHE_LINE, Pointer
from fusewright.backends.cpu.codegen.vector import BOOL, I64, Vec, where
from fusewright.backends.cpu.targets import Target


class _Routine(Function):
    def __init__(self, target: Target) -> None:
        super().__init__(target, [None, None, I64, None])
        self._arguments = self.cursor(self.parameters[0].of(I64))
        self.bases: Pointer = self.parameters[1].of(I64)
        self.status = (self.bases + Base.STATUS).load_pointer(I64)

    def number(self) -> Vec:
        return self._arguments.advance(1).load()

    def place(self) -> Pointer:
        return (self.bases + self.number()).load_pointer() + self.number()


def _nothing(f: _Routine) -> None:
    """It takes the place of a cancelled kernel."""


def _stop(f: _Routine) -> None:
    (f.status + Status.STOPPED_BY).store(f.parameters[0].address())


def _put(f: _Routine) -> None:
    """put(place, number)"""
    f.place().of(I64).store(f.number())


def _copy(f: _Routine) -> None:
    """copy(target, source, bytes). The two are either the same or apart."""
    target, source, size = f.place(), f.place(), f.name(f.number(), 0)
    with f.when(target.address() != source.address()):
        for above, piece in ((None, CACHE_LINE), (CACHE_LINE, 4), (4, 1)):
            rest = size % above if above else size
            with f.loop(rest // piece, step=piece, start=size - rest) as at:
                (target + at).store((source + at).load(piece))


def _row(f: _Routine) -> None:
    """row(base, place, counter, bytes): point a base at the row of a tensor that a loop is at."""
    base, first, counter = f.bases + f.number(), f.place(), f.place().of(I64)
    base.store_pointer(first + (counter + Counter.ROUND).load() * f.number())


def _jump(f: _Routine) -> None:
    """jump(goal)"""
    (f.status + Status.JUMP).store(f.number())


def _branch(f: _Routine) -> None:
    """branch(condition, goal): jump unless the condition holds."""
    with f.when(~f.place().of(BOOL).load()):
        _jump(f)


def _round(f: _Routine) -> None:
    """round(counter, work, most, grows, goal): begin a loop's next round, or else jump.

    It stops the walk, in such a way that Python can take it up again at this very launch, once the
    budget is spent, after `most` rounds, and when the results of a loop that `grows` are full.
    """
    counter, work, most, grows = f.place().of(I64), f.number(), f.number(), f.number()
    number = (counter + Counter.ROUND).load() + 1
    going = (counter + Counter.GOING).of(BOOL).load() & (number < (counter + Counter.LIMIT).load())
    budget, room = f.status + Status.BUDGET, (f.status + Status.ROOM).load()
    for goes_on in f.branches(going):
        if not goes_on:
            (f.status + Status.ROUNDS).store(number)
            _jump(f)
            continue
        full = number == where((grows != 0) & (room < most), room, most)
        for pauses in f.branches(full | (budget.load() < 0)):
            if pauses:
                (f.status + Status.INDEX).store(number)
                (f.status + Status.SIZE).store(most)
                _stop(f)
            else:
                (counter + Counter.ROUND).store(number)
                budget.store(budget.load() - work)


def routines(target: Target) -> dict[str, Function]:
    def written(write: Callable[[_Routine], None]) -> Function:
        write(f := _Routine(target))
        return f

    every = (_nothing, _stop, _put, _copy, _row, _jump, _branch, _round)
    return {write.__name__.lstrip("_"): written(write) for write in every}
