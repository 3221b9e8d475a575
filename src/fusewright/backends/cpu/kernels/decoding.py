"""Attention for a few queries, which reads the keys and the values where they lie.

A task takes a run of keys for all the heads that share them. The last task to end joins the runs,
whose length is fixed, so that the result does not depend on the threads.
"""

from __future__ import annotations

import math

import numpy as np

from fusewright.backends.cpu.codegen import vector_math
from fusewright.backends.cpu.codegen.memory import Pointer
from fusewright.backends.cpu.codegen.vector import F32, Vec, fma, summed_apart, where
from fusewright.backends.cpu.kernels.elements import element, row_index, trace
from fusewright.backends.cpu.kernels.heads import Heads
from fusewright.backends.cpu.kernels.kernel import Span
from fusewright.backends.cpu.kernels.rows import larger, masked, row_sum
from fusewright.ir import dims
from fusewright.ir.dims import Size
from fusewright.ir.expr import Choose, Index, Read, walk
from fusewright.ir.graph import Value

FEW_QUERIES = 4
RUN = 128
LARGEST_GROUP = 8
AHEAD = 16
"""Keys or values."""


def _group_size(h: Heads) -> int:
    """How many neighbouring heads read the very same keys and values."""
    heads = h.product.shape[-3] if h.product.rank > 2 else 1
    if not isinstance(heads, int) or h.product.shape != h.logits.shape:
        return 1

    def shares(operand: Value, size: int) -> bool:
        member, image = dims.fresh(0, size - 1), dims.fresh()
        group = dims.fresh(0, heads // size - 1) if heads > size else 0
        head = h.head(operand, h.product, image * heads + group * size + member)
        parts = list(walk(trace(h.k, operand, (*head, dims.fresh(), dims.fresh()))))
        places = [n for part in parts if isinstance(part, Read) for n in part.at]
        places += [getattr(part, "position", getattr(part, "number", 0)) for part in parts]
        return member.symbols.isdisjoint(dims.symbols_of(places))

    sizes = (n for n in range(LARGEST_GROUP, 1, -1) if heads % n == 0 < heads)
    return next((n for n in sizes if shares(h.keys, n) and shares(h.values, n)), 1)


class FewQueries:
    def __init__(self, h: Heads) -> None:
        self.h, self.k, self.lanes, self.group = h, h.k, h.lanes, _group_size(h)
        k, self.queries = h.k, dims.minimum(h.queries, FEW_QUERIES)
        self.runs, self.deep = dims.ceildiv(h.length, RUN), dims.round_up(h.depth, h.lanes)
        self.staged = k.scratch(F32, self.group * self.deep)
        self.partial = k.scratch(F32, self.group * h.lanes * h.lanes)
        self.scores = k.scratch(F32, self.group * RUN)
        self.pitch = dims.round_up(h.columns, 4 * h.lanes) + h.lanes
        self.shared = k.shared(F32, h.batches * self.queries * self.runs * self.pitch)

    def _result(self, batch: Size, query: Size, run: Size) -> Pointer:
        """A run's largest score and the sum of its weights. Its values follow a vector later."""
        return self.shared + ((batch * self.queries + query) * self.runs + run) * self.pitch

    def run(self) -> None:
        h, k = self.h, self.k
        group, run = k.task(h.batches // self.group, dims.maximum(self.runs, 1))
        batch, first = group * self.group, run * RUN
        count = k.settle(dims.minimum(RUN, h.length - first), 0, RUN)
        with k.when(k.less(0, count)), k.loop(self.queries) as query:
            self.score(batch, query, first, count)
            with k.loop(self.group) as member:
                self.weigh(batch + member, query, run, count, self.scores + member * RUN)
            self.mix(batch, query, run, count)
        with k.last_to_arrive(k.tasks), k.grid([h.batches, self.queries]) as (batch, query):
            self.join(batch, query)

    def _prefetch(self, operand: Value, at: Index) -> None:
        parts = list(walk(trace(self.k, operand, at)))
        if all(not isinstance(part, Choose) and not hasattr(part, "found") for part in parts):
            for read in (part for part in parts if isinstance(part, Read)):
                self.k.at(read.value, *read.at).prefetch()

    def score(self, batch: Size, query: Size, first: Size, count: Size) -> None:
        h, k, lanes = self.h, self.k, self.lanes
        with k.loop(self.group) as member:
            for span in k.spans(h.depth, lanes=lanes):
                at = (*h.head(h.q, h.product, batch + member), query, span.position)
                value = masked(span, element(k, h.q, at, span), 0)
                (self.staged + (member * self.deep + span.start)).store(value)
        keys, values = h.head(h.keys, h.product, batch), h.head(h.values, h.logits, batch)
        with k.loop(dims.ceildiv(count, lanes), step=lanes) as start:
            with k.loop(k.settle(dims.minimum(lanes, count - start))) as i:
                key = k.settle(first + start + i)
                sums = [k.variable(k.constant(0, F32, lanes)) for _ in range(self.group)]
                for span in k.spans(h.depth, lanes=lanes):
                    self._prefetch(h.keys, (*keys, span.start, key + AHEAD))
                    self._prefetch(h.values, (*values, key, span.start))
                    loaded = masked(span, element(k, h.keys, (*keys, span.position, key), span), 0)
                    for m, total in enumerate(sums):
                        asked = (self.staged + (m * self.deep + span.start)).load(lanes)
                        total.set(fma(asked, loaded, total.get()))
                for m, total in enumerate(sums):
                    (self.partial + (m * lanes + i) * lanes).store(total.get())
            with k.loop(self.group) as member:
                rows = self.partial + member * lanes * lanes
                scores = summed_apart([(rows + i * lanes).load(lanes) for i in range(lanes)])
                (self.scores + (member * RUN + start)).store(scores)

    def weigh(self, batch: Size, query: Size, run: Size, count: Size, row: Pointer) -> None:
        h, k, lanes = self.h, self.k, self.lanes
        best = k.variable(k.constant(np.finfo(np.float32).min, F32, lanes))
        for span in k.spans(count, lanes=lanes):
            at = row_index(h.logits, batch * h.queries + query, run * RUN + span.position)
            value = element(k, h.logits, at, span, {h.product: (row + span.start).load(lanes)})
            (row + span.start).store(value)
            best.set(larger(best.get(), masked(span, value, -math.inf)))
        peak = vector_math.across_lanes(best.get(), larger)

        def weight(span: Span) -> Vec:
            result = vector_math.exp((row + span.start).load(span.lanes) - peak)
            (row + span.start).store(where(result != result, 0, result))
            return result

        result = self._result(batch, query, run)
        result.store(peak)
        (result + 1).store(row_sum(k, count, weight))

    def mix(self, batch: Size, query: Size, run: Size, count: Size) -> None:
        h, k = self.h, self.k
        vectors = max(n for n in (1, 2, 4) if n == 1 or n * (self.group + 1) < k.target.registers)
        head = h.head(h.values, h.logits, batch)
        for span in k.spans(h.columns, lanes=k.lanes_for(h.columns, vectors)):
            sums = [k.variable(k.constant(0, F32, span.lanes)) for _ in range(self.group)]
            with k.loop(count) as i:
                loaded = element(k, h.values, (*head, run * RUN + i, span.position), span)
                for m, total in enumerate(sums):
                    total.set(fma((self.scores + (m * RUN + i)).load(), loaded, total.get()))
            for m, total in enumerate(sums):
                (self._result(batch + m, query, run) + (self.lanes + span.start)).store(total.get())

    def join(self, batch: Size, query: Size) -> None:
        h, k = self.h, self.k
        peak, total = k.variable(k.constant(-math.inf, F32)), k.variable(k.constant(0, F32))
        with k.loop(self.runs) as run:
            peak.set(larger(peak.get(), self._result(batch, query, run).load()))
        with k.loop(self.runs) as run:
            result = self._result(batch, query, run)
            result.store(share := vector_math.exp(result.load() - peak.get()))
            total.set(fma(share, (result + 1).load(), total.get()))
        factor, undefined = 1 / total.get(), 0 if h.attrs["zero_nan"] else math.nan
        for span in k.spans(h.columns, lanes=self.lanes):
            mixed = k.variable(k.constant(0, F32, self.lanes))
            with k.loop(self.runs) as run:
                result = self._result(batch, query, run)
                values = (result + (self.lanes + span.start)).load(self.lanes)
                share = where(total.get() > 0, result.load() * factor, undefined)
                mixed.set(fma(share, values, mixed.get()))
            h.finish(batch * h.queries + query, span, mixed.get())
