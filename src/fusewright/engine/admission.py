"""The checks that stand between an engine's callers and generated code."""

from __future__ import annotations

import functools
from collections.abc import Container, Mapping
from typing import Any, Literal

import numpy as np

from fusewright.engine.shapes import layout_hint
from fusewright.errors import InputError
from fusewright.ir import dims
from fusewright.ir.dims import Atom
from fusewright.ir.graph import Graph, Value
from fusewright.ir.guards import GuardError
from fusewright.ir.op import Array, DType
from fusewright.ir.text import interval, show_shape
from fusewright.runtime.lending import Lent
from fusewright.runtime.schedule import HOST, SHAPES_KEPT, Residence


class Admission:
    """Turns what a caller gives into the arrays that a graph takes, or raises an InputError."""

    def __init__(
        self, graph: Graph, residence: Residence = HOST, lendable: Container[str] = ()
    ) -> None:
        self.graph, self._residence, self._lendable = graph, residence, lendable
        self._names = {value.name for value in graph.inputs}
        kinds: dict[object, int] = {}
        self._alike = [kinds.setdefault(x.type, i) for i, x in enumerate(graph.inputs)]
        """For each input, the first of the same type. A decoder has many such."""
        self._check_shapes = functools.lru_cache(SHAPES_KEPT)(self._check_unlike)

    def _check_unlike(self, shapes: tuple[tuple[int, ...], ...]) -> None:
        triples = enumerate(zip(self.graph.inputs, shapes, self._alike, strict=True))
        _check_shapes([(x, s) for i, (x, s, first) in triples if i == first or s != shapes[first]])

    def admit(self, inputs: Mapping[str, Any]) -> list[Any]:
        if self.graph.defaults and isinstance(inputs, Mapping):
            inputs = {**self.graph.defaults, **inputs}
        if (
            not (type(inputs) is dict or isinstance(inputs, Mapping))
            or inputs.keys() != self._names
        ):
            raise _wrong_names(self.graph, inputs)
        arrays = []
        for value in self.graph.inputs:
            array = inputs[value.name]
            kind = type(array)
            ready = kind is np.ndarray or (kind is Lent and value.name in self._lendable)
            ready = ready and array.dtype == value.dtype
            array = array if ready else self._adopted(value, array)
            arrays.append(array if value.shape else as_declared(value, array))
        self._check_shapes(tuple([getattr(array, "shape", ()) for array in arrays]))
        return arrays

    def _adopted(self, value: Value, given: Any) -> Any:
        """An array on the engine's device stays there, and so must have the right dtype."""
        try:
            array = self._residence.adopt(given)
        except InputError as error:
            raise InputError(f"Input {value.name!r}: {error}") from None
        if array is None:
            return _as_array(value, given)
        if array.dtype != value.dtype:
            raise InputError(
                f"Input {value.name!r}: expected dtype {value.dtype}, got {array.dtype} on the "
                "device. Convert it there first."
            )
        return array


def as_declared(value: Value, given: Array) -> Array:
    """An array of shape [1] may stand for a scalar."""
    scalar = value.ranked and not value.shape and type(given) is np.ndarray
    return given.reshape(()) if scalar and given.shape == (1,) else given


def _wrong_names(graph: Graph, inputs: object) -> InputError:
    expected = [value.name for value in graph.inputs]
    if not isinstance(inputs, Mapping):
        return InputError(
            f"run() takes a dict with the keys {expected}, not a {type(inputs).__name__}."
        )
    problems = [f"Input {name!r} is missing." for name in expected if name not in inputs]
    problems += [f"The model has no input {name!r}." for name in inputs if name not in expected]
    return InputError(f"{' '.join(problems)} Expected {expected}, got {list(inputs)}.")


