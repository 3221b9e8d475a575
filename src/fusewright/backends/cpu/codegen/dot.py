"""Multiply-and-add, with several narrow numbers packed into each 32-bit lane."""

from __future__ import annotations

import numpy as np

from fusewright.backends.cpu.codegen.vector import F32, I32, U8, Vec, fma, type_name
from fusewright.ir.op import DType

I8, I16 = np.dtype(np.int8), np.dtype(np.int16)


def _split(x: Vec, dtype: DType) -> Vec:
    lanes = x.lanes * 4 // dtype.itemsize
    return x.f.emit(f"bitcast {x} to {type_name(dtype, lanes)}", dtype, lanes)


def _portable(total: Vec, a: Vec, b: Vec) -> Vec:
    products, each = a.to(I32) * b.to(I32), a.lanes // total.lanes
    for start in range(each):
        total = total + products.shuffle(range(start, a.lanes, each))
    return total


def _x86_name(x: Vec, names: tuple[str, str, str]) -> str | None:
    """Which of the 128-, 256- and 512-bit forms of an instruction fits, if the target has it."""
    needs = {4: "sse4.1", 8: "avx2", 16: "avx512bw"}[x.lanes]
    return f"x86.{names[x.lanes // 8]}" if needs in x.f.target.features else None


def _vnni_name(x: Vec, instruction: str) -> str | None:
    features = x.f.target.features
    has = "avx512vnni" in features or ("avxvnni" in features and x.lanes <= 8)
    return f"x86.avx512.{instruction}.{32 * x.lanes}" if has else None


def dot_pairs(total: Vec, a: Vec, b: Vec) -> Vec:
    """Two int16 products for each lane. It is exact on every target."""
    f, a, b = total.f, _split(a, I16), _split(b, I16)
    if name := _vnni_name(total, "vpdpwssd"):
        return f.intrinsic(name, I32, total.lanes, total, a, b)
    if name := _x86_name(total, ("sse2.pmadd.wd", "avx2.pmadd.wd", "avx512.pmaddw.d.512")):
        return total + f.intrinsic(name, I32, total.lanes, a, b)
    return _portable(total, a, b)


def dot_unsigned(total: Vec, a: Vec, b: Vec) -> Vec:
    """Four exact products of uint8 with int8, for each lane."""
    a, b = _split(a, U8), _split(b, I8)
    if name := _vnni_name(total, "vpdpbusd"):
        return total.f.intrinsic(name, I32, total.lanes, total, a, b)
    return _portable(total, a, b)


def dot_signed(total: Vec, a: Vec, b: Vec) -> Vec:
    """Four exact products of int8 with int8, for each lane."""
    a, b = _split(a, I8), _split(b, I8)
    if "dotprod" in total.f.target.features and total.lanes == 4:
        return total.f.intrinsic("aarch64.neon.sdot.v4i32.v16i8", I32, 4, total, a, b)
    return _portable(total, a, b)


def dot_saturating(total: Vec, a: Vec, b: Vec) -> Vec:
    """Four products of uint8 with int8, for each lane, added in pairs of 16 bits first.

    It is exact only while no two neighbouring weights sum to more than 128 in magnitude.
    """
    f, a, b = total.f, _split(a, U8), _split(b, I8)
    forms = ("ssse3.pmadd.ub.sw.128", "avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512")
    if name := _x86_name(total, forms):
        pairs = f.intrinsic(name, I16, 2 * total.lanes, a, b)
        whole = f.emit(f"bitcast {pairs} to {total.type}", I32, total.lanes)
        return dot_pairs(total, whole, f.constant(0x10001, I32, total.lanes))
    return _portable(total, a, b)


def bfloat_pair(cell: Vec) -> tuple[Vec, Vec]:
    """The first and the second number of each lane."""
    bits = cell.bits_as(I32)
    return (bits << 16).bits_as(F32), (bits & -0x10000).bits_as(F32)


def dot_bfloats(total: Vec, a: Vec, b: Vec) -> Vec:
    """Two products of bfloat16 for each lane, added one after the other in float32."""
    f = total.f
    if "avx512bf16" in f.target.features and total.lanes == 16:
        pairs = (f"<32 x bfloat> {f.assign(f'bitcast {x} to <32 x bfloat>')}" for x in (a, b))
        return f.intrinsic("x86.avx512bf16.dpbf16ps.512", F32, 16, total, *pairs)
    (a0, a1), (b0, b1) = bfloat_pair(a), bfloat_pair(b)
    return fma(a0, b0, fma(a1, b1, total))
