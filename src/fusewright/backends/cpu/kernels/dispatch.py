"""The native side of the runtime: walking a table of kernels, and the workers that help.

The threads of a team share a block of memory, the board. For each launch the caller gives every
member a range of tasks; a member takes from the front of its own range and then from the back of
the others'. A launch ends when all its tasks are counted as done. So the board stays valid for a
thread that has claimed a task, and a late thread that has claimed none delays nobody.
"""

from __future__ import annotations

from functools import cache

from fusewright.backends.cpu.calling import LAUNCH_HEADER, LINE, Base, Board, Member, Status
from fusewright.backends.cpu.codegen.function import Function
from fusewright.backends.cpu.codegen.linking import link
from fusewright.backends.cpu.codegen.memory import Pointer
from fusewright.backends.cpu.codegen.object_code import Module
from fusewright.backends.cpu.codegen.processor import flushing_denormals, pause
from fusewright.backends.cpu.codegen.vector import I32, I64, Vec, where
from fusewright.backends.cpu.kernels import steering
from fusewright.backends.cpu.loader import Code
from fusewright.backends.cpu.targets import TARGETS, Target
from fusewright.ir.dims import Size

SPINS_BEFORE_YIELDING = 1 << 10
"""Spins before a waiting thread starts to yield its core to others. Most waits are shorter."""
SPINS_PER_YIELD = 64
SPINS_BEFORE_SLEEP = 1 << 15
"""About half a millisecond: longer than the gap between two calls in a loop."""


def _member(board: Pointer, number: Size) -> Pointer:
    return board + Board.MEMBERS + number * LINE


def _run_task(
    f: Function,
    launch: Pointer,
    bases: Pointer,
    task: Vec | Size,
    scratch: Pointer,
    previous: Vec | Size,
) -> None:
    f.call_at(launch.load_pointer(), launch + LAUNCH_HEADER, bases, task, scratch, previous)


def _help_out(f: Function, board: Pointer, number: Size) -> None:
    """Run tasks until none is left to claim. Their launch cannot end until it has counted them."""
    size = f.name((board + Board.SIZE).load(), 1)
    finished, previous = (f.variable(f.constant(n, I64)) for n in (0, -1))
    with f.loop(size) as turn:
        cell, own = _member(board, (number + turn) % size) + Member.RANGE, f.less(turn, 1)
        with f.forever() as leave_if:
            word = cell.atomic_load()
            following, end = word & 0xFFFFFFFF, word >> 32
            leave_if(following >= end)
            with f.when(cell.compare_and_swap(word, where(own, word + 1, word - (1 << 32)))):
                offset = (board + Board.SCRATCH_BYTES).load() * f.index(number)
                scratch = (board + Board.SCRATCH).load_pointer() + offset
                launch = (board + Board.LAUNCH).load_pointer(I64)
                bases = (board + Board.BASES).load_pointer(I64)
                task = where(own, following, end - 1)
                _run_task(f, launch, bases, task, scratch, previous.get())
                previous.set(task)
                finished.set(finished.get() + 1)
    with f.when(finished.get() > 0):
        (board + Board.DONE).atomic("add", finished.get())


def _relax(f: Function, board: Pointer, spins: Vec) -> None:
    """One round of waiting. In a long wait it lets a descheduled thread have the core."""
    pause(f)
    with f.when((spins > SPINS_BEFORE_YIELDING) & (spins & SPINS_PER_YIELD - 1 == 0)):
        f.call_at((board + Board.YIELD).load_pointer())


