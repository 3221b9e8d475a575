"""Attention whose two products are split ones, on a matrix unit.

An infinity's low part is NaN. So a row of scores or of results that is not finite is computed
again on vectors, from the float32 panels that the parts were cut from.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fusewright.backends.cpu.codegen import tiles
from fusewright.backends.cpu.codegen.memory import Pointer
from fusewright.backends.cpu.codegen.tiles import LANES, ROW_BYTES
from fusewright.backends.cpu.codegen.vector import BF16, F32, U8, U32, Vec, fma
from fusewright.backends.cpu.kernels.attention import Attention, attend, flops
from fusewright.backends.cpu.kernels.heads import Heads
from fusewright.backends.cpu.kernels.kernel import Kernel
from fusewright.backends.cpu.kernels.matrix_unit import SPLIT
from fusewright.backends.cpu.kernels.record import kernel
from fusewright.backends.cpu.ops.packed import SQUARE
from fusewright.ir import dims
from fusewright.ir.dims import Size

STEP = ROW_BYTES // 2


class _SplitProduct:
    """A square's worth of rows times [depth, columns]. `source` finds a vector of the latter."""

    def __init__(
        self, k: Kernel, depth: Size, columns: Size, source: Callable[[Size, Size], Pointer]
    ) -> None:
        self.k, self.depth, self.columns, self.source = k, depth, columns, source
        self.steps = dims.ceildiv(depth, STEP)
        self.deep, self.panels = self.steps * STEP, dims.ceildiv(columns, SQUARE)
        self.pitch = (2 * self.steps + 1) * ROW_BYTES
        self.left = k.scratch(U8, SQUARE * self.pitch)
        self.right = k.scratch(U32, self.panels * self.deep * SQUARE)

    def _vector(self, row: Size, column: Size) -> Vec:
        """Zeros beyond the matrix."""
        k = self.k
        value = k.variable(k.constant(0, F32, LANES))
        with k.when(k.less(row, self.depth) & k.less(column, self.columns)):
            value.set(k.span(column, LANES, self.columns - column).load(self.source(row, column)))
        return value.get()

    def cut_right(self) -> None:
        k = self.k
        with k.grid([self.panels, self.deep // 2, SQUARE // LANES]) as (panel, pair, half):
            column = k.settle(panel * SQUARE + half * LANES)
            rows = (SPLIT.cut(self._vector(2 * pair + i, column)) for i in (0, 1))
            for part, (first, second) in enumerate(zip(*rows, strict=True)):
                row = panel * self.deep + part * (self.deep // 2) + pair
                cells = first.bits_as(U32) >> 16 | second.bits_as(U32)
                (self.right + (row * SQUARE + half * LANES)).store(cells)

    def cut_left(self, first: Pointer, pitch: Size, rows: Size) -> None:
        k = self.k
        with k.loop(rows) as r:
            parts = [self.left + (r * self.pitch + i * self.steps * ROW_BYTES) for i in (0, 1)]
            with k.when(k.less(0, self.steps)):
                for part in parts:
                    (part + (self.steps - 1) * ROW_BYTES).store(k.constant(0, U8, ROW_BYTES))
            for span in k.spans(self.depth, lanes=LANES):
                pieces = SPLIT.cut(span.load(first + (r * pitch + span.start)))
                for part, piece in zip(parts, pieces, strict=True):
                    (part.of(BF16) + span.start).store(piece)

    @contextmanager
    def each_square(
        self, first: Pointer, pitch: Size, rows: Size, out: Callable[[Size], Pointer], width: Size
    ) -> Iterator[Size]:
        """A loop over columns, with their square of the product at `out`, in rows of `width`."""
        k = self.k
        self.cut_left(first, pitch, rows)
        with k.loop(self.panels, step=SQUARE) as column:
            left = self.left, self.pitch, self.steps * ROW_BYTES
            right = self.right + column * self.deep, 2 * self.deep * SQUARE
            SPLIT.multiply(k, (out(column), 4 * width), left, right, self.steps)
            with k.loop(rows) as r, k.loop(SQUARE // LANES, step=LANES) as half:
                place = out(column) + (r * width + half)
                probe = place.load(LANES) * 0
                with k.when((probe != probe).any()):
                    total = k.variable(k.constant(0, F32, LANES))
                    with k.loop(self.depth) as d:
                        term = (first + (r * pitch + d)).load()
                        total.set(fma(term, self._vector(d, column + half), total.get()))
                    place.store(total.get())
            yield column


class _SplitAttention(Attention):
    block_rows, skips = SQUARE, False

    def __init__(self, h: Heads) -> None:
        super().__init__(h)
        k = h.k
        self.sums = k.scratch(F32, SQUARE * SQUARE)
        self.scoring = _SplitProduct(k, self.depth, self.length, self._keys)
        self.mixing = _SplitProduct(k, self.length, self.columns, self._values)

    def _keys(self, d: Size, key: Size) -> Pointer:
        widest = self.score_tiles[-1].width
        panel = key // widest * widest
        width = dims.minimum(widest, dims.round_up(self.length, LANES) - panel)
        return self.key_panels + (panel * self.deep + d * width + key - panel)

    def _values(self, key: Size, column: Size) -> Pointer:
        width = self.mix_tile.width
        panel = column // width * width
        return self.value_panels + (panel * self.length + key * width + column - panel)

    def prepare(self) -> None:
        self.scoring.cut_right()
        self.mixing.cut_right()

    def score(self, rows: Size) -> None:
        with self.scoring.each_square(
            self.staged, self.deep, rows, self.scores.__add__, self.pitch
        ):
            pass

    def mix_all(self, first_row: Size, rows: Size) -> None:
        squares = self.mixing.each_square(
            self.scores, self.pitch, rows, lambda _: self.sums, SQUARE
        )
        with squares as column:
            self.finish(first_row, 0, rows, column, SQUARE)


@kernel("split_attention", dtypes=("float32",), flops=flops, half_operands="as_made")
def split_attention(k: Kernel) -> None:
    def on_tiles(h: Heads) -> None:
        with tiles.configured(k):
            _SplitAttention(h).run()

    attend(k, on_tiles)
