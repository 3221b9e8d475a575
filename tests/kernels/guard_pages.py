"""A back end that runs every kernel with a page that cannot be touched beside each buffer.

Inputs, outputs, constants, inner tensors and each thread's scratch get mappings of their own. A
region runs with all of them against the page behind, then against the page in front, and then in
the usual way, on the same code. One byte too far ends the process, and the results must agree.
A region with branches or loops runs only in the usual way.
"""

import ctypes
import mmap
import os
from dataclasses import replace
from itertools import pairwise
from unittest import mock

import numpy as np

from fusewright.backends.cpu import CpuBackend, compiler
from fusewright.backends.cpu.calling import THREADS, Base, Status
from fusewright.backends.cpu.layout import Layout, Place, Planner
from fusewright.backends.cpu.pool import POOL
from fusewright.ir import dims
from fusewright.ir.graph import Value
from fusewright.ops.control import is_control

PAGE = mmap.PAGESIZE
HAS_GUARD_PAGES = os.name == "posix"
_LIBC = ctypes.CDLL(None) if HAS_GUARD_PAGES else None


def guarded(size, at_end, count=1):
    """The first of `count` buffers of `size` bytes, and how far apart they lie."""
    room = dims.round_up(size, PAGE)
    stride = room + PAGE
    memory = np.frombuffer(mmap.mmap(-1, PAGE + count * stride, flags=mmap.MAP_PRIVATE), np.uint8)
    for number in range(count + 1):
        page = ctypes.c_void_p(memory.ctypes.data + number * stride)
        assert _LIBC.mprotect(page, ctypes.c_size_t(PAGE), 0) == 0
    start = PAGE + (room - size) * at_end
    return np.ndarray(size, np.uint8, memory, start), stride


class _Apart:
    """A region's launches, with a base for each of its tensors."""

    def __init__(self, written_by, stage):
        self.stage, self.stored = stage, written_by.stored
        used = (root for written in written_by.steps for root in written_by.roots(written))
        self.bases = {root: Base.EXTERNAL + n for n, root in enumerate(dict.fromkeys(used))}

        def place(argument):
            if not isinstance(argument, Value):
                return argument
            view = written_by.storage[argument]
            return Place(self.bases[view.root], view.offset * self.stored(argument).itemsize)

        pairs = zip(stage.region.layout.launches, written_by.steps, strict=True)
        self.launches = [
            replace(launch, arguments=tuple(map(place, w.arguments))) for launch, w in pairs
        ]
        layout = Layout(tuple(self.launches), (), len(self.bases), ())
        self.planner = Planner(
            layout, POOL.addresses | stage.region._mapped.addresses, stage.region.threads
        )

    def run(self, arrays, sizes, at_end):
        """The bytes of each output."""
        given, buffers = dict(zip(self.stage.inputs, arrays, strict=True)), {}
        for value in self.bases:
            dtype = self.stored(value)
            buffers[value], _ = guarded(dims.evaluate(value.size, sizes) * dtype.itemsize, at_end)
            if (data := given.get(value, value.data)) is None:
                buffers[value][:] = 0xFF
            else:
                buffers[value].view(dtype)[:] = data.ravel()
        status, threads = np.zeros(len(Status), np.int64), self.planner.threads
        addresses = [status.ctypes.data, 0, 0, *(x.ctypes.data for x in buffers.values())]
        bases = np.array(addresses, np.int64)
        region = self.stage.region
        own = tuple(sizes[atom] for atom in region.symbols)
        caching = region._caching(list(arrays), own) if region.layout.caches else (0, 0, 0)
        plan = self.planner.plan(tuple(sizes[atom] for atom in self.planner.symbols), caching)
        sizes = sizes | dict.fromkeys(THREADS.symbols, threads)
        board = POOL.borrow(threads)
        for cells, launch in zip(pairwise(self.planner.starts), self.launches, strict=True):
            scratch, stride = guarded(dims.evaluate(launch.scratch_bytes, sizes), at_end, threads)
            first, end = (plan.address + 8 * cell for cell in cells)
            POOL.run(first, end, bases.ctypes.data, scratch.ctypes.data, stride, board)
        POOL.give_back(threads, board)
        return [buffers[v].tobytes() if v in buffers else b"" for v in self.stage.outputs]


class GuardedBackend(CpuBackend):
    def prepare(self, graph, **how):
        compilers, finish = {}, compiler.region_of

        def noted(written_by, *arguments):
            region = finish(written_by, *arguments)
            compilers[id(region.code.layout)] = written_by
            return region

        with mock.patch.object(compiler, "region_of", noted):
            prepared = super().prepare(graph, **how)
        native = (
            s
            for s in prepared._stages
            if s.region and not any(is_control(k.node) for k in s.kernels)
        )
        apart = {s.region: _Apart(compilers[id(s.region.layout)], s) for s in native}
        as_usual = prepared._run_region

        def run_region(stage, arrays, sizes, timings):
            if stage.region not in apart:
                return as_usual(stage, arrays, sizes, timings)
            behind, in_front = (apart[stage.region].run(arrays, sizes, end) for end in (1, 0))
            results = as_usual(stage, arrays, sizes, timings)
            usual = [result.tobytes() for result in results]
            assert behind == in_front == usual, "the results depend on where the buffers lie"
            return results

        if HAS_GUARD_PAGES:
            prepared._run_region = run_region
        return prepared
