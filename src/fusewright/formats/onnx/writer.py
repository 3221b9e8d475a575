"""From a graph to standard ONNX."""

from __future__ import annotations

import contextlib
import functools
import os
from collections import ChainMap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import helper, numpy_helper

from fusewright.atomic import replacing
from fusewright.errors import UnsupportedError
from fusewright.formats.element_types import elem_type_of
from fusewright.formats.onnx import structure
from fusewright.formats.onnx.spelling import KEPT_WHOLE, OMITTED, spelled
from fusewright.ir import dims
from fusewright.ir.dims import Atom, Dim, Shape, Size
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.op import Array, DType

OPSET = 20
"""The opset that is written, unless the graph holds an op that came later. From 21 on, ONNX
Runtime's optimizer refuses some graphs with int8 activations."""
EMBEDDED_LIMIT = 2**31 - 2**26
"""Weights of more bytes than this go into a second file: protobuf stops at 2 GB."""


@dataclass
class _ModelWriter:
    """What the graphs of one model share."""

    opsets: dict[str, int] = field(default_factory=lambda: {"": OPSET})
    taken: set[str] = field(default_factory=set)
    node_names: set[str] = field(default_factory=set)
    weights: dict[str, Array] = field(default_factory=dict)
    constants: dict[Any, str] = field(default_factory=dict)
    containers: dict[str, onnx.TypeProto] = field(default_factory=dict)

    def constant(self, data: Array, name: str = "") -> str:
        small = not name and data.size <= 64 and data.dtype != object
        key = (data.dtype, data.shape, data.tobytes()) if small else (id(data), name)
        if key not in self.constants:
            self.constants[key] = _unique(name or "constant", self.taken)
            self.weights[self.constants[key]] = data
        return self.constants[key]


def _unique(name: str, taken: set[str]) -> str:
    while name in taken:
        name = f"{name}_{len(taken)}"
    taken.add(name)
    return name


