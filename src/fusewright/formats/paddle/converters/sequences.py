"""The ops on sequences that a LoD tells apart."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from fusewright.formats.converters.control import scan
from fusewright.formats.converters.importer import Importer, NoCoreForm
from fusewright.formats.paddle.converters.lod import Sequences, offsets_of
from fusewright.formats.paddle.converters.registry import Ints, PaddleImporter, converts
from fusewright.ir import dims
from fusewright.ir.graph import Value
from fusewright.ops import compose

_ACTIVATIONS = {"sigmoid": "Sigmoid", "tanh": "Tanh", "relu": "Relu"}


def _activated(b: Importer, name: str, x: Value) -> Value:
    return x if name in ("identity", "") else b.op(_ACTIVATIONS[name], x)


def _recur(
    b: PaddleImporter,
    x: Value,
    bias: Value | None,
    firsts: Sequence[Value | None],
    weights: Sequence[Value],
    step: Callable[..., list[Value]],
    backward: bool,
) -> tuple[Value, ...]:
    """Each state after each row of `x + bias`, for `states = step(b, row, *states, *weights)`."""
    sequences = Sequences.of(b, x)
    shape = sequences.starts.size, weights[0].shape[0]
    for first in filter(None, firsts):
        b.equal(first.shape[0], shape[0], "the number of initial states")
    states = [compose.broadcast_to(b, v or b.constant(0, x.dtype), shape) for v in firsts]

    def build(b: Importer, own: Sequence[Value], captures: Sequence[Value]) -> list[Value]:
        return step(b, own[-1], *own[:-1], *captures) * 2

    steps = sequences.padded(compose.plus(b, x, bias), backward=backward)
    results = scan(b, states, [steps], weights, build)
    return tuple(sequences.packed(y, backward=backward) for y in results[len(states) :])


@converts("gru", operands=("x", "h0", "weight", "bias"))
def _gru(
    b: PaddleImporter,
    x: Value,
    weight: Value,
    h0: Value | None = None,
    bias: Value | None = None,
    *,
    activation: str = "tanh",
    gate_activation: str = "sigmoid",
    is_reverse: bool = False,
    origin_mode: bool = False,
) -> tuple[None, None, None, Value]:
    """Whatever its shape says, `weight` holds the gates' matrix and then the candidate's."""
    n = weight.shape[0]
    parts = compose.split(b, b.flat(weight), 0, [2 * n * n, n * n])
    weights = [compose.reshape(b, part, (n, part.size // n)) for part in parts]

    def step(b: Importer, row: Value, h: Value, gating: Value, renewing: Value) -> list[Value]:
        gates, new = compose.split(b, row, 1, [2 * n, n])
        gates = _activated(b, gate_activation, b.Add(b.MatMul(h, gating), gates))
        update, reset = compose.split(b, gates, 1, [n, n])
        new = _activated(b, activation, b.Add(b.MatMul(b.Mul(reset, h), renewing), new))
        taken, other = (h, new) if origin_mode else (new, h)
        return [b.Add(b.Mul(update, taken), b.Mul(b.Sub(1, update), other))]

    b.equal(x.shape[1], 3 * n, "the width of its input")
    return None, None, None, _recur(b, x, bias, [h0], weights, step, is_reverse)[0]


@converts("lstm", operands=("x", "h0", "c0", "weight", "bias"))
def _lstm(
    b: PaddleImporter,
    x: Value,
    weight: Value,
    bias: Value,
    h0: Value | None = None,
    c0: Value | None = None,
    *,
    use_peepholes: bool = True,
    is_reverse: bool = False,
    gate_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    candidate_activation: str = "tanh",
) -> tuple[Value, ...]:
    """The candidate comes before the input, forget and output gates. Peepholes end the bias."""
    n = weight.shape[0]
    shift, *peepholes = compose.split(b, b.flat(bias), 0, [4 * n, *[n] * 3 * use_peepholes])

    def step(b: Importer, row: Value, h: Value, c: Value, w: Value, *peep: Value) -> list[Value]:
        new, *gates = compose.split(b, b.Add(b.MatMul(h, w), row), 1, [n] * 4)

        def opened(gate: int, cell: Value) -> Value:
            total = compose.plus(b, gates[gate], b.Mul(cell, peep[gate]) if peep else None)
            return _activated(b, gate_activation, total)

        new = _activated(b, candidate_activation, new)
        c = b.Add(b.Mul(opened(0, c), new), b.Mul(opened(1, c), c))
        return [b.Mul(opened(2, c), _activated(b, cell_activation, c)), c]

    return _recur(b, x, shift, [h0, c0], [weight, *peepholes], step, is_reverse)


@converts("sequence_pool")
def _sequence_pool(
    b: PaddleImporter, x: Value, *, pooltype: str = "AVERAGE", pad_value: float = 0
) -> Value:
    sequences = Sequences.of(b, x)
    steps = sequences.padded(x, backward=pooltype == "LAST")
    lengths = compose.along(b, sequences.lengths, 0, x.rank)
    if pooltype in ("FIRST", "LAST"):
        y = compose.select(b, steps, 0, 0)
    else:
        op, neutral = ("ReduceMax", -np.inf) if pooltype == "MAX" else ("ReduceSum", 0)
        masked = b.Where(sequences.inside(steps.rank), steps, neutral)
        y = compose.reduce(b, op, masked, [0], keep=False)
        if power := {"AVERAGE": 1, "SQRT": 0.5, "SUM": 0, "MAX": 0}[pooltype]:
            y = b.Div(y, b.Pow(compose.cast(b, lengths, x.dtype), power))
    y = b.Where(b.Greater(lengths, 0), y, pad_value)
    b.lods[y] = None
    return y


@converts("sequence_softmax")
def _sequence_softmax(b: PaddleImporter, x: Value) -> Value:
    b.equal(x.size, x.shape[0], "the number of elements")
    sequences = Sequences.of(b, x)
    masked = b.Where(sequences.inside(2), sequences.padded(b.flat(x)), -np.inf)
    return compose.reshape(b, sequences.packed(b.onnx_op("Softmax", masked, axis=0)), x.shape)


@converts("sequence_conv", operands=("x", "padding_data", "filter"))
def _sequence_conv(
    b: PaddleImporter,
    x: Value,
    filter: Value,
    *,
    context_length: int,
    context_start: int = 0,
    context_stride: int = 1,
    padding_trainable: bool = False,
) -> Value:
    if padding_trainable or context_stride != 1:
        raise NoCoreForm("learned padding or a stride")
    sequences = Sequences.of(b, x)
    before, after = max(-context_start, 0), max(context_start + context_length - 1, 0)
    steps = b.Where(sequences.inside(3), sequences.padded(x), 0)
    steps = compose.pad(b, steps, [before, 0, 0], [after, 0, 0])
    starts = range(before + context_start, before + context_start + context_length)
    taps = [compose.narrow(b, steps, 0, start, sequences.longest) for start in starts]
    return b.MatMul(sequences.packed(compose.concat(b, taps, 2)), filter)


@converts("lod_reset")
def _lod_reset(
    b: PaddleImporter,
    x: Value,
    y: Value | None = None,
    *,
    target_lod: Ints = (),
    append: bool = False,
) -> Value:
    """`y` lends its own LoD, unless it is a list of int32 offsets."""
    if append:
        raise NoCoreForm("a LoD of several levels")
    if y and (y.dtype != np.int32 or y.rank != 1):
        offsets = offsets_of(b, y)
    else:
        offsets = compose.cast(b, y, np.int64) if y else b.constant(target_lod, np.int64)
    b.require(dims.bounds(offsets.size)[1] > 1, "it needs at least two offsets")
    result = b.Reshape(x, shape=x.shape)  # A value of its own, as `x` keeps its LoD.
    b.lods[result] = offsets
    return result
