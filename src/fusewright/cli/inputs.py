"""The data that a command runs a model on: what `--input` names, and random data for the rest."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fusewright.data.images import ImageReader, is_image
from fusewright.data.samples import sample_inputs
from fusewright.data.tensors import Tensors, parse_json, read_tensors
from fusewright.engine.admission import as_declared, converted
from fusewright.engine.shapes import Range, Shapes
from fusewright.errors import InputError
from fusewright.ir.graph import Graph, Value
from fusewright.ir.op import Array
from fusewright.ir.text import show_shape


def gather_inputs(
    graph: Graph,
    texts: Iterable[str] | None,
    shapes: Shapes,
    seed: int = 0,
    reader: ImageReader | None = None,
) -> tuple[Tensors, list[str]]:
    """Data for every input of `graph`, and the names of those for which it was made up."""
    given = read_inputs(graph, texts, shapes, reader)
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


def read_inputs(
    graph: Graph,
    texts: Iterable[str] | None,
    shapes: Shapes | None = None,
    reader: ImageReader | None = None,
) -> Tensors:
    """The data that the `--input` options name. Unnamed tensors fill the other inputs in order."""
    values = {value.name: value for value in graph.inputs}
    named: dict[str, Array | Path] = {}
    unnamed: list[Array | Path] = []
    for text in texts or ():
        name, source = _split(text, values)
        held = _read(source)
        if name and name not in held and len(held) != 1:
            raise InputError(f"--input {text!r} holds {list(held)}, and none is named {name!r}.")
        if name:
            named[name] = held[name] if name in held else next(iter(held.values()))
        elif _is_positional(source, held) and values.keys().isdisjoint(held):
            unnamed += held.values()
        else:
            named |= held
    if unknown := [name for name in named if name not in values]:
        raise InputError(f"The model has no input {unknown[0]!r}. Its inputs are {list(values)}.")
    free = [name for name in values if name not in named]
    if len(unnamed) > len(free):
        raise InputError(f"--input gives too many tensors. The inputs are {list(values)}.")
    named |= zip(free, unnamed, strict=False)
    return {
        name: _as_input(values[name], data, (shapes or {}).get(name), reader)
        for name, data in named.items()
    }


def input_paths(graph: Graph, texts: Iterable[str]) -> list[Path]:
    """The `--input` options without their names."""
    return [Path(_split(text, [value.name for value in graph.inputs])[1]) for text in texts]


def _split(text: str, inputs: Iterable[str]) -> tuple[str, str]:
    """An option's name and source. Both may hold "=", so the model's names are tried first."""
    name = max((name for name in inputs if text.startswith(f"{name}=")), key=len, default="")
    if not name and "=" in text and not os.path.exists(text):
        name = text.partition("=")[0]
    return name, os.path.expanduser(text.removeprefix(f"{name}=") if name else text)


def _read(source: str) -> Mapping[str, Array | Path]:
    """The tensors in `source`. An image stays a path until its input is known."""
    if is_image(Path(source)):
        return {"": Path(source)}
    if os.path.isdir(source):
        raise InputError(f"{source!r} is a folder. Only `run` takes one: name a file in it.")
    if os.path.exists(source):
        return read_tensors(Path(source))
    if not source.startswith((*'[{"-0123456789', "true", "false")):
        raise InputError(f"There is no file or folder {source!r}. Check the path.")
    try:
        return parse_json(source)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"--input {source!r} is neither a file nor a JSON tensor: {error}"
        ) from None


def _is_positional(file: str, names: Iterable[str]) -> bool:
    """Whether the tensors of `file` go to the inputs in order, whatever their `names`.

    np.savez numbers the arrays that it gets no names for, and ONNX's test data goes by order.
    """
    return file.lower().endswith(".pb") or all(re.fullmatch(r"(arr_\d+)?", n) for n in names)


def _as_input(
    value: Value,
    data: Array | Path,
    shape: Sequence[int] | Range | None,
    reader: ImageReader | None,
) -> Array:
    """An array in the dtype of the input `value`. A path is that of an image."""
    if isinstance(data, Path):
        if shape is not None and not isinstance(shape, Range):
            value = replace(value, shape=tuple(shape), ranked=True)
        return (reader or ImageReader(value))(data)
    if data.dtype.kind in "SU" and value.dtype != object:
        raise InputError(
            f"Input {value.name!r} takes {value.dtype} numbers, but the data holds text. In JSON, "
            "write every number without quotes."
        )
    return as_declared(value, converted(value, data))
