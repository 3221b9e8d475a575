"""Matrix products on tensor cores. Convolutions and their gradients are such products too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fusewright.backends.common.precision import fits
from fusewright.backends.gpu.codegen.tensor import F32, I8, I32, Tensor, dot
from fusewright.backends.gpu.kernels.elements import finish, operand, row_index, trace
from fusewright.backends.gpu.kernels.kernel import Job, Kernel, Lanes, Mask, kernel
from fusewright.backends.gpu.kernels.reduction import add_parts
from fusewright.backends.gpu.tiles import Tile
from fusewright.ir import dims
from fusewright.ir.dims import Size
from fusewright.ir.expr import Read, broadcast_index, unflatten, walk
from fusewright.ir.graph import Node, Value
from fusewright.ir.op import DType
from fusewright.passes.fusion import loads_left_rows

FLOATS = ("float16", "bfloat16", "float32")


@dataclass(frozen=True)
class Product:
    """`left` and `right` give a tile of their operand in one batch, with zeros outside it."""

    kind: str
    dtype: DType
    batches: Size
    rows: Size
    columns: Size
    depth: Size
    left: Callable[[Kernel, Size, Lanes, Lanes], Tensor]
    right: Callable[[Kernel, Size, Lanes, Lanes], Tensor]
    padded_depth: Size | None = None
    """That of the right operand, if it is filled up with zeros."""

    def tile(self, job: Job) -> Tile:
        sizes = map(job.estimate, (self.batches, self.rows, self.columns, self.depth))
        return job.tiling.product(self.kind, self.dtype, *sizes)

    @property
    def sums(self) -> DType:
        return I32 if self.dtype == I8 else F32


def operand_dtype(job: Job, operands: Sequence[Value]) -> DType:
    """Float32 is multiplied in 16 bits where `precision` has stored either operand so, unless the
    other is a constant that is too large."""
    if operands[0].dtype != F32 or job.half is None:
        return operands[0].dtype
    anywhere = (trace(job, x, tuple(dims.fresh() for _ in x.shape)) for x in operands)
    sources = [part.value for part in walk(*anywhere) if isinstance(part, Read)]
    narrow = any(job.tensors.stored(x) == job.half for x in sources)
    wide = (x.data for x in operands if x.data is not None and x.data.dtype == F32)
    return job.half if narrow and all(fits(data, job.half) for data in wide) else F32


def accumulate(
    k: Kernel, p: Product, tile: Tile, batch: Size, row: Lanes, column: Lanes, part: Size = 0
) -> Tensor:
    """One part of the sums of a tile."""
    rounds = dims.ceildiv(p.depth, tile.depth * tile.parts)
    total = k.variable(0, p.sums, (row.length, column.length))
    with k.loop(rounds, pipelined=True) as turn:
        number = part * rounds + turn
        a = p.left(k, batch, row, k.lanes(1, number, tile.depth, p.depth))
        b = p.right(k, batch, k.lanes(0, number, tile.depth, p.padded_depth or p.depth), column)
        a, b = (
            a.to(p.dtype).spread((row.length, tile.depth)),
            b.to(p.dtype).spread((tile.depth, column.length)),
        )
        total.set(dot(a, b, total.get()))
    return total.get()


def multiply(
    job: Job, p: Product, conclude: Callable[[Kernel, Size, Size, Size, Mask, Tensor], None]
) -> None:
    """`conclude` is given the sums, after their batch, row, column and mask."""
    tile = p.tile(job)
    k = job.launch(p.kind, tile.warps, tile.stages)
    row, column, (part, batch) = k.tile(
        p.rows, p.columns, (tile.rows, tile.columns), tile.parts, p.batches
    )
    total, mask = accumulate(k, p, tile, batch, row, column, part), row.mask & column.mask
    if tile.parts == 1:
        conclude(k, batch, row.position, column.position, mask, total)
        return
    partial = job.scratch(p.sums, (tile.parts, p.batches, p.rows, p.columns))
    k.store(partial, (part, batch, row.position, column.position), total, mask)
    k, at, mask, total = add_parts(job, partial)
    conclude(k, at[0], at[1], at[2], mask, total)


def _loads(anchor: Node, position: int, node: Node) -> bool:
    """Triton reads an operand along whichever axis is contiguous, so a transpose is free too."""
    return node.op.name == "Transpose" or loads_left_rows(anchor, 0, node)


def _dequantized(k: Kernel, column: Size, term: Size, mask: Mask) -> Tensor:
    """A tile of blockwise weights, which stay packed in memory."""
    (_, packed, scales, *zeros), attrs = k.job.anchor.inputs, k.job.anchor.attrs
    bits, each, block = attrs["bits"], 8 // attrs["bits"], term // attrs["block"]
    byte = operand(k, packed, (column, block, term % attrs["block"] // each), mask).to(I32)
    number = byte >> k.index(term % each * bits).to(I32) & (1 << bits) - 1 if each > 1 else byte
    zero = operand(k, zeros[0], (column, block), mask).to(F32) if zeros else 1 << bits - 1
    return (number.to(F32) - zero) * operand(k, scales, (column, block), mask).to(F32)


def _flops(node: Node) -> Size:
    return 2 * node.output.size * node.inputs[0].shape[-1]


@kernel("MatMul", dtypes=FLOATS, loads=_loads, flops=_flops)
@kernel(
    "matmul_by_blocks",
    dtypes=FLOATS,
    loads=lambda anchor, position, node: position == 0 and _loads(anchor, position, node),
    flops=_flops,
    half_operands="as_made",
)
@kernel("matmul_by_rows", dtypes=(*FLOATS, "int32"), loads=_loads, flops=_flops)
def matmul(job: Job) -> None:
    """Where all matrices of a stack share the right operand, they are one tall matrix."""
    (a, b, *per_block), y = job.anchor.inputs, job.anchor.output
    by_rows = job.anchor.op.name == "matmul_by_rows"
    outer = () if per_block or dims.prod(b.shape[:-2]) == 1 else y.shape[:-2]
    tall = y.shape[len(outer) : -1]

    def left(k: Kernel, batch: Size, row: Lanes, inner: Lanes) -> Tensor:
        at = (*unflatten(batch, outer), *unflatten(row.position, tall))
        at = broadcast_index(at, y.shape[:-1], a.shape[:-1])
        return operand(k, a, (*at, inner.position), row.mask & inner.mask)

    def right(k: Kernel, batch: Size, inner: Lanes, column: Lanes) -> Tensor:
        if per_block:
            return _dequantized(k, column.position, inner.position, inner.mask & column.mask)
        stack = (
            broadcast_index(unflatten(batch, outer), outer, b.shape[:-2])
            if outer
            else (0,) * (b.rank - 2)
        )
        last = (column.position, inner.position) if by_rows else (inner.position, column.position)
        return operand(k, b, (*stack, *last), inner.mask & column.mask)

    def conclude(
        k: Kernel, batch: Size, row: Size, column: Size, mask: Mask, total: Tensor
    ) -> None:
        finish(k, row_index(job.results[0], batch * dims.prod(tall) + row, column), mask, total)

    sizes = dims.prod(outer), dims.prod(tall), y.shape[-1], a.shape[-1]
    padded = b.shape[-1] if by_rows else None
    multiply(
        job,
        Product(
            "matmul", operand_dtype(job, [a] if per_block else [a, b]), *sizes, left, right, padded
        ),
        conclude,
    )
