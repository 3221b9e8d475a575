"""If, Loop and Scan as jumps in a region's table.

A loop's state lives where the loop's result belongs. The body works on it there if it can, and the
rows that it reads or stacks are reached through bases that move with each round.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from fusewright.backends.cpu.block import Block, Control, Table
from fusewright.backends.cpu.calling import Counter
from fusewright.backends.cpu.layout import Guarded, Place
from fusewright.backends.cpu.region import LOOP_WORK
from fusewright.backends.native import Stretch
from fusewright.ir import dims
from fusewright.ir.dims import Size
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.guards import Checks, Guard
from fusewright.ir.limits import MAX_ROUNDS
from fusewright.runtime.schedule import KernelInfo

LAUNCH_WORK = 500
"""What a launch costs that does next to nothing."""
_BODIES = ("then_branch", "else_branch", "body")
"""In the order of their launches."""


def _bytes(value: Value) -> Size:
    return value.size * value.dtype.itemsize


class _Nested:
    def __init__(self, node: Node, block_of: Callable[[Stretch], Block]) -> None:
        self.node = node
        self.blocks = {body: block_of(Stretch.of_body(body)) for body in node.bodies}
        self.arguments: list[Size | Value] = [*node.inputs, *node.outputs]
        self.overwritable: Mapping[Value, Sequence[Value]] = {}
        self.work: Size = sum(block.work for block in self.blocks.values())
        entered = [node.attrs[name] for name in _BODIES if name in node.attrs]
        steps = [step.info for body in entered for step in self.blocks[body].steps]
        rounds = node.inputs[node.attrs["states"]].shape[0] if node.op.name == "Scan" else 0
        lookups = tuple(lookup for info in steps for lookup in info.lookups)
        self.info = KernelInfo(node, rounds * sum(info.flops for info in steps), lookups)

    def enter(
        self, table: Table, body: Graph, given: Mapping[Value, Place], guards: Sequence[Guard] = ()
    ) -> None:
        launch, slot = len(table.launches), len(table.slots)
        table.depth += 1
        self.blocks[body].emit(table, given)
        table.depth -= 1
        if (guards := (*body.guards, *guards)) or len(table.slots) > slot:
            if len(table.launches) == launch:
                table.steer("nothing")
            own = {atom.dim for atom in self.node.defines}
            axes = tuple(n for value in self.node.outputs for n in value.shape if n not in own)
            ranges = (launch, len(table.launches)), (slot, len(table.slots))
            table.guarded.append(Guarded(guards, *ranges, axes))


class _Branch(_Nested):
    def emit(self, table: Table, place: Callable[[Value], Place]) -> None:
        condition, *outer = map(place, (*self.node.inputs, *self.node.outputs))
        holds = table.steer("branch", condition)
        self._side(table, self.node.attrs["then_branch"], outer)
        end = table.steer("jump")
        table.lead_here(holds)
        self._side(table, self.node.attrs["else_branch"], outer)
        table.lead_here(end)

    def _side(self, table: Table, body: Graph, outer: Sequence[Place]) -> None:
        inner = (*body.inputs, *body.outputs.values())
        self.enter(table, body, dict(zip(inner, outer, strict=True)))


class _Loop(_Nested):
    """A Scan too, which has sequences in place of a limit and a condition."""

    def __init__(self, node: Node, block_of: Callable[[Stretch], Block]) -> None:
        super().__init__(node, block_of)
        self.body: Graph = node.attrs["body"]
        self.heads = 2 * (node.op.name == "Loop")
        self.states = slice(self.heads, self.heads + node.attrs["states"])
        pairs = zip(node.outputs, node.inputs[self.states], strict=False)
        self.overwritable = {last: [first] for last, first in pairs}

    def emit(self, table: Table, place: Callable[[Value], Place]) -> None:
        node, body, count = self.node, self.body, self.node.attrs["states"]
        counter = table.new_slot(8 * len(Counter))
        limit, going = (counter + 8 * cell for cell in (Counter.LIMIT, Counter.GOING))
        given = dict(zip(body.inputs, map(place, node.inputs), strict=True))
        results = list(body.outputs.values())
        carried = slice(self.heads // 2, self.states.stop)  # With a Loop's condition.
        homes = [going] * (self.heads // 2) + list(map(place, node.outputs[:count]))
        sequences = body.inputs[count:][: node.attrs.get("sequences", 0)]

        table.steer("put", counter, -1)
        if self.heads:
            table.steer("copy", limit, given[body.inputs[0]], 8)
            given[body.inputs[0]] = counter
        else:
            table.steer("put", limit, node.inputs[count].shape[0])
            table.steer("put", going, 1)
        for state, home in zip(body.inputs[carried], homes, strict=True):
            table.steer("copy", home, given[state], _bytes(state))
            given[state] = home

        work = dims.minimum(self.work + LAUNCH_WORK * len(self.blocks[body].steps), LOOP_WORK)
        most = MAX_ROUNDS if self.heads else -1
        top = table.steer("round", counter, work + LAUNCH_WORK, most, int(bool(node.defines)))
        stacked = zip(results[len(homes) :], map(place, node.outputs[count:]), strict=True)
        for row, whole in [*((row, given[row]) for row in sequences), *stacked]:
            given[row] = table.new_base()
            table.steer("row", given[row].base, whole, counter, _bytes(row))
        checks, late = Checks(node.label), []
        for old, new in zip(body.inputs[carried], results, strict=False):
            for got, expected in zip(new.shape, old.shape, strict=True):
                checks.equal(got, expected, "an axis of a state")
            if (between := self._in_place(old, new)) is None:
                given[new] = table.new_slot(_bytes(old))
                late.append((given[old], given[new], _bytes(old)))
            else:
                given |= dict.fromkeys(between, given[old])
        self.enter(table, body, given, checks.guards)
        for copy in late:
            table.steer("copy", *copy)
        table.steer("jump", goal=top)
        table.lead_here(top)

    def _in_place(self, old: Value, new: Value) -> list[Value] | None:
        """The tensors that can follow one another in a state's place, from `new` back to `old`."""
        block, chain = self.blocks[self.body], [new]
        if new is old or new not in block.uses:
            return chain
        while old not in (earlier := list(block.outlived(chain[-1]))):
            if not (made := [x for x in earlier if x in block.made]):
                spent = block.uses.get(old, [-1])[-1]
                return [x for x in chain if block.uses[x][0] > spent] or None
            chain.append(made[0])
        return chain


def control_step(node: Node, block_of: Callable[[Stretch], Block]) -> Control:
    return (_Branch if node.op.name == "If" else _Loop)(node, block_of)
