"""The bytes of an ONNX model: parsing them, and finding its tensors.

Weights bypass protobuf. They are read from the file straight into their arrays, so loading a
model takes little more memory than the model holds.
"""

from __future__ import annotations

import io
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from fusewright.errors import ModelError
from fusewright.formats import hub
from fusewright.formats.element_types import dtype_of
from fusewright.formats.lookalikes import HEAD, refuse_lookalike, refuse_stand_in
from fusewright.ir.guards import Checks
from fusewright.ir.limits import MAX_SPARSE_ELEMENTS, LimitError
from fusewright.ir.op import Array, DType

_PATH_TO_WEIGHTS = (7, 5, 9)
"""The field numbers of ModelProto.graph, GraphProto.initializer and TensorProto.raw_data."""
_LARGE = 1 << 12


@dataclass
class Stored:
    """A parsed model, and where its tensors' data lies."""

    model: onnx.ModelProto
    path: Path | None = None
    fetch: Callable[[PurePosixPath], Path] | None = None
    """Finds an external-data file, for a model that does not lie in an ordinary folder."""
    cut: list[tuple[int, int]] = field(default_factory=list)
    """The offset and length of each `raw_data` that was left in the file."""
    opening: Callable[[Path], None] = lambda file: None
    """Is told of each file before it is read."""
    folder: Path | None = None
    """Where the external data lies, if not beside the model."""

    def array(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Array:
        name = tensor.name if isinstance(tensor, onnx.TensorProto) else tensor.values.name
        Checks(f"Tensor {name!r}").within_limits(tuple(tensor.dims))
        try:
            if min(tensor.dims, default=0) < 0:
                raise ValueError("a dimension is negative")
            return (
                self._plain(tensor) if isinstance(tensor, onnx.TensorProto) else self._dense(tensor)
            )
        except (ValueError, TypeError, IndexError) as error:
            raise ModelError(
                f"The data of tensor {name!r} does not fit its shape {list(tensor.dims)} "
                f"and type ({error}). The model is damaged: export or download it again."
            ) from error
        except MemoryError:
            raise ModelError(f"Tensor {name!r} does not fit in this machine's memory.") from None

    def _plain(self, tensor: onnx.TensorProto) -> Array:
        dtype = dtype_of(tensor.data_type)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            return self._external(tensor, dtype)
        if self.path and self.cut and tensor.HasField("segment"):
            return _read(self.path, tensor, dtype, *self.cut[tensor.segment.begin])
        return numpy_helper.to_array(tensor)

    def _dense(self, tensor: onnx.SparseTensorProto) -> Array:
        if math.prod(tensor.dims) > MAX_SPARSE_ELEMENTS:
            raise LimitError(
                f"Sparse tensor {tensor.values.name!r} of shape {list(tensor.dims)} is too large. "
                f"The limit is {MAX_SPARSE_ELEMENTS:,} elements"
            )
        values, indices = self.array(tensor.values), self.array(tensor.indices)
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        if indices.ndim == 2:
            dense[tuple(indices.T)] = values
        else:
            dense.flat[indices] = values
        return dense

    def _external(self, tensor: onnx.TensorProto, dtype: DType) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        what = f"Tensor {tensor.name!r} keeps its data in {location!r}"
        if (folder := self.folder or (self.path and self.path.parent)) is None:
            raise ModelError(f"{what}. Load the model by its path, so that this can be found.")
        parts = PureWindowsPath(location)
        relative = PurePosixPath(os.path.normpath(parts.as_posix()).replace(os.sep, "/"))
        if not location or parts.anchor or ".." in relative.parts:
            raise ModelError(f"{what}, which is outside the model's folder. Move it inside.")
        file = self.fetch(relative) if self.fetch else folder / relative
        if not self.fetch and not self._may_read(folder.resolve(), Path(os.path.realpath(file))):
            raise ModelError(f"{what}, a link that leaves the model's folder. Copy it there.")
        if not os.path.isfile(file):
            raise ModelError(f"{what}, which is missing. Put it at {str(file)!r}.")
        length = int(entries["length"]) if "length" in entries else None
        self.opening(file)
        return _read(file, tensor, dtype, int(entries.get("offset", 0)), length)

    def _may_read(self, folder: Path, file: Path) -> bool:
        """A cache may link a model and its data into one other folder, or into several."""
        homes = [folder, self.path.resolve().parent] if self.path else [folder]
        return any(map(file.is_relative_to, homes)) or hub.share_a_cache(folder, file)


def _read(
    path: Path, tensor: onnx.TensorProto, dtype: DType, offset: int, length: int | None
) -> Array:
    packed = dtype.isbuiltin != 1 and dtype.itemsize == 1
    needed = math.prod(tensor.dims) * dtype.itemsize
    if offset < 0 or dtype.kind == "O" or not (packed or length in (None, needed)):
        raise ValueError(f"{length} bytes at offset {offset}")
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            refuse_stand_in(file.read(HEAD), repr(str(path)))
            file.seek(0)
            if length is None:
                length = min(needed, max(size - offset, 0)) if packed else needed
            if offset + length > size:
                raise ModelError(
                    f"{str(path)!r} has {size} bytes, but tensor {tensor.name!r} ends at byte "
                    f"{offset + length}. The file is cut short: copy or download it again."
                )
            raw = np.fromfile(file, np.uint8, length, offset=offset)
    except OSError as error:
        raise ModelError(f"Cannot read {str(path)!r}: {error.strerror}.") from error
    if packed:
        whole = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=bytes(raw))
        return numpy_helper.to_array(whole)
    return raw.view(dtype).reshape(tuple(tensor.dims))


