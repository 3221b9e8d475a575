"""The ops that keep an ONNX node whole.

`onnx_numpy` runs it as NumPy code of ours, and `onnx_reference` in ONNX's reference implementation.
`onnx_deferred` converts it at run time, because its axes or the rank of an input arrive as data.
"""

from __future__ import annotations

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from fusewright.errors import FusewrightError, InputError, ModelError, UnsupportedError
from fusewright.forking import new_lock
from fusewright.formats.converters.importer import OBJECT, Importer, NeedsData
from fusewright.formats.element_types import dtype_of, elem_type_of
from fusewright.formats.onnx import numpy_forms, structure
from fusewright.ir import dims
from fusewright.ir.builder import Builder
from fusewright.ir.graph import Graph, Value
from fusewright.ir.guards import Checks
from fusewright.ir.op import DType, Type, define

Outputs = tuple[tuple[DType, tuple[int | None, ...] | None], ...]
"""Each output's dtype and shape. None stands for a size or a rank that only running reveals."""

Runner = Callable[[str, bytes], Callable[..., Any]]

CACHED_GRAPHS = 32
"""How many conversions of one deferred node are kept."""
_LOCK = new_lock()


def type_proto(b: Importer, value: Value) -> onnx.TypeProto:
    if value in b.containers:
        return b.containers[value]
    shape = [size if isinstance(size, int) else None for size in value.shape]
    return helper.make_tensor_type_proto(elem_type_of(value.dtype), shape if value.ranked else None)


def add_opaque(
    b: Importer, op: str, inputs: Sequence[Value], model: onnx.ModelProto, **attrs: Any
) -> tuple[Value, ...]:
    """Add a node for `model`, which holds one ONNX node, typed by ONNX's own inference."""
    model = onnx.shape_inference.infer_shapes(model)
    outputs: list[Any] = []
    for info in model.graph.output:
        tensor, kind = info.type.tensor_type, info.type.WhichOneof("value")
        if kind not in (None, "tensor_type"):
            outputs.append((OBJECT, None))
            continue
        b.require(tensor.elem_type or op == DEFERRED.name, "its inputs or attributes do not fit")
        sizes = tuple(d.dim_value if d.HasField("dim_value") else None for d in tensor.shape.dim)
        dtype = dtype_of(tensor.elem_type or model.graph.input[0].type.tensor_type.elem_type)
        outputs.append((dtype, sizes if tensor.HasField("shape") else None))
    results = b.ops(
        op,
        *inputs,
        model=model.SerializeToString(),
        outputs=outputs,
        **{"op_type": b.op_type} | attrs,
    )
    for value, info in zip(results, model.graph.output, strict=True):
        if info.type.WhichOneof("value") not in (None, "tensor_type"):
            b.containers[value] = info.type
    return results


def _opaque_type(c: Checks, *inputs: Value, outputs: Outputs, **_: Any) -> list[Type]:
    return [
        Type(dtype, tuple(c.fresh() if n is None else n for n in shape or ()), shape is not None)
        for dtype, shape in outputs
    ]


@functools.lru_cache(256)
def _evaluator(op_type: str, model: bytes) -> Callable[..., Any]:
    from onnx.reference import ReferenceEvaluator

    from fusewright.formats.onnx.corrections import CORRECTED

    evaluator = ReferenceEvaluator(onnx.ModelProto.FromString(model), new_ops=CORRECTED)

    def run(*arrays: Any) -> Any:
        with _LOCK:
            return evaluator.run(None, dict(zip(evaluator.input_names, arrays, strict=True)))

    return run


def _run(runner: Runner, *arrays: Any, op_type: str, model: bytes, outputs: Outputs) -> Any:
    run = runner(op_type, model)
    try:
        results = run(*arrays)
    except Exception as error:  # The reference reports bad arguments with any kind of error.
        reason = f"{type(error).__name__}: {error}"
        raise InputError(f"A {op_type} node cannot run on its inputs ({reason}).") from error
    for result, (_, shape) in zip(results, outputs, strict=True):
        if shape is not None and not _fits(np.shape(result), shape):
            raise ModelError(f"A {op_type} node gave shape {np.shape(result)} and not {shape}.")
    return tuple(results)


def _fold(
    runner: Runner, b: Builder, *inputs: Value, outputs: Outputs, **attrs: Any
) -> list[Value] | None:
    if attrs["op_type"] == "Dropout" or any(dtype == OBJECT for dtype, _ in outputs):
        return None
    if any(value.data is None for value in inputs):
        return None
    try:
        results = _run(runner, *(value.data for value in inputs), outputs=outputs, **attrs)
    except FusewrightError:
        return None  # The node stays, and reports the error if it ever runs.
    return [b.constant(x, dtype) for x, (dtype, _) in zip(results, outputs, strict=True)]


def _fits(actual: Sequence[int], shape: Sequence[int | None]) -> bool:
    pairs = zip(actual, shape, strict=False)
    return len(actual) == len(shape) and all(size in (None, got) for got, size in pairs)


