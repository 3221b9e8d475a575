"""Matrix products with packed weights, on vectors or on a matrix unit."""

from __future__ import annotations

from collections.abc import Iterator

from fusewright.backends.cpu.codegen.memory import Pointer
from fusewright.backends.cpu.codegen.vector import BF16
from fusewright.backends.cpu.kernels import dots, pairs, product, squares
from fusewright.backends.cpu.kernels.elements import element, linear, trace
from fusewright.backends.cpu.kernels.kernel import Kernel
from fusewright.backends.cpu.kernels.product import Product
from fusewright.backends.cpu.kernels.record import kernel
from fusewright.backends.cpu.ops.packed import has_thin_panels, is_paired
from fusewright.ir import dims
from fusewright.ir.dims import Size
from fusewright.ir.expr import Index, Read, broadcast_index, flatten, unflatten
from fusewright.passes.fusion import loads_left_rows

PRODUCT_DTYPES = ("float", "int32", "int64")


def multiply(k: Kernel, p: Product) -> None:
    if "parts" in k.anchor.attrs:
        squares.multiply(k, p)
    elif is_paired(k.anchor):
        pairs.multiply(k, p)
    else:
        (dots if has_thin_panels(k.anchor) else product).multiply(k, p)


@kernel(
    "packed_matmul",
    lowered_from=("MatMul",),
    dtypes=PRODUCT_DTYPES,
    loads=loads_left_rows,
    reads_halves=lambda node: not is_paired(node),
    flops=lambda node: 2 * node.output.size * node.inputs[0].shape[-1],
)
def matmul(k: Kernel) -> None:
    multiply(k, matrix_product(k, stacked=dims.prod(k.anchor.inputs[1].shape[:-3]) != 1))


def matrix_product(k: Kernel, *, stacked: bool) -> Product:
    """Unless the weights are `stacked`, all the batches are rows of one product."""
    a, panels = k.anchor.inputs[:2]
    *batch_shape, rows, columns = k.anchor.output.shape
    depth = a.shape[-1]
    staged = k.scratch(a.dtype, max(k.target.tile_rows) * depth) if a.node in k.pointwise else None
    staged = staged.of(BF16) if staged and a.dtype == BF16 else staged

    def left(batch: Size, row: Size, place: Size) -> Iterator[tuple[Size, Pointer]]:
        if stacked:
            outer = broadcast_index(unflatten(batch, batch_shape), tuple(batch_shape), a.shape[:-2])
            at = (*outer, row)
        else:
            at = unflatten(row, a.shape[:-1])
        yield 0, _row_of(k, at, staged and staged + place * depth)

    def panel_set(batch: Size) -> Size:
        if not stacked:
            return 0
        at = broadcast_index(unflatten(batch, batch_shape), tuple(batch_shape), panels.shape[:-3])
        return flatten(at, panels.shape[:-3])

    count = dims.prod(batch_shape)
    batches, rows = (count, rows) if stacked else (1, count * rows)
    return Product(batches, rows, 1, depth, columns, left, panel_set, lambda i: (i * rows, 0))


def _row_of(k: Kernel, at: Index, staged: Pointer | None) -> Pointer:
    """A row of the left operand: in place if it lies in memory, or else computed into `staged`."""
    a = k.anchor.inputs[0]
    if staged is None:
        return k.at(a, *at, 0)
    position = dims.fresh(0, max(dims.bounds(a.shape[-1])[1] - 1, 0))
    source = trace(k, a, (*at, position))
    if isinstance(source, Read):
        stride, base = linear(k.offset(source.value, source.at), position)
        if stride == 1:
            return k.buffer(source.value) + base
    for span in k.spans(a.shape[-1]):
        span.store(staged + span.start, element(k, a, (*at, span.position), span))
    return staged
