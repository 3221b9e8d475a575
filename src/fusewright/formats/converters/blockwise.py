"""Products with blockwise weights. Both spellings become MatMul(x, dequantize_blocks(...))."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fusewright.formats.converters.importer import MICROSOFT, Importer, NoCoreForm, converts
from fusewright.ir import dims
from fusewright.ir.builder import Builder
from fusewright.ir.graph import Value
from fusewright.ir.op import Array
from fusewright.ops import compose
from fusewright.ops.blockwise import bit_fields, pack_bits

_BITS = {"int4": 4, "uint4": 4, "int8": 8, "uint8": 8}


@converts("MatMulNBits", domain=MICROSOFT)
def _matmul_n_bits(
    b: Importer,
    x: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Value:
    """`groups` names the block whose scale and zero point each of the K inputs takes."""
    if bits not in (2, 4, 8):
        raise NoCoreForm("other widths than 2, 4 and 8 bits")
    blocks = dims.ceildiv(K, block_size)

    def rows(v: Value) -> Value:
        """[N, blocks]. Where a byte holds several numbers, each row starts a new byte."""
        if v.dtype != np.uint8 or bits == 8:
            return compose.reshape(b, v, (N, blocks))
        at = b if v.data is None else Builder(fold=True)
        v = bit_fields(at, compose.reshape(at, v, (N, v.size // N, 1)), bits, 2)
        return compose.narrow(at, compose.reshape(at, v, (N, v.size // N)), 1, 0, blocks)

    packed = compose.reshape(b, packed, (N, blocks, block_size * bits // 8))
    tables, sizes = [rows(v) for v in (scales, zeros) if v], {"block": block_size, "depth": K}
    if groups:
        ones = compose.full(b, (N, blocks), 1, scales.dtype)
        steps = b.dequantize_blocks(packed, ones, b.Sub(ones, ones), bits=bits, **sizes)
        scale, *zero = (
            compose.widen(b, b.Gather(compose.transpose(b, v, (1, 0)), groups, axis=0))
            for v in tables
        )
        centered = b.Sub(compose.widen(b, steps), zero[0] if zero else 1 << bits - 1)
        matrix = compose.cast(b, b.Mul(centered, scale), scales.dtype)
    else:
        matrix = b.dequantize_blocks(packed, *tables, bits=bits, **sizes)
    return compose.plus(b, compose.matmul(b, x, matrix), bias)


@dataclass
class _Blocked:
    """The constant operands of a DequantizeLinear whose blocks lie along `axis` of a matrix."""

    b: Importer
    steps: Value
    scales: Value
    zeros: Value | None
    axis: int
    block: int

    def _rows(self, v: Value) -> Array:
        """With the blocks along the last axis, and integers moved so that none is negative."""
        assert v.data is not None
        data = v.data if self.axis else v.data.T
        if v.dtype.name.startswith("int"):
            return data.astype(np.int8).view(np.uint8) + np.uint8(1 << _BITS[v.dtype.name] - 1)
        return data.astype(np.uint8) if v.dtype.name == "uint4" else data

    @cached_property
    def matrix(self) -> Value:
        """The same weights, with the blocks along the first axis."""
        b, bits, steps = self.b, _BITS[self.steps.dtype.name], self._rows(self.steps)
        scales, depth = np.ascontiguousarray(self._rows(self.scales)), steps.shape[1]
        if depth % self.block:
            steps = np.pad(steps, [(0, 0), (0, -depth % self.block)])
        steps = steps.reshape(*scales.shape, self.block)
        packed = pack_bits(steps, bits) if bits < 8 else np.ascontiguousarray(steps)
        operands = [b.constant(packed, name=self.steps.name), b.constant(scales)]
        absent = np.zeros(dims.static(self.scales.shape), self.steps.dtype)
        zeros = self._rows(self.zeros or b.constant(absent))
        if (zeros != 1 << bits - 1).any():
            operands.append(b.constant(np.ascontiguousarray(zeros)))
        return b.dequantize_blocks(*operands, bits=bits, block=self.block, depth=depth)


def note_blocks(
    b: Importer, y: Value, x: Value, scale: Value, zero: Value | None, axis: int, block: int
) -> None:
    """Let a product take `y`, a DequantizeLinear's result, packed. Other readers get floats."""
    bits = _BITS.get(x.dtype.name)
    if not bits or block <= 0 or block * bits % 8 or x.rank != 2 or scale.size == 1:
        return
    axis = b.axis(axis, 2)
    shape = compose.replaced(x.shape, axis, dims.ceildiv(x.shape[axis], block))
    fits = scale.shape == shape and scale.dtype == y.dtype
    fits = fits and (zero is None or (zero.shape, zero.dtype) == (shape, x.dtype))
    if fits and all(v.data is not None for v in (x, scale, zero) if v):
        b.in_blocks[y] = _Blocked(b, x, scale, zero, axis, block)


def as_packed(b: Importer, weights: Value) -> Value:
    """The right side of a product, still packed if it has blocks along the summed axis."""
    source, axis = weights, 0
    while source.rank == 2 and (node := source.node) and node.op.name == "Transpose":
        source, axis = node.inputs[0], node.attrs["perm"][axis]
    blocked: _Blocked | None = b.in_blocks.get(source)
    return blocked.matrix if blocked and blocked.axis == axis else weights
