"""What a kernel record is, and a back end's registry of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from fusewright.ir.builder import expansion
from fusewright.ir.dims import Size
from fusewright.ir.graph import Clone, Graph, Node, Value
from fusewright.ops.fused import is_group
from fusewright.passes.fusion import Loads, loads_anything

Generator: TypeAlias = Callable[[Any], None]


class NoKernelFormError(Exception):
    """A formula asks for what a back end's code cannot do. Its op then runs in NumPy."""


@dataclass(frozen=True)
class KernelRecord:
    """All that the back end knows of one kind of kernel."""

    anchor: str
    """The op that it is built around."""
    generate: Generator
    lowered_from: tuple[str, ...] = ()
    """Other ops that the pass `lower` turns into the anchor, or that expand to it."""
    dtypes: tuple[str, ...] = ("float",)
    """How the names of the dtypes that it can give start."""
    accepts: Callable[[Node], object] = lambda node: True
    """Any further condition on a node. It is asked both before and after lowering."""
    loads: Loads = loads_anything
    stores_input: bool = False
    """Whether it can compute its first operand and also store it for other readers."""
    finishes: bool = True
    """Whether it can apply elementwise nodes to its result as it stores it."""
    updates: bool = False
    """Whether its result may take the place of its first operand, which it then only changes."""
    flops: Callable[[Node], Size] = lambda node: 0
    """The floating-point operations of an anchor, counted by the op's plain definition."""
    half_operands: Literal["weights", "as_made", "never"] = "weights"
    """With a 16-bit `precision`: whether its large weights are stored in 16 bits, or only operands
    that an earlier kernel made so, or none at all."""
    reads_halves: Callable[[Node], bool] = lambda node: True
    """False for an anchor that takes no operand in 16 bits, whatever `half_operands` says."""
    half_result: bool = True
    """False for a result that is too likely to leave float16's range."""

    def takes(self, node: Node) -> bool:
        return node.output.dtype.name.startswith(self.dtypes) and bool(self.accepts(node))


class KernelRecords(dict[str, KernelRecord]):
    """By the name of the anchor, and of each op that is lowered to it."""

    def register(self, anchor: str, **facts: Any) -> Callable[[Generator], Generator]:
        """Make a function the generator of the kernels that are built around `anchor`."""

        def register(generate: Generator) -> Generator:
            record = KernelRecord(anchor, generate, **facts)
            self.update(dict.fromkeys((anchor, *record.lowered_from), record))
            return generate

        return register

    def of(self, nodes: Iterable[Node | None]) -> list[KernelRecord]:
        return [self[node.op.name] for node in nodes if node and node.op.name in self]

    def flops(self, nodes: Iterable[Node]) -> Size:
        return sum(self[node.op.name].flops(node) for node in nodes if node.op.name in self)

    def opened(self, node: Node) -> tuple[list[Node], list[Value]]:
        """The nodes that one kernel stands for, reading `node`'s own inputs, and their results."""
        record = self.get(node.op.name)
        if node.op.formula or node.op.index or (record and record.anchor == node.op.name):
            return [node], list(node.outputs)
        body: Graph = node.attrs["body"] if is_group(node) else expansion(node)
        clone, nodes = Clone(zip(body.inputs, node.inputs, strict=True)), []
        for inner in body.nodes:
            parts, results = self.opened(clone.add(inner))
            nodes += parts
            clone.values.update(zip(inner.outputs, results, strict=True))
        return nodes, clone.of(body.outputs.values())
