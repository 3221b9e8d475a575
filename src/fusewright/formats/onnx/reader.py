"""From a parsed ONNX model to a graph.

A node becomes, in order of preference: the body of the model's own function, what its converter
builds, the body that ONNX defines it by, NumPy code of ours, or a call of `onnx.reference`.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx
from onnx import helper, numpy_helper

from fusewright.errors import MALFORMED, ModelError, UnsupportedError, misfit
from fusewright.formats.converters.importer import (
    ACCEPTS_UNRANKED,
    CONVERTERS,
    OBJECT,
    Importer,
    NeedsData,
    NoCoreForm,
)
from fusewright.formats.doubts import Doubts
from fusewright.formats.element_types import dtype_of
from fusewright.formats.onnx import structure
from fusewright.formats.onnx.files import Stored
from fusewright.formats.onnx.opaque import (
    DEFERRED,
    FALLBACK,
    IN_NUMPY,
    Pending,
    add_opaque,
    type_proto,
)
from fusewright.formats.onnx.support import (
    OLDEST_OPSET,
    SCALARS_FROM,
    Route,
    is_recent,
    route,
    route_without_core_form,
)
from fusewright.ir.builder import KNOWN_LIMIT
from fusewright.ir.collector import collections_spaced_for
from fusewright.ir.graph import Graph, Value
from fusewright.ops import compose

Scope = dict[str, Value]
_MALFORMED = (*MALFORMED, onnx.shape_inference.InferenceError, onnx.checker.ValidationError)


def read_model(stored: Stored, doubts: Doubts = Doubts()) -> Graph:  # noqa: B008
    model = stored.model
    if not model.graph.output:
        raise ModelError("The data holds no ONNX graph with outputs. Export the model again.")
    functions = {structure.function_key(f): f for f in model.functions}
    reader = _OnnxReader(stored, functions, structure.opsets_of(model))
    b = Importer()
    try:
        reader.check_support(model.graph.node)
        structure.check_calls(model.graph.node, functions)
        weights = {tensor.name for tensor in model.graph.initializer}
        weights.update(sparse.values.name for sparse in model.graph.sparse_initializer)
        weights -= doubts.fed
        declared = {info.name: info for info in model.graph.input if info.name not in weights}
        with collections_spaced_for(len(model.graph.node)):
            inputs = {name: _input(b, info, doubts) for name, info in declared.items()}
            outputs = reader.graph(b, model.graph, inputs, doubts.fed)
    except RecursionError:
        raise ModelError("The model's functions or graphs nest without end.") from None
    names = [info.name for info in model.graph.output]
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    if not all(isinstance(text, str) for text in (*names, *declared)):
        raise ModelError("The model's names are not text. It is damaged: download it again.")
    absent: Any = {
        name: None for name, info in declared.items() if info.type.HasField("optional_type")
    }
    graph = b.finish(dict(zip(names, outputs, strict=True)))
    return replace(graph, metadata=metadata, defaults=absent)


def _input(b: Importer, info: onnx.ValueInfoProto, doubts: Doubts) -> Value:
    kind, tensor = info.type.WhichOneof("value"), info.type.tensor_type
    if kind is None:
        raise ModelError(f"Input {info.name!r} has no type. Export the model again.")
    if kind != "tensor_type":
        b.containers[b.input(info.name, OBJECT, None)] = info.type
        return b.inputs[-1]

    def size(axis: int, dim: Any) -> int | str:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        unnamed = dim.dim_param.strip() in ("", "?", "-1", "None") or dim.dim_param in doubts.axes
        return f"{info.name}_dim{axis}" if unnamed else str(dim.dim_param)

    shape = [size(axis, dim) for axis, dim in enumerate(tensor.shape.dim)]
    return b.input(
        info.name, dtype_of(tensor.elem_type), shape if tensor.HasField("shape") else None
    )


def _find(scope: Scope, name: str, reader: str) -> Value:
    if name not in scope:
        raise ModelError(f"{reader} reads {name!r}, which nothing defines. Export the model again.")
    return scope[name]


@dataclass(frozen=True)
class _OnnxReader:
    stored: Stored
    functions: structure.Functions
    opsets: Mapping[str, int]
    owner: tuple[str, ...] = ()
    """The name of the node whose definition is being read, if any."""

    def check_support(self, nodes: Sequence[onnx.NodeProto]) -> None:
        version, newest = self.opsets.get("", OLDEST_OPSET), onnx.defs.onnx_opset_version()
        if not self.opsets:
            raise ModelError("The model names no opset. It is cut short or damaged: get it again.")
        if version > newest or not all(is_recent(node, version) for node in nodes):
            raise UnsupportedError(
                f"The model uses opset {version}, and opsets {OLDEST_OPSET} to {newest} are "
                "supported. Export it with one of those, or use onnx.version_converter."
            )
        missing: Counter[str] = Counter()
        examples: dict[str, str] = {}
        unseen, pending = dict(self.functions), [(nodes, self.opsets)]
        for group, opsets in pending:
            for node in structure.all_nodes(group):
                domain, key = structure.domain_of(node), structure.function_key(node)
                if (function := unseen.pop(key, None)) is not None:
                    pending.append((function.node, {**opsets, **structure.opsets_of(function)}))
                if key in self.functions:
                    continue
                if route(domain, node.op_type, opsets.get(domain, 1)) is Route.UNSUPPORTED:
                    op = f"{domain}.{node.op_type}".removeprefix(".")
                    missing[op] += 1
                    examples.setdefault(op, structure.name_of(node))
        if missing:
            listed = ", ".join(f"{op} ({n}x, first {examples[op]!r})" for op, n in missing.items())
            raise UnsupportedError(
                f"The model uses ops that are not supported: {listed}. Export it with standard "
                "ONNX ops in their place; docs/operators.md lists the supported ones."
            )

    def graph(
        self, b: Importer, graph: onnx.GraphProto, scope: Scope, fed: Container[str] = ()
    ) -> list[Value]:
        weights: list[tuple[str, Any]] = [(tensor.name, tensor) for tensor in graph.initializer]
        for name, tensor in weights + [(t.values.name, t) for t in graph.sparse_initializer]:
            if name not in fed:
                scope[name] = b.constant(self.stored.array(tensor), name=name)
        self.nodes(b, graph.node, scope)
        return [_find(scope, info.name, "An output of the model") for info in graph.output]

    def nodes(self, b: Importer, nodes: Sequence[onnx.NodeProto], scope: Scope) -> None:
        outer = b.names, b.op_type, b.version, b.wanted
        try:
            for node in structure.in_order(nodes):
                own = [structure.name_of(node)] if node.name or not self.owner else []
                b.names = ("/".join([*self.owner, *own]),)
                inputs = [_find(scope, n, f"Node {b.names[0]!r}") for n in structure.reads(node)]
                results = self.node(b, node, inputs)
                for name, value in zip(filter(None, node.output), results, strict=True):
                    scope[name] = value
                    value.name = value.name or ("" if self.owner else name)
        finally:
            b.names, b.op_type, b.version, b.wanted = outer

    def node(self, b: Importer, node: onnx.NodeProto, inputs: Sequence[Value]) -> Sequence[Value]:
        try:
            return self.convert(node, b, inputs)
        except NeedsData:
            pending = Pending(b, inputs, functools.partial(self.convert, node))
            return self.opaque(b, DEFERRED.name, node, inputs, pending=pending)

    def convert(
        self, node: onnx.NodeProto, b: Importer, inputs: Sequence[Value]
    ) -> Sequence[Value]:
        """The named outputs of `node`. `inputs` are the values that `structure.reads` names."""
        b.op_type, b.version = node.op_type, self.opsets.get(structure.domain_of(node), 1)
        b.wanted = [bool(name) for name in node.output]
        try:
            results = self.outputs(b, node, dict(zip(structure.reads(node), inputs, strict=True)))
            return [results[number] for number, name in enumerate(node.output) if name]
        except NoCoreForm as reason:
            way = route_without_core_form(structure.domain_of(node), node.op_type)
            if way is Route.UNSUPPORTED:
                raise UnsupportedError(
                    f"{b.check.where}: there is no support for {reason}. Export the model with "
                    "standard ONNX ops in its place."
                ) from None
            scalars = node.input[SCALARS_FROM.get(node.op_type, len(node.input)) :]
            inputs = [
                compose.reshape(b, x, ()) if name in scalars and x.shape == (1,) else x
                for name, x in zip(structure.reads(node), inputs, strict=True)
            ]
            return self.opaque(b, (IN_NUMPY if way is Route.NUMPY else FALLBACK).name, node, inputs)
        except RecursionError:
            raise
        except _MALFORMED as error:
            raise misfit(b.check.where, error) from error

    def opaque(
        self, b: Importer, op: str, node: onnx.NodeProto, inputs: Sequence[Value], **attrs: Any
    ) -> Sequence[Value]:
        try:
            return add_opaque(b, op, inputs, self.isolated(b, node, inputs), **attrs)
        except _MALFORMED as error:
            raise misfit(b.check.where, error) from error

    def outputs(self, b: Importer, node: onnx.NodeProto, scope: Scope) -> Sequence[Value]:
        domain = structure.domain_of(node)
        operands = [scope.get(name) for name in node.input]
        given = {attribute.name: attribute for attribute in node.attribute}
        if (function := self.functions.get(structure.function_key(node))) is not None:
            return self.call(b, function, node, scope, given)
        structure.check_attributes(node, b.version)
        convert = CONVERTERS.get((domain, node.op_type))
        way = route(domain, node.op_type, b.version)
        if way in (Route.NUMPY, Route.REFERENCE):
            raise NoCoreForm
        accepted = convert in ACCEPTS_UNRANKED or node.op_type == "SequenceMap"
        if not accepted and not all(v.ranked for v in scope.values()):
            raise NoCoreForm("sequences") if b.containers.keys() & scope.values() else NeedsData
        if convert:
            attrs = {
                k: self.attribute(helper.get_attribute_value(a), scope) for k, a in given.items()
            }
            while operands and operands[-1] is None:
                operands.pop()
            results = convert(b, *operands, **attrs)
            return [results] if isinstance(results, Value) else list(results)
        schema: Any = structure.schema_of(domain, node.op_type, b.version)
        defaults = {
            k: a.default_value for k, a in schema.attributes.items() if a.default_value.type
        }
        types = [type_proto(b, value) if value else onnx.TypeProto() for value in operands]
        function = structure.definition(schema, b.version, node, types)
        return self.call(b, function, node, scope, defaults | given)

    def call(
        self,
        b: Importer,
        function: onnx.FunctionProto,
        node: onnx.NodeProto,
        scope: Scope,
        attributes: Mapping[str, onnx.AttributeProto],
    ) -> list[Any]:
        nodes = structure.instantiate(function, attributes)
        pairs = zip(function.input, node.input, strict=False)
        inner = {formal: scope[actual] for formal, actual in pairs if actual}
        omitted = set(function.input) - set(inner)
        for name in (n for body in structure.bodies(node) for n in structure.captures(body)):
            free = name not in omitted and inner.setdefault(name, scope[name]) is scope[name]
            b.require(free, f"its body reads {name!r}, as its definition does. Rename that value")
        for each in structure.all_nodes(nodes) if omitted else ():
            each.input[:] = ["" if name in omitted else name for name in each.input]
        opsets = {**self.opsets, **structure.opsets_of(function)}
        replace(self, opsets=opsets, owner=b.names).nodes(b, nodes, inner)
        return [
            _find(inner, formal, f"Function {function.name!r}") if actual else None
            for formal, actual in zip(function.output, node.output, strict=False)
        ]

    def attribute(self, value: Any, scope: Scope) -> Any:
        if isinstance(value, list):
            return tuple(self.attribute(item, scope) for item in value)
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return self.stored.array(value)
        if isinstance(value, onnx.GraphProto):
            return _OnnxSubgraph(self, value, [scope[name] for name in structure.captures(value)])
        return value.decode() if isinstance(value, bytes) else value

    def isolated(
        self, b: Importer, node: onnx.NodeProto, inputs: Sequence[Value]
    ) -> onnx.ModelProto:
        """A model of `node` alone. Small constants are in it, for ONNX's shape inference."""
        named = list(zip(structure.reads(node), inputs, strict=True))
        graph = helper.make_graph(
            [node],
            "node",
            [helper.make_value_info(name, type_proto(b, value)) for name, value in named],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
            [
                numpy_helper.from_array(value.data, name)
                for name, value in named
                if value.data is not None and value.data.size <= KNOWN_LIMIT
            ],
        )
        graph.node[0].domain = structure.domain_of(node)
        return helper.make_model(
            graph,
            opset_imports=[helper.make_opsetid(*entry) for entry in self.opsets.items()],
            functions=list(self.functions.values()) if structure.bodies(node) else [],
        )


