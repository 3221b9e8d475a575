"""Parsing `.pdmodel` files."""

from __future__ import annotations

from typing import Any

from fusewright.formats.paddle.legacy_branches import pair_branches
from fusewright.formats.paddle.legacy_names import translate
from fusewright.formats.paddle.legacy_quantization import dequantize_first
from fusewright.formats.paddle.messages import message
from fusewright.formats.paddle.program import Block, Declared, Operation, PaddleProgram, Variable

_DENSE_TENSOR, _TENSOR_ARRAY = 7, 13
_PADDLE_3 = 3_000_000
_ATTRIBUTE_FIELDS = """
    int32 float string int32s floats strings bool bools block int64 blocks int64s doubles
    variable variables double scalar scalars
""".split()  # noqa: SIM905
"""The field that holds an attribute's value, by its type code."""
_NOTES = {b"op_callstack", b"op_namescope", b"op_role", b"op_role_var", b"op_device"}


def parse(data: bytes) -> PaddleProgram:
    stored = message("Program").FromString(data)
    blocks = stored.blocks
    declared, parameters = {}, set()
    for variable in (variable for block in reversed(blocks) for variable in block.variables):
        if variable.type.kind == _DENSE_TENSOR:
            name, tensor = _text(variable.name), variable.type.dense.tensor
            declared[name] = Declared(tensor.dtype, tuple(tensor.dims))
            if variable.persistable:
                parameters.add(name)
    body = _block(blocks, 0, set())
    body.operations = dequantize_first(body, declared, parameters)
    if stored.version.number < _PADDLE_3:
        for op in body.walk():
            if op.kind in ("strided_slice", "set_value"):
                op.keywords["minus_one_is_open"] = True
    ends = [op for op in body.operations if op.kind in ("feed", "fetch")]
    body.operations = [op for op in body.operations if op.kind not in ("feed", "fetch")]
    ends.sort(key=lambda op: int(op.keywords["col"]))
    inputs = [op.writes()[0] for op in ends if op.kind == "feed"]
    outputs = [op.reads()[0] for op in ends if op.kind == "fetch"]
    checked = {_text(variable.name) for variable in blocks[0].variables if variable.checked}
    named, unchecked = {name: name for name in outputs}, frozenset(inputs) - checked
    return PaddleProgram(
        body, inputs, named, list(parameters), declared, unchecked=unchecked, annotated=True
    )


def _text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


def _block(blocks: Any, index: int, seen: set[int]) -> Block:
    if index in seen:
        raise ValueError(f"block {index} is used twice")
    seen.add(index)
    arrays = [_text(v.name) for v in blocks[index].variables if v.type.kind == _TENSOR_ARRAY]
    created = [Operation("create_array", name, results=(name,)) for name in arrays]
    return Block(
        created + pair_branches([_operation(op, blocks, seen) for op in blocks[index].ops])
    )


def _operation(op: Any, blocks: Any, seen: set[int]) -> Operation:
    inputs, outputs = (
        {_text(slot.name): tuple(map(_text, slot.variables)) for slot in slots if slot.variables}
        for slots in (op.inputs, op.outputs)
    )
    attributes = {_text(a.name): _attribute(a) for a in op.attributes if a.name not in _NOTES}
    operation = translate(_text(op.type), inputs, attributes, outputs)
    if "sub_block" in attributes:
        operation.blocks = (_block(blocks, attributes["sub_block"], seen),)
    if operation.kind == "while":
        operation.blocks[0].results = tuple(operation.reads())
    return operation


def _attribute(attribute: Any) -> Any:
    field = _ATTRIBUTE_FIELDS[attribute.type]

    def decode(item: Any) -> Any:
        if field.startswith("variable"):
            return Variable(_text(item))
        if field.startswith("scalar"):
            return {1: item.bool, 2: item.int64, 3: item.double}.get(item.kind)
        return _text(item) if isinstance(item, bytes) else item

    value = getattr(attribute, field)
    return tuple(map(decode, value)) if field.endswith("s") else decode(value)
