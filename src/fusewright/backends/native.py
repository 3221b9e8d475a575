"""What back ends that generate kernels share: cutting a graph into regions, and running those."""

from __future__ import annotations

import functools
import itertools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fusewright.backends.bodies import fits_in_region, with_own_results
from fusewright.backends.protocol import Backend
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.op import Array, DType
from fusewright.ops.control import is_control
from fusewright.passes.pipeline import Context, run_passes
from fusewright.runtime.runner import Body, Runner
from fusewright.runtime.schedule import HOST, KernelInfo, LoadedRegion, Region, Residence, Schedule
from fusewright.runtime.weights import gathering


class Stretch(NamedTuple):
    """Consecutive nodes that are all native, or none of which is."""

    native: bool
    nodes: list[Node]
    exported: list[Value]
    """The results that are read outside."""

    @classmethod
    def of_body(cls, body: Graph) -> Stretch:
        return cls(True, list(body.nodes), [v for v in body.outputs.values() if v.node])

    @property
    def whole(self) -> list[Value]:
        """The tensors that others read or write, and so are dense and of their own dtype."""
        control = filter(is_control, self.nodes)
        return [*self.exported, *(v for node in control for v in (*node.inputs, *node.outputs))]


class NativeBackend(Backend):
    """A subclass compiles and loads regions. Any other node runs in NumPy between them."""

    code_classes: tuple[type, ...] = (Schedule, Region, KernelInfo)
    """The dataclasses that a stored schedule may hold. A subclass adds those of its code."""
    residence: Residence = HOST
    jumps = False
    """Whether a region can hold branches and loops."""
    reads_weights = True
    """Whether its code depends on what large weights hold. If not, they are copied meanwhile."""
    peak_format = "float32"
    """The numbers that `peak_flops` is measured with."""

    @property
    @abstractmethod
    def target_name(self) -> str:
        """What the code is generated for, as a user would name it."""

    @abstractmethod
    def stored_target(self) -> Mapping[str, Any] | None:
        """What stored code must have been made for to run here, as JSON. None stores no code."""

    @abstractmethod
    def is_native(self, node: Node) -> bool:
        """Whether a kernel can run `node`."""

    @abstractmethod
    def compile_regions(
        self, stretches: Sequence[Stretch], weights: Array, context: Context
    ) -> Sequence[Region]:
        """A region for each stretch of one graph. Their constants are views of `weights`."""

    @abstractmethod
    def load_region(self, code: Any, threads: int) -> LoadedRegion:
        """Make the `code` of a region ready to run."""

    @abstractmethod
    def peak_flops(self, threads: int) -> float:
        """The operations that the hardware is measured to do in a second."""

    def other_units(self, nodes: Sequence[Node], threads: int) -> Mapping[Node, tuple[str, float]]:
        """The name and the peak of the unit, for each kernel that `peak_flops` is no measure of."""
        return {}

    def require_hardware(self) -> None:
        """Raise if code can be compiled here at best, and not run."""

    def describe_kernels(self, graph: Graph, context: Context) -> list[dict[str, Any]]:
        """What `inspect` shows of the machine code for a lowered graph, if anything."""
        return []

    def narrow_weights(self, stretch: Stretch, context: Context) -> Mapping[Value, DType]:
        """The constants of a region that its kernels would rather read in another dtype."""
        return {}

    def prepare(self, graph: Graph, *, threads: int, context: Context) -> Runner:
        return self.load(self.schedule_with_bodies(graph, context), threads, lambda: context)

    def load(self, schedule: Schedule, threads: int, context: Callable[[], Context]) -> Runner:
        """`context` is called only if a run meets a graph that the schedule has no code for."""

        def prepare_body(body: Graph) -> Body:
            inner = context()
            return self.prepare(through_passes(body, inner), threads=threads, context=inner)

        load = functools.partial(self.load_region, threads=threads)
        return Runner(schedule, load, prepare_body, self.residence)

    def schedule_with_bodies(self, graph: Graph, context: Context) -> Schedule:
        """The compiled branches and loop bodies replace the given ones, whose weights can go."""

        def lowered(graph: Graph) -> Graph:
            return graph.with_bodies(
                _has_own_bodies, lambda _, g: lowered(through_passes(g, context))
            )

        def inside(node: Node, body: Graph) -> Graph:
            return with_own_results(node, body).with_bodies(is_control, inside)

        def scheduled(graph: Graph) -> Schedule:
            bodies: dict[Graph, Schedule] = {}

            def compiled(node: Node, body: Graph) -> Graph:
                if self.joins_region(node):
                    return inside(node, body)
                inner = scheduled(body)
                bodies[inner.graph] = inner
                return inner.graph

            graph = graph.with_bodies(_has_own_bodies, compiled)
            return replace(self.schedule(graph, context, self.joins_region), bodies=bodies)

        return scheduled(lowered(graph))

    def joins_region(self, node: Node) -> bool:
        """`is_native`, or else a branch or a loop that is all kernels. Lower its bodies first."""
        return fits_in_region(node, self.is_native) if self.jumps else self.is_native(node)

    def schedule(
        self, graph: Graph, context: Context, native: Callable[[Node], bool] | None = None
    ) -> Schedule:
        """Compile the regions of `graph`, which by default hold no branch or loop."""
        native = native or self.is_native
        stored = self._stored_constants(graph, context, native)
        with gathering(graph, stored, native, wait=self.reads_weights) as (graph, weights):
            stretches = list(_stretches(graph, native))
            chosen = [stretch for stretch in stretches if stretch.native]
            regions = iter(self.compile_regions(chosen, weights, context) if chosen else ())
        stages: list[Region | Node] = []
        for stretch in stretches:
            stages += [next(regions)] if stretch.native else stretch.nodes
        symbols = graph.symbols.union(*(node.defines for node in graph.nodes))
        typical = {atom: context.estimate(atom.dim) for atom in sorted(symbols)}
        return Schedule(tuple(stages), {}, graph, typical)

    def _stored_constants(
        self, graph: Graph, context: Context, native: Callable[[Node], bool]
    ) -> dict[Value, DType]:
        """Those that kernels read, in the order of use. One is narrow if all its readers agree."""
        stored: dict[Value, DType] = {}
        exact = set(graph.outputs.values())
        for stretch in (stretches := list(_stretches(graph, native))):
            constants = [v for node in stretch.nodes for v in node.inputs if v.data is not None]
            narrow = self.narrow_weights(stretch, context) if stretch.native else {}
            if stretch.native:
                stored |= {value: narrow.get(value, value.dtype) for value in constants}
                control = filter(is_control, stretch.nodes)
                stretches += [Stretch.of_body(body) for node in control for body in node.bodies]
            exact.update(value for value in constants if value not in narrow)
        return stored | {value: value.dtype for value in exact & stored.keys()}


def _has_own_bodies(node: Node) -> bool:
    """Whether its bodies are graphs that it runs, and not the definition of a fused op."""
    return bool(node.op.reference and node.bodies)


def _stretches(graph: Graph, is_native: Callable[[Node], bool]) -> Iterator[Stretch]:
    """Later sizes wait for a node that defines symbols, which are read off all its results."""
    ends = itertools.accumulate([0, *(bool(node.defines) for node in graph.nodes)])
    keys = {node: (is_native(node), end) for node, end in zip(graph.nodes, ends, strict=False)}
    for (native, _), run in itertools.groupby(graph.nodes, keys.__getitem__):
        inside = set(nodes := list(run))
        made = ((value, node.defines) for node in nodes for value in node.outputs)
        exported = [v for v, defines in made if defines or not inside.issuperset(graph.users[v])]
        yield Stretch(native, nodes, exported)


def through_passes(body: Graph, context: Context) -> Graph:
    """A nested graph after the passes of the graph around it. No observer is told."""
    return run_passes(body, context.passes, replace(context, observe=lambda name, graph: None))
