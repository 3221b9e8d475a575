"""Loading relocatable object code into this process."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from fusewright.codegen.object_code import Module, initialize_llvm, undefined_symbols
from fusewright.codegen.targets import Target
from fusewright.kernels import tile

_serial = itertools.count()


@cache
def _linker() -> Any:
    initialize_llvm()
    return llvm.create_lljit_compiler(suppress_errors=True)


class Library:
    """Loaded code, which is unloaded when this object is dropped.

    It may call `imports` and nothing else. LLVM turns an operation that the target lacks into a
    call to a library, which may be slow or missing, so such code is refused.
    """

    def __init__(self, code: bytes, names: Iterable[str], imports: Mapping[str, int]) -> None:
        if foreign := undefined_symbols(code) - imports.keys():
            raise RuntimeError(f"generated code calls library functions: {sorted(foreign)}")
        builder = llvm.JITLibraryBuilder().add_object_img(code)
        names = list(names)
        for name in names:
            builder.export_symbol(name)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        self._tracker = builder.link(_linker(), f"library{next(_serial)}")
        self.addresses: dict[str, int] = {name: self._tracker[name] for name in names}

    @classmethod
    def of(cls, module: Module, routines: Iterable[str] = ()) -> Library:
        imports = {name: _routine(module.target, name).addresses[name] for name in routines}
        return cls(module.object_code(), module.names, imports)


_routines: dict[tuple[Target, str], Library] = {}


def _routine(target: Target, name: str) -> Library:
    """Shared routines are built once in a process, and stay."""
    if (target, name) not in _routines:
        _routines.setdefault((target, name), Library.of(tile.library(target, name)))
    return _routines[target, name]
