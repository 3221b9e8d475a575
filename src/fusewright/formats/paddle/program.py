"""A Paddle program, in the one form that both file formats are brought to."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from fusewright.errors import UnsupportedError
from fusewright.ir.op import DType

_DTYPES: dict[int, Any] = {
    0: np.bool_,
    1: np.int16,
    2: np.int32,
    3: np.int64,
    4: np.float16,
    5: np.float32,
    6: np.float64,
    20: np.uint8,
    21: np.int8,
    22: ml_dtypes.bfloat16,
}
_BY_CODE_OR_NAME: dict[object, DType] = {
    key: np.dtype(kind) for code, kind in _DTYPES.items() for key in (code, np.dtype(kind).name)
}

SYNONYMS = {
    "data_layout": "data_format",
    "dim": "axis",
    "keep_dim": "keepdim",
    "keepdims": "keepdim",
    "ksize": "kernel_size",
    "lambda": "threshold",
}
"""Argument names that Paddle spells differently from op to op."""

LOD_SUFFIX = ".lod"
"""After the name of an input or an output, it names the one that holds its LoD."""

Target: TypeAlias = str | tuple[str, ...]
"""The variable that takes a result, or one for each tensor of a result that is a list."""


@dataclass(frozen=True)
class Variable:
    """An argument that is a variable's current value. Variables may be written many times."""

    name: str


@dataclass(frozen=True)
class Declared:
    """The type that the file gives a tensor. An unknown size is negative."""

    dtype: int | str
    shape: tuple[int, ...]


@dataclass
class Block:
    operations: list[Operation]
    arguments: tuple[str, ...] = ()
    results: tuple[str, ...] = ()

    def walk(self) -> Iterator[Operation]:
        """The operations, with those of nested blocks."""
        for operation in self.operations:
            yield operation
            for block in operation.blocks:
                yield from block.walk()

    def reads(self) -> list[str]:
        inner = [block for operation in self.walk() for block in operation.blocks]
        yielded = [name for block in (self, *inner) for name in block.results]
        return [*(name for operation in self.walk() for name in operation.reads()), *yielded]

    def writes(self) -> list[str]:
        return [name for operation in self.walk() for name in operation.writes()]


@dataclass
class Operation:
    kind: str
    """The op's name in PIR, without the underscore of an in-place form."""
    name: str
    operands: tuple[Variable | None, ...] = ()
    keywords: dict[str, Any] = field(default_factory=dict)
    """The arguments that go by name: constants, a Variable, or a tuple of those."""
    results: tuple[Target, ...] = ()
    overwrites: str | None = None
    """The operand that an in-place op replaces with its first result."""
    blocks: tuple[Block, ...] = ()

    def reads(self) -> list[str]:
        arguments = (*self.operands, *self.keywords.values())
        items = (item for each in arguments for item in (each if type(each) is tuple else [each]))
        return [item.name for item in items if isinstance(item, Variable)]

    def writes(self) -> list[str]:
        targets = (*self.results, self.overwrites or ())
        return [name for each in targets for name in ([each] if isinstance(each, str) else each)]


@dataclass
class PaddleProgram:
    body: Block
    inputs: list[str]
    outputs: dict[str, str]
    """The variable behind each output name."""
    parameters: list[str]
    declared: dict[str, Declared]
    anonymous: frozenset[str] = frozenset()
    """The variables whose names are only serial numbers."""
    unchecked: frozenset[str] = frozenset()
    """The inputs that may be fed other shapes than they declare."""
    annotated: bool = False
    """Whether ops may carry attributes of any name, as quantizers leave them in a `.pdmodel`."""


def dtype_of(dtype: int | str) -> DType:
    """The dtype for a legacy type code or a PIR type name."""
    if dtype not in _BY_CODE_OR_NAME:
        known = ", ".join(np.dtype(kind).name for kind in _DTYPES.values())
        raise UnsupportedError(f"The model uses Paddle's data type {dtype!r}. Use one of {known}.")
    return _BY_CODE_OR_NAME[dtype]


def dtype_or(dtype: int | str | None, default: DTypeLike) -> DType:
    """An attribute's dtype, or `default` where it is left undefined."""
    if dtype is None or dtype == -1 or str(dtype).lower().startswith("undefined"):
        return np.dtype(default)
    return dtype_of(dtype)
