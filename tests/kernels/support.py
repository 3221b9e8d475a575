"""What the kernel tests share: every target's tiling, on whatever machine runs them."""

import itertools

from hypothesis import strategies as st

import fusewright as fw
from fusewright import scan
from fusewright.backends.cpu import CpuBackend
from fusewright.backends.cpu.calling import CALL_SYMBOLS, THREADS
from fusewright.backends.cpu.support import is_native
from fusewright.backends.cpu.targets import TARGETS
from fusewright.ir import dims
from fusewright.ops.evaluator import input_sizes
from fusewright.scan.trial import in_order
from tests.conftest import THOROUGH
from tests.kernels.guard_pages import GuardedBackend

BACKENDS = {name: CpuBackend(target.on_this_machine()) for name, target in TARGETS.items()}
TURNS = [
    ((3, 1)[(lap + place) % 2], backend)
    for lap in range(2)
    for place, backend in enumerate(BACKENDS.values())
]
"""Each target on one thread and on several. They alternate, so that a short scan has both."""

widths = st.sampled_from([3, 1, 2, 4, 7, 8, 15, 16, 17, 24, 33, 48, 64, 67, 130])
"""Lengths on both sides of every vector and panel width."""


def runs(**axes):
    """`sizes` for a program, from a list of lengths for each dynamic axis."""
    return [dict(zip(axes, lengths, strict=True)) for lengths in zip(*axes.values(), strict=True)]


def _ops_in(node):
    parts = node.attrs["body"].nodes if "body" in node.attrs else [node]
    return [part.op.name for part in parts]


def kernel_ops(graph):
    """The ops that the kernels of a compiled graph are made of."""
    return [name for node in graph.nodes for name in _ops_in(node)]


def _shared_nodes(prepared, sizes):
    """The nodes whose kernels, at these sizes, deal several tasks out to several threads."""
    for stage in prepared._stages:
        threads = dict.fromkeys(CALL_SYMBOLS, 0) | dict.fromkeys(
            THREADS.symbols, stage.region.threads
        )
        for launch, kernel in zip(stage.region.layout.launches, stage.kernels, strict=True):
            if stage.region.threads > 1 and dims.evaluate(launch.tasks, sizes | threads) > 1:
                yield kernel.node


def scan_kernels(programs, *, uses=None, shares=(), examples=24, skip=(), config=None, **options):
    """Scan on the targets in turn, with guard pages around every buffer.

    No node may run in NumPy, and the op `uses` must turn up. Each op in `shares` must at some time
    have its work shared among threads.
    """
    turns = itertools.cycle(TURNS)
    seen, shared = set(), set()

    def configure(program):
        class Watching(GuardedBackend):
            def prepare(self, graph, **how):
                assert all(map(is_native, graph.nodes)), f"not all native:\n{graph}"
                seen.update(kernel_ops(graph))
                prepared = super().prepare(graph, **how)
                for feed in program.feeds if shares else ():
                    sizes = input_sizes(graph, in_order(graph, feed), None)
                    shared.update(*map(_ops_in, _shared_nodes(prepared, sizes)))
                return prepared

        threads, backend = next(turns)
        return scan.Config(
            backend=Watching(backend.target), threads=threads, skip=skip, **config or {}
        )

    if examples > len(TURNS) and not THOROUGH and "under_test" not in options:
        examples = max(examples // 2, len(TURNS))
    scan.run(programs, configure, examples=examples, **options)
    assert uses is None or uses in seen
    assert shared >= set(shares), "Draw sizes that are large enough for threads."


def both(graph, feed, **options):
    """The results of the generated kernels and of the reference."""
    engines = fw.compile(graph, **options), fw.compile(graph, backend="reference")
    return [next(iter(engine.run(feed).values())) for engine in engines]
