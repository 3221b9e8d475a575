"""Measuring the float32 arithmetic that this machine can do in a second."""

from __future__ import annotations

from fusewright.backends.cpu.calling import THREADS, Base
from fusewright.backends.cpu.codegen.linking import link
from fusewright.backends.cpu.codegen.object_code import Module
from fusewright.backends.cpu.codegen.vector import F32, fma
from fusewright.backends.cpu.kernels.dispatch import dispatcher_code
from fusewright.backends.cpu.kernels.kernel import Kernel
from fusewright.backends.cpu.layout import Launch, Layout
from fusewright.backends.cpu.region import CpuRegion, RegionCode
from fusewright.backends.cpu.targets import Target
from fusewright.runtime.memory import allocate

ROUNDS, TASKS_PER_THREAD, RUNS = 1 << 16, 4, 40


def peak_flops(target: Target, threads: int) -> float:
    """The best of many short runs of independent multiply-adds that fill nearly all registers."""
    k = Kernel(target, [], [], estimate=lambda size: 0, pitch=lambda value: 0)
    k.task(THREADS * TASKS_PER_THREAD)
    lanes, chains = target.lanes, target.registers - 4
    memory = k.scratch(F32, lanes * (chains + 1))
    factor = (memory + chains * lanes).load(lanes)
    totals = [k.variable((memory + i * lanes).load(lanes)) for i in range(chains)]
    with k.loop(ROUNDS):
        for total in totals:
            total.set(fma(total.get(), factor, factor))
    for i, total in enumerate(totals):
        (memory + i * lanes).store(total.get())

    module = Module(target)
    layout = Layout((Launch(module.add(k), k.tasks, k.scratch_bytes, ()),), (), Base.EXTERNAL, ())
    code = RegionCode(
        link([module.object_code()]), dispatcher_code(target.arch), layout, allocate(0)
    )
    region = CpuRegion(code, threads)
    seconds: list[float] = []
    for _ in range(RUNS):
        region([], (), seconds)
    return threads * TASKS_PER_THREAD * ROUNDS * chains * lanes * 2 / min(seconds)
