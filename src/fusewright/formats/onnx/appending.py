"""Sequences whose tensors are known as the graph is built, and loops that only append.

Such a loop stacks its pieces instead, so that it can run natively and writes each piece once.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from onnx import helper, parser

from fusewright.formats.converters import control
from fusewright.formats.converters.importer import Importer, NoCoreForm, Subgraph, converts
from fusewright.formats.onnx.numpy_forms import lone_node
from fusewright.formats.onnx.opaque import IN_NUMPY, add_opaque, type_proto
from fusewright.ir import dims
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ops import compose
from fusewright.ops.control import inner_symbols

_EXTEND = """longer = Loop(count, "", items) <
    body = extend (int64 i, bool going, before) => (bool on, after) {
        on = Identity(going)  row = Gather(rows, i)  after = SequenceInsert(before, row) }>"""
_EXTEND_OPSET = 20


class _Part(NamedTuple):
    value: Value
    many: bool
    """Whether it stands for each of its rows, and not for itself."""


def _kind(node: Node | None) -> str:
    return str(node.attrs["op_type"]) if node and node.op is IN_NUMPY else ""


def _operands(node: Node) -> list[Value]:
    return [node.inputs[i] for i in lone_node(node.attrs["model"]).places if i is not None]


def _split(
    b: Importer, x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[_Part] | None:
    axis = b.axis(axis, x.rank)
    if split is None:
        rows = compose.move_axis(b, x, axis, 0)
        return [_Part(compose.unsqueeze(b, rows, axis + 1) if keepdims else rows, True)]
    if split.known is None or not (split.rank or isinstance(x.shape[axis], int)):
        return None
    lengths = split.known.ravel().tolist()
    if not split.rank:
        if not dims.is_static(lengths) or lengths[0] <= 0:
            return None
        whole, rest = divmod(dims.static([x.shape[axis]])[0], lengths[0])
        lengths = lengths * whole + [rest] * bool(rest)
    b.equal(sum(lengths), x.shape[axis], "the sum of the lengths")
    return [_Part(piece, False) for piece in compose.split(b, x, axis, lengths)]


def _parts(b: Importer, sequence: Value) -> list[_Part]:
    """The tensors of a sequence. Where those are not known, the node that asks stays whole."""
    later: list[_Part] = []
    while (node := sequence.node) and _kind(node):
        match _kind(node), _operands(node):
            case "SequenceInsert", [sequence, item]:
                later.append(_Part(item, False))
                continue
            case "SequenceExtend", [_, sequence, rows]:
                later.append(_Part(rows, True))
                continue
            case "SequenceEmpty" | "SequenceConstruct", items:
                first: list[_Part] | None = [_Part(item, False) for item in items]
            case "SplitToSequence", operands if all(value.ranked for value in operands):
                first = _split(b, *operands, **lone_node(node.attrs["model"]).attrs)
            case _:
                break
        if first is not None and all(part.value.ranked for part in (*first, *later)):
            return [*first, *reversed(later)]
        break
    raise NoCoreForm


@converts("SequenceLength", unranked=True)
def _length(b: Importer, sequence: Value) -> Value:
    return b.sizes(sum(x.shape[0] if many else 1 for x, many in _parts(b, sequence)))


@converts("SequenceAt", unranked=True)
def _at(b: Importer, sequence: Value, position: Value) -> Value:
    parts, known = _parts(b, sequence), position.known
    if [part.many for part in parts] == [True] and position.ranked:
        return b.Gather(parts[0].value, compose.reshape(b, position, ()), axis=0)
    fixed = known is not None and known.item() in range(-len(parts), len(parts))
    if not fixed or any(part.many for part in parts):
        raise NoCoreForm
    return parts[int(b.number(position))].value


def _joined_rows(b: Importer, rows: Value, axis: int) -> Value:
    moved = compose.move_axis(b, rows, 0, axis)
    before, (count, length, *after) = moved.shape[:axis], moved.shape[axis:]
    return compose.reshape(b, moved, (*before, count * length, *after))


@converts("ConcatFromSequence", unranked=True)
def _concatenated(b: Importer, sequence: Value, *, axis: int, new_axis: int = 0) -> Value:
    if not (parts := _parts(b, sequence)):
        raise NoCoreForm
    axis = b.axis(axis, parts[0].value.rank - parts[0].many + new_axis)
    pieces = [(compose.unsqueeze(b, x, axis + many) if new_axis else x, many) for x, many in parts]
    return compose.concat(b, [_joined_rows(b, x, axis) if many else x for x, many in pieces], axis)


def _extended(b: Importer, items: Value, rows: Value) -> Value:
    """The sequence `items` and then each of the `rows`. In ONNX only a Loop can say that."""
    inputs = {"count": b.sizes(rows.shape[0]), "items": items, "rows": rows}
    declared = [helper.make_value_info(name, type_proto(b, x)) for name, x in inputs.items()]
    result = helper.make_value_info("longer", b.containers[items])
    result.type.sequence_type.elem_type.tensor_type.ClearField("shape")
    loop = parser.parse_node(_EXTEND)
    for info in (loop.attribute[0].g.input[2], loop.attribute[0].g.output[1]):
        info.type.CopyFrom(result.type)
    graph = helper.make_graph([loop], "node", declared, [result])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _EXTEND_OPSET)])
    return add_opaque(b, IN_NUMPY.name, list(inputs.values()), model, op_type="SequenceExtend")[0]


def _appended(loop: Node, old: Value, new: Value) -> Value | None:
    """The piece that each round adds to a state, if nothing else in the loop reads that."""
    body: Graph = loop.attrs["body"]
    node = new.node
    if not node or body.users[old] != [node] or body.users[new] != [None]:
        return None
    inserts = _kind(node) == "SequenceInsert"
    operands = _operands(node) if inserts else node.inputs if node.op.name == "Concat" else ()
    if len(operands) != 2 or operands[0] is not old or not (piece := operands[1]).ranked:
        return None
    hidden = inner_symbols(body, loop.inputs)
    own = dims.symbols_of(old.shape) & hidden
    unseen = all(own.isdisjoint(other.symbols) for other in body.nodes if other is not node)
    return piece if unseen and hidden.isdisjoint(dims.symbols_of(piece.shape)) else None


@converts("Loop", unranked=True)
def _loop(b: Importer, *inputs: Any, body: Subgraph) -> Sequence[Value]:
    results = control.onnx_loop(b, *inputs, body=body)
    loop = results[0].node
    assert loop
    graph, count = loop.attrs["body"], loop.attrs["states"]
    going, *ends = graph.outputs.values()
    pairs = enumerate(zip(graph.inputs[2:], ends[:count], strict=False))
    pieces = {i: piece for i, (old, new) in pairs if (piece := _appended(loop, old, new))}
    if not pieces:
        return results

    def others(values: Sequence[Value], skipped: int = 0) -> list[Value]:
        return [value for i, value in enumerate(values, -skipped) if i not in pieces]

    outputs = {f"y{i}": v for i, v in enumerate([going, *others(ends), *pieces.values()])}
    operands = others(loop.inputs, 2)
    gone = dims.symbols_of(n for i in pieces for n in graph.inputs[2 + i].shape)
    gone &= inner_symbols(graph, loop.inputs)
    guards = tuple(guard for guard in graph.guards if gone.isdisjoint(guard.symbols))
    graph = replace(graph, inputs=tuple(others(graph.inputs, 2)), guards=guards)
    graph = graph.with_nodes(graph.nodes, outputs)
    made = list(control.add_loop(b, operands, graph, count - len(pieces)))
    made, stacks = made[: -len(pieces)], made[-len(pieces) :]
    for i, rows in zip(pieces, stacks, strict=True):
        first, node = loop.inputs[2 + i], ends[i].node
        if _kind(node):
            made.insert(i, _extended(b, first, rows))
        else:
            axis = node.attrs["axis"]
            made.insert(i, b.Concat(first, _joined_rows(b, rows, axis), axis=axis))
    return made
