"""Our errors, under the names that programs written for ONNX Runtime catch."""

from __future__ import annotations

from fusewright.errors import FusewrightError, InputError, ModelError, UnsupportedError


class Fail(FusewrightError):
    pass


class RuntimeException(FusewrightError):
    pass


class EPFail(FusewrightError):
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


def translated(error: FusewrightError) -> FusewrightError:
    kinds = {
        InputError: InvalidArgument,
        ModelError: InvalidGraph,
        UnsupportedError: NotImplemented,
    }
    kind = next((theirs for ours, theirs in kinds.items() if isinstance(error, ours)), Fail)
    return kind(str(error))
