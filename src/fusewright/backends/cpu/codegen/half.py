"""float16 and bfloat16 are formats in memory only: registers hold them as float32.

Where the target has no instruction for the conversion, LLVM would call a library function, so
it is done here with integer arithmetic.
"""

from __future__ import annotations

import numpy as np

from fusewright.backends.cpu.codegen.vector import BF16, F32, I32, U32, Vec, type_name, where
from fusewright.ir.op import DType

BITS = np.dtype(np.uint16)
_REBIAS = (127 - 15) << 23


def _in_hardware(x: Vec) -> bool:
    return x.f.target.arch == "aarch64" or "f16c" in x.f.target.features


def _half_type(lanes: int) -> str:
    return "half" if lanes == 1 else f"<{lanes} x half>"


def _from_half(bits: Vec) -> Vec:
    f, half = bits.f, _half_type(bits.lanes)
    if _in_hardware(bits):
        narrow = f.assign(f"bitcast {bits} to {half}")
        return f.emit(f"fpext {half} {narrow} to {type_name(F32, bits.lanes)}", F32, bits.lanes)
    wide = bits.to(I32)
    moved, exponent = ((wide & 0x7FFF) << 13) + _REBIAS, wide & 0x7C00
    normal = where(exponent == 0x7C00, moved + _REBIAS, moved).bits_as(F32)
    magnitude = where(exponent == 0, (moved + (1 << 23)).bits_as(F32) - 2.0**-14, normal)
    return (magnitude.bits_as(I32) | (wide & 0x8000) << 16).bits_as(F32)


def _to_half(x: Vec) -> Vec:
    f, half, x = x.f, _half_type(x.lanes), x.to(F32)
    if _in_hardware(x):
        narrow = f.assign(f"fptrunc {x} to {half}")
        return f.emit(f"bitcast {half} {narrow} to {type_name(BITS, x.lanes)}", BITS, x.lanes)
    magnitude = abs(x)
    bits = magnitude.bits_as(I32)
    normal = (bits + (0xFFF - _REBIAS) + (bits >> 13 & 1)) >> 13
    tiny = (magnitude + 0.5).bits_as(I32) & 0x7FF  # Adding 0.5 rounds at the right place.
    finite = where(magnitude < 2.0**-14, tiny, where(magnitude < 65520.0, normal, 0x7C00))
    return (where(x != x, 0x7E00, finite) | x.bits_as(I32) >> 16 & 0x8000).to(BITS)


def _to_bfloat(x: Vec) -> Vec:
    f, x = x.f, x.to(F32)
    if "avx512bf16" in f.target.features and x.lanes == 16:
        narrow = f.assign(f.call_text("<16 x bfloat>", "llvm.x86.avx512bf16.cvtneps2bf16.512", [x]))
        return f.emit(f"bitcast <16 x bfloat> {narrow} to <16 x i16>", BITS, 16)
    bits = x.bits_as(U32)
    return (where(x != x, bits | 1 << 22, bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(BITS)


def widened(bits: Vec, dtype: DType) -> Vec:
    wide = (bits.to(U32) << 16).bits_as(F32) if dtype == BF16 else _from_half(bits)
    wide.widened_from = dtype, bits
    return wide


def narrowed(x: Vec, dtype: DType) -> Vec:
    """The bits of the nearest number, with ties to even."""
    if x.widened_from and x.widened_from[0] == dtype:
        return x.widened_from[1]
    return _to_bfloat(x) if dtype == BF16 else _to_half(x)


def rounded(x: Vec, dtype: DType) -> Vec:
    return widened(narrowed(x, dtype), dtype)