class Pending:
    """A node that waits to be converted, with the graphs that it has been converted to."""

    def __init__(
        self, b: Importer, inputs: Sequence[Value], convert: Callable[..., Sequence[Value]]
    ) -> None:
        self.convert, self.names, self.op_type = convert, b.names, b.op_type
        self.constants = [value if value.data is not None else None for value in inputs]
        self.containers = [b.containers.get(value) for value in inputs]
        self.read: frozenset[int] = frozenset()
        """The inputs whose elements the conversion has turned out to need."""
        self.exact = False
        """Whether it has turned out to need the sizes of axes too, and not only ranks."""
        self.graphs: OrderedDict[Hashable, Graph] = OrderedDict()

    def __repr__(self) -> str:
        return f"<{self.op_type}>"

    def state(self, model: bytes) -> tuple[Any, ...]:
        """What the reader's `restored_pending` needs besides the node's attribute `model`."""
        for node in structure.all_nodes(onnx.ModelProto.FromString(model).graph.node):
            tensors = (t for a in node.attribute for t in (a.t, *a.tensors, *a.g.initializer))
            if any(tensor.data_location == tensor.EXTERNAL for tensor in tensors):
                raise UnsupportedError(
                    f"Node {self.names[0]!r} reads weights from another file as it runs. Export "
                    "the model with those weights inside."
                )
        return self.names, self.op_type, tuple(self.constants)

    def build(self, b: Importer, inputs: Sequence[Value]) -> Sequence[Value]:
        b.names = self.names
        b.containers.update({v: t for v, t in zip(inputs, self.containers, strict=True) if t})
        return self.convert(b, inputs)

    def graph(self, arrays: Sequence[Any], outputs: Outputs) -> Graph:
        with _LOCK:
            while (key := self._signature(arrays)) not in self.graphs:
                try:
                    self.graphs[key] = self._convert(arrays, outputs)
                except NeedsData as need:
                    self._learn(need)
            self.graphs.move_to_end(key)
            if len(self.graphs) > CACHED_GRAPHS:
                self.graphs.popitem(last=False)
            return self.graphs[key]

    def _shape(self, number: int, x: Any) -> tuple[int | None, ...] | None:
        """The sizes of an input that a conversion is made for, with None where any will do.

        A short vector of integers may be a shape, so its length counts.
        """
        if self.containers[number]:
            return None
        short = x.dtype.kind == "i" and x.ndim == 1 and x.size <= 16
        fixed = self.exact or number in self.read or short
        return tuple(size if fixed or size < 2 else None for size in x.shape)

    def _signature(self, arrays: Sequence[Any]) -> Hashable:
        return tuple(
            (self._shape(i, x), x.tobytes() if i in self.read else None)
            for i, x in enumerate(arrays)
        )

    def _learn(self, need: NeedsData) -> None:
        if need.input is not None and need.input not in self.read:
            self.read |= {need.input}
        elif not self.exact:
            self.exact = True
        else:
            raise ModelError(f"Node {self.names[0]!r} lacks an argument that it needs.")

    def _convert(self, arrays: Sequence[Any], outputs: Outputs) -> Graph:
        b, operands = Importer(), []
        for number, x in enumerate(arrays):
            shape = self._shape(number, x)
            sizes = [
                dims.symbol(f"x{number}_dim{axis}", 2) if size is None else size
                for axis, size in enumerate(shape or ())
            ]
            value = b.input(f"x{number}", *(OBJECT, None) if shape is None else (x.dtype, sizes))
            value = b.constant(x.copy()) if number in self.read else value
            operands.append(self.constants[number] or value)
        try:
            results = self.build(b, operands)
        except NeedsData as need:
            source = need.value
            while source and source.node and source.node.inputs:
                source = source.node.inputs[0]
            need.input = operands.index(source) if source in operands else None
            raise
        for value, (dtype, shape) in zip(results, outputs, strict=True):
            fits = shape is None or not value.ranked or value.rank == len(shape)
            b.require(fits and value.dtype == dtype, "its result is not of the inferred type")
            for got, size in zip(value.shape, shape or (), strict=False):
                b.equal(got, got if size is None else size, "an axis of the result")
        return b.finish(results)


def _resolve(b: Builder, *inputs: Value, pending: Pending, **_: Any) -> Sequence[Value] | None:
    scratch = Importer()
    try:
        results = pending.build(scratch, inputs)
    except NeedsData:
        return None
    b.nodes += scratch.nodes
    b.guards.update(scratch.guards)
    return results


DEFERRED = define(
    "onnx_deferred",
    infer=_opaque_type,
    resolve=_resolve,
    specialize=lambda *arrays, pending, outputs, **_: pending.graph(arrays, outputs),
    folding="never",
    accepts_unranked=True,
)
IN_NUMPY, FALLBACK = (
    define(
        name,
        infer=_opaque_type,
        reference=functools.partial(_run, runner),
        resolve=functools.partial(_fold, runner),
        folding="random",
        accepts_unranked=True,
    )
    for name, runner in (("onnx_numpy", numpy_forms.runner), ("onnx_reference", _evaluator))
)