def _share_launch(f: Function, board: Pointer, launch: Pointer, tasks: Size) -> None:
    size = f.name((board + Board.SIZE).load(), 1)
    (board + Board.LAUNCH).store_pointer(launch)
    (board + Board.DONE).atomic_store(0)
    with f.loop(size) as number:
        first, end = ((tasks * n + size - 1) // size for n in (number, number + 1))
        (_member(board, number) + Member.RANGE).atomic_store(first + end * (1 << 32))
    (board + Board.EPOCH).atomic("add", 1)
    with f.loop(size - 1, start=1) as number:
        asleep = _member(board, number) + Member.ASLEEP
        with f.when(asleep.atomic_load() != 0), f.when(asleep.atomic("xchg", 0) != 0):
            lock = (_member(board, number) + Member.LOCK).load_pointer()
            f.call_at((board + Board.RELEASE).load_pointer(), lock)
    _help_out(f, board, 0)
    spins = f.variable(f.constant(1, I64))
    with f.forever() as leave_if:
        leave_if((board + Board.DONE).atomic_load() == f.index(tasks))
        _relax(f, board, spins.get())
        spins.set(spins.get() + 1)


def _run(target: Target) -> Function:
    """run(first launch, end of the last, bases, scratch, its bytes a thread, board or null)"""
    f = Function(target, [None, I64, None, None, I64, None])
    first, end, bases, scratch, scratch_bytes, board = f.parameters
    board, in_team = board.of(I64), board.address() != 0
    status = (bases.of(I64) + Base.STATUS).load_pointer(I64)
    (status + Status.SCRATCH).store_pointer(scratch)
    with f.when(in_team):
        (board + Board.BASES).store_pointer(bases)
        (board + Board.SCRATCH).store_pointer(scratch)
        (board + Board.SCRATCH_BYTES).store(scratch_bytes)
    cursor = f.cursor(first.of(I64))
    with flushing_denormals(f), f.forever() as leave_if:
        launch = cursor.advance(0)
        leave_if((launch.address() == end) | ((status + Status.STOPPED_BY).atomic_load() != 0))
        tasks = f.name((launch + 1).load(), 0)
        for shared in f.branches(in_team & f.less(1, tasks)):
            if shared:
                _share_launch(f, board, launch, tasks)
            else:
                with f.loop(tasks) as task:
                    _run_task(f, launch, bases, task, scratch, task - 1)
        cursor.advance((launch + 2).load())
        with f.when((jump := (status + Status.JUMP).load()) != 0):
            cursor.advance(jump)
            (status + Status.JUMP).store(0)
    return f


def _work(target: Target) -> Function:
    """work(member): a worker's endless loop. It runs tasks, spins, then sleeps until woken."""
    f = Function(target, [None])
    me = f.parameters[0].of(I64)
    board = (me + Member.BOARD).load_pointer(I64)
    number = f.name((me + Member.NUMBER).load(), 1)
    epoch, asleep = board + Board.EPOCH, me + Member.ASLEEP
    with flushing_denormals(f), f.forever():
        seen = epoch.atomic_load()
        _help_out(f, board, number)
        spins = f.variable(f.constant(1, I64))
        with f.forever() as leave_if:
            leave_if(epoch.atomic_load() != seen)
            _relax(f, board, spins.get())
            spins.set(spins.get() + 1)
            with f.when(spins.get() > SPINS_BEFORE_SLEEP):
                asleep.atomic("xchg", 1)
                # A launch may have begun meanwhile. If the caller has cleared the flag, it also
                # releases the lock, which must then be taken.
                with f.when(epoch.atomic_load() != seen):
                    leave_if(asleep.atomic("xchg", 0) != 0)
                lock = (me + Member.LOCK).load_pointer()
                f.call_at((board + Board.ACQUIRE).load_pointer(), lock, f.constant(1, I32))
                spins.set(f.constant(1, I64))
    return f


@cache
def dispatcher_code(arch: str) -> Code:
    """`run`, `work`, and the routines of `steering`.

    It uses the architecture's baseline instructions, so one engine's copy can serve every engine.
    """
    *_, target = (target for target in TARGETS.values() if target.arch == arch)
    module = Module(target)
    module.add(_run(target), "run")
    module.add(_work(target), "work")
    for name, routine in steering.routines(target).items():
        module.add(routine, name)
    return link([module.object_code()])
