"""Measuring the float32 arithmetic that this machine can do in a second."""

from __future__ import annotations

from fusewright.codegen.object_code import Module
from fusewright.codegen.targets import current_target
from fusewright.ir import dims
from fusewright.kernels.kernel import THREADS, Kernel
from fusewright.kernels.peak import peak
from fusewright.runtime.loader import Library
from fusewright.runtime.memory import allocate
from fusewright.runtime.region import Layout, Region, Step


def peak_flops(threads: int) -> float:
    """The best of many short runs on `threads` threads, in FLOP/s."""
    module = Module(current_target())
    k = Kernel(module.target, [], [], estimate=lambda size: 0, pitch=lambda value: 0)
    peak(k)
    layout = Layout((Step(module.add(k), k.tasks, k.scratch_bytes, ()),), (), 0, ())
    region = Region(layout, Library.of(module), allocate(0), threads)
    seconds: list[float] = []
    for _ in range(40):
        region([], (), seconds)
    return dims.evaluate(k.flops, dict.fromkeys(THREADS.symbols, threads)) / min(seconds)
