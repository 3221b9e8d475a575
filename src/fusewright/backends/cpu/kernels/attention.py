"""Attention, a block of queries at a time, so that memory grows linearly with the sequence.

A thread packs one head's keys and values, reading through whatever views and scales precede them.
For each block of queries it then computes the scores, their softmax and the weighted values, all
in scratch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from fusewright.backends.cpu.calling import THREADS
from fusewright.backends.cpu.codegen import vector_math
from fusewright.backends.cpu.codegen.memory import Pointer
from fusewright.backends.cpu.codegen.vector import F32, I64, Vec, transposed, where
from fusewright.backends.cpu.kernels.decoding import FEW_QUERIES, FewQueries
from fusewright.backends.cpu.kernels.elements import element, is_contiguous, prefetch, row_index
from fusewright.backends.cpu.kernels.heads import Heads
from fusewright.backends.cpu.kernels.kernel import Kernel, Span
from fusewright.backends.cpu.kernels.record import kernel
from fusewright.backends.cpu.kernels.rows import larger, masked, row_sum
from fusewright.backends.cpu.kernels.tile import Tile
from fusewright.ir import dims
from fusewright.ir.dims import Size
from fusewright.ir.expr import Index
from fusewright.ir.graph import Node, Value

BLOCK_ROWS = 30
TASK_ROWS = 32 * BLOCK_ROWS
"""Ctrl-C takes effect between tasks, so a long head must be several."""
SHORT_HEAD = 256


def _pack_keys(k: Kernel, keys: Value, head: Index, panels: Pointer, tile: Tile) -> None:
    """Copy a head's keys into panels of [depth, width]. The last is no wider than it must be."""
    (depth, length), lanes = keys.shape[-2:], tile.lanes
    deep = dims.round_up(depth, lanes)
    in_columns = is_contiguous(k, keys, keys.shape[:-1], keys.shape[-1:])
    staged = k.scratch(F32, lanes * deep)
    with k.loop(dims.ceildiv(length, lanes), step=lanes) as first:
        panel = first // tile.width * tile.width
        width = k.settle(dims.minimum(tile.width, dims.round_up(length, lanes) - panel))
        corner = panels + (panel * deep + first - panel)
        count = dims.minimum(lanes, length - first)
        if in_columns:
            span = k.span(first, lanes, count)
            with k.loop(depth) as d:
                (corner + d * width).store(element(k, keys, (*head, d, span.position), span))
            return
        with k.loop(count) as key:
            for span in k.spans(depth, lanes=lanes):
                row = element(k, keys, (*head, span.position, first + key), span)
                (staged + (key * deep + span.start)).store(row)
        with k.loop(deep // lanes, step=lanes) as d:
            rows = [(staged + (key * deep + d)).load(lanes) for key in range(lanes)]
            cursor = k.cursor(corner + d * width)
            for column in transposed(rows):
                cursor.advance(width).store(column)


def _pack_values(k: Kernel, values: Value, head: Index, panels: Pointer, tile: Tile) -> None:
    length, columns = values.shape[-2:]
    with k.loop(length) as key:
        for span in k.spans(columns, lanes=tile.lanes):
            panel = span.start // tile.width * tile.width
            row = element(k, values, (*head, key, span.position), span)
            (panels + (panel * length + key * tile.width + span.start - panel)).store(row)


class Attention:
    block_rows, skips = BLOCK_ROWS, True

    def __init__(self, h: Heads) -> None:
        self.h, self.k, self.attrs = h, (k := h.k), h.attrs
        self.q, self.keys, self.values, self.product, self.logits = (
            h.q,
            h.keys,
            h.values,
            h.product,
            h.logits,
        )
        self.queries, self.length, self.depth, self.columns = (
            h.queries,
            h.length,
            h.depth,
            h.columns,
        )
        self.seen = h.length
        """The keys that a block of queries must look at."""
        self.score_tiles = Tile.choices(k.target, F32)
        self.mix_tile = Tile.best(k.target, F32, k.estimate(self.columns))
        self.lanes, batches = h.lanes, h.batches

        # Each thread packs a head's keys anew, so split a head only as far as the threads need.
        wanted = dims.ceildiv(4 * THREADS - 3, dims.maximum(batches, 1))
        wanted = dims.maximum(wanted, dims.ceildiv(self.queries, TASK_ROWS))
        self.parts = dims.minimum(wanted, dims.ceildiv(self.queries, self.block_rows))
        self.batch, self.part = k.task(batches, self.parts)

        self.deep = dims.round_up(self.depth, self.lanes)
        self.value_width = dims.round_up(self.columns, self.mix_tile.width)
        # Rows an odd number of vectors apart spread over all sets of the cache.
        self.pitch = dims.round_up(self.length, 2 * self.lanes) + self.lanes
        self.key_panels = k.scratch(F32, self.deep * self.pitch)
        self.value_panels = k.scratch(F32, self.length * self.value_width)
        self.staged = k.scratch(F32, self.block_rows * self.deep)
        self.scores = k.scratch(F32, self.block_rows * self.pitch)
        self.sums = k.scratch(F32, self.mix_tile.rows * self.mix_tile.width)
        self.totals = k.scratch(F32, self.block_rows)
        self.query_rows, self.score_rows = (k.scratch(I64, self.block_rows) for _ in "qs")

    def head(self, operand: Value, of: Value) -> Index:
        return self.h.head(operand, of, self.batch)

    def runs(self, rows: Size, most: int) -> Iterator[tuple[Size, Size]]:
        for _, start, count in self.k.shares(rows, self.k.settle(dims.ceildiv(rows, most))):
            yield start, count

    def run(self) -> None:
        k, keys, values, tile = self.k, self.keys, self.values, self.mix_tile
        with k.when(k.begins_run(self.parts)):
            wide = self.score_tiles[-1]
            _pack_keys(k, keys, self.head(keys, self.product), self.key_panels, wide)
            _pack_values(k, values, self.head(values, self.logits), self.value_panels, tile)
            with k.loop(self.block_rows) as r:
                (self.query_rows + r).store_pointer(self.staged + r * self.deep)
                (self.score_rows + r).store_pointer(self.scores + r * self.pitch)
            self.prepare()
        finite = self.all_finite() if self.skips and self.h.hides_keys() else None
        start, count = k.share(self.queries, self.parts, self.part)
        for offset, rows in self.runs(count, self.block_rows):
            first_row = self.batch * self.queries + start + offset
            self.stage_queries(start + offset, rows)
            self.seen = self.length if finite is None else self.visible(first_row, rows, finite)
            self.score(rows)
            self.weigh(first_row, rows)
            self.mix_all(first_row, rows)

    def prepare(self) -> None:
        """Any further work on a head's keys and values, once they are packed."""

    def all_finite(self) -> Vec:
        """Whether the head's keys and values are. A NaN among them shows even if hidden."""
        k, probe = self.k, self.k.variable(self.k.constant(0, F32, self.lanes))
        sides = (
            (self.keys, self.product, self.depth, -1),
            (self.values, self.logits, self.columns, 1),
        )
        for operand, of, width, order in sides:
            with k.loop(self.length) as key:
                for span in k.spans(width, lanes=self.lanes):
                    at = (key, span.position)[::order]
                    value = element(k, operand, (*self.head(operand, of), *at), span)
                    probe.set(probe.get() + masked(span, value, 0) * 0)
        return ~(probe.get() != 0).any()

    def visible(self, first_row: Size, rows: Size, finite: Vec) -> Size:
        """The keys up to the last vector of them that is not hidden from all these rows."""
        k, lanes = self.k, self.lanes
        end, zero = k.variable(k.index(self.length)), k.constant(0, F32, lanes)
        with k.when(finite), k.forever() as leave_if:
            leave_if(end.get() <= lanes)
            start = k.name((end.get() - 1) & -lanes, 0, dims.MAX_SIZE)
            span, shown = k.span(start, lanes, self.length - start), k.variable(zero != 0)
            with k.loop(rows) as r:
                at = row_index(self.logits, first_row + r, span.position)
                logits = element(k, self.logits, at, span, {self.product: zero})
                shown.set(shown.get() | (masked(span, logits, -math.inf) != -math.inf))
            leave_if(shown.get().any())
            end.set(k.index(start))
        return k.name(end.get(), 0, dims.MAX_SIZE)

    def stage_queries(self, first_query: Size, rows: Size) -> None:
        k = self.k
        with k.loop(rows) as r:
            for span in k.spans(self.depth, lanes=self.lanes):
                at = (*self.head(self.q, self.product), first_query + r, span.position)
                (self.staged + (r * self.deep + span.start)).store(element(k, self.q, at, span))

    def score(self, rows: Size) -> None:
        k, wide = self.k, self.score_tiles[-1]
        whole = self.length // wide.width
        with k.loop(
            dims.minimum(whole, dims.ceildiv(self.seen, wide.width))
            if self.seen != self.length
            else whole,
            step=wide.width,
        ) as first_key:
            self.score_panel(wide, first_key, rows)
        left_over = dims.ceildiv(self.length % wide.width, self.lanes)
        low, high = dims.bounds(left_over)
        with k.when(k.less(whole * wide.width, self.seen)):
            for vectors in k.cases(left_over, range(max(low, 1), min(high, wide.vectors) + 1)):
                self.score_panel(self.score_tiles[vectors - 1], whole * wide.width, rows)

    def score_panel(self, tile: Tile, first_key: Size, rows: Size) -> None:
        panel = self.key_panels + first_key * self.deep
        for top, height in self.runs(rows, tile.rows):
            out, table = self.scores + (top * self.pitch + first_key), self.query_rows + top
            tile.multiply(
                self.k, out, table, panel, rows=height, depth=self.depth, out_pitch=self.pitch
            )

    def weigh(self, first_row: Size, rows: Size) -> None:
        """Turn scores into softmax weights, and keep each row's sum for `finish` to divide by.

        Maxima and exponentials have a loop each, so that the processor can overlap successive rows.
        """
        k, lanes = self.k, self.lanes
        # Each maximum waits for the one before, so a long row has two vectors side by side.
        wide = lanes * (2 if k.estimate(self.length) > SHORT_HEAD else 1)
        with k.loop(rows) as r:
            row, best = self.scores + r * self.pitch, k.variable(k.constant(-math.inf, F32, wide))
            for span in k.spans(self.seen, lanes=wide):
                at, raw = row_index(self.logits, first_row + r, span.position), row + span.start
                value = element(k, self.logits, at, span, {self.product: raw.load(wide)})
                raw.store(value)
                best.set(larger(best.get(), masked(span, value, -math.inf)))
            (self.totals + r).store(vector_math.across_lanes(best.get(), larger))
        with k.loop(rows) as r:
            row, peak = self.scores + r * self.pitch, (self.totals + r).load()

            def weight(span: Span) -> Vec:
                result = vector_math.decay((row + span.start).load(span.lanes) - peak)
                (row + span.start).store(result)
                return result

            self.prefetch_next_head(first_row + r)
            total = row_sum(k, self.seen, weight)
            (self.totals + r).store(total)
            if self.attrs["zero_nan"]:
                # Zero the weights and not the result, so that a NaN among the values gets through.
                with k.when(total != total):
                    (self.totals + r).store(k.constant(1, F32))
                    for span in k.spans(self.seen, lanes=lanes):
                        (row + span.start).store(k.constant(0, F32, lanes))

    def prefetch_next_head(self, row: Size) -> None:
        """Ask for one row of each operand. Short heads would otherwise wait for their packing."""
        k, widths = self.k, (self.depth, self.columns)
        if not dims.is_static(widths) or 0 in widths or k.estimate(self.length) > SHORT_HEAD:
            return
        (depth, columns), i = dims.static(widths), k.settle(row - self.batch * self.queries)
        following = k.settle(dims.minimum(self.batch + 1, self.h.batches - 1))
        q, keys = (self.h.head(x, self.product, following) for x in (self.q, self.keys))
        values = self.h.head(self.values, self.logits, following)
        prefetch(k, self.q, lambda d: (*q, i, d), depth)
        prefetch(k, self.keys, lambda d: (*keys, d, i), depth)
        prefetch(k, self.values, lambda d: (*values, i, d), columns)

    def mix_all(self, first_row: Size, rows: Size) -> None:
        k, tile = self.k, self.mix_tile
        with k.loop(self.value_width // tile.width, step=tile.width) as panel:
            values = self.value_panels + panel * self.length
            for top, height in self.runs(rows, tile.rows):
                table = self.score_rows + top
                tile.multiply(k, self.sums, table, values, rows=height, depth=self.seen)
                self.finish(first_row, top, height, panel, tile.width)

    def finish(self, first_row: Size, top: Size, height: Size, panel: Size, width: int) -> None:
        """Divide and store some rows of `sums`, which are `width` wide."""
        k, count = self.k, self.columns
        if not dims.proves_at_most(count, width):
            count = dims.minimum(width, count - panel)
        with k.loop(height) as r:
            total = (self.totals + (top + r)).load()
            factor = where(k.less(0, self.length), 1 / total, 0)
            for span in k.spans(count, panel, self.lanes):
                mixed = self.sums + (r * width + span.start - panel)
                self.h.finish(first_row + top + r, span, mixed.load(self.lanes) * factor)


def flops(node: Node) -> Size:
    q, _, values = node.inputs[:3]
    product: Value = node.attrs["scores"].inputs[0]
    return 2 * product.size * (q.shape[-1] + values.shape[-1])


def attend(k: Kernel, many: Callable[[Heads], None]) -> None:
    """Where there may be far fewer queries than keys, the kernel chooses its way at run time."""
    h, tasks = Heads(k), list[Size]()
    decodes = h.queries != h.length and not is_contiguous(
        k, h.keys, h.keys.shape[:-1], h.keys.shape[-1:]
    )
    few = dims.clamp(FEW_QUERIES + 1 - h.queries, 0, 1) if decodes else 0
    for is_few in k.branches(bool(few) if isinstance(few, int) else k.less(0, few)):
        if is_few:
            FewQueries(h).run()
        else:
            many(h)
        tasks.append(k.tasks * (few if is_few else 1 - few))
    k.tasks = sum(tasks)


@kernel("attention", dtypes=("float32",), flops=flops, half_operands="as_made")
def attention(k: Kernel) -> None:
    attend(k, lambda h: Attention(h).run())
