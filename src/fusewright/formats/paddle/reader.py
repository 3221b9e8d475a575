"""From a Paddle program to a graph."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from fusewright.errors import MALFORMED, ModelError, UnsupportedError, misfit
from fusewright.formats.converters.importer import Importer, NeedsData, NoCoreForm
from fusewright.formats.paddle.converters.registry import CONVERTERS, PaddleImporter, many
from fusewright.formats.paddle.converters.spectral import Complex, of_complex
from fusewright.formats.paddle.program import (
    LOD_SUFFIX,
    Block,
    Operation,
    PaddleProgram,
    Variable,
    dtype_of,
)
from fusewright.ir import dims
from fusewright.ir.collector import collections_spaced_for
from fusewright.ir.graph import Graph, Value
from fusewright.ir.op import Array
from fusewright.ops import compose

Scope: TypeAlias = dict[str, Any]
"""What each variable holds: a value, a list of them, or a `Complex`."""


def graph_of(program: PaddleProgram, arrays: Mapping[str, Array]) -> Graph:
    """The program's graph.

    Where the file does not enforce an image input's shape, its height and width become dynamic,
    unless the graph needs them fixed. PaddleOCR's classifier declares 32x100, and runs on 48x192.
    """
    shapes = {name: program.declared[name].shape for name in program.inputs}
    images = {name for name in program.unchecked if len(shapes[name]) == 4}
    if loose := {(name, axis) for name in images for axis in (2, 3) if shapes[name][axis] > 4}:
        with contextlib.suppress(ModelError, UnsupportedError):
            graph = build(program, arrays, loose)
            sizes = dims.symbols_of(
                v.shape[i] for v in graph.inputs for n, i in loose if n == v.name
            )
            if all(g.test == "at_most" or sizes.isdisjoint(g.symbols) for g in graph.guards):
                return graph
    return build(program, arrays)


def build(
    program: PaddleProgram, arrays: Mapping[str, Array], loose: Collection[tuple[str, int]] = ()
) -> Graph:
    """The program's graph, with the (input, axis) pairs in `loose` dynamic whatever it declares."""
    b, hints = PaddleImporter(), dict[str, int]()
    scope: Scope = {name: b.constant(array, name=name) for name, array in arrays.items()}
    for name in program.inputs:
        declared = program.declared[name]
        sizes = list(enumerate(declared.shape))
        shape = [f"{name}_dim{i}" if n < 0 or (name, i) in loose else n for i, n in sizes]
        hints |= {f"{name}_dim{i}": n for i, n in sizes if n >= 0 and (name, i) in loose}
        scope[name] = b.input(name, dtype_of(declared.dtype), shape)
        b.lods[scope[name]] = name
    used = frozenset(program.body.reads()).union(program.outputs.values())
    with collections_spaced_for(len(program.body.operations)):
        _BlockReader(program, used).run(b, program.body, scope)
    outputs = {name: _find(scope, n, f"Output {name!r}") for name, n in program.outputs.items()}
    if any(isinstance(value, Complex) for value in outputs.values()):
        raise UnsupportedError("An output is complex. Export paddle.as_real of it.")
    if not all(isinstance(value, Value) for value in outputs.values()):
        raise UnsupportedError("An output is a list of tensors. Export its elements one by one.")
    lods = {name + LOD_SUFFIX: b.lods.get(value) for name, value in outputs.items()}
    outputs |= {name: lod for name, lod in lods.items() if isinstance(lod, Value)}
    return replace(b.finish(outputs), hints=hints)


def _find(scope: Scope, name: str, reader: str) -> Any:
    if scope.get(name) is None:
        raise ModelError(
            f"{reader} reads {name!r}, which nothing computes in inference. Export the model "
            "again, in evaluation mode."
        )
    return scope[name]


