"""Matrix products with packed weights, on vectors or on a matrix unit."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from fusewright.backends.cpu.codegen.memory import Pointer
from fusewright.backends.cpu.kernels import dots, pairs, product, squares
from fusewright.backends.cpu.kernels.elements import element, linear, trace
from fusewright.backends.cpu.kernels.kernel import Kernel
from fusewright.backends.cpu.kernels.product import Product
from fusewright.backends.cpu.kernels.record import kernel
from fusewright.backends.cpu.ops.packed import has_thin_panels, is_paired
from fusewright.ir import dims
from fusewright.ir.dims import Size
from fusewright.ir.expr import Index, Read, broadcast_index, flatten, unflatten
from fusewright.ir.graph import Value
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
    staged = product.row_scratch(k, max(k.target.tile_rows) if a.node in k.pointwise else 0)

    def index(batch: Size, row: Size) -> Index:
        if not stacked:
            return unflatten(row, a.shape[:-1])
        outer = broadcast_index(unflatten(batch, batch_shape), tuple(batch_shape), a.shape[:-2])
        return (*outer, row)

    def compute_row(batch: Size, row: Size, to: Pointer) -> None:
        for span in k.spans(depth):
            span.store(to + span.start, element(k, a, (*index(batch, row), span.position), span))

    def left(batch: Size, row: Size, place: Size) -> Iterator[tuple[Size, Pointer]]:
        if found := _in_place(k, index(batch, row)):
            yield 0, k.buffer(found[0]) + found[1]
        else:
            compute_row(batch, row, staged + place * depth)
            yield 0, staged + place * depth

    def panel_set(batch: Size) -> Size:
        if not stacked:
            return 0
        at = broadcast_index(unflatten(batch, batch_shape), tuple(batch_shape), panels.shape[:-3])
        return flatten(at, panels.shape[:-3])

    count = dims.prod(batch_shape)
    batches, rows = (count, rows) if stacked else (1, count * rows)
    p = Product(batches, rows, 1, depth, columns, left, panel_set, lambda i: (i * rows, 0))
    lies = _in_place(k, tuple(map(_any_position, a.shape[:-1])))
    return p if lies else replace(p, compute_row=compute_row)


def _any_position(size: Size) -> Size:
    return dims.fresh(0, max(dims.bounds(size)[1] - 1, 0))


def _in_place(k: Kernel, at: Index) -> tuple[Value, Size] | None:
    """The tensor and the offset at which a row of the left operand lies, if it need not be made."""
    a = k.anchor.inputs[0]
    if a.node not in k.pointwise:
        return a, k.offset(a, (*at, 0))
    position = _any_position(a.shape[-1])
    source = trace(k, a, (*at, position))
    if not isinstance(source, Read):
        return None
    stride, base = linear(k.offset(source.value, source.at), position)
    return (source.value, base) if stride == 1 else None
