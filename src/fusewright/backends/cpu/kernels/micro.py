"""Micro-kernels: the multiply-and-add at the heart of a product, one record per number format."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from fusewright.backends.cpu.codegen import dot
from fusewright.backends.cpu.codegen.dot import I8, I16
from fusewright.backends.cpu.codegen.vector import BF16, F16, F32, F64, I32, I64, U8, Vec, fma
from fusewright.backends.cpu.ops.packed import cell_length
from fusewright.backends.cpu.targets import Target
from fusewright.ir.op import DType


@dataclass(frozen=True)
class MicroKernel:
    name: str
    activations: DType
    weights: DType
    """As they lie in memory."""
    sums: DType
    add_products: Callable[[Vec, Vec, Vec], Vec]
    """(sums, activations, weights) to the new sums. Every lane has the same cell of activations,
    and its own cell of weights."""
    instructions: int = 1
    """What `add_products` costs. Each instruction needs a register besides the tile's."""
    saturates: bool = False
    """Whether it is exact only for weights that `passes.saturation` has made safe."""

    @property
    def cell(self) -> int:
        """How many neighbours along the summed axis are packed into one lane."""
        return cell_length(self.activations)

    def lanes(self, target: Target) -> int:
        return target.lanes * 4 // self.sums.itemsize

    def most_rows(self, target: Target, vectors: int) -> int:
        """The height of a tile that is `vectors` wide, and stays in registers."""
        room = (target.registers - vectors - self.instructions) // vectors
        return min(target.tile_rows[vectors - 1], room)


def _multiply_add(total: Vec, a: Vec, b: Vec) -> Vec:
    return fma(a, b, total)


MICRO_KERNELS = {
    micro.name: micro
    for micro in (
        MicroKernel("float32", F32, F32, F32, _multiply_add),
        MicroKernel("float16", F32, F16, F32, _multiply_add),
        MicroKernel("stored_bfloat16", F32, BF16, F32, _multiply_add),
        MicroKernel("bfloat16", BF16, BF16, F32, dot.dot_bfloats),
        MicroKernel("float64", F64, F64, F64, _multiply_add),
        MicroKernel("int32", I32, I32, I32, _multiply_add, instructions=2),
        MicroKernel("int64", I64, I64, I64, _multiply_add, instructions=2),
        MicroKernel("int16", I16, I16, I32, dot.dot_pairs, instructions=2),
        MicroKernel("unsigned_bytes", U8, I8, I32, dot.dot_unsigned),
        MicroKernel("signed_bytes", I8, I8, I32, dot.dot_signed),
        MicroKernel(
            "paired_bytes", U8, I8, I32, dot.dot_saturating, instructions=3, saturates=True
        ),
    )
}


def micro_kernel(target: Target, weights: DType, stored: DType | None = None) -> MicroKernel | None:
    """The target's micro-kernel for weights of this dtype, or that are `stored` in a narrower."""
    wanted = cell_length(weights), weights if stored is None else stored
    listed = (MICRO_KERNELS[name] for name in target.micro_kernels)
    return next((micro for micro in listed if (micro.cell, micro.weights) == wanted), None)
