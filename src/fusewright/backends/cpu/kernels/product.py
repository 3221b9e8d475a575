"""Products on vectors: rows of the left operand times panels of the right."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from fusewright.backends.cpu.calling import THREADS
from fusewright.backends.cpu.codegen.memory import CACHE_LINE, Pointer
from fusewright.backends.cpu.codegen.vector import BF16, BOOL, F16, F32, I32, I64, U8, Vec
from fusewright.backends.cpu.kernels.elements import finish, prefetch_row
from fusewright.backends.cpu.kernels.kernel import Kernel, Span
from fusewright.backends.cpu.kernels.tile import Tile
from fusewright.backends.cpu.ops.packed import optional_inputs
from fusewright.ir import dims
from fusewright.ir.dims import Size
from fusewright.ir.expr import unflatten

TASK_FLOPS = 1 << 18
"""Below this, a task is not worth handing to another thread."""


@dataclass(frozen=True)
class Product:
    """`batches` independent products, of [rows, taps * depth] by [taps * depth, columns]."""

    batches: Size
    rows: Size
    taps: int
    depth: Size
    columns: Size
    left: Callable[[Size, Size, Size], Iterator[tuple[Size, Pointer]]]
    """From (batch, row, place in its tile) to each tap's number and its data's address."""
    panels: Callable[[Size], Size]
    """Which set of panels a batch uses."""
    corner: Callable[[Size], tuple[Size, Size]]
    """The row and column of the result at which a batch starts."""
    joined: tuple[int, int] = (1, 0)
    """How many of the weights' taps are taken as one here, and the depth of each."""
    compute_row: Callable[[Size, Size, Pointer], None] | None = None
    """Writes the row for (batch, row) at an address. None if the rows lie in memory."""
    zeros: Pointer | None = None
    """A tile may skip a tap for which `left` gives this address in all its rows."""


class Panel(Protocol):
    @property
    def width(self) -> int: ...
    @property
    def lanes(self) -> int: ...


def tile_of(k: Kernel) -> Tile:
    panels = k.anchor.inputs[1]
    (row_length,) = dims.static(panels.shape[-1:])
    return Tile.of_panels(k.target, panels.dtype, row_length, k.buffer(panels).dtype)