def _as_array(value: Value, given: Any) -> Any:
    """`given` as a plain array of the input's dtype.

    An array of integers does not become floats, or the reverse: such pixels or token ids have
    usually missed a step. The numbers in a list have no type to go by.
    """
    if value.dtype == object and not value.ranked:
        return given
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"Input {value.name!r}: expected an array of {value.dtype}: {error}"
        ) from None
    if array.dtype.newbyteorder("=") == value.dtype or (
        value.dtype == object and array.dtype.kind in "SU"
    ):
        return array.astype(value.dtype, copy=False)
    kinds = _kind(array.dtype), _kind(value.dtype)
    if all(kinds) and (kinds[0] == kinds[1] or not hasattr(given, "dtype")):
        return converted(value, array)
    got = array.dtype if hasattr(given, "dtype") else f"{type(given).__name__} of {array.dtype}"
    raise InputError(
        f"Input {value.name!r}: expected dtype {value.dtype}, got {got}. "
        f"Convert it with np.asarray(..., {str(value.dtype)!r}), if that is what you mean."
    )


def converted(value: Value, array: Array) -> Array:
    """Numbers in the input's dtype, where nothing but precision is at stake."""
    if array.dtype == value.dtype or not (_kind(array.dtype) and _kind(value.dtype)):
        return array
    with np.errstate(all="ignore"):
        if array.dtype.isbuiltin == 2:  # The narrow formats do not all convert to each other.
            array = array.astype(np.float64)
        result = array.astype(value.dtype)
        if _kind(value.dtype) == "whole":
            changed = result != array
        else:
            changed = np.isfinite(result) != np.isfinite(array)
    if changed.any():
        at = np.unravel_index(changed.argmax(), array.shape)
        raise InputError(
            f"Input {value.name!r}: expected {value.dtype}, which cannot hold the value "
            f"{array[at]} at {show_shape(at)}. Mend the data, or round or clip it first."
        )
    return result


@functools.cache
def _kind(dtype: DType) -> Literal["whole", "float"] | None:
    """The names cover the narrow formats too, such as bfloat16 and int4."""
    if dtype.name.startswith(("bool", "int", "uint")):
        return "whole"
    return "float" if dtype.name.startswith(("float", "bfloat")) else None


def _check_shapes(inputs: list[tuple[Value, tuple[int, ...]]]) -> None:
    seen: dict[Atom, tuple[int, str]] = {}
    for value, shape in inputs:
        if not value.ranked:
            continue
        if len(shape) != value.rank:
            raise InputError(
                f"Input {value.name!r}: expected rank {value.rank}, "
                f"shape {show_shape(value.shape)}, got rank {len(shape)}, "
                f"shape {show_shape(shape)}.{layout_hint(value.shape, shape)}"
            )
        for axis, (size, actual) in enumerate(zip(value.shape, shape, strict=True)):
            low, high = dims.bounds(size)
            if not low <= actual <= high:
                raise InputError(
                    f"Input {value.name!r}: expected {_allowed(value)}, got {show_shape(shape)}: "
                    f"axis {axis} must be {interval(low, high)}, not {actual}."
                    f"{layout_hint(value.shape, shape)}"
                )
            if atom := dims.symbol_in(size):
                first, source = seen.setdefault(atom, (actual, value.name))
                if first != actual:
                    raise InputError(
                        f"Input {value.name!r}: expected shape {show_shape(value.shape)} with "
                        f"{atom.name!r} = {first}, as in {source!r}, got {show_shape(shape)}."
                    )


def _allowed(value: Value) -> str:
    symbols = dims.symbols_of(value.shape)
    if all(atom.bounds == (0, dims.MAX_SIZE) for atom in symbols):
        return f"shape {show_shape(value.shape)}"
    lows, highs = zip(*map(dims.bounds, value.shape), strict=True)
    return f"a shape in the range {show_shape(lows)} to {show_shape(highs)}"


def blame(graph: Graph, arrays: list[Any], error: GuardError) -> InputError:
    """Name the inputs whose sizes the failed guard depends on."""
    involved = [
        f"{value.name!r} of shape {show_shape(array.shape)}"
        for value, array in zip(graph.inputs, arrays, strict=True)
        if dims.symbols_of(value.shape) & error.guard.symbols
    ]
    return InputError(
        f"The model cannot take input {' with '.join(involved) or 'like this'}. {error}"
    )