class _GraphWriter:
    """The nodes of the main graph or of one body."""

    def __init__(self, model: _ModelWriter, outer: _GraphWriter | None = None) -> None:
        self.model, self.nodes, self.label = model, list[onnx.NodeProto](), ""
        self.sizes: ChainMap[Size, str] = outer.sizes.new_child() if outer else ChainMap()
        self.sources: ChainMap[Atom, tuple[str, str, int]] = ChainMap(
            {}, *outer.sources.maps if outer else ()
        )
        """Where a symbol is read: ("Shape", tensor, axis) or ("Flatten", tensor, element)."""

    def emit(
        self, op_type: str, inputs: Iterable[str], outputs: Sequence[str] = (), **attrs: Any
    ) -> str:
        outputs = outputs or [_unique(op_type.lower(), self.model.taken)]
        name = _unique(self.label or op_type, self.model.node_names)
        self.nodes.append(helper.make_node(op_type, list(inputs), outputs, name, **attrs))
        return outputs[0]

    def integers(self, *numbers: Size) -> str:
        return self.model.constant(np.array(numbers, np.int64))

    def size(self, size: Size) -> str:
        """A tensor of shape [1] that holds `size`."""
        if not isinstance(size, Dim):
            return self.integers(size)
        if size not in self.sizes and size.atom:
            self.sizes[size] = self.atom(size.atom)
        if size not in self.sizes:
            products = (
                [a.dim for a in atoms] + [n] * (n != 1 or not atoms) for atoms, n in size.terms
            )
            terms = (self.chain("Mul", map(self.size, factors)) for factors in products)
            self.sizes[size] = self.chain("Add", terms)
        return self.sizes[size]

    def chain(self, op_type: str, names: Iterable[str]) -> str:
        return functools.reduce(lambda x, y: self.emit(op_type, [x, y]), names)

    def atom(self, atom: Atom) -> str:
        if atom.kind == "symbol":
            if atom not in self.sources:
                raise UnsupportedError(f"The size {atom.name!r} is the length of no input's axis.")
            how, name, index = self.sources[atom]
            if how == "Shape":
                return self.emit("Shape", [name], start=index, end=index + 1)
            wide = self.emit("Cast", [name], to=onnx.TensorProto.INT64)
            flat = self.emit("Reshape", [wide, self.integers(-1)])
            return self.emit("Gather", [flat, self.integers(index)])
        args = [self.size(argument) for argument in atom.args]
        if atom.kind in ("min", "max"):
            return self.emit(atom.kind.title(), args)
        if atom.kind == "broadcast":
            return functools.reduce(
                lambda x, y: self.emit("Where", [self.emit("Equal", [x, self.size(1)]), y, x]), args
            )
        top, bottom = args
        if dims.bounds(atom.args[1])[0] < 1:
            bottom = self.emit("Max", [bottom, self.size(1)])
        if dims.bounds(atom.args[0])[0] < 0:
            top = self.emit("Sub", [top, self.emit("Mod", [top, bottom])])
        return self.emit("Div", [top, bottom])

    def learn(self, value: Value, name: str) -> None:
        """Note the symbols that can be read off `value`."""
        for axis, size in enumerate(value.shape):
            if (atom := dims.symbol_in(size)) and atom not in self.sources:
                self.sources[atom] = "Shape", name, axis

    def graph(
        self, graph: Graph, inputs: Sequence[str], outputs: Sequence[str], own: int
    ) -> onnx.GraphProto:
        """Write `graph`. Its first `own` inputs are its own; the rest name outer graphs' values."""
        graph = spelled(graph)
        names = dict(zip(graph.inputs, inputs, strict=True)) | {OMITTED: ""}
        results = list(zip(graph.outputs.values(), outputs, strict=True))
        wanted = {v: name for v, name in results[::-1] if v.node and v.node.op.name != "Bind"}
        for value in graph.inputs:
            self.learn(value, names[value])

        def name_of(value: Value) -> str:
            if value not in names and value.data is not None:
                return self.model.constant(value.data, value.name)
            return names[value]

        for node in graph.nodes:
            self.label = node.names[0] if node.names else ""
            operands = [name_of(value) for value in node.inputs]
            for value in node.outputs:
                fresh = value.name or f"{self.label or node.op.name}_output"
                names[value] = wanted.get(value) or _unique(fresh, self.model.taken)
            if node.op.name == "Bind":
                names[node.output] = operands[0]
                self.sources.update(
                    {a: ("Flatten", operands[0], i) for i, a in enumerate(node.defines)}
                )
            else:
                self.node(node, operands, [names[value] for value in node.outputs])
            for value in node.outputs if node.defines else ():
                self.learn(value, names[value])
        self.label = ""
        for value, name in results:
            if (source := name_of(value)) != name:
                self.emit("Identity", [source], [name])
                self.same_kind([name], [source])
        declared = [self.info(v, n) for v, n in zip(graph.inputs[:own], inputs, strict=False)]
        return helper.make_graph(self.nodes, "graph", declared, [self.info(*r) for r in results])

    def same_kind(self, names: Sequence[str], sources: Sequence[str]) -> None:
        known = self.model.containers
        known.update({n: known[s] for n, s in zip(names, sources, strict=False) if s in known})

    def info(self, value: Value, name: str) -> onnx.ValueInfoProto:
        if name in self.model.containers:
            return helper.make_value_info(name, self.model.containers[name])
        if value.dtype == object and not value.ranked:
            return onnx.ValueInfoProto(name=name)
        shape = [size if isinstance(size, int) else _dim_name(size) for size in value.shape]
        return helper.make_tensor_value_info(
            name, elem_type_of(value.dtype), shape if value.ranked else None
        )

    def node(self, node: Node, inputs: list[str], outputs: list[str]) -> None:
        attrs = {name: attr for name, attr in node.attrs.items() if name != "types"}
        match node.op.name:
            case "Sizes":
                self.sizes_tensor(outputs, **attrs)
            case "If" | "Loop" | "Scan":
                self.control(node, inputs, outputs)
            case name if name in KEPT_WHOLE:
                self.verbatim(onnx.ModelProto.FromString(attrs["model"]), inputs, outputs)
            case op_type if "domain" in attrs:
                self.model.opsets.setdefault(attrs["domain"], 1)
                self.emit(op_type, inputs, outputs, **attrs)
            case op_type:
                needed = _opset_for(op_type, node.inputs[0].dtype, node.output.dtype)
                self.model.opsets[""] = max(self.model.opsets[""], needed)
                real = {
                    k: float(attrs[k]) for k in ("alpha", "beta", "gamma", "epsilon") if k in attrs
                }
                self.emit(op_type, inputs, outputs, **attrs | real)

    def sizes_tensor(self, outputs: list[str], values: Shape, shape: Shape, dtype: DType) -> None:
        name = self.emit("Concat", [self.size(size) for size in values], axis=0)
        if len(shape) != 1:
            name = self.emit("Reshape", [name, self.integers(*shape)])
        if dtype != np.int64:
            self.emit("Cast", [name], to=elem_type_of(dtype))
        self.nodes[-1].output[:] = outputs

    def control(self, node: Node, inputs: list[str], outputs: list[str]) -> None:
        op_type, states = node.op.name, node.attrs.get("states", 0)
        sequences = node.attrs.get("sequences", 0)
        passed = {"If": 1, "Loop": 2 + states, "Scan": states + sequences}[op_type]
        own = 0 if op_type == "If" else passed
        attrs: dict[str, Any] = {"num_scan_inputs": sequences} if sequences else {}
        for key, body in node.attrs.items():
            if isinstance(body, Graph):
                formal = [_unique("body_input", self.model.taken) for _ in range(own)]
                results = [_unique("body_output", self.model.taken) for _ in body.outputs]
                self.same_kind(formal, inputs)
                scope = _GraphWriter(self.model, self)
                attrs[key] = scope.graph(body, formal + inputs[passed:], results, own)
                self.same_kind(outputs, results[op_type == "Loop" :])
        self.emit(op_type, inputs[:passed], outputs, **attrs)

    def verbatim(self, model: onnx.ModelProto, inputs: list[str], outputs: list[str]) -> None:
        """Add the node that `model` holds, in this model's opset and under its names."""
        from onnx import inliner, version_converter

        target, (node,) = self.model.opsets[""], model.graph.node
        old = structure.opsets_of(model).get("", target)
        ends = [*model.graph.input, *model.graph.output]
        names = dict(zip((info.name for info in ends), inputs + outputs, strict=True))
        for info in ends:
            if info.type.WhichOneof("value") not in (None, "tensor_type"):
                self.model.containers[names[info.name]] = info.type
        model = inliner.inline_local_functions(model) if model.functions else model
        for each in structure.all_nodes(model.graph.node):
            version = structure.opsets_of(model).get(each.domain, 1)
            schema = structure.schema_of(each.domain, each.op_type, version)
            needed = schema.since_version if schema and not each.domain else version
            self.model.opsets[each.domain] = max(self.model.opsets.get(each.domain, 1), needed)
        if old < target and not node.domain:
            try:
                model = version_converter.convert_version(model, target)
            except (RuntimeError, version_converter.ConvertError) as error:
                raise UnsupportedError(
                    f"Node {self.label!r} cannot be written in opset {target} ({error}). Export "
                    "the model with a newer opset."
                ) from error
        for tensor in model.graph.initializer:
            if tensor.name not in names:
                names[tensor.name] = self.model.constant(numpy_helper.to_array(tensor))
        for each in structure.all_nodes(model.graph.node):
            each.name = _unique(self.label or each.op_type, self.model.node_names)
        structure.rename(
            model.graph, functools.cache(lambda n: names.get(n) or _unique(n, self.model.taken))
        )
        self.nodes += model.graph.node


