"""The options of a compile, checked, and their way into a file and back."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from fusewright.backends import CpuBackend, find_backend
from fusewright.backends.protocol import Backend
from fusewright.engine.shapes import Shapes, guess_sizes
from fusewright.engine.store.engine_file import EngineFile, StoredOptions
from fusewright.errors import FusewrightError, UnsupportedError
from fusewright.ir.graph import Graph
from fusewright.passes.pipeline import Context, Pass, select
from fusewright.runtime.threads import thread_count


def built_in_passes() -> list[Pass]:
    """Every pass that `passes=` and `skip=` can name."""
    return list(CpuBackend().default_passes())


@dataclass(frozen=True)
class Options:
    """Make one with `of`, from the arguments of `compile`."""

    backend: Backend
    chosen: tuple[Pass, ...] | None
    """None for the back end's own passes, which a start from the cache need not even import."""
    precision: str
    shapes: Shapes | None
    threads: int | None
    """As they were asked for: None is resolved anew on each machine."""

    @classmethod
    def of(
        cls,
        *,
        shapes: Shapes | None = None,
        threads: int | None = None,
        precision: str = "fp32",
        backend: str | Backend = "cpu",
        passes: Iterable[str | Pass] | None = None,
        skip: Iterable[str] = (),
    ) -> Options:
        backend = find_backend(backend)
        thread_count(threads)
        if precision not in backend.precisions:
            raise UnsupportedError(
                f"The {backend.name} back end has no precision {precision!r}. "
                f"Use {' or '.join(backend.precisions)}; int8 comes from a model's own Q/DQ nodes."
            )
        if passes is None and not (skip := [skip] if isinstance(skip, str) else list(skip)):
            return cls(backend, None, precision, shapes, threads)
        chosen = select(backend.default_passes(), built_in_passes(), passes, skip)
        return cls(backend, tuple(chosen), precision, shapes, threads)

    @property
    def passes(self) -> tuple[Pass, ...]:
        return tuple(self.backend.default_passes()) if self.chosen is None else self.chosen

    @property
    def users_passes(self) -> list[Pass]:
        """Those that no file can name."""
        if self.chosen is None:
            return []
        ours = (*self.backend.default_passes(), *built_in_passes())
        return [each for each in self.passes if each not in ours]

    def context_for(self, graph: Graph, context: Context | None = None) -> Context:
        """`context`, or a new one, told all that the passes and the back end need to know."""
        context, backend = context or Context(), self.backend
        context.typical, context.precision = guess_sizes(graph), self.precision
        context.can_fuse, context.fusion = backend.can_fuse, backend.fusion
        context.passes = backend.pipeline(self.passes)
        return context

    def stored(self) -> StoredOptions:
        """As a `skip` where that says the same, so that a later release adds its new passes."""
        stored = StoredOptions(str(getattr(self.backend, "name", "")), precision=self.precision)
        if self.chosen is None:
            return stored
        users = self.users_passes
        names = [each.name for each in self.passes if each not in users]
        usual = [each.name for each in self.backend.default_passes()]
        if names and names == [name for name in usual if name in names]:
            return replace(stored, skip=[name for name in usual if name not in names])
        return stored if names == usual else replace(stored, passes=names)


def settings_of(backend: Backend) -> dict[str, Any]:
    """The keywords that make `backend` again, in any process."""
    positional, keywords = backend.made_with
    with contextlib.suppress(TypeError, ValueError, FusewrightError):
        settings: dict[str, Any] = json.loads(json.dumps(keywords, default=_plain))
        if not positional and type(find_backend(backend.name, **settings)) is type(backend):
            return settings
    raise UnsupportedError(
        f"An engine on the back end {type(backend).__name__} cannot be stored, as nothing could "
        "make that back end again. Register it under its name, in the entry point group "
        "'fusewright.backends', and make it with keywords that JSON can hold."
    )


def _plain(setting: Any) -> Any:
    if isinstance(setting, set | frozenset):
        return sorted(setting)
    return dict(setting) if isinstance(setting, Mapping) else os.fspath(setting)


def saved_backend(file: EngineFile) -> Backend:
    try:
        return find_backend(file.options.backend, **file.options.settings)
    except (TypeError, ValueError, LookupError) as error:
        raise UnsupportedError(
            f"{file.container.name} needs the back end {file.options.backend!r} with settings "
            f"that it does not take ({error}). Compile the model again."
        ) from None


def saved_arguments(options: StoredOptions, backend: Backend) -> dict[str, Any]:
    """A file's options for `compile`. A pass that this release no longer has is left out."""
    known = {each.name for each in (*built_in_passes(), *backend.default_passes())}
    return {
        "backend": backend,
        "precision": options.precision,
        "passes": options.passes and [name for name in options.passes if name in known],
        "skip": [name for name in options.skip if name in known],
    }
