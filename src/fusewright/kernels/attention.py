"""Attention, a block of queries at a time, so that memory grows linearly with the sequence.

A task packs one head's keys and values, reading through whatever views and scales precede them.
For each block of queries it then computes the scores, their softmax and the weighted values, all
in scratch.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from fusewright.codegen import vector_math
from fusewright.codegen.memory import Pointer
from fusewright.codegen.vector import F32, I64, Vec, transposed, where
from fusewright.ir import dims
from fusewright.ir.dims import Size
from fusewright.ir.expr import Index, broadcast_index, flatten, unflatten
from fusewright.ir.graph import Graph, Value
from fusewright.kernels.elements import element, finish, is_contiguous, row_index
from fusewright.kernels.kernel import THREADS, Kernel, Span, share
from fusewright.kernels.rows import larger, masked, row_sum
from fusewright.kernels.tile import Tile

BLOCK_ROWS = 30


def _inline_scores(k: Kernel) -> tuple[Value, Value]:
    """Make the score nodes part of the kernel. Returns the raw product and the softmax's input."""
    scores: Graph = k.anchor.attrs["scores"]
    product, *extras = scores.inputs
    values = dict(zip(extras, k.anchor.inputs[3:], strict=True))
    for node in scores.nodes:
        copy = node.with_inputs(values.get(value, value) for value in node.inputs)
        values[node.output] = copy.output
        k.pointwise.add(copy)
    (logits,) = scores.outputs.values()
    return product, values.get(logits, logits)


def _rounded_up(size: Size, multiple: int) -> Size:
    return dims.ceildiv(size, multiple) * multiple


def _pack_keys(k: Kernel, keys: Value, head: Index, panels: Pointer, tile: Tile) -> None:
    """Panels of [depth, width]. The last is only as many vectors wide as it needs to be."""
    (depth, length), lanes = keys.shape[-2:], tile.lanes
    deep = _rounded_up(depth, lanes)
    in_columns = is_contiguous(k, keys, keys.shape[:-1], keys.shape[-1:])
    staged = k.scratch(F32, lanes * deep)
    with k.loop(dims.ceildiv(length, lanes), step=lanes) as first:
        panel = first // tile.width * tile.width
        width = k.settle(dims.minimum(tile.width, _rounded_up(length, lanes) - panel))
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


def _in_tiles(k: Kernel, rows: Size, most: int, body: Callable[[Size, Size], None]) -> None:
    for _, start, count in k.shares(rows, k.settle(dims.ceildiv(rows, most))):
        body(start, count)