@functools.cache
def _opset_for(op_type: str, dtype: DType, result: DType) -> int:
    """The first opset, of those that are written, in which the op maps `dtype` to `result`."""
    names = (onnx.TensorProto.DataType.Name(elem_type_of(each)).lower() for each in (dtype, result))
    takes, gives = (f"tensor({name})" for name in names)
    for version in range(OPSET, onnx.defs.onnx_opset_version() + 1):
        schema = structure.schema_of("", op_type, version)
        if schema and takes in schema.inputs[0].types and gives in schema.outputs[0].types:
            return version
    raise UnsupportedError(f"ONNX has no {op_type} for {dtype}. Cast its input to another type.")


def _dim_name(size: Dim) -> str | None:
    atom = dims.symbol_in(size)
    return atom.name if atom and not atom.name.startswith("?") else None


def without_weights(graph: Graph) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """`graph` as a model that lacks its initializers, and those by name."""
    inputs, outputs, version = [value.name for value in graph.inputs], list(graph.outputs), 0
    for name, value in graph.outputs.items():
        if name in inputs and value is not graph.inputs[inputs.index(name)]:
            raise UnsupportedError(f"ONNX cannot name both an input and a result {name!r}.")
    shared = _ModelWriter()
    # An op that raises the opset changes how others are written, so the writing starts over.
    while version != shared.opsets[""]:
        version = shared.opsets[""]
        shared = _ModelWriter({"": version}, {*inputs, *outputs})
        proto = _GraphWriter(shared).graph(graph, inputs, outputs, len(inputs))
    opsets = [helper.make_opsetid(*entry) for entry in shared.opsets.items()]
    model = helper.make_model(proto, opset_imports=opsets, producer_name="fusewright")
    model.ir_version = helper.find_min_ir_version_for(opsets, ignore_unknown=True)
    helper.set_model_props(model, dict(graph.metadata))
    return model, shared.weights