def read(
    path: Path,
    fetch: Callable[[PurePosixPath], Path] | None = None,
    opening: Callable[[Path], None] = lambda file: None,
) -> Stored:
    name = repr(str(path))
    cut: list[tuple[int, int]] = []
    try:
        opening(path)
        with open(path, "rb") as file:
            if not file.seekable():
                return Stored(parse(file.read(), name), path, fetch, cut, opening)
            refuse_lookalike(file.read(HEAD), name)
            data = _without_weights(file, 0, file.seek(0, io.SEEK_END), _PATH_TO_WEIGHTS, cut)
    except DecodeError as error:
        raise _damaged(name) from error
    except FileNotFoundError:
        raise ModelError(f"There is no file {name}. Check the path.") from None
    except (OSError, ValueError) as error:
        raise ModelError(f"Cannot read {name}: {getattr(error, 'strerror', error)}.") from error
    return Stored(parse(data, name), path, fetch, cut, opening)


def parse(data: bytes, name: str) -> onnx.ModelProto:
    if not data:
        raise ModelError(f"{name} is empty. Export or download the model again.")
    refuse_lookalike(data, name)
    model = onnx.ModelProto()
    try:
        model.ParseFromString(data)
    except DecodeError as error:
        raise _damaged(name) from error
    return model


def _damaged(name: str) -> ModelError:
    return ModelError(
        f"{name} is not an ONNX model, or is cut short or damaged. Export or download it again."
    )


def _without_weights(
    file: BinaryIO, start: int, end: int, path: tuple[int, ...], cut: list[tuple[int, int]]
) -> bytes:
    """A message without the large fields at `path`, whose offsets and lengths go into `cut`.

    The tensor keeps its index into `cut` in `segment.begin`, which ONNX itself does not use.
    """
    pieces = []
    for number, head, body, stop in _fields(file, start, end):
        if number != path[0] or stop - body < _LARGE:
            file.seek(head)
            pieces.append(file.read(stop - head))
        elif path[1:]:
            inner = _without_weights(file, body, stop, path[1:], cut)
            pieces += [_encode(number << 3 | 2), _encode(len(inner)), inner]
        else:
            marker = onnx.TensorProto(segment=onnx.TensorProto.Segment(begin=len(cut)))
            pieces.append(marker.SerializeToString())
            cut.append((body, stop - body))
    return b"".join(pieces)


def _fields(file: BinaryIO, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number, and the offsets of its tag, its content and its end."""
    while position < end:
        file.seek(position)
        number, kind = divmod(_decode(file), 8)
        if kind not in (0, 1, 2, 5) or not number:
            raise DecodeError("unknown wire type")
        length = {1: 8, 5: 4}.get(kind) or _decode(file) * (kind == 2)
        body = file.tell()
        if body + length > end:
            raise DecodeError("a field overruns its message")
        yield number, position, body, body + length
        position = body + length


def _decode(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        number |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return number
    raise DecodeError("unfinished integer")


def _encode(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _encode(number >> 7)
