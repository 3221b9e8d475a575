"""Instruction sets. Supporting another one means adding a record here."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace

from fusewright.backends.cpu import host
from fusewright.errors import InputError, UnsupportedError


@dataclass(frozen=True)
class Target:
    name: str
    arch: str
    features: tuple[str, ...]
    lanes: int
    """How many float32 numbers a vector register holds."""
    registers: int
    tile_rows: tuple[int, ...]
    """The height of a matrix tile that is 1, 2, ... vectors wide."""
    unroll: int
    """How many steps of a tile's inner loop share one branch."""
    cache_bytes: int
    """How much of a core's own cache a kernel may count on."""
    micro_kernels: tuple[str, ...]
    """The records of `kernels.micro` that it has the instructions for."""

    tiles: bool = False
    """Whether large products go to a matrix unit."""
    adders: bool = False
    """Whether vectors are added in pipes of their own, while others multiply."""

    @property
    def masked_stores(self) -> bool:
        """Whether storing part of a vector is as cheap as storing all of it."""
        return "avx512vl" in self.features

    def runs_here(self) -> bool:
        arch, features = host.architecture(), host.features()
        has = self.arch == arch and features.issuperset(self.features)
        return has and ("amx-tile" not in self.features or host.may_use_tiles())

    def on_this_machine(self) -> Target:
        """Itself, or else its tiling in this machine's instructions: LLVM splits wide vectors."""
        if self.runs_here():
            return self
        best = best_target()
        return replace(self, arch=best.arch, features=best.features)


_SSE4 = ("sse4.1", "sse4.2")
_AVX2 = (*_SSE4, "avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_BF16, _AMX = (*_AVX512, "avx512vnni", "avx512bf16"), ("amx-tile", "amx-bf16", "amx-int8")
_ZEN = (*_BF16, "sse4a")  # Only AMD has that.
_WIDE = 16, 32, (10, 10, 8, 6), 3, 1 << 20
_MEDIUM = 8, 16, (10, 6), 2, 1 << 19
_ARM = 4, 32, (12, 10, 7, 5), 2, 1 << 19
_PLAIN = ("float32", "float16", "stored_bfloat16", "float64", "int32", "int64", "int16")
_VNNI, _PAIRED = (*_PLAIN, "unsigned_bytes"), (*_PLAIN, "paired_bytes")

TARGETS = {
    target.name: target
    for target in (
        Target("amx", "x86_64", (*_BF16, *_AMX), *_WIDE, (*_VNNI, "bfloat16"), tiles=True),
        Target("zen4", "x86_64", _ZEN, *_WIDE, (*_VNNI, "bfloat16"), adders=True),
        Target("avx512bf16", "x86_64", _BF16, *_WIDE, (*_VNNI, "bfloat16")),
        Target("avx512vnni", "x86_64", (*_AVX512, "avx512vnni"), *_WIDE, _VNNI),
        Target("avx512", "x86_64", _AVX512, *_WIDE, _PAIRED),
        Target("avxvnni", "x86_64", (*_AVX2, "avxvnni"), *_MEDIUM, _VNNI),
        Target("avx2", "x86_64", _AVX2, *_MEDIUM, _PAIRED),
        Target("sse4", "x86_64", _SSE4, 4, 16, (8, 5), 2, 1 << 18, _PAIRED),
        Target("neondot", "aarch64", ("neon", "dotprod"), *_ARM, (*_PLAIN, "signed_bytes")),
        Target("neon", "aarch64", ("neon",), *_ARM, _PLAIN),
    )
}
"""The best first."""


def best_target() -> Target:
    """A matrix unit must be asked for, as that code has never run on one."""
    for target in TARGETS.values():
        if not target.tiles and target.runs_here():
            return target
    raise UnsupportedError(
        'The cpu back end needs x86-64 with SSE4.2, or 64-bit Arm. Use backend="reference" here.'
    )


def current_target() -> Target:
    """The best target of this machine, unless FUSEWRIGHT_TARGET names another."""
    name = os.environ.get("FUSEWRIGHT_TARGET", "").strip().lower().replace("-", "").replace("_", "")
    if not name:
        return best_target()
    if name not in TARGETS:
        raise InputError(f"FUSEWRIGHT_TARGET is {name!r}. Set it to one of: {', '.join(TARGETS)}.")
    target = TARGETS[name]
    refused = host.features().issuperset(target.features) and not target.runs_here()
    return best_target() if refused else target.on_this_machine()
