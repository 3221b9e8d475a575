"""Turning finished functions into relocatable object code. Only this imports LLVM, once it must."""

from __future__ import annotations

import sys
from functools import cache
from typing import Any

from fusewright.backends.cpu.codegen.function import Function
from fusewright.backends.cpu.targets import Target
from fusewright.forking import new_lock

_ATTRIBUTES = """
attributes #0 = { nounwind "no-builtins" "tune-cpu"="generic" }
attributes #1 = { nounwind willreturn memory(none) }
"""

_LOCK = new_lock()
"""A target machine must not compile two modules at once."""


@cache
def _machine(arch: str, features: tuple[str, ...]) -> Any:
    """LLVM's target machine. It always writes ELF, with the system's calling convention."""
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    system = "pc-windows-elf" if sys.platform == "win32" else "unknown-linux-gnu"
    reserved = ["reserve-x18"] * (arch == "aarch64")  # macOS and Windows keep it for themselves.
    return llvm.Target.from_triple(f"{arch}-{system}").create_target_machine(
        cpu="x86-64" if arch == "x86_64" else "generic",
        features=",".join(f"+{feature}" for feature in (*features, *reserved)),
        opt=2,
        reloc="pic",
        codemodel="small",
    )


def load_llvm(target: Target) -> None:
    """Importing it takes ten times as long in a thread that competes with another for the GIL."""
    with _LOCK:
        _machine(target.arch, target.features)


class Module:
    """Functions that are compiled together. Identical ones are kept once."""

    def __init__(self, target: Target, earlier: Module | None = None) -> None:
        """What an `earlier` module has is not added again, so the two must be linked."""
        self.target = target
        self._all: dict[str, str] = earlier._all if earlier else {}
        self._names: dict[str, str] = {}
        self._declarations: dict[str, None] = {}

    @property
    def names(self) -> list[str]:
        return list(self._names.values())

    @property
    def length(self) -> int:
        return sum(map(len, self._names))

    def add(self, function: Function, name: str | None = None) -> str:
        """Add a function and return its symbol. No name from a model is ever used for that."""
        self._declarations |= function.declarations
        if (text := function.text("NAME")) not in self._all:
            self._all[text] = self._names[text] = name or f"kernel{len(self._all)}"
        return self._all[text]

    def text(self) -> str:
        defined = tuple(f"declare void @{name}(" for name in self.names)
        declarations = (line for line in self._declarations if not line.startswith(defined))
        definitions = (text.replace("@NAME", f"@{name}", 1) for text, name in self._names.items())
        return "\n".join([*declarations, *definitions, _ATTRIBUTES])

    def object_code(self) -> bytes:
        with _LOCK:
            machine, module = self._optimized()
            return bytes(machine.emit_object(module))

    def assembly(self) -> str:
        with _LOCK:
            machine, module = self._optimized()
            return str(machine.emit_assembly(module))

    def _optimized(self) -> tuple[Any, Any]:
        """Vectors, unrolling and hoisting are explicit already, so a few passes are enough."""
        import llvmlite.binding as llvm

        machine = _machine(self.target.arch, self.target.features)
        module = llvm.parse_assembly(self.text(), llvm.create_context())
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        tuning = llvm.create_pipeline_tuning_options(speed_level=1)
        passes.run(module, llvm.create_pass_builder(machine, tuning))
        return machine, module
