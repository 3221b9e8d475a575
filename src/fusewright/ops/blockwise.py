"""Weights of a few bits each, with a scale for each block along the summed axis.

`packed` is uint8 [columns, blocks, block * bits / 8], with the lowest bits of a byte first.
`scales` and the optional `zeros` are [columns, blocks], and a zero point is 2 ** (bits - 1) unless
it is given. The result is the matrix [depth, columns] of (number - zero) * scale.
"""

from __future__ import annotations

import numpy as np

from fusewright.ir import dims
from fusewright.ir.builder import Builder
from fusewright.ir.graph import Value
from fusewright.ir.guards import Checks
from fusewright.ir.op import Array, Type, define
from fusewright.ops import compose
from fusewright.ops.numpy_math import is_float, precise


def pack_bits(numbers: Array, bits: int) -> Array:
    """uint8 numbers, several to a byte along the last axis, which zeros fill up."""
    each = 8 // bits
    packed = np.array(numbers[..., ::each], order="C")
    for place in range(1, each):
        part = numbers[..., place::each]
        packed[..., : part.shape[-1]] |= part << place * bits
    return packed


def unpack_bits(packed: Array, bits: int) -> Array:
    parts = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(parts, -1).reshape(*packed.shape[:-1], packed.shape[-1] * len(parts))


def bit_fields(b: Builder, x: Value, bits: int, axis: int) -> Value:
    """The numbers that each byte holds, lowest first, along an `axis` of length 1."""
    places = b.constant(1 << np.arange(0, 8, bits, dtype=np.uint8))
    return b.Mod(b.Div(x, compose.along(b, places, axis, x.rank)), 1 << bits, fmod=0)


def _type(
    c: Checks, packed: Value, scales: Value, *zeros: Value, bits: int, block: int, depth: int
) -> Type:
    whole = bits in (2, 4, 8) and block > 0 and block * bits % 8 == 0
    c.require(whole, "its blocks must be whole bytes, of numbers with 2, 4 or 8 bits")
    c.require(packed.dtype == np.uint8 and packed.rank == 3, "its weights must be rows of bytes")
    c.require(is_float(scales.dtype), "its scales must be floats")
    fits = len(zeros) <= 1 and all(zero.dtype in (np.uint8, scales.dtype) for zero in zeros)
    c.require(fits, "its zero points must be bytes, or of the type of its scales")
    columns, blocks, length = packed.shape
    c.equal(blocks, dims.ceildiv(depth, block), "the number of blocks")
    c.equal(length, block * bits // 8, "the bytes in a block")
    for value in (scales, *zeros):
        c.require(value.rank == 2, "its scales and zero points must be matrices")
        c.equal(value.shape[0], columns, "the rows of scales and zero points")
        c.equal(value.shape[1], blocks, "the scales and zero points in a row")
    return Type(scales.dtype, (depth, columns))


def _reference(
    packed: Array, scales: Array, *zeros: Array, bits: int, block: int, depth: int
) -> Array:
    """With whole zero points, float32 rounds only once too."""
    exact = scales.itemsize <= 4 and all(zero.dtype == np.uint8 for zero in zeros)
    factors = scales.astype(np.float32) if exact else precise(scales)
    weights = unpack_bits(packed, bits).astype(factors.dtype)
    weights -= zeros[0][..., None].astype(factors.dtype) if zeros else 1 << bits - 1
    weights *= factors[..., None]
    return weights.reshape(len(packed), packed.shape[1] * block)[:, :depth].T


def _expand(
    b: Builder, packed: Value, scales: Value, *zeros: Value, bits: int, block: int, depth: int
) -> Value:
    columns, blocks, length = packed.shape

    def by_block(v: Value) -> Value:
        return compose.unsqueeze(b, compose.transpose(b, v, (1, 0)), 1)

    steps = compose.transpose(b, packed, (1, 2, 0))
    if bits < 8:
        steps = bit_fields(b, compose.reshape(b, steps, (blocks * length, 1, columns)), bits, 1)
        steps = compose.reshape(b, steps, (blocks, block, columns))
    zero = by_block(zeros[0]) if zeros else b.constant(1 << bits - 1, np.uint8)
    if zero.dtype == np.uint8:
        weights = b.DequantizeLinear(steps, by_block(scales), zero)
    else:
        zero, scale = compose.widen(b, zero), compose.widen(b, by_block(scales))
        weights = b.Mul(b.Sub(compose.cast(b, steps, zero.dtype), zero), scale)
    matrix = compose.reshape(b, compose.cast(b, weights, scales.dtype), (blocks * block, columns))
    return compose.narrow(b, matrix, 0, 0, depth)


DEQUANTIZE_BLOCKS = define(
    "dequantize_blocks", infer=_type, reference=_reference, expand=_expand, folding="never"
)
