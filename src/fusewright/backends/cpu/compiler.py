"""Compiling a run of native nodes into a region."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fusewright import kernels
from fusewright.backends.cpu.precision import half_precision
from fusewright.backends.cpu.storage import Storage
from fusewright.codegen.object_code import Module
from fusewright.codegen.targets import Target
from fusewright.codegen.vector import F16
from fusewright.ir import dims
from fusewright.ir.builder import expansion
from fusewright.ir.dims import Size
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.op import Array, DType
from fusewright.kernels.kernel import Kernel
from fusewright.ops.fused import is_group
from fusewright.passes.pipeline import Context
from fusewright.runtime.arena import Lifetime, plan_arena
from fusewright.runtime.memory import ALIGNMENT, allocate
from fusewright.runtime.region import Base, Layout, Place, Step


@dataclass(frozen=True)
class KernelInfo:
    node: Node
    flops: Size
    lookups: tuple[Node, ...]
    """The Gather nodes whose indices the kernel checks, reading the outer graph's values."""


@dataclass(frozen=True)
class Compiled:
    module: Module
    routines: frozenset[str]
    layout: Layout
    weights: Array
    inputs: tuple[Value, ...]
    kernels: tuple[KernelInfo, ...]


def _opened(node: Node) -> tuple[list[Node], list[Value]]:
    """The nodes that one kernel stands for, reading `node`'s own inputs, and their results."""
    if node.op.formula or node.op.index or node.op.name in kernels.GENERATORS:
        return [node], list(node.outputs)
    body: Graph = node.attrs["body"] if is_group(node) else expansion(node)
    values = dict(zip(body.inputs, node.inputs, strict=True))
    nodes = []
    for inner in body.nodes:
        parts, results = _opened(inner.with_inputs(values.get(v, v) for v in inner.inputs))
        nodes += parts
        values.update(zip(inner.outputs, results, strict=True))
    return nodes, [values[value] for value in body.outputs.values()]


def _gather_weights(constants: Mapping[Value, DType]) -> tuple[Array, dict[Value, int]]:
    """One block, in the order of use, so that the next layer's weights follow in memory."""
    offsets, end = {}, 0
    for value, dtype in constants.items():
        offsets[value] = end
        end += -(-dims.static([value.size])[0] * dtype.itemsize // ALIGNMENT) * ALIGNMENT
    block = allocate(end)
    for value, offset in offsets.items():
        home: Array = np.ndarray(dims.static(value.shape), constants[value], block, offset)
        home[...] = value.data
        home.flags.writeable = False
        if not value.name and home.dtype == value.dtype:  # A pass made it: keep one copy only.
            value.data = value.known = home
    return block, offsets


def compile_region(
    nodes: Sequence[Node],
    exported: Sequence[Value],
    target: Target,
    context: Context,
) -> Compiled:
    storage, module, estimate = Storage(nodes, exported), Module(target), context.estimate
    half = half_precision(storage, exported) if context.precision == "fp16" else set()

    def stored(value: Value) -> DType:
        return F16 if storage[value].root in half else value.dtype

    def kernel_for(parts: list[Node], outer: dict[Value, Value]) -> Kernel:
        return Kernel(
            target,
            parts,
            list(outer),
            estimate,
            lambda value: storage[outer.get(value, value)].pitch,
            lambda value: stored(outer.get(value, value)),
        )

    generated: list[tuple[Kernel, str, dict[Value, Value]]] = []
    infos = []
    first_use: dict[Value, int] = {}
    last_use: dict[Value, int] = {}
    for node in storage.work:
        if all(value.size == 0 for value in node.outputs):
            continue
        parts, results = _opened(node)
        outer = dict(zip(results, node.outputs, strict=True))
        k = kernel_for(parts, outer)
        kernels.generate(k)
        for value in k.arguments:
            if isinstance(value, Value):
                root = storage[outer.get(value, value)].root
                first_use.setdefault(root, len(generated))
                last_use[root] = len(generated)
        generated.append((k, module.add(k), outer))
        gathers = [next(p for p in parts if look.indices in p.inputs[1:]) for look in k.lookups]
        infos.append(KernelInfo(node, k.flops, tuple(gathers)))

    made = {value for node in nodes for value in node.outputs}
    inputs = [value for value in first_use if value not in made and value.data is None]
    weights, offsets = _gather_weights({v: stored(v) for v in first_use if v.data is not None})
    hidden = made.difference(exported)
    inner = [value for value in first_use if value in hidden]
    slot_of, slots = plan_arena(
        [Lifetime(v.size * stored(v).itemsize, first_use[v], last_use[v]) for v in inner], estimate
    )
    homes = {
        **{value: Place(Base.WEIGHTS, offset) for value, offset in offsets.items()},
        **{value: Place(Base.ARENA, 0, slot) for value, slot in zip(inner, slot_of, strict=True)},
        **{value: Place(Base.EXTERNAL + i, 0) for i, value in enumerate((*inputs, *exported))},
    }

    def place(value: Value) -> Place:
        view = storage[value]
        home = homes[view.root]
        return Place(int(home.base), home.offset + view.offset * stored(value).itemsize, home.slot)

    steps = tuple(
        Step(
            name,
            k.tasks,
            k.scratch_bytes,
            tuple(place(outer.get(x, x)) if isinstance(x, Value) else x for x in k.arguments),
        )
        for k, name, outer in generated
    )
    layout = Layout(steps, tuple(slots), len(inputs), tuple((v.dtype, v.shape) for v in exported))
    routines = frozenset(name for k, _, _ in generated for name in k.routines)
    return Compiled(module, routines, layout, weights, tuple(inputs), tuple(infos))