def _embed(model: onnx.ModelProto, weights: dict[str, Array]) -> onnx.ModelProto:
    for name, data in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(data, name))
    return model


def to_onnx(graph: Graph) -> onnx.ModelProto:
    """`graph` as a standard ONNX model, with its weights inside."""
    return _embed(*without_weights(graph))


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Write `graph` as standard ONNX. A file that is there stays whole if this fails."""
    path = Path(path)
    model, weights = without_weights(graph)
    with contextlib.ExitStack() as drafts:
        draft = drafts.enter_context(replacing(path))
        if sum(data.nbytes for data in weights.values()) > EMBEDDED_LIMIT:
            large = [n for n, x in weights.items() if x.nbytes >= 1024 and x.dtype != object]
            beside = Path(f"{path}.data")
            with drafts.enter_context(replacing(beside)).open("xb") as file:
                _write_weights(file, beside.name, model, {n: weights.pop(n) for n in large})
        draft.write_bytes(_embed(model, weights).SerializeToString())


def _write_weights(
    file: BinaryIO, location: str, model: onnx.ModelProto, weights: dict[str, Array]
) -> None:
    for name, data in weights.items():
        file.write(bytes(-file.tell() % 64))
        offset, plain = file.tell(), data.dtype.isbuiltin == 1
        raw = np.ascontiguousarray(data).data if plain else numpy_helper.from_array(data).raw_data
        add_external(model, name, data, location=location, offset=offset, length=file.write(raw))


def add_external(model: onnx.ModelProto, name: str, data: Array, **where: object) -> None:
    """Add an initializer whose data lies outside `model`."""
    tensor = model.graph.initializer.add(name=name, dims=data.shape)
    tensor.data_type, tensor.data_location = elem_type_of(data.dtype), tensor.EXTERNAL
    for key, value in where.items():
        tensor.external_data.add(key=key, value=str(value))
