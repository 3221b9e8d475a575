"""Compiling stretches of native nodes into regions."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from fusewright.backends.cpu.block import Block, Table
from fusewright.backends.cpu.calling import Base
from fusewright.backends.cpu.codegen.linking import link
from fusewright.backends.cpu.codegen.object_code import load_llvm
from fusewright.backends.cpu.control import control_step
from fusewright.backends.cpu.kernels.dispatch import dispatcher_code
from fusewright.backends.cpu.layout import Layout, Place
from fusewright.backends.cpu.loader import Code
from fusewright.backends.cpu.region import RegionCode
from fusewright.backends.cpu.targets import Target
from fusewright.backends.cpu.writing import KernelWriter
from fusewright.backends.native import Stretch
from fusewright.ir.op import Array
from fusewright.passes.pipeline import Context
from fusewright.runtime.schedule import Region


def compile_regions(
    stretches: Sequence[Stretch], weights: Array, target: Target, context: Context
) -> list[Region]:
    """They share one image of code, in which each distinct kernel stands once."""
    load_llvm(target)
    # LLVM takes one module at a time. The other thread writes the next routine meanwhile.
    with ThreadPoolExecutor(2, "fusewright compile") as background:
        writer = KernelWriter(target, context.estimate, background)
        blocks = [Block(each, writer, context, control_step, outermost=True) for each in stretches]
        kernels = link(writer.objects())
    return [region_of(block, kernels, dispatcher_code(target.arch), weights) for block in blocks]


def region_of(block: Block, kernels: Code, dispatcher: Code, weights: Array) -> Region:
    inputs = tuple(v for v in block.uses if v not in block.made and v.data is None)
    external = (*inputs, *block.exported)
    table = Table(weights, Base.EXTERNAL + len(external))
    block.emit(table, {value: Place(Base.EXTERNAL + i, 0) for i, value in enumerate(external)})
    growing = len(block.nodes[-1].defines)
    fixed = len(block.exported) - growing
    outputs = tuple((v.dtype, v.shape[i >= fixed :]) for i, v in enumerate(block.exported))
    parts = tuple(table.launches), tuple(table.slots), table.bases, outputs
    used = (pair for pair in block.caches.items() if pair[0] in inputs)
    caches = tuple((inputs.index(past), block.exported.index(present)) for past, present in used)
    layout = Layout(*parts, block.work, tuple(table.guarded), growing, caches)
    code = RegionCode(kernels, dispatcher, layout, weights)
    infos = tuple(step.info for step in block.steps)
    return Region(code, inputs, tuple(block.exported), infos, caches)
