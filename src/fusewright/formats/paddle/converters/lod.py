"""LoD: the offsets that cut a tensor's rows into sequences.

A result has the LoD of its first operand that has one. An input's LoD becomes an input of its own
once an op asks for it. Such an op pads the sequences, works on the batch, and packs its result.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fusewright.formats.converters.importer import NoCoreForm
from fusewright.formats.paddle.converters.registry import PaddleImporter
from fusewright.formats.paddle.program import LOD_SUFFIX
from fusewright.ir import dims
from fusewright.ir.dims import Size
from fusewright.ir.graph import Value
from fusewright.ops import compose


def offsets_of(b: PaddleImporter, x: Value) -> Value:
    source = b.lods.get(x)
    if source is None:
        raise NoCoreForm("a tensor whose LoD is missing, or comes from outside its loop or branch")
    if isinstance(source, Value):
        return source
    name = source + LOD_SUFFIX
    known = next((value for value in b.inputs if value.name == name), None)
    return known or b.input(name, np.int64, [dims.symbol(f"{source}_offsets", 2)])


@dataclass(frozen=True)
class Sequences:
    """The first row and the length of each sequence."""

    b: PaddleImporter
    starts: Value
    lengths: Value
    rows: Size
    longest: Size

    @classmethod
    def of(cls, b: PaddleImporter, x: Value) -> Sequences:
        """Those of `x`, with guards that its LoD fits it."""
        key = offsets_of(b, x), x.shape[0]
        if key not in b.sequences:
            b.sequences[key] = cls._checked(b, *key)
        found: Sequences = b.sequences[key]
        return found

    @classmethod
    def _checked(cls, b: PaddleImporter, offsets: Value, rows: Size) -> Sequences:
        starts, ends = (compose.narrow(b, offsets, 0, n, offsets.size - 1) for n in (0, 1))
        lengths = b.Sub(ends, starts)
        limits = [compose.narrow(b, offsets, 0, n, 1) for n in (0, offsets.size - 1)]
        extremes = [compose.reduce(b, op, lengths, [0]) for op in ("ReduceMin", "ReduceMax")]
        facts = b.Bind(b.Concat(*limits, *extremes, axis=0))
        first, last, shortest, longest = b.integers(facts)
        checks = b.check
        checks.equal(first, 0, "the start of its LoD")
        checks.equal(last, rows, "the end of its LoD")
        checks.at_most(-shortest, 0, "the amount by which an offset of its LoD falls")
        b.keep(checks)
        longest = dims.clamp(longest, 1, dims.MAX_SIZE)
        return cls(b, starts, lengths, rows, longest)

    def inside(self, rank: int) -> Value:
        """Whether each place of a padded tensor of that rank belongs to its sequence."""
        b = self.b
        steps = compose.positions(b, self.longest, 0, rank)
        return b.Less(steps, compose.along(b, self.lengths, 1, rank))

    def padded(self, x: Value, *, backward: bool = False) -> Value:
        """`x` as [step, sequence, ...]. What follows a sequence's end is any of the rows."""
        b = self.b
        steps = self._turned(compose.positions(b, self.longest, 0, 2), self.lengths, backward)
        return b.Gather(x, b.Min(b.Max(b.Add(self.starts, steps), 0), self.rows - 1), axis=0)

    def packed(self, y: Value, *, backward: bool = False) -> Value:
        """The inverse of `padded`."""
        b, count = self.b, self.starts.size
        none, ones = (
            compose.full(b, [n], k, np.int64) for n, k in ((self.rows + 1, 0), (count, 1))
        )
        ends = b.Add(self.starts, self.lengths)
        ended = b.CumSum(b.ScatterElements(none, ends, ones, axis=0, reduction="add"), axis=0)
        owners = compose.narrow(b, ended, 0, 0, self.rows)
        starts, lengths = (b.Gather(each, owners, axis=0) for each in (self.starts, self.lengths))
        steps = self._turned(b.Sub(b.Iota(count=self.rows), starts), lengths, backward)
        flat = compose.reshape(b, y, (self.longest * count, *y.shape[2:]))
        return b.Gather(flat, b.Add(b.Mul(steps, count), owners), axis=0)

    def _turned(self, steps: Value, lengths: Value, backward: bool) -> Value:
        return self.b.Sub(self.b.Sub(lengths, 1), steps) if backward else steps
