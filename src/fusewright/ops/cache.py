"""Adding to a cache, whose positions lie along the last axis but one."""

from __future__ import annotations

from fusewright.ir.builder import Builder
from fusewright.ir.dims import Size
from fusewright.ir.graph import Value
from fusewright.ir.guards import Checks
from fusewright.ir.op import Type, define
from fusewright.ops import compose
from fusewright.ops.compose import replaced
from fusewright.ops.elementwise import same_dtype


def _type(c: Checks, past: Value, new: Value, starts: Value, *, length: Size) -> Type:
    """`length` positions: the past up to each batch's start, then the new ones, then zeros."""
    c.require(past.rank == new.rank > 2, "its cache and its new positions must have one rank")
    c.require(starts.rank == 1 and starts.dtype == "int64", "it needs a vector of starts")
    rows = past.rank - 2
    pairs = enumerate(zip(new.shape, past.shape, strict=True))
    shape = [length if i == rows else c.equal(*pair, f"axis {i} of an input") for i, pair in pairs]
    if starts.size != 1:
        c.equal(starts.size, shape[0], "the number of starts")
    c.at_most(past.shape[rows], length, "the length of the cache")
    return Type(same_dtype(c, past, new), tuple(shape))


def _expand(b: Builder, past: Value, new: Value, starts: Value, *, length: Size) -> Value:
    rank, rows, count = past.rank, past.rank - 2, new.shape[-2]
    at_end = starts.known is not None and starts.known.tolist() == [past.shape[rows]]
    if at_end and length == past.shape[rows] + count:
        return b.Concat(past, new, axis=rows)
    none = [0] * rank
    offset = b.Sub(compose.positions(b, length, rows, rank), compose.along(b, starts, 0, rank))
    source = compose.broadcast_to(
        b, b.Min(b.Max(offset, 0), count), replaced(new.shape, rows, length)
    )
    fresh = b.GatherElements(compose.pad(b, new, none, replaced(none, rows, 1)), source, axis=rows)
    old = compose.pad(b, past, none, replaced(none, rows, length - past.shape[rows]))
    return b.Where(b.Less(offset, 0), old, fresh)


WRITE_CACHE = define("write_cache", infer=_type, expand=_expand, family="elementwise")
