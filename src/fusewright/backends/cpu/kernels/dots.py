"""Products with very few columns. A tile would leave most lanes empty, so these run along the sum.

A panel is one column wide. Several rows are summed together, and share the adding up of lanes.
"""

from __future__ import annotations

from fusewright.backends.cpu.codegen.vector import F32, I64, fma, summed_apart
from fusewright.backends.cpu.kernels.elements import finish
from fusewright.backends.cpu.kernels.kernel import Kernel, per_task
from fusewright.backends.cpu.kernels.product import TASK_FLOPS, Product
from fusewright.ir import dims


def multiply(k: Kernel, p: Product) -> None:
    (columns,), lanes, weights = dims.static([p.columns]), k.target.lanes, k.anchor.inputs[1]
    width = 1 << (columns - 1).bit_length()
    together, terms = min(lanes // width, 8), p.taps * p.depth
    most = dims.round_up(per_task(TASK_FLOPS, terms * lanes), together)
    blocks = [(0, p.batches), k.rows()] if k.lines else k.blocks([p.batches, p.rows], [1, most])
    batches, (first, count) = blocks
    table, sums = k.scratch(I64, p.taps * together), k.scratch(F32, 2 * lanes)
    with (
        k.loop(batches[1], start=batches[0]) as batch,
        k.loop(dims.ceildiv(count, together), step=together) as offset,
    ):
        rows = k.settle(dims.minimum(together, count - offset))
        with k.loop(together) as r:
            for tap, pointer in p.left(batch, first + offset + dims.minimum(r, rows - 1), r):
                (table + (tap * together + r)).store_pointer(pointer)
        zero = k.constant(0, F32, lanes)
        totals = [[k.variable(zero) for _ in range(columns)] for _ in range(together)]
        with k.loop(p.taps) as tap:
            left = [
                (table + (tap * together + r)).load_pointer(pointer.dtype) for r in range(together)
            ]
            right = k.buffer(weights) + (p.panels(batch) * columns * terms + tap * p.depth)
            for span in k.spans(p.depth, lanes=lanes):
                loaded = [span.load(right + (c * terms + span.start)) for c in range(columns)]
                for row, own in zip(left, totals, strict=True):
                    a = span.load(row + span.start)
                    for b, total in zip(loaded, own, strict=True):
                        total.set(fma(a, b, total.get()))
        vectors = [v for own in totals for v in [t.get() for t in own] + [zero] * (width - columns)]
        sums.store(summed_apart(vectors + [zero] * (lanes - len(vectors))))
        top, start = p.corner(batch)
        with k.loop(rows) as r:
            computed = (sums + r * width).load(width)
            finish(k, top + first + offset + r, k.span(start, width, columns), computed)
