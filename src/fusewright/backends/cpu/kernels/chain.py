"""A chain of layers. A task makes a band of the last one's lines, and first what that needs.

Each link is written by the generator that it would have by itself. Where windows overlap, the lines
at a band's edges are computed by two tasks.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

from fusewright.backends.cpu.calling import THREADS
from fusewright.backends.cpu.codegen.vector import U8
from fusewright.backends.cpu.kernels.kernel import Kernel
from fusewright.backends.cpu.kernels.record import kernel
from fusewright.backends.cpu.ops.chains import IN_CACHE, Link, line_bytes
from fusewright.ir import dims
from fusewright.ir.dims import Size


def generate(k: Kernel, generate_link: Callable[[Kernel], None]) -> None:
    marks = [node for node in k.nodes if node.op is IN_CACHE]
    runs = itertools.groupby(k.nodes, lambda node: node.op is IN_CACHE)
    parts = (list(nodes) for is_mark, nodes in runs if not is_mark)
    results = [*(mark.inputs[0] for mark in marks), *k.results]
    links = list(map(Link, parts, results))
    images, height = links[-1].result.shape[:2]

    # A wider image than the typical one gets thinner bands.
    typical = marks[0].attrs["lines"] * k.estimate(line_bytes(results[0]))
    most = dims.maximum(typical // dims.maximum(line_bytes(results[0]), 1), 1)
    needed = dims.ceildiv(height, most)
    even = dims.ceildiv(dims.round_up(images * needed, THREADS), dims.maximum(images, 1))
    bands = dims.minimum(dims.maximum(needed, even), height)
    image, band = k.task(images, bands)
    ranges: list[tuple[Size, Size]] = [k.share(height, bands, band)]
    for link, mark in zip(links[:0:-1], marks[::-1], strict=True):
        (first, count), source = ranges[0], mark.output
        first, end = map(k.settle, link.needs(source, first, first + count))
        ranges.insert(0, (first, k.settle(end - first)))
        most = link.most_needed(source, most)
        start = k.scratch(U8, most * line_bytes(source))
        whole = start + -(image * source.shape[1] + first) * line_bytes(source)
        for value in (source, *mark.inputs):
            k.keep_at(value, whole.of(value.dtype))
    for link, (first, count) in zip(links, ranges, strict=True):
        with k.when(k.less(0, count)):
            k.begin_link(
                link.nodes, link.result, (k.settle(image * link.result.shape[1] + first), count)
            )
            generate_link(k)


kernel("in_cache", dtypes=("",), finishes=False)(lambda k: None)