@dataclass(frozen=True)
class _BlockReader:
    program: PaddleProgram
    used: frozenset[str]
    """The variables that something reads."""

    def run(self, b: PaddleImporter, block: Block, scope: Scope) -> None:
        outer = b.names, b.op_type
        for op in block.operations:
            b.names, b.op_type = (op.name,), op.kind
            try:
                self.operation(b, self.explicit(op, scope) if op.blocks else op, scope)
            except (NeedsData, NoCoreForm) as error:
                use = error if isinstance(error, NoCoreForm) else "axes or sizes that are not fixed"
                raise UnsupportedError(
                    f"{b.checks(op.kind).where}: there is no support for {use}. Export the model "
                    "without that use of the op."
                ) from None
            except MALFORMED as error:
                raise misfit(b.checks(op.kind).where, error) from error
        b.names, b.op_type = outer

    def operation(self, b: PaddleImporter, op: Operation, scope: Scope) -> None:
        read: list[Value] = []

        def evaluate(argument: Any) -> Any:
            if isinstance(argument, Variable):
                value = _find(scope, argument.name, b.check.where)
                if isinstance(value, Complex):
                    raise NoCoreForm("a complex tensor")
                if not all(item.ranked for item in many(value)):
                    raise NoCoreForm("a tensor whose rank depends on the data")
                read.extend(many(value))
                return value
            return tuple(map(evaluate, argument)) if isinstance(argument, tuple) else argument

        blocks = [_Nested(self, block, scope) for block in op.blocks]
        first = op.operands[0] if op.operands else op.keywords.get("x")

        def convert(part: Value | None = None) -> Any:
            """The op's results, with `part` in place of its first operand."""
            return CONVERTERS[op.kind](
                b,
                op.operands,
                op.keywords | {"blocks": blocks},
                lambda argument: part if part and argument is first else evaluate(argument),
            )

        held = scope.get(first.name) if isinstance(first, Variable) else None
        made = of_complex(b, held, convert) if isinstance(held, Complex) else convert()
        results = made if isinstance(made, tuple) else (made,)
        if lod := next(filter(None, map(b.lods.get, read)), None):
            for item in (item for result in results for item in many(result)):
                if isinstance(item, Value) and item.data is None:
                    b.lods.setdefault(item, lod)
        for target, result in zip(op.results, results, strict=False):
            if isinstance(target, str):
                self.assign(b, scope, target, result)
            elif target:
                for name, item in zip(target, many(result), strict=True):
                    self.assign(b, scope, name, item)
        if op.overwrites:
            scope[op.overwrites] = results[0]

    def assign(self, b: PaddleImporter, scope: Scope, name: str, result: Any) -> None:
        if isinstance(result, Value):
            declared = self.program.declared.get(name)
            if declared and declared.shape == (1,) and result.ranked and not result.rank:
                result = compose.reshape(b, result, [1])  # Paddle had no scalars before 2.5.
            if not result.name:
                result.name = b.names[0] if name in self.program.anonymous else name
        scope[name] = result

    def explicit(self, op: Operation, scope: Scope) -> Operation:
        """`if` or `while`, with the outer variables that its blocks write among its results."""
        written = (name for block in op.blocks for name in block.writes())
        changed = tuple(name for name in dict.fromkeys(written) if name in scope)
        if op.kind == "while":
            condition, *states = op.operands + tuple(map(Variable, changed))
            (body,) = op.blocks
            body = Block(body.operations, body.arguments + changed, body.results + changed)
            keywords = {"states": tuple(states)}
            return Operation(
                op.kind, op.name, (condition,), keywords, op.results + changed, blocks=(body,)
            )
        wanted = [i for i, target in enumerate(op.results) if self.used.intersection(many(target))]
        blocks = tuple(
            replace(block, results=(*(block.results[i] for i in wanted), *changed))
            for block in op.blocks
        )
        return replace(op, results=(*(op.results[i] for i in wanted), *changed), blocks=blocks)


class _Nested:
    """A block of `if` or `while`, as the converters of ONNX's control flow take it."""

    def __init__(self, reader: _BlockReader, block: Block, scope: Scope) -> None:
        self.reader, self.block = reader, block
        visible = (name for name in block.reads() if isinstance(scope.get(name), Value))
        self.names = [name for name in dict.fromkeys(visible) if name not in block.arguments]
        self.captures = [scope[name] for name in self.names]

    def __call__(
        self, b: Importer, inputs: Sequence[Value], captures: Sequence[Value]
    ) -> list[Value]:
        assert isinstance(b, PaddleImporter)
        scope = dict(zip((*self.names, *self.block.arguments), (*captures, *inputs), strict=True))
        self.reader.run(b, self.block, scope)
        return [_find(scope, name, b.check.where) for name in self.block.results]
