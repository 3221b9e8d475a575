"""Compiling stretches of native nodes into regions."""

from __future__ import annotations

from collections.abc import Sequence

from fusewright.backends.cpu.block import Block, Table
from fusewright.backends.cpu.calling import Base
from fusewright.backends.cpu.codegen.linking import link
from fusewright.backends.cpu.codegen.object_code import Module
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
    writer = KernelWriter(Module(target), context.estimate)
    blocks = [Block(stretch, writer, context, control_step) for stretch in stretches]
    routines = (make() for make in writer.routines.values())
    kernels = link([writer.module.object_code(), *routines])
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
    layout = Layout(*parts, block.work, tuple(table.guarded), growing)
    code = RegionCode(kernels, dispatcher, layout, weights)
    return Region(code, inputs, tuple(block.exported), tuple(step.info for step in block.steps))
