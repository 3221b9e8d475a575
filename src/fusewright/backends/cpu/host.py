"""What this machine's processor can do."""

from __future__ import annotations

import ctypes
import platform
import sys
from functools import cache

from fusewright.backends.cpu.loader import Code, MappedCode

_CPUID = bytes.fromhex(
    "53 4989d0"  # push rbx; mov r8, rdx
    "89f8 89f1 0fa2"  # mov eax, edi; mov ecx, esi; cpuid
    "418900 41895804 41894808 4189500c"  # store eax, ebx, ecx and edx at r8
    "5b c3"  # pop rbx; ret
)
_XGETBV = bytes.fromhex("31c9 0f01d0 c3")  # xor ecx, ecx; xgetbv; ret

_YMM, _ZMM, _TMM = 0x06, 0xE6, 0x60000
_EXTENDED = 0x80000000
"""The first of a second range of leaves. The first of either range tells its last."""
_FEATURES = {
    "sse4.1": (1, 0, 2, 19, 0),
    "sse4.2": (1, 0, 2, 20, 0),
    "sse4a": (_EXTENDED + 1, 0, 2, 6, 0),
    "fma": (1, 0, 2, 12, _YMM),
    "f16c": (1, 0, 2, 29, _YMM),
    "avx2": (7, 0, 1, 5, _YMM),
    "bmi2": (7, 0, 1, 8, 0),
    "avxvnni": (7, 1, 0, 4, _YMM),
    "avx512f": (7, 0, 1, 16, _ZMM),
    "avx512dq": (7, 0, 1, 17, _ZMM),
    "avx512bw": (7, 0, 1, 30, _ZMM),
    "avx512vl": (7, 0, 1, 31, _ZMM),
    "avx512vnni": (7, 0, 2, 11, _ZMM),
    "avx512bf16": (7, 1, 0, 5, _ZMM),
    "amx-bf16": (7, 0, 3, 22, _TMM),
    "amx-tile": (7, 0, 3, 24, _TMM),
    "amx-int8": (7, 0, 3, 25, _TMM),
}
"""CPUID's leaf, subleaf, register and bit, and the registers that the system must preserve."""
_HAS_XGETBV = 27


def architecture() -> str:
    name = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


@cache
def features() -> frozenset[str]:
    """By LLVM's names. An x86 processor is asked directly, so a saved engine needs no LLVM."""
    if architecture() == "x86_64" and sys.platform != "win32":
        return _x86_features()
    return features_by_llvm() | ({"neon"} if architecture() == "aarch64" else set())


def _x86_features() -> frozenset[str]:
    mapped = MappedCode(Code(_CPUID + _XGETBV, {"cpuid": 0, "xgetbv": len(_CPUID)}))
    word = ctypes.c_uint32
    ask = ctypes.CFUNCTYPE(None, word, word, ctypes.c_void_p)(mapped.addresses["cpuid"])

    def cpuid(leaf: int, subleaf: int = 0) -> list[int]:
        ask(leaf, subleaf, registers := (word * 4)())
        return list(registers)

    xgetbv = ctypes.CFUNCTYPE(word)(mapped.addresses["xgetbv"])
    preserved = xgetbv() if cpuid(1)[2] >> _HAS_XGETBV & 1 else 0
    asked = {(leaf, subleaf) for leaf, subleaf, *_ in _FEATURES.values()}
    answers = {
        (leaf, sub): cpuid(leaf, sub) for leaf, sub in asked if leaf <= cpuid(leaf & _EXTENDED)[0]
    }
    return frozenset(
        name
        for name, (leaf, subleaf, register, bit, needed) in _FEATURES.items()
        if (leaf, subleaf) in answers and answers[leaf, subleaf][register] >> bit & 1
        if preserved & needed == needed
    )


@cache
def may_use_tiles() -> bool:
    """Ask Linux to preserve this process's tile registers. A small signal stack forbids it."""
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    linux = sys.platform == "linux"
    return linux and ctypes.CDLL(None).syscall(arch_prctl, request_permission, tile_data) == 0


def features_by_llvm() -> frozenset[str]:
    import llvmlite.binding as llvm

    try:
        return frozenset(name for name, has in llvm.get_host_cpu_features().items() if has)
    except RuntimeError:  # LLVM cannot ask on every system.
        return frozenset()


@cache
def description() -> str:
    """The processor's name and all its features, for keying what another engine builds for it."""
    import llvmlite.binding as llvm

    return f"{llvm.get_host_cpu_name()} {' '.join(sorted(features_by_llvm()))}"
