"""Consecutive native nodes as launches, with a place for each of their tensors."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from fusewright.backends.common.precision import half_precision
from fusewright.backends.common.storage import Storage
from fusewright.backends.cpu.caches import find_caches
from fusewright.backends.cpu.calling import PAST_ROOM, ROOM, Base
from fusewright.backends.cpu.codegen.vector import F16
from fusewright.backends.cpu.kernels import KERNELS
from fusewright.backends.cpu.layout import Guarded, Launch, Place
from fusewright.backends.cpu.writing import KernelWriter, Written
from fusewright.backends.native import Stretch
from fusewright.ir import dims
from fusewright.ir.dims import Size
from fusewright.ir.graph import Node, Value
from fusewright.ir.op import Array, DType
from fusewright.ops.control import is_control
from fusewright.passes.pipeline import Context
from fusewright.runtime.arena import Lifetime, plan_arena
from fusewright.runtime.memory import ALIGNMENT
from fusewright.runtime.schedule import KernelInfo


@dataclass
class Table:
    """A layout under construction."""

    weights: Array
    bases: int
    launches: list[Launch] = field(default_factory=list)
    slots: list[Size] = field(default_factory=list)
    guarded: list[Guarded] = field(default_factory=list)
    depth: int = 0
    """How many bodies the next launch lies in."""
    step: int = 0
    lookups: int = 0

    def add(self, launch: Launch, lookups: int = 0) -> int:
        self.launches.append(replace(launch, step=self.step, first_lookup=self.lookups))
        self.lookups += lookups
        return len(self.launches) - 1

    def steer(self, routine: str, *arguments: Size | Place, goal: int | None = None) -> int:
        return self.add(Launch(routine, 1, 0, arguments, goal))

    def lead_here(self, launch: int) -> None:
        """Make the next launch the goal of an earlier one."""
        self.launches[launch] = replace(self.launches[launch], goal=len(self.launches))

    def new_slot(self, size: Size) -> Place:
        self.slots.append(dims.round_up(size, ALIGNMENT))
        return Place(int(Base.ARENA), 0, len(self.slots) - 1)

    def new_base(self) -> Place:
        self.bases += 1
        return Place(self.bases - 1, 0)


class Control(Protocol):
    """A branch or a loop. Its fields are those of `Written`."""

    arguments: list[Size | Value]
    overwritable: Mapping[Value, Sequence[Value]]
    info: KernelInfo
    work: Size

    def emit(self, table: Table, place: Callable[[Value], Place]) -> None: ...


class Block:
    """Writes the kernels as it is made. `emit` places the tensors."""

    def __init__(
        self,
        stretch: Stretch,
        writer: KernelWriter,
        context: Context,
        control: Callable[[Node, Callable[[Stretch], Block]], Control],
        *,
        outermost: bool = False,
    ) -> None:
        _, self.nodes, self.exported = stretch
        self.estimate, whole = context.estimate, stretch.whole
        self.made = {value for node in self.nodes for value in node.outputs}
        self.storage = Storage(self.nodes, whole)
        self.half = half_precision(
            self.storage, whole, KERNELS, F16 if context.precision == "fp16" else None
        )
        self.caches = find_caches(self.storage, self.nodes, self.exported) if outermost else {}
        rooms = dict.fromkeys(self.caches, PAST_ROOM) | dict.fromkeys(self.caches.values(), ROOM)
        self.steps: list[Written | Control] = [
            control(node, lambda inner: Block(inner, writer, context, control))
            if is_control(node)
            else writer.write(node, self.pitch, self.stored, rooms)
            for node in self.storage.work
            if node.defines or any(value.size != 0 for value in node.outputs)
        ]
        self.work = dims.from_terms(t for step in self.steps for t in dims.terms_of(step.work))
        self.uses: dict[Value, list[int]] = defaultdict(list)
        """The steps that touch each tensor which is no view of another."""
        for number, step in enumerate(self.steps):
            for root in self.roots(step):
                self.uses[root].append(number)

    def pitch(self, value: Value) -> Size:
        return self.storage[value].pitch

    def stored(self, value: Value) -> DType:
        root = self.storage[value].root
        return (
            root.data.dtype if root.data is not None else F16 if root in self.half else value.dtype
        )

    def roots(self, step: Written | Control) -> list[Value]:
        return [self.storage[x].root for x in step.arguments if isinstance(x, Value)]

    def outlived(self, value: Value) -> Iterator[Value]:
        """The operands whose place `value` may take as it is made: a residual, above all."""
        first = self.uses[value][0]
        step = self.steps[first]
        for x in step.overwritable.get(value, ()):
            last = x in self.uses and self.uses[x][-1] == first and x not in self.exported
            if last and self.stored(x) == self.stored(value) and self.roots(step).count(x) == 1:
                yield x

    def emit(self, table: Table, given: Mapping[Value, Place]) -> None:
        """Add the launches. `given` places the inputs, the exported values, and any others."""
        homes = {**self._homes(table, given), **given}

        def place(value: Value) -> Place:
            view = self.storage[value]
            return homes[view.root] + view.offset * self.stored(value).itemsize

        for number, step in enumerate(self.steps):
            if not table.depth:
                table.step, table.lookups = number, 0
            if isinstance(step, Written):
                arguments = tuple(place(x) if isinstance(x, Value) else x for x in step.arguments)
                launch = Launch(
                    step.symbol, step.kernel.tasks, step.kernel.scratch_bytes, arguments
                )
                table.add(launch, len(step.info.lookups))
            else:
                step.emit(table, place)

    def _homes(self, table: Table, given: Mapping[Value, Place]) -> dict[Value, Place]:
        start = table.weights.ctypes.data
        offsets = {v: v.data.ctypes.data - start for v in self.uses if v.data is not None}
        assert all(0 <= offset <= table.weights.nbytes for offset in offsets.values())
        inner = (value for value in self.uses if value in self.made and value not in given)
        numbers = {value: number for number, value in enumerate(inner)}

        def lifetime(value: Value) -> Lifetime:
            size, uses = value.size * self.stored(value).itemsize, self.uses[value]
            spare = (numbers[x] for x in self.outlived(value) if x in numbers)
            return Lifetime(size, uses[0], uses[-1], next(spare, None))

        slot_of, sizes = plan_arena(list(map(lifetime, numbers)), self.estimate)
        slots = list(map(table.new_slot, sizes))
        homes = {value: Place(int(Base.WEIGHTS), offset) for value, offset in offsets.items()}
        return homes | {value: slots[slot] for value, slot in zip(numbers, slot_of, strict=True)}
