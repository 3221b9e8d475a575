"""Writing the kernel of each node of a region. Nodes that are alike share the work."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass

from fusewright.backends.cpu import kernels
from fusewright.backends.cpu.codegen.object_code import Module
from fusewright.backends.cpu.kernels.kernel import Kernel
from fusewright.backends.cpu.kernels.record import KERNELS
from fusewright.backends.cpu.targets import Target
from fusewright.ir.dims import Size
from fusewright.ir.graph import Graph, Node, Value, identity
from fusewright.ir.op import DType
from fusewright.runtime.schedule import KernelInfo

BATCH_LENGTH = 100_000
"""So many letters of LLVM IR take about a tenth of a second to compile."""
WORK_PER_ELEMENT = 100
"""What making an element may cost, in operations of a matrix product."""


@dataclass(frozen=True)
class Written:
    """A kernel, with its tensors as the region knows them."""

    symbol: str
    kernel: Kernel
    """It may have been written for a node that is alike, whose values it then holds."""
    arguments: list[Size | Value]
    overwritable: Mapping[Value, Sequence[Value]]
    """For a result, the operands whose place it may take."""
    info: KernelInfo
    work: Size
    """An estimate of its time. Elements that are computed and never stored count too."""


class KernelWriter:
    """Writes kernels, while `background` compiles the earlier ones and the routines they call."""

    def __init__(
        self, target: Target, estimate: Callable[[Size], int], background: Executor
    ) -> None:
        self.module, self._estimate, self._background = Module(target), estimate, background
        self._objects: dict[object, Future[bytes]] = {}
        self._first: dict[Hashable, tuple[str, Kernel, list[Value]]] = {}

    def _hand_over(self) -> None:
        full, self.module = self.module, Module(self.module.target, self.module)
        self._objects[full] = self._background.submit(full.object_code)

    def objects(self) -> list[bytes]:
        self._hand_over()
        return [future.result() for future in self._objects.values()]

    def write(
        self,
        node: Node,
        pitch_of: Callable[[Value], Size],
        stored_as: Callable[[Value], DType],
        rooms: Mapping[Value, Size],
    ) -> Written:
        """The other arguments tell how the region keeps a tensor in memory."""
        parts, results = KERNELS.opened(node)
        outer = dict(zip(results, node.outputs, strict=True))

        def pitch(value: Value) -> Size:
            return pitch_of(outer.get(value, value))

        def stored(value: Value) -> DType:
            return stored_as(outer.get(value, value))

        def room(value: Value) -> Size | None:
            return rooms.get(outer.get(value, value))

        structure, values = _structure(parts, results)
        key = structure, tuple([(pitch(value), stored(value), room(value)) for value in values])
        if key not in self._first:
            k = Kernel(self.module.target, parts, results, self._estimate, pitch, stored, room)
            kernels.generate(k)
            self._first[key] = self.module.add(k), k, values
            for name in (name for name in k.routines if name not in self._objects):
                self._objects[name] = self._background.submit(k.routines[name])
            if self.module.length > BATCH_LENGTH:
                self._hand_over()
        symbol, k, theirs = self._first[key]
        own = dict(zip(theirs, values, strict=True))
        tensors = {other: outer.get(value, value) for other, value in own.items()}
        arguments = [tensors.get(x, x) if isinstance(x, Value) else x for x in k.arguments]
        indices = (own[lookup.indices] for lookup in k.lookups)
        gathers = tuple(next(p for p in parts if value in p.inputs[1:]) for value in indices)
        flops = KERNELS.flops(parts)
        work = flops + WORK_PER_ELEMENT * sum({part.output.size for part in parts})
        info = KernelInfo(node, flops, gathers)
        overwritable = {node.output: _overwritable(parts, results[0])}
        return Written(symbol, k, arguments, overwritable, info, work)


def _structure(nodes: Sequence[Node], ends: Sequence[Value]) -> tuple[Hashable, list[Value]]:
    """All that a kernel can tell of `nodes`, and their values in the order that this names them.

    Of the data of constants it sees scalars, which become code, and what an `index` rule is given.
    """
    numbers: dict[Value, int] = {}

    def refer(values: Sequence[Value]) -> Hashable:
        return tuple([numbers.setdefault(value, len(numbers)) for value in values])

    def attribute(attr: object) -> Hashable:
        if not isinstance(attr, Graph):
            return identity(attr)
        return refer(attr.inputs), *map(describe, attr.nodes), refer(list(attr.outputs.values()))

    def describe(node: Node) -> Hashable:
        seen = [identity(value.known) for value in node.inputs] if node.op.index else []
        attrs = ((name, attribute(attr)) for name, attr in node.attrs.items())
        return node.op, refer(node.inputs), refer(node.outputs), *seen, *attrs

    wiring = *map(describe, nodes), refer(ends)
    types = ((v.dtype, v.shape, None if v.scalar is None else identity(v)) for v in numbers)
    return (wiring, *types), list(numbers)


def _overwritable(parts: Sequence[Node], result: Value) -> list[Value]:
    """The operands that the kernel reads only at the very element that it is about to store."""
    aligned, other = {result: None}, set()
    for node in reversed(parts):
        direct = node.output in aligned and node.output not in other
        updates = any(record.updates for record in KERNELS.of([node]))
        for position, value in enumerate(node.inputs):
            if (
                direct
                and (node.op.formula or (updates and not position))
                and value.shape == result.shape
            ):
                aligned[value] = None
            else:
                other.add(value)
    made = {value for node in parts for value in node.outputs}
    return [value for value in aligned if value not in other and value not in made]
