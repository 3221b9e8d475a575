"""Graphs and compiled code as JSON, exactly, for the very compiler that wrote them.

A record is a list of entries. An entry is a plain value, or a list of a kind and the numbers of
the earlier entries that are its parts. The last entry holds the result. Only the kinds that are
named here or by the caller can be written or made, and arrays go into blocks of their own.
"""

from __future__ import annotations

import base64
import dataclasses
import importlib
import json
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np

import fusewright.backends  # noqa: F401  (With it, all our ops are defined.)
from fusewright.engine.store.container import Blocks
from fusewright.errors import UnsupportedError
from fusewright.ir import dims
from fusewright.ir.dims import Atom, Dim
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.guards import Guard
from fusewright.ir.op import OPS, Array, DType, Op, Type

_DEFERRED = "onnx_deferred"
_OPAQUE = (_DEFERRED, "onnx_numpy", "onnx_reference")
"""These are defined only once onnx is imported."""
_OUR_OPS = frozenset([*OPS, *_OPAQUE])
"""Taken as this module is imported, which is before a user can reach `define`."""
_CLASSES = (Graph, Value, Guard, Type)
_PLAIN = frozenset([type(None), bool, int, float, str])


@cache
def _fields(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind))


def _is_fresh(name: str) -> bool:
    return name.startswith("?") and name[1:].isdigit()


class Writer:
    """`classes` are further dataclasses that may occur. With `canonical`, the text cannot be read
    back, and does not depend on how many symbols the process had made before."""

    def __init__(
        self, blocks: Blocks, classes: Iterable[type] = (), *, canonical: bool = False
    ) -> None:
        self._blocks, self._classes, self._canonical = blocks, {*_CLASSES, *classes}, canonical
        self._entries: list[Any] = []
        self._known: dict[object, tuple[int, object]] = {}
        self.foreign_ops = False
        """Whether an op of the user's has occurred."""

    def text(self, result: object) -> bytes:
        try:
            self._entry("result", result)
        except RecursionError:
            raise UnsupportedError("The graph nests too deeply to be stored.") from None
        return json.dumps(self._entries, separators=(",", ":")).encode()

    def _part(self, item: Any) -> int:
        if type(item) is Value and item.node:
            self._part(item.node)
        return self._shared(item)

    def _shared(self, item: Any) -> int:
        """The number of the entry for `item`, which is written if this is its first use."""
        kind = type(item)
        key: tuple[Any, ...]
        if kind is tuple:
            key = "tuple", *map(self._part, item)
        elif kind in _PLAIN:
            key = kind, item.hex() if kind is float else item  # 0.0 and -0.0 are equal.
        elif kind is Dim:
            key = kind, dims.exact_form(item)
        else:
            by_value = isinstance(item, np.dtype) or (kind is Atom and not item.args)
            key = kind, item if by_value else id(item)
        if key not in self._known:
            number = self._raw(key) if kind is tuple else self._write(item)
            self._known[key] = number, item  # While it is held, its id is its own.
        return self._known[key][0]

    def _entry(self, kind: str, *parts: object) -> int:
        return self._raw([kind, *map(self._part, parts)])

    def _raw(self, entry: object) -> int:
        self._entries.append(entry)
        return len(self._entries) - 1

    def _write(self, item: Any) -> int:
        kind: type = type(item)
        if kind in _PLAIN:
            return self._raw(item)
        if kind is Node:
            return self._node(item)
        if kind in self._classes:
            parts = {name: getattr(item, name) for name in _fields(kind)}
            if kind is Value:
                parts["node"] = None  # The node sets it.
            return self._entry(kind.__name__, *parts.values())
        match item:
            case Dim() if self._canonical:  # The order of its parts follows their names.
                terms = sorted((sorted(map(self._part, atoms)), n) for atoms, n in item.terms)
                return self._raw(["dim", terms, self._part(item.bounds)])
            case Dim():
                return self._entry("dim", item.terms, item.bounds)
            case Atom(kind="symbol"):
                hidden = self._canonical and _is_fresh(item.name)
                return self._entry("symbol", "?" if hidden else item.name, item.bounds)
            case Atom():
                return self._entry("atom", item.kind, item.args, item.bounds)
            case np.ndarray() if item.dtype == object:
                return self._entry("objects", item.shape, tuple(item.flat))
            case np.ndarray():
                return self._entry("array", item.dtype, item.shape, *self._blocks.add(item))
            case np.generic():
                return self._entry("scalar", np.asarray(item))
            case np.dtype() if item.names is None:
                return self._entry("dtype", item.name if item.isbuiltin == 2 else item.str)
            case Op() if OPS.get(item.name) is item:
                self.foreign_ops |= item.name not in _OUR_OPS
                return self._entry("op", item.name, item.version)
            case bytes():
                return self._entry("bytes", base64.b64encode(item).decode())
            case Mapping():
                return self._entry("dict", *item.items())
            case list():
                return self._entry("list", *item)
        what = f"op {item.name!r}, which `define` did not make" if kind is Op else kind.__name__
        raise UnsupportedError(f"The graph holds a {what}, and that cannot be stored.")

    def _node(self, node: Node) -> int:
        parts = {name: getattr(node, name) for name in _fields(Node)}
        if node.op.name == _DEFERRED:
            state = node.attrs["pending"].state(node.attrs["model"])
            parts["attrs"] = {**node.attrs, "pending": state}
        written = (
            self._raw(["tuple", *map(self._shared, part)])
            if name == "outputs"
            else self._part(part)
            for name, part in parts.items()
        )
        return self._raw(["Node", *written])


