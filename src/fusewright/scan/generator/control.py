"""Branches, loops, recurrent layers and sequences."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx

from fusewright.ir.op import Array
from fusewright.ops.compose import replaced
from fusewright.scan.generator.draft import FIXED, Draft, Free, Operand, Traced, least
from fusewright.scan.generator.operands import anything, operand
from fusewright.scan.generator.plants import plant
from fusewright.scan.generator.surroundings import ORDINARY, epilogue

ROUNDS = 5
SMALL = Free(0, 20)


def scattered(d: Draft, x: Traced) -> Traced:
    """Places repeat only where the order of the updates is of no account."""
    if not x.rank or not all(map(least, x.shape)):
        return x
    reduction = d.pick("none", "none", "add", "mul", *["max", "min"] * (d.opset >= 18))
    reduction = "none" if x.dtype != np.float32 else reduction
    count = 1 if reduction == "none" else d.between(1, 4)
    axis = d.between(0, x.rank - 1) * (elementwise := d.chance(0.5))
    shape, size = replaced(x.shape, axis, count), least(x.shape[axis])
    at = d.input(*(shape if elementwise else (count, 1)), low=-size, high=size - 1, dtype=np.int64)
    updates = d.input(*shape, low=-1, high=1)
    if elementwise:
        return d.op("ScatterElements", x, at, updates, axis=axis, reduction=reduction)
    return d.op("ScatterND", x, at, updates, reduction=reduction)


def _step(d: Draft, x: Traced, others: Sequence[Traced], depth: int) -> Traced:
    """Work that keeps the shape of `x`, and is well-conditioned in whichever round."""
    for _ in range(d.pick(0, 1, 1, 2, 3)):
        match d.between(0, 7 if depth else 5):
            case 0 | 1:
                x = d.op(d.pick("Add", "Sub", "Max"), *d.shuffled([x, d.pick(*others)]))
                x = d.op(d.pick("Tanh", "Softsign", "Sin"), x)
            case 2 if x.rank and isinstance(width := x.shape[-1], int) and 0 < width < 70:
                x = d.MatMul(x, d.weights(width, width, low=-1 / width, high=1 / width))
            case 3 if x.rank:
                x = d.Softmax(x, axis=d.between(0, x.rank - 1))
            case 4:
                x = scattered(d, x)
            case 6:
                x = _branch(d, [x], others, depth - 1)[0]
            case 7:
                x = _loop(d, [x], depth - 1)[0]
            case _:
                x = d.op(d.pick("Neg", "Relu", "Abs"), x)
    return x


def _branch(
    d: Draft, starts: Sequence[Traced], others: Sequence[Traced], depth: int
) -> list[Traced]:
    def side() -> onnx.GraphProto:
        with d.body() as (graph, _):
            d.gives(graph, *(_step(d, d.pick(*starts), others, depth) for _ in starts))
        return graph

    condition = d.input(*[1] * d.between(0, 1), dtype=bool)
    return d.ops("If", len(starts), condition, then_branch=side(), else_branch=side())


def _round(d: Draft, states: Sequence[Traced], more: Sequence[Traced], depth: int) -> list[Traced]:
    """The next states, which may be one another's, and then some results to stack."""
    made = [*states, *more]
    for state in states:
        made.append(_step(d, state if d.chance(0.8) else d.pick(*made), made, depth))
    following = [new if d.chance(0.8) else d.pick(*made) for new in made[-len(states) :]]
    return [*following, *(d.pick(*made) for _ in range(d.pick(0, 1, 1, 2)))]


def _loop(d: Draft, starts: Sequence[Traced], depth: int) -> list[Traced]:
    """Other engines give a loop of no rounds no shape to stack, so one that stacks has a round."""
    heads: list[list[Array]] = [[np.array(0, np.int64)] * d.runs, [np.array(True)] * d.runs]
    stops = d.chance(0.4)
    with d.body(*heads, *(x.arrays for x in starts)) as (graph, (number, going, *states)):
        if stops:
            going = d.Less(number, d.input(low=0, high=ROUNDS, dtype=np.int64))
        results = _round(d, states, starts[: d.between(0, 1)], depth)
        d.gives(graph, going, *results)
    fewest = int(len(results) > len(starts))
    limit = (d.input if d.chance(0.6) else d.weights)(low=fewest, high=ROUNDS, dtype=np.int64)
    condition = np.array(True) if stops or d.chance(0.5) else None
    given = None if stops and d.chance(0.3) else limit
    return d.ops("Loop", len(results), given, condition, *starts, body=graph)


def _alike(d: Draft, axis: Free = SMALL) -> list[Traced]:
    x = operand(d, *[axis] * d.rank(0, 3))
    return [x, *(d.pick(x, d.input(*x.shape)) for _ in range(d.pick(0, 0, 1, 2)))]


@plant(weight=2)
def branches(d: Draft) -> None:
    if d.chance(0.5):
        starts = _alike(d)
        epilogue(d, _branch(d, starts, starts, 1)[0])
        return
    x = anything(d, 1, 4)

    def side() -> onnx.GraphProto:
        """Any ops, so that the two sides may differ in shape."""
        with d.body() as (graph, _):
            y = d.pick(*ORDINARY)(d, x) or x
            d.gives(graph, y if (y.rank, y.dtype) == (x.rank, x.dtype) else x)
        return graph

    by_size = d.Greater(d.Gather(d.Shape(x), np.int64(0)), 2) if d.chance(0.4) else None
    d.If(by_size or d.input(dtype=bool), then_branch=side(), else_branch=side())