def row_blocks(k: Kernel, p: Product, tile: Tile) -> tuple[Size, int]:
    """Into how many blocks to cut the rows, and the most tiles in one.

    A panel is fetched once for each block, so large weights want tall blocks. Small ones stay in
    cache anyway, and short blocks then keep the left operand there too.
    """
    tiles, panels = dims.ceildiv(p.rows, tile.rows), dims.ceildiv(p.columns, tile.width)
    weight_bytes = k.estimate(p.taps * p.depth * panels) * tile.row_bytes
    most = (96 if 2 * weight_bytes <= k.target.cache_bytes else 288) // tile.rows
    cached = k.target.cache_bytes // 2 // max(k.estimate(p.depth) * tile.dtype.itemsize, 1)
    if tile.row_bytes <= CACHE_LINE:  # Narrow panels reread the left rows often: keep them cached.
        most = min(most, max(cached, 48) // tile.rows)
    needed = dims.ceildiv(tiles, most)
    others = p.batches * panels
    # With few tasks, each thread must get the same number of them.
    few = dims.clamp(16 * THREADS - others * needed, 0, 1)
    uneven = dims.minimum(others * needed % THREADS, 1) * few
    rounded = needed + uneven * (dims.round_up(needed, THREADS) - needed)
    worth = 2 * p.rows * p.taps * p.depth * tile.width // TASK_FLOPS
    wanted = dims.minimum(rounded, dims.minimum(worth, tiles))
    return dims.within(dims.maximum(needed, wanted), 0), most


def cached_depth(k: Kernel, tile: Tile) -> int:
    """How many rows of a panel fit in a quarter of the cache."""
    return k.target.cache_bytes // 4 // (tile.width * tile.dtype.itemsize)


def _chunks(k: Kernel, p: Product, tile: Tile) -> tuple[Size, Size]:
    """Into how many runs to cut the taps and the depth, so that a piece of a panel stays cached."""
    cached = cached_depth(k, tile)
    if dims.proves_at_most(p.depth, cached):
        return math.ceil(p.taps / (cached // max(dims.bounds(p.depth)[1], 1))), 1
    return p.taps, dims.maximum(dims.ceildiv(p.depth, cached), 1)


def row_scratch(k: Kernel, rows: Size) -> Pointer:
    """Room for so many computed rows of the left operand."""
    a = k.anchor.inputs[0]
    room = k.scratch(a.dtype, rows * a.shape[-1])
    return room.of(BF16) if a.dtype == BF16 else room


def _with_rows_kept(
    k: Kernel, p: Product, batch: Size, first: Size, rows: Size, most_rows: int, stale: Vec
) -> Product:
    """Compute a block's rows once for all its panels, if they stay in cache meanwhile."""
    a, tallest = k.anchor.inputs[0], dims.minimum(most_rows, p.rows)
    if not p.compute_row or k.estimate(tallest * a.shape[-1]) * 4 > k.target.cache_bytes:
        return p
    kept, depth = row_scratch(k, tallest), a.shape[-1]
    with k.when(stale), k.loop(rows) as r:
        p.compute_row(batch, first + r, kept + r * depth)
    return replace(p, left=lambda batch, row, place: iter([(0, kept + (row - first) * depth)]))


def multiply(k: Kernel, p: Product) -> None:
    tile = tile_of(k)
    p = replace(p, depth=p.depth // tile.micro.cell)
    panels, (blocks, most_tiles) = dims.ceildiv(p.columns, tile.width), row_blocks(k, p, tile)
    most_rows = most_tiles * tile.rows

    def run(batch: Size, panel: Size, first: Size, rows: Size, stale: Vec) -> None:
        shared = k.estimate(panels) > 2  # Else each thread may have only one.
        kept = _with_rows_kept(k, p, batch, first, rows, most_rows, stale) if shared else p
        multiply_block(k, kept, tile, batch, panel, first, rows, most_tiles)

    if k.lines:
        first, count = k.rows()
        for _, start, rows in k.shares(count, k.settle(dims.ceildiv(count, most_rows))):
            with k.grid([p.batches, panels]) as (batch, panel):
                run(batch, panel, first + start, rows, k.less(panel, 1))
    else:
        batch, block, panel = k.task(p.batches, blocks, panels)
        run(batch, panel, *k.share(p.rows, blocks, block), k.begins_run(panels))


def multiply_block(
    k: Kernel,
    p: Product,
    tile: Tile,
    batch: Size,
    panel: Size,
    block_start: Size,
    block_rows: Size,
    most_tiles: int,
    widened: Callable[[Size, Size, Size], Pointer] | None = None,
) -> None:
    """`widened` gives the rows of a panel from a first one on, if they do not lie in memory so."""
    tap_chunks, depth_chunks = _chunks(k, p, tile)
    chunks, tile_size = tap_chunks * depth_chunks, tile.rows * tile.width
    table = k.scratch(I64, p.taps * tile.rows)
    sums = k.scratch(tile.dtype, tile_size * (1 if chunks == 1 else most_tiles))
    tile_count = k.settle(dims.ceildiv(block_rows, tile.rows))
    top, left = p.corner(batch)
    column = panel * tile.width
    panel_number = p.panels(batch) * dims.ceildiv(p.columns, tile.width) + panel
    cells_before = panel_number * p.taps * p.depth

    with k.loop(chunks) as chunk:
        tap_chunk, depth_chunk = unflatten(chunk, (tap_chunks, depth_chunks))
        first_tap, taps = k.share(p.taps, tap_chunks, tap_chunk)
        first_cell, depth = k.share(p.depth, depth_chunks, depth_chunk)
        if widened:
            right = widened(panel_number, first_cell, depth)
        else:
            skipped = cells_before + first_tap * p.depth + first_cell
            right = k.buffer(k.anchor.inputs[1]) + skipped * tile.row_length
        last = k.less(chunks - 2, chunk)
        for t, offset, height in k.shares(block_rows, tile_count):
            first_row = block_start + offset
            with k.loop(height) as r:
                for tap, pointer in p.left(batch, first_row + r, r):
                    half = pointer.dtype == F16
                    cells = pointer if half else pointer.of(tile.dtype)
                    (table + (tap * tile.rows + r)).store_pointer(cells + first_cell)
                with k.when(last):
                    prefetch_row(k, top + first_row + r, left + column, tile.width)
            out = sums if chunks == 1 else sums + t * tile_size
            ahead = tile.spread(right + taps * depth * tile.row_length, taps * depth, t, tile_count)
            entries = table + first_tap * tile.rows
            multiply_taps = partial(tile.multiply, k, out, rows=height, depth=depth)
            if half:
                _widen_rows(k, tile, entries, height, taps, depth)
            if p.zeros is None or half:
                later = None if widened else ahead
                multiply_taps(entries, right, taps=taps, resume=chunk, ahead=later)
            else:
                with k.loop(taps) as tap:
                    rows, weights = entries + tap * tile.rows, right + tap * depth * tile.row_length
                    needed = _any_other(k, rows, height, p.zeros.of(tile.dtype) + first_cell)
                    later = ahead[0] + tap * depth * ahead[1], ahead[1]
                    multiply_taps(rows, weights, taps=needed, resume=chunk + tap, ahead=later)
            with k.when(last):
                if tile.micro.saturates:
                    _add_excess(k, p, tile, out, table, height, panel_number, first_cell)
                finish_tile(k, tile, out, top + first_row, height, left, column, p.columns)


def _any_other(k: Kernel, entries: Pointer, count: Size, than: Pointer) -> Size:
    """1 if one of `count` pointers is not `than`, and else 0."""
    found = k.variable(k.constant(False, BOOL))
    with k.loop(count) as i:
        found.set(found.get() | ((entries + i).load() != than.address()))
    return k.name(found.get().to(I64), 0, 1)


def _add_excess(
    k: Kernel,
    p: Product,
    tile: Tile,
    sums: Pointer,
    table: Pointer,
    rows: Size,
    panel: Size,
    skipped: Size,
) -> None:
    """Add the products of the weights that were taken out of the panel so as not to saturate.

    The table points `skipped` cells into each tap.
    """
    _, excess = optional_inputs(k.anchor.inputs[2:])
    if not excess:
        return
    starts, entries = excess
    first, end = (k.name(k.at(starts, panel + i).load(), 0) for i in (0, 1))
    joined, depth = p.joined
    for height in k.cases(rows, range(1, tile.rows + 1)):
        with k.loop(end - first, start=first) as entry:
            amount, *place = (k.at(entries, entry, field).load() for field in range(1, 5))
            tap, offset, column = (k.name(field, 0) for field in place)
            within = offset + tap % joined * depth - 4 * skipped
            for r in range(height):
                row = (table + (tap // joined * tile.rows + r)).load_pointer(U8)
                total = sums + (r * tile.width + column)
                total.store(total.load() + amount * (row + within).load().to(I32))


def _widen_rows(
    k: Kernel, tile: Tile, entries: Pointer, rows: Size, taps: Size, depth: Size
) -> None:
    """Point the table at float32 copies of its float16 rows."""
    copies = k.scratch(F32, tile.rows * cached_depth(k, tile))
    with k.grid([taps, rows]) as (tap, r):
        entry, copy = entries + (tap * tile.rows + r), copies + (r * taps + tap) * depth
        source = entry.load_pointer(F16)
        for span in k.spans(depth, lanes=tile.lanes):
            (copy + span.start).store(span.load(source + span.start), span.mask)
        entry.store_pointer(copy)


def panel_spans(
    k: Kernel, tile: Panel, start: Size, columns: Size, lanes: int | None = None
) -> Iterator[Span]:
    """The columns of the panel at `start`. Only the last panel can be narrow."""
    full, narrow = columns % tile.width == 0, dims.proves_at_most(columns, tile.width - 1)
    for whole in k.branches(full if full or narrow else k.less(start + tile.width - 1, columns)):
        yield from k.spans(
            tile.width if whole else columns % tile.width, start, lanes or tile.lanes
        )


def finish_tile(
    k: Kernel,
    tile: Panel,
    sums: Pointer,
    top: Size,
    rows: Size,
    left: Size,
    start: Size,
    columns: Size,
    apart: int = 1,
) -> None:
    """Finish `rows` of the panel at `start`, of `columns` that begin at `left` in the result."""
    # Requantizing is a long chain of dependent steps, so two vectors take it side by side.
    twos = sums.dtype == I32 and tile.width % (2 * tile.lanes) == 0 and columns % tile.width == 0
    lanes = tile.lanes * (2 if twos else 1)
    with k.loop(rows) as r:
        for span in panel_spans(k, tile, start, columns, lanes):
            computed = (sums + (r * tile.width + span.start - start)).load(span.lanes)
            shifted = replace(span, start=span.start + left, position=span.position + left)
            finish(k, top + r * apart, shifted, computed)
