"""Many samples for a model, read one at a time from tensor files, images and folders of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from fusewright.data import images
from fusewright.data.tensors import Tensors, read_tensors
from fusewright.engine.admission import Admission, converted
from fusewright.errors import InputError
from fusewright.formats.folders import files_under
from fusewright.ir import dims
from fusewright.ir.graph import Graph, Value
from fusewright.ir.op import Array

TENSOR_SUFFIXES = (".npy", ".npz", ".pb")
NO_DATA = "holds no images and no .npy, .npz, .pb or .json files"
ENOUGH_SAMPLES = 256
BATCH_BYTES = 1 << 20
"""Rows beyond `ENOUGH_SAMPLES` of one file are taken in batches of up to this size."""


def list_files(paths: Iterable[Path]) -> list[Path]:
    """The files that `paths` name. A folder stands for its images or its tensor files."""
    files = []
    for path in paths:
        if not path.exists():
            raise InputError(f"There is no file or folder {str(path)!r}.")
        if not path.is_dir():
            files.append(path)
        elif found := data_in(path):
            files += found
        else:
            raise InputError(f"The calibration data is empty: {str(path)!r} {NO_DATA}.")
    return files


def data_in(folder: Path) -> list[Path]:
    """A folder's images or its tensor files, whichever are more.

    JSON files may be labels, so they count only where there is nothing else.
    """
    kinds = (images.SUFFIXES, TENSOR_SUFFIXES)
    commonest = max((files_under(folder, kind) for kind in kinds), key=len)
    return commonest or files_under(folder, [".json"])


def required_inputs(graph: Graph) -> list[Value]:
    return [value for value in graph.inputs if value.name not in graph.defaults]


def read_samples(
    graph: Graph, files: Iterable[Path], read_image: Callable[[Path], Array] | None
) -> Iterator[Tensors]:
    values = {value.name: value for value in graph.inputs}
    required = [value.name for value in required_inputs(graph)]
    admission = Admission(graph)
    for path in files:
        tensors = (
            {"": read_image(path)}
            if read_image and images.is_image(path)
            else read_tensors(path, mapped=True)
        )
        if len(tensors) == len(required) == 1:
            tensors = {required[0]: next(iter(tensors.values()))}
        if missing := [name for name in required if name not in tensors]:
            raise InputError(
                f"{str(path)!r} has no data for input {missing[0]!r}. Give .npz files with the "
                f"keys {required}."
            )
        tensors = {name: array for name, array in tensors.items() if name in values}
        try:
            for raw in _samples(tensors, values):
                sample = {name: converted(values[name], array) for name, array in raw.items()}
                admission.admit(sample)
                yield sample
        except InputError as error:
            raise InputError(
                f"{str(path)!r} does not fit the model. {error} If the file holds something else, "
                "such as labels, move it out of the data."
            ) from None


def _samples(tensors: Tensors, values: Mapping[str, Value]) -> Iterator[Tensors]:
    """What one file holds: a stack of samples, a long batch, one sample, or one row of a batch."""
    extra = {array.ndim - values[name].rank for name, array in tensors.items()}
    lengths = {array.shape[:1] for array in tensors.values()}
    count = len(next(iter(tensors.values()))) if len(lengths) == 1 and () not in lengths else None
    if not all(values[name].ranked for name in tensors):
        yield tensors
    elif extra == {-1}:
        yield {name: array[None] for name, array in tensors.items()}
    elif extra == {1} and count is not None:
        yield from ({name: array[i, ...] for name, array in tensors.items()} for i in range(count))
    elif extra == {0} and count is not None and all(values[name].rank > 1 for name in tensors):
        size = _batch_size(count, tensors, [values[name] for name in tensors])
        for start in range(0, max(count - size + 1, min(count, 1)), size):
            yield {name: array[start : start + size] for name, array in tensors.items()}
    else:
        yield tensors


def _batch_size(count: int, tensors: Tensors, values: Sequence[Value]) -> int:
    lows, highs = zip(*(dims.bounds(value.shape[0]) for value in values), strict=True)
    row_bytes = sum(array[:1].nbytes for array in tensors.values())
    return max(1, *lows, min(count // ENOUGH_SAMPLES, BATCH_BYTES // max(row_bytes, 1), *highs))
