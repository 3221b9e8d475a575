"""The cpu back end. Its passes and its code generator are imported only once it compiles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import fusewright.backends.cpu.ops  # noqa: F401  (A stored graph names them.)
from fusewright.backends.cpu.layout import Guarded, Launch, Layout, Place
from fusewright.backends.cpu.loader import Code
from fusewright.backends.cpu.region import CpuRegion, RegionCode
from fusewright.backends.cpu.targets import TARGETS, Target, current_target
from fusewright.backends.native import NativeBackend, Stretch
from fusewright.ir.graph import Node, Value
from fusewright.ir.op import Array, DType
from fusewright.passes.fusion import Fusion
from fusewright.passes.pipeline import Context, Pass
from fusewright.runtime.schedule import Region


class CpuBackend(NativeBackend):
    name = "cpu"
    precisions = ("fp32", "fp16", "bf16")
    code_classes = (*NativeBackend.code_classes, RegionCode, Code, Layout, Launch, Place, Guarded)
    jumps, reads_weights = True, False

    def __init__(self, target: Target | None = None) -> None:
        self.target = target or current_target()
        if type(self) is CpuBackend:  # A saved engine takes the target of whoever loads it.
            self.made_with = (), {}

    @classmethod
    def for_each_target(cls) -> list[CpuBackend]:
        """Where this machine lacks a target, its tiling runs on the instructions that it has."""
        return [cls(target.on_this_machine()) for target in TARGETS.values()]

    @property
    def target_name(self) -> str:
        return self.target.name

    def stored_target(self) -> Mapping[str, Any] | None:
        """A subclass may generate other code, which nothing in a file would tell."""
        return asdict(self.target) if type(self) is CpuBackend and self.target.runs_here() else None

    def default_passes(self) -> Sequence[Pass]:
        from fusewright.backends.cpu.passes import order

        return order.default_passes(self.target)

    def pipeline(self, chosen: Sequence[Pass]) -> Sequence[Pass]:
        from fusewright.backends.cpu.passes import order

        return order.pipeline(self.target, chosen)

    @property
    def fusion(self) -> Fusion:
        from fusewright.backends.cpu import support

        return support.SUPPORT

    def is_native(self, node: Node) -> bool:
        from fusewright.backends.cpu import support

        return support.is_native(node)

    def narrow_weights(self, stretch: Stretch, context: Context) -> Mapping[Value, DType]:
        from fusewright.backends.cpu.precision import narrow_weights

        return narrow_weights(stretch, self.target, context.precision)

    def compile_regions(
        self, stretches: Sequence[Stretch], weights: Array, context: Context
    ) -> Sequence[Region]:
        from fusewright.backends.cpu import compiler

        return compiler.compile_regions(stretches, weights, self.target, context)

    def load_region(self, code: RegionCode, threads: int) -> CpuRegion:
        return CpuRegion(code, threads)

    def peak_flops(self, threads: int) -> float:
        from fusewright.backends.cpu import peak

        return peak.peak_flops(self.target, threads)

    def other_units(self, nodes: Sequence[Node], threads: int) -> Mapping[Node, tuple[str, float]]:
        from fusewright.backends.cpu import peak

        units = {node: peak.unit_of(self.target, node) for node in nodes}
        others = set(units.values()) - {self.peak_format}
        peaks = {unit: peak.peak_flops(self.target, threads, unit) for unit in others}
        return {node: (unit, peaks[unit]) for node, unit in units.items() if unit in peaks}
