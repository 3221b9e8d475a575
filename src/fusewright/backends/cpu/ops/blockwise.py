"""A product whose weights stay a few bits each, laid out for its kernel.

Panels hold a 32-bit cell for each column, with the first of its numbers in the lowest bits. The
scales and any zero points are panels too, with a row for each block.
"""

from __future__ import annotations

import numpy as np

from fusewright.backends.cpu.ops.packed import pack, unpack
from fusewright.ir.builder import Builder
from fusewright.ir.dims import Size
from fusewright.ir.graph import Node, Value
from fusewright.ir.op import define
from fusewright.ops import compose

CELL_BITS = 32


def blockwise_matmul(b: Builder, a: Value, weights: Node, width: int) -> Value:
    """The op for `MatMul(a, weights.output)`, where that is a `dequantize_blocks` of constants."""
    packed, *per_block = (np.asarray(x.data) for x in weights.inputs)
    cells = np.ascontiguousarray(packed).reshape(len(packed), -1).view("<u4")
    matrices = (cells, *(x.astype(np.float32) for x in per_block))
    panels = [pack(b, b.constant(matrix.T), width) for matrix in matrices]
    bits, block = weights.attrs["bits"], weights.attrs["block"]
    return b.blockwise_matmul(a, *panels, columns=len(packed), bits=bits, block=block)


def _expand(b: Builder, a: Value, *panels: Value, columns: Size, bits: int, block: int) -> Value:
    cells, scales, *zeros = (compose.unsqueeze(b, unpack(b, x, columns), 1) for x in panels)
    shifts = b.constant(np.arange(0, CELL_BITS, bits)[:, None], np.uint32)
    numbers = b.BitwiseAnd(b.BitShift(cells, shifts, direction="RIGHT"), (1 << bits) - 1)
    numbers = b.Reshape(b.Cast(numbers, to=a.dtype), shape=(scales.shape[0], block, columns))
    weights = b.Mul(b.Sub(numbers, zeros[0] if zeros else 1 << bits - 1), scales)
    matrix = b.Reshape(weights, shape=(scales.shape[0] * block, columns))
    return b.MatMul(a, compose.narrow(b, matrix, 0, 0, a.shape[-1]))


define("blockwise_matmul", expand=_expand, family="matmul", portable=False)
