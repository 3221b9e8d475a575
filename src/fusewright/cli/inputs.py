"""The data that a command runs a model on: what `--input` names, and random data for the rest."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np

from fusewright.engine.samples import sample_inputs
from fusewright.engine.shapes import Shapes
from fusewright.errors import InputError
from fusewright.formats.tensors import Tensors, parse_json, read_tensors
from fusewright.ir.graph import Graph, Value
from fusewright.ir.op import Array
from fusewright.ir.text import show_shape


def gather_inputs(
    graph: Graph, texts: Iterable[str] | None, shapes: Shapes, seed: int = 0
) -> tuple[Tensors, list[str]]:
    """Data for every input of `graph`, and the names of those for which it was made up."""
    given = read_inputs(graph, texts)
    missing = [value.name for value in graph.inputs if value.name not in given]
    known = {**shapes, **{name: array.shape for name, array in given.items()}}
    made = sample_inputs(graph, known, seed) if missing else {}
    return made | given, [name for name in missing if name not in graph.defaults]


def describe_made_up(inputs: Mapping[str, Array], made_up: Iterable[str]) -> str:
    alike: dict[str, list[str]] = {}
    for name in made_up:
        alike.setdefault(show_shape(inputs[name].shape), []).append(name)
    listed = "; ".join(f"{', '.join(names)} {shape}" for shape, names in alike.items())
    return f"Random data for {listed}.\nChoose your own with --shape or --input."


def read_inputs(graph: Graph, texts: Iterable[str] | None) -> Tensors:
    """The data that the `--input` options name. Unnamed tensors fill the other inputs in order."""
    values = {value.name: value for value in graph.inputs}
    named: Tensors = {}
    unnamed: list[Array] = []
    for text in texts or ():
        name, tensors = _read(text, values)
        if name and name not in tensors and len(tensors) != 1:
            raise InputError(f"--input {text!r} holds {list(tensors)}, and none is named {name!r}.")
        if name:
            tensors = {name: tensors[name] if name in tensors else tensors.popitem()[1]}
        elif len(tensors) == 1 and tensors.keys() <= {"", "arr_0"} - values.keys():
            unnamed.append(tensors.popitem()[1])
        named |= tensors
    if unknown := [name for name in named if name not in values]:
        raise InputError(f"The model has no input {unknown[0]!r}. Its inputs are {list(values)}.")
    free = [name for name in values if name not in named]
    if len(unnamed) > len(free):
        raise InputError(f"--input gives too many tensors. The inputs are {list(values)}.")
    named |= zip(free, unnamed, strict=False)
    return {name: converted(values[name], array) for name, array in named.items()}


def _read(text: str, inputs: Iterable[str]) -> tuple[str, Tensors]:
    """Names and paths may both hold "=", so the model's own names are tried first."""
    name = max((name for name in inputs if text.startswith(f"{name}=")), key=len, default="")
    if not name and "=" in text and not os.path.exists(text):
        name = text.partition("=")[0]
    source = text.removeprefix(f"{name}=") if name else text
    if os.path.exists(source) or not source.startswith((*'[{"-0123456789', "true", "false")):
        return name, read_tensors(Path(source))
    try:
        return name, parse_json(source)
    except (ValueError, RecursionError) as error:
        raise InputError(f"--input {text!r} is neither a file nor a JSON tensor: {error}") from None


def converted(value: Value, array: Array) -> Array:
    """`array` in the input's dtype, where nothing but precision is at stake."""
    if array.dtype.kind not in "biuf" or value.dtype == object:
        return array
    with np.errstate(all="ignore"):
        result = array.astype(value.dtype, copy=False)
    if value.dtype.kind in "biu" and not np.array_equal(result, array):
        raise InputError(
            f"Input {value.name!r}: expected {value.dtype}, got {array.dtype} values that it "
            "cannot hold."
        )
    return result
