"""The compile cache: engines by the content of their model, their options and their target.

An entry is an engine file that holds only the code and its weights. Its key comes from the graph,
so it covers every file that the model was read from. To save reading a model at all, a second,
small entry leads from the bytes of a self-contained ONNX file to that key.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fusewright import release
from fusewright.engine.compiler import compile_graph
from fusewright.engine.engine import LARGE, Engine, weight_bytes
from fusewright.engine.models import load
from fusewright.engine.options import Options
from fusewright.engine.shapes import Range, constrain
from fusewright.engine.sources import KEPT_OPEN_FROM, reread, set_aside
from fusewright.engine.store import container, records
from fusewright.engine.store.container import Blocks, Container
from fusewright.engine.store.engine_file import EngineFile
from fusewright.engine.stored import Contents, from_origin, restored, stored_target
from fusewright.errors import FusewrightError, UnsupportedError
from fusewright.formats.paddle.files import find_program
from fusewright.ir.graph import Graph
from fusewright.runtime.cache import Cache, content_key, stamp
from fusewright.runtime.memory import allocate, give_back

_EXTERNAL = b"\x08location"
"""Protobuf writes this for every tensor whose data lies in another file."""


def compile_cached(
    model: Any, options: Options, cache: Cache, read: Callable[[Any], Graph] = load
) -> Engine:
    """Look the engine up, or else compile and store it."""
    engine = _found_or_compiled(model, options, cache, read)
    if weight_bytes(engine._graph) >= LARGE:
        give_back()
    return engine


def _found_or_compiled(
    model: Any, options: Options, cache: Cache, read: Callable[[Any], Graph]
) -> Engine:
    entries = _Entries(cache, options)
    file = entries.onnx_file(model)
    known = file and cache.read(file.shortcut)
    if file and known and (engine := entries.engine(bytes(known).decode(), lambda: load(model))):
        with contextlib.suppress(OSError):
            return _with_source(engine, reread(file.path, file.digest, options.shapes, engine))
    loaded = read(model)
    source = constrain(loaded, options.shapes)
    if engine := from_origin(loaded, source, options):
        return engine
    if (key := entries.key(source)) is None:
        return compile_graph(source, replace(options, shapes=None))
    if not (engine := entries.engine(key, source)):
        entries.store(key, engine := compile_graph(source, replace(options, shapes=None)))
    with contextlib.suppress(OSError):
        if file and _is_self_contained(file.path) and stamp(file.path) == file.as_read:
            cache.write(file.shortcut, key.encode())
            return _with_source(engine, reread(file.path, file.digest, options.shapes, engine))
        if cache.root and weight_bytes(source) >= KEPT_OPEN_FROM:
            return _with_source(engine, set_aside(source, cache.root))
    return engine


def _with_source(engine: Engine, source: Callable[[], Graph]) -> Engine:
    assert engine._recipe
    engine._recipe = replace(engine._recipe, source=source)
    return engine


@functools.cache
def _compiler() -> str:
    """Each back end does without the other's code generator, which may not be installed."""
    from importlib.metadata import PackageNotFoundError, version

    versions = [release.fingerprint()]
    for package in ("llvmlite", "numpy", "onnx", "triton"):
        with contextlib.suppress(PackageNotFoundError):
            versions.append(f"{package}-{version(package)}")
    return " ".join(versions)


@dataclass(frozen=True)
class _OnnxFile:
    path: Path
    as_read: object
    digest: str
    shortcut: str
    """The key of the entry that holds the engine's key."""


class _Entries:
    """The engines in `cache` that were compiled with `options`."""

    def __init__(self, cache: Cache, options: Options) -> None:
        self._cache, self._options = cache, options
        target = cache.root and not options.users_passes and stored_target(options.backend)
        self._how = f"{_compiler()} {target} {options.stored()}" if target else None

    def onnx_file(self, model: object) -> _OnnxFile | None:
        shapes = self._options.shapes
        if not (self._how and isinstance(model, str | os.PathLike) and _is_plain(shapes)):
            return None
        path = Path(model)
        with contextlib.suppress(OSError, ValueError):
            if path.suffix.lower() == ".onnx" and path.is_file() and not find_program(path):
                as_read, digest = stamp(path), self._cache.digest(path)
                shortcut = content_key(self._how, repr(shapes or {}), digest)
                return _OnnxFile(path, as_read, digest, shortcut)
        return None

    def key(self, graph: Graph) -> str | None:
        """A graph with an op of the user's has no entry: that op's code may have changed."""
        blocks = Blocks()
        writer = records.Writer(blocks, canonical=True)
        with contextlib.suppress(UnsupportedError):
            if self._how and (text := writer.text(graph)) and not writer.foreign_ops:
                return content_key(self._how, text, *(content_key(data) for _, data in blocks))
        return None

    def engine(self, key: str, source: Graph | Callable[[], Graph]) -> Engine | None:
        with contextlib.suppress(FusewrightError):
            if path := self._cache.file(key):
                file = EngineFile(Container.open(path), allocate)
                if file.manifest.get("key") == key:
                    return restored(file, self._options.backend, self._options.threads, source)
        return None

    def store(self, key: str, engine: Engine) -> None:
        contents = Contents(self._options.stored())
        contents.add_code(engine, self._options.backend)
        manifest, blocks = contents.manifest | {"key": key}, contents.blocks
        if "code" in manifest and release.is_as_imported():
            self._cache.write_file(key, blocks.end, lambda f: container.write(f, manifest, blocks))


def _is_plain(shapes: Any) -> bool:
    """Whether `repr` tells all about `shapes`."""

    def plain(shape: object) -> bool:
        listed = isinstance(shape, list | tuple) and all(type(size) is int for size in shape)
        return listed or isinstance(shape, Range | str)

    return shapes is None or (type(shapes) is dict and all(map(plain, shapes.values())))


def _is_self_contained(path: Path) -> bool:
    with path.open("rb") as file:
        tail = b""
        while piece := file.read(container.PIECE):
            if _EXTERNAL in tail + piece:
                return False
            tail = piece[-len(_EXTERNAL) :]
    return True
