"""Our errors, under the names that programs written for ONNX Runtime catch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fusewright.errors import FusewrightError, InputError, ModelError, UnsupportedError


class Fail(FusewrightError):
    pass


class RuntimeException(FusewrightError):
    pass


class EPFail(FusewrightError):
    pass


class EngineError(FusewrightError):
    pass


class InvalidArgument(InputError, ValueError):
    """Also a ValueError, which is what ONNX Runtime raises for a missing input."""


class NoSuchFile(ModelError):
    pass


class InvalidProtobuf(ModelError):
    pass


class InvalidGraph(ModelError):
    pass


class NotImplemented(UnsupportedError):
    pass


class _Absent(NotImplemented, AttributeError):
    """Also an AttributeError, so that `hasattr` answers those who probe for a feature."""


def absent(owner: str, name: str) -> Exception:
    return _Absent(
        f"{owner}.{name} is not in Fusewright's stand-in for ONNX Runtime. Do without it, or use "
        "ONNX Runtime itself; docs/migrating-onnxruntime.md lists what is there."
    )


class Partial:
    """A class that has only some of the attributes of its namesake."""

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise absent(type(self).__name__, name)


def translated(error: FusewrightError) -> FusewrightError:
    kinds = {
        InputError: InvalidArgument,
        ModelError: InvalidGraph,
        UnsupportedError: NotImplemented,
    }
    kind = next((theirs for ours, theirs in kinds.items() if isinstance(error, ours)), Fail)
    return error if isinstance(error, (*kinds.values(), Fail)) else kind(str(error))