def read(text: bytes, block: Callable[[int, int], Array], classes: Iterable[type] = ()) -> Any:
    """What `Writer.text` was given. `block` gives the bytes at an offset, of a size.

    Nothing is checked here, so the text must be trusted.
    """

    def array(dtype: DType, shape: tuple[int, ...], offset: int, size: int, start: int) -> Array:
        return np.ndarray(shape, dtype, block(offset, size), start)

    makers: dict[str, Callable[..., Any]] = {
        **{kind.__name__: kind for kind in (*_CLASSES, *classes)},
        **_MAKERS,
        "array": array,
    }
    made: list[Any] = []
    part = made.__getitem__
    for entry in json.loads(text):
        made.append(makers[entry[0]](*map(part, entry[1:])) if type(entry) is list else entry)
    return made[-1]


def _symbol(name: str, bounds: dims.Bounds) -> Atom:
    """One that the writing process made up would clash with this one's, so it gets a new key."""
    (atom,) = (dims.fresh(*bounds) if _is_fresh(name) else dims.symbol(name, *bounds)).symbols
    return atom if atom.name == name else Atom(atom.key, "symbol", (), bounds, name)


def _dim(terms: Iterable[tuple[dims.Monomial, int]], bounds: dims.Bounds) -> dims.Size:
    """New keys put the atoms in another order."""
    return dims.within(dims.from_terms([(tuple(sorted(m)), c) for m, c in terms]), *bounds)


def _node(*parts: Any) -> Node:
    node = Node(*parts)
    for value in node.outputs:
        value.node = node
    if node.op.name == _DEFERRED:
        from fusewright.formats.onnx.reader import restored_pending

        pending = restored_pending(node.attrs["model"], *node.attrs["pending"])
        node.attrs = {**node.attrs, "pending": pending}
    return node


def _op(name: str, version: int) -> Op:
    if name in _OPAQUE:
        importlib.import_module("fusewright.formats.onnx.reader")
    if name not in OPS or OPS[name].version != version:
        raise UnsupportedError(
            f"The engine uses version {version} of the op {name!r}. Define that op first."
        )
    return OPS[name]


def _dtype(name: str) -> DType:
    if name[0].isalpha():
        importlib.import_module("ml_dtypes")
    return np.dtype(name)


def _objects(shape: tuple[int, ...], elements: tuple[Any, ...]) -> Array:
    return np.fromiter(elements, object, len(elements)).reshape(shape)


_MAKERS: dict[str, Callable[..., Any]] = {
    "tuple": lambda *items: items,
    "symbol": _symbol,
    "atom": dims.compound,
    "dim": _dim,
    "Node": _node,
    "op": _op,
    "dtype": _dtype,
    "objects": _objects,
    "scalar": lambda array: array[()],
    "bytes": base64.b64decode,
    "dict": lambda *items: dict(items),
    "list": lambda *items: list(items),
    "result": lambda result: result,
}