@plant(weight=3)
def loops(d: Draft) -> None:
    epilogue(d, d.pick(*_loop(d, _alike(d), 1)))


@plant(weight=2)
def scans(d: Draft) -> None:
    """Nothing is empty, as ONNX Runtime would then divide by zero."""
    starts = _alike(d, Free(1, 20))
    (steps,), shape = d.shape(Free(1, ROUNDS)), starts[0].shape
    axes = [d.pick(0, d.between(0, len(shape))) for _ in range(d.between(1, 2))]
    read = [d.input(*shape[:axis], steps, *shape[axis:]) for axis in axes]
    rows = ([np.asarray(a.take(0, i)) for a in x.arrays] for x, i in zip(read, axes, strict=True))
    with d.body(*(x.arrays for x in starts), *rows) as (graph, own):
        results = _round(d, own[: len(starts)], own[len(starts) :], 1)
        d.gives(graph, *results)
    stacked = results[len(starts) :]
    outputs = d.ops(
        "Scan",
        len(results),
        *starts,
        *read,
        body=graph,
        num_scan_inputs=len(read),
        scan_input_axes=axes,
        scan_input_directions=[d.pick(0, 0, 1) for _ in read],
        scan_output_axes=[d.pick(0, d.between(0, x.rank)) for x in stacked] or None,
        scan_output_directions=[d.pick(0, 0, 1) for _ in stacked] or None,
    )
    epilogue(d, d.pick(*outputs))


@plant()
def scatters(d: Draft) -> None:
    x = anything(d, 1, 3)
    for _ in range(d.between(1, 3)):
        x = epilogue(d, scattered(d, x))


@plant(weight=2, float32_only=True)
def recurrent_layers(d: Draft) -> None:
    op_type, gates = d.pick(("LSTM", 4), ("LSTM", 4), ("GRU", 3), ("RNN", 1))
    x = operand(d, Free(1, 9), Free(1, 9), Free(1, 40, static=True))
    steps, batch, _ = x.shape
    direction, hidden = d.pick("forward", "reverse", "bidirectional"), d.pick(1, 3, 8, 17, 33)
    ways, lstm = 1 + (direction == "bidirectional"), op_type == "LSTM"

    def weights(*shape: int) -> Array:
        return d.weights(ways, *shape, low=-0.3, high=0.3)

    optional: list[Operand] = [
        weights(2 * gates * hidden),
        d.input(batch, low=1, high=least(steps), dtype=np.int32),
        *(d.input(ways, batch, hidden) for _ in range(1 + lstm)),
        *[weights(3 * hidden)] * lstm,
    ]
    outputs = d.ops(
        op_type,
        d.between(1, 2 + lstm),
        x,
        weights(gates * hidden, x.fixed(2)),
        weights(gates * hidden, hidden),
        *(each if d.chance(0.5) else None for each in optional),
        hidden_size=hidden,
        direction=direction,
        clip=d.pick(None, None, None, 0.7),
        linear_before_reset=d.between(0, 1) if op_type == "GRU" else None,
    )
    epilogue(d, outputs[0])


@plant(weight=2, float32_only=True)
def sequences(d: Draft) -> None:
    """A sequence of tensors of one shape is made, edited and read."""
    x = operand(d, d.pick(Free(1, 20), FIXED), *[Free(1, 9)] * d.between(0, 2))
    count = d.between(1, 3)
    lines = [
        d.pick(
            f"$s0 = SequenceConstruct({', '.join(d.pick('$x', '$z') for _ in range(count))})",
            "$s0 = SplitToSequence<keepdims = 0>($rows)",
        )
    ]
    operands: dict[str, Operand] = {
        "x": x,
        "z": d.input(*x.shape),
        "rows": d.input(count, *x.shape),
    }
    operands["rounds"] = d.input(low=0, high=ROUNDS, dtype=np.int64)

    def place(low: int, high: int) -> str:
        given = (d.input if d.chance(0.4) else d.weights)(low=low, high=high, dtype=np.int64)
        operands[name := f"p{len(operands)}"] = given
        return f"${name}"

    for i in range(edits := d.between(0, 3)):
        old, new = f"$s{i}", f"$s{i + 1}"
        match d.between(0, 4):
            case 0 if count > 1:
                lines.append(f"{new} = SequenceErase({old}, {place(-count, count - 1)})")
                count -= 1
            case 1:
                lines.append(f"""{new} = SequenceMap<body = each (float[] $a{i}) => (float[] $b{i})
                    {{ $b{i} = Tanh($a{i}) }}>({old})""")
            case 2:
                lines.append(f"""{new}, $last{i} = Loop<body = append (int64 $i{i}, bool $on{i},
                    seq(float[]) $a{i}, float[] $h{i}) => (bool $go{i}, seq(float[]) $b{i},
                    float[] $k{i}) {{ $go{i} = Identity($on{i})  $k{i} = Sin($h{i})
                    $b{i} = SequenceInsert($a{i}, $k{i}) }}>($rounds, "", {old}, $z)""")
            case _:
                at = f", {place(-count, count)}" * d.between(0, 1)
                lines.append(f"{new} = SequenceInsert({old}, $z{at})")
                count += 1
    lines.append(
        d.pick(
            f"$y = SequenceAt($s{edits}, {place(-count, count - 1)})",
            f"$y = ConcatFromSequence<axis = {d.between(-x.rank, x.rank - 1)}>($s{edits})",
            f"$y = ConcatFromSequence<axis = {d.between(0, x.rank)}, new_axis = 1>($s{edits})",
        )
    )
    epilogue(d, d.written("\n".join(lines), **operands))
