"""The best sequence of tags under a conditional random field."""

from __future__ import annotations

import numpy as np

from fusewright.formats.paddle.converters.folding import collect
from fusewright.formats.paddle.converters.lod import Sequences
from fusewright.formats.paddle.converters.registry import PaddleImporter, converts
from fusewright.ir.graph import Value
from fusewright.ops import compose


def _advance(
    b: PaddleImporter, time: Value, totals: Value, emission: Value, moves: Value, lengths: Value
) -> tuple[Value, Value]:
    """The best total that ends in each tag, and the tag before. Past its end, a sequence rests."""
    options = b.Add(compose.unsqueeze(b, totals, 2), moves)
    best = compose.reduce(b, "ReduceMax", options, [1], keep=False)
    going = b.And(b.Greater(time, 0), b.Less(time, lengths))
    before = b.onnx_op("ArgMax", options, axis=1, keepdims=0)
    return (
        b.Where(going, b.Add(best, b.Gather(emission, time, axis=1)), totals),
        b.Where(going, before, b.Iota(count=totals.shape[1])),
    )


def _retrace(b: PaddleImporter, number: Value, tag: Value, links: Value) -> tuple[Value, Value]:
    return b.GatherElements(b.Gather(links, number, axis=0), tag, axis=1), tag


def _viterbi(
    b: PaddleImporter, emission: Value, lengths: Value, start: Value, end: Value, moves: Value
) -> tuple[Value, Value]:
    """The total for each last tag, and the best path, of [batch, steps, tags] padded scores."""
    batch, steps, tags = emission.shape
    lengths, count = compose.reshape(b, lengths, (batch, 1)), b.sizes(steps)
    first = b.Add(start, compose.select(b, emission, 1, 0))
    totals, links = collect(b, count, first, _advance, emission, moves, lengths)
    totals = b.Where(b.Greater(lengths, 0), b.Add(totals, end), totals)
    last = b.onnx_op("ArgMax", totals, axis=1)
    links = compose.flip(b, compose.reshape(b, links, (steps, batch, tags)), 0)
    backward = compose.reshape(b, collect(b, count, last, _retrace, links)[1], (steps, batch))
    return totals, compose.transpose(b, compose.flip(b, backward, 0), (1, 0))


def _masked(b: PaddleImporter, path: Value, lengths: Value) -> Value:
    return b.Where(b.Less(b.Iota(count=path.shape[1]), compose.along(b, lengths, 0, 2)), path, 0)


@converts("crf_decoding")
def _crf_decoding(
    b: PaddleImporter,
    emission: Value,
    transition: Value,
    label: Value | None = None,
    length: Value | None = None,
) -> Value:
    """Sequences are padded if there is a `length`. With `label`, the result is where the two agree.

    `transition` has a row of scores for starting in each tag, one for ending, and then the moves.
    """
    scores = compose.split(b, transition, 0, [1, 1, emission.shape[-1]])
    if length:
        _, path = _viterbi(b, emission, length, *scores)
    else:
        sequences = Sequences.of(b, emission)
        padded = compose.move_axis(b, sequences.padded(emission), 0, 1)
        _, path = _viterbi(b, padded, sequences.lengths, *scores)
        path = compose.unsqueeze(b, sequences.packed(compose.move_axis(b, path, 0, 1)), 1)
    if label:
        path = compose.cast(b, b.Equal(path, compose.reshape(b, label, path.shape)), np.int64)
    return _masked(b, path, length) if length else path


@converts("viterbi_decode")
def _viterbi_decode(
    b: PaddleImporter,
    x: Value,
    transition_params: Value,
    lengths: Value,
    *,
    include_bos_eos_tag: bool = True,
) -> tuple[Value, Value]:
    """The last row of the moves may score the first tag, and the row before it the last tag."""
    start = end = b.constant(0, x.dtype)
    if include_bos_eos_tag:
        start, end = (compose.select(b, transition_params, 0, x.shape[2] - n) for n in (1, 2))
    longest = b.length(compose.reduce(b, "ReduceMax", b.flat(lengths), [0]))
    totals, path = _viterbi(b, x, lengths, start, end, transition_params)
    best = compose.reduce(b, "ReduceMax", totals, [1], keep=False)
    return best, compose.narrow(b, _masked(b, path, lengths), 1, 0, longest)