def attention(k: Kernel) -> None:
    q, keys, values = k.anchor.inputs[:3]
    attrs, (product, logits) = k.anchor.attrs, _inline_scores(k)
    *batch_shape, queries, length = product.shape
    depth, columns = q.shape[-1], values.shape[-1]
    choices = Tile.choices(k.target, F32)
    wide, narrow = choices[-1], Tile.best(k.target, F32, k.estimate(columns))
    lanes, batches = wide.lanes, dims.prod(batch_shape)
    deep, value_width = _rounded_up(depth, lanes), _rounded_up(columns, narrow.width)
    pitch = (
        _rounded_up(length, 2 * lanes) + lanes
    )  # An odd number of vectors spreads over the cache.
    k.flops = 2 * batches * queries * length * (depth + columns)

    wanted = dims.ceildiv(4 * THREADS - 3, dims.maximum(batches, 1))
    parts = dims.minimum(wanted, dims.ceildiv(queries, BLOCK_ROWS))
    batch, part = k.task(batches, parts)
    key_panels, value_panels = k.scratch(F32, deep * pitch), k.scratch(F32, length * value_width)
    staged, scores = k.scratch(F32, BLOCK_ROWS * deep), k.scratch(F32, BLOCK_ROWS * pitch)
    sums, totals = k.scratch(F32, narrow.rows * narrow.width), k.scratch(F32, BLOCK_ROWS)
    query_rows, score_rows = k.scratch(I64, BLOCK_ROWS), k.scratch(I64, BLOCK_ROWS)

    def head(operand: Value, shape: Index) -> Index:
        return broadcast_index(unflatten(batch, shape[:-2]), shape[:-2], operand.shape[:-2])

    _pack_keys(k, keys, head(keys, product.shape), key_panels, wide)
    _pack_values(k, values, head(values, logits.shape), value_panels, narrow)
    with k.loop(BLOCK_ROWS) as r:
        (query_rows + r).store_pointer(staged + r * deep)
        (score_rows + r).store_pointer(scores + r * pitch)

    def score(rows: Size) -> None:
        whole, left_over = length // wide.width, dims.ceildiv(length % wide.width, lanes)

        def panel(tile: Tile, first: Size) -> None:
            def multiply(top: Size, height: Size) -> None:
                out, right = scores + (top * pitch + first), key_panels + first * deep
                tile.multiply(
                    k, out, query_rows + top, right, rows=height, depth=depth, out_pitch=pitch
                )

            _in_tiles(k, rows, tile.rows, multiply)

        with k.loop(whole, step=wide.width) as first:
            panel(wide, first)
        possible = [
            n
            for n in range(1, wide.vectors + 1)
            if not isinstance(left_over, int) or n == left_over
        ]
        for vectors in k.cases(left_over, possible):
            panel(choices[vectors - 1], whole * wide.width)

    def weigh(first: Size, rows: Size) -> None:
        """Two loops, so that the long waits of neighbouring rows overlap."""
        with k.loop(rows) as r:
            row, best = scores + r * pitch, k.variable(k.constant(-math.inf, F32, lanes))
            for span in k.spans(length, lanes=lanes):
                at = row_index(logits, batch * queries + first + r, span.position)
                value = element(k, logits, at, span, {product: (row + span.start).load(lanes)})
                (row + span.start).store(value)
                best.set(larger(best.get(), masked(span, value, -math.inf)))
            (totals + r).store(vector_math.across_lanes(best.get(), larger))
        with k.loop(rows) as r:
            row, peak = scores + r * pitch, (totals + r).load()

            def weight(span: Span) -> Vec:
                result = vector_math.exp((row + span.start).load(span.lanes) - peak)
                (row + span.start).store(result)
                return result

            (totals + r).store(row_sum(k, length, weight))

    def mix(first: Size, top: Size, height: Size, panel: Size) -> None:
        narrow.multiply(
            k, sums, score_rows + top, value_panels + panel * length, rows=height, depth=length
        )
        with k.loop(height) as r:
            total = (totals + (top + r)).load()
            factor = where(k.less(0, length), 1 / total, 0)
            at = unflatten(batch * queries + first + top + r, attrs["view"][:-1])
            row = flatten([at[axis] for axis in attrs["perm"][:-1]], k.anchor.output.shape[:-1])
            count = (
                columns
                if value_width == narrow.width
                else dims.minimum(narrow.width, columns - panel)
            )
            for span in k.spans(count, panel, lanes):
                mixed = (sums + (r * narrow.width + span.start - panel)).load(lanes) * factor
                finish(
                    k, row, span, where(total != total, 0, mixed) if attrs["zero_nan"] else mixed
                )

    start, count = map(k.settle, share(queries, parts, part))

    def block(offset: Size, rows: Size) -> None:
        first = start + offset
        with k.loop(rows) as r:
            for span in k.spans(depth, lanes=lanes):
                at = (*head(q, product.shape), first + r, span.position)
                (staged + (r * deep + span.start)).store(element(k, q, at, span))
        score(rows)
        weigh(first, rows)
        with k.loop(value_width // narrow.width, step=narrow.width) as panel:
            _in_tiles(k, rows, narrow.rows, lambda top, height: mix(first, top, height, panel))

    _in_tiles(k, count, BLOCK_ROWS, block)
