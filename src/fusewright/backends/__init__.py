"""The back ends, and finding one by name."""

from __future__ import annotations

from collections.abc import Callable

from fusewright.backends.cpu import CpuBackend
from fusewright.backends.protocol import Backend
from fusewright.backends.reference import ReferenceBackend
from fusewright.errors import InputError

BACKENDS: dict[str, Callable[[], Backend]] = {
    "cpu": CpuBackend,
    "reference": ReferenceBackend,
}


def find_backend(backend: str | Backend) -> Backend:
    if isinstance(backend, Backend):
        return backend
    if not isinstance(backend, str) or backend not in BACKENDS:
        raise InputError(f"There is no back end {backend!r}. Use one of: {', '.join(BACKENDS)}.")
    return BACKENDS[backend]()