@dataclass
class _OnnxSubgraph:
    reader: _OnnxReader
    proto: onnx.GraphProto
    captures: list[Value]

    def __call__(
        self, b: Importer, inputs: Sequence[Value], captures: Sequence[Value]
    ) -> list[Value]:
        b.require(len(inputs) == len(self.proto.input), f"its body must take {len(inputs)} inputs")
        names = [info.name for info in self.proto.input] + structure.captures(self.proto)
        return self.reader.graph(b, self.proto, dict(zip(names, [*inputs, *captures], strict=True)))


def restored_pending(
    model: bytes, names: tuple[str, ...], op_type: str, constants: Sequence[Value | None]
) -> Pending:
    """A waiting node again, from its `Pending.state`."""
    proto, b = onnx.ModelProto.FromString(model), Importer()
    functions = {structure.function_key(function): function for function in proto.functions}
    reader = _OnnxReader(Stored(proto), functions, structure.opsets_of(proto))
    b.names, b.op_type = names, op_type
    inputs = [constant or b.input("", OBJECT, None) for constant in constants]
    for value, info in zip(inputs, proto.graph.input, strict=True):
        if info.type.WhichOneof("value") not in (None, "tensor_type"):
            b.containers[value] = info.type
    return Pending(b, inputs, functools.partial(reader.convert, proto.graph.node[0]))
