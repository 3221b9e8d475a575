"""Every target's real instructions: cross-compiled, and for Arm run under an emulator."""

import functools
import re
import shutil
import subprocess
from unittest import mock

import numpy as np
import pytest

import fusewright as fw
from fusewright.backends.cpu import CpuBackend, host
from fusewright.backends.cpu.codegen.function import Function
from fusewright.backends.cpu.codegen.linking import link
from fusewright.backends.cpu.codegen.object_code import Module
from fusewright.backends.cpu.codegen.vector import BF16, F32
from fusewright.backends.cpu.kernels import matrix_unit, tile
from fusewright.backends.cpu.layout import Planner
from fusewright.backends.cpu.targets import TARGETS, best_target, current_target
from fusewright.engine.compiler import lower
from fusewright.engine.options import Options

INSTRUCTIONS = {
    "amx": ["ldtilecfg", "tileloadd", "tdpbf16ps", "tdpbusd", "tilestored", "tilerelease"],
    "zen4": ["vaddps.*zmm", "vfmadd.*zmm", "vpdpbusd.*zmm", "vdpbf16ps.*zmm"],
    "avx512bf16": ["vfmadd.*zmm", "vpdpbusd.*zmm", "vdpbf16ps.*zmm", "vcvtneps2bf16"],
    "avx512vnni": ["vfmadd.*zmm", "vpdpbusd.*zmm"],
    "avx512": ["vfmadd.*zmm", "vpmaddubsw.*zmm", "vpmaddwd.*zmm"],
    "avxvnni": ["vfmadd.*ymm", "vpdpbusd.*ymm"],
    "avx2": ["vfmadd.*ymm", "vpmaddubsw.*ymm", "vcvtph2ps"],
    "sse4": [r"\bmulps", r"\bpmaddubsw"],
    "neondot": [r"fmla\s+v\d+.4s", r"sdot\s+v\d+.4s"],
    "neon": [r"fmla\s+v\d+.4s", "smull|smlal"],
}
TOOLS = ["aarch64-linux-gnu-as", "aarch64-linux-gnu-ld", "qemu-aarch64"]


@functools.cache
def every_kind_of_kernel():
    b = fw.scan.ProgramBuilder()
    window = {"strides": (1, 1), "dilations": (1, 1), "pads": (1, 1, 1, 1)}
    x = b.data(["n", 18, 12, 13])
    y = b.Gelu(
        b.Conv(x, b.weights([21, 18, 3, 3], -0.2, 0.2), group=1, **window), approximate="none"
    )
    y = b.Conv(y, b.weights([21, 1, 3, 3]), group=21, **window)
    y = b.MaxPool(y, kernel_shape=(3, 3), ceil_mode=0, **window)
    rows = b.LayerNormalization(y, b.weights([13]), b.weights([13]), epsilon=1e-5)
    mixed = b.MatMul(b.Softmax(b.MatMul(rows, b.Transpose(rows, perm=(0, 1, 3, 2)))), rows)
    curves = b.Add(b.Pow(b.Sigmoid(x), b.Sin(x)), b.Floor(b.Log(b.Exp(b.Tanh(b.Round(x))))))
    codes = b.Cast(b.data([7, 30], 0, 255, "uint8"), to=np.dtype("int32"))
    exact = [b.MatMul(codes, b.weights([30, 9], -limit, limit, "int32")) for limit in (60, 255)]
    half = b.Cast(
        b.MatMul(b.data([5, 40], dtype="float16"), b.weights([40, 20], dtype="float16")), to=F32
    )
    wide = b.MatMul(b.data([20, 128]), b.weights([128, 32]))
    bfloats = (b.Cast(x, to=BF16) for x in (b.data([3, 32]), b.weights([32, 16])))
    more = [wide, b.Cast(b.MatMul(*bfloats), to=F32)]
    many = b.Cast(b.data([2, 64], 0, 255, "uint8"), to=np.dtype("int32"))
    exact.append(b.MatMul(many, b.weights([64, 24], -60, 60, "int32")))
    picked = b.Gather(x, b.data([9], -13, 12, "int64"), axis=3)
    return b.program(
        [b.ReduceMean(mixed, axes=(2,)), b.Neg(curves), *exact, picked, half, *more], [{"n": 2}]
    )


@functools.cache
def compiled_for(target):
    """A schedule of one region, and the modules that it was linked from."""
    backend = CpuBackend(target)
    lowered = lower(every_kind_of_kernel().graph, Options.of(backend=backend))
    for routines in (tile, matrix_unit):
        routines._compiled_routine.cache_clear()
    with mock.patch.object(
        Module, "object_code", autospec=True, side_effect=Module.object_code
    ) as made:
        schedule = backend.schedule(lowered.graph, lowered.context)
    return schedule, [call.args[0] for call in made.call_args_list]


@pytest.mark.parametrize("name", TARGETS)
def test_the_right_instructions_and_no_library_calls(name):
    _, modules = compiled_for(TARGETS[name])
    assembly = "\n".join(module.assembly() for module in modules)
    for instruction in INSTRUCTIONS[name]:
        assert re.search(instruction, assembly), instruction
    called = set(re.findall(r"\t(?:callq?|bl)\t(\w+)", assembly))
    assert called and all(callee.startswith("tile_") for callee in called), called


START = """
.globl _start
_start:
  ldr x0, =table; ldr x1, =end; ldr x2, =bases; ldr x3, =scratch; mov x4, 0; mov x5, 0
  bl dispatcher + {run}
  mov x0, 1; ldr x1, =out0; ldr x2, ={size}; mov x8, 64; svc 0
  mov x0, 0; mov x8, 93; svc 0
.balign 4096
dispatcher: .incbin "dispatcher"
.balign 4096
kernels: .incbin "kernels"
.data
.balign 64
table: .quad {table}
end:
bases: .quad status, weights, arena, {external}
status: .skip 64
{blocks}
"""


@pytest.mark.skipif(not all(map(shutil.which, TOOLS)), reason=f"it needs {', '.join(TOOLS)}")
@pytest.mark.parametrize("name", ["neon", "neondot"])
def test_arm_code_runs_under_an_emulator(name, tmp_path):
    program = every_kind_of_kernel()
    schedule, _ = compiled_for(TARGETS[name])
    (region,) = schedule.stages
    code = region.code
    marks = {kernel: -(2**62) + start for kernel, start in code.kernels.starts.items()}
    plan = Planner(code.layout, marks | {"stop": 0}, 1).plan((2,))
    symbols = {mark: f"kernels + {mark + 2**62}" for mark in marks.values()}
    images = {"kernels": code.kernels, "dispatcher": code.dispatcher}
    for label, image in images.items():
        (tmp_path / label).write_bytes(image.binary)

    inputs = {f"in{i}": program.feeds[0][value.name] for i, value in enumerate(region.inputs)}
    outputs = {f"out{i}": size for i, (_, _, size) in enumerate(plan.outputs)}
    blocks = []
    for label, array in {"weights": code.weights, **inputs}.items():
        array.tofile(tmp_path / label)
        blocks.append(f'.balign 64\n{label}: .incbin "{label}"')
    for label, size in {
        "arena": plan.arena_bytes,
        "scratch": plan.scratch_bytes,
        **outputs,
    }.items():
        blocks.append(f"{label}: .skip {size}")
    (tmp_path / "start.s").write_text(
        START.format(
            size=sum(outputs.values()),
            run=images["dispatcher"].starts["run"],
            table=", ".join(str(symbols.get(cell, cell)) for cell in plan.table.tolist()),
            external=", ".join([*inputs, *outputs]),
            blocks="\n".join(blocks),
        )
    )
    commands = ["start.s"], ["a.out", "-o", "model"], ["-cpu", "max", "./model"]
    for tool, arguments in zip(TOOLS, commands, strict=True):
        data = subprocess.run(
            [tool, *arguments], cwd=tmp_path, check=True, capture_output=True
        ).stdout

    reference = fw.compile(program.graph, backend="reference").run(*program.feeds)
    tolerances = [1e-5, 1e-5, 0, 0, 0, 0, 1e-3, 1e-5, 1e-2]
    wanted = zip(reference.values(), tolerances, strict=True)
    by_value = dict(zip(schedule.graph.outputs.values(), wanted, strict=True))
    for expected, tolerance in map(by_value.get, region.outputs):
        got, data = np.frombuffer(data, expected.dtype, expected.size), data[expected.nbytes :]
        np.testing.assert_allclose(got, expected.ravel(), 0, tolerance * abs(expected).max())


def test_code_that_needs_a_library_function_is_refused():
    f, module = Function(best_target(), [None]), Module(best_target())
    place = f.parameters[0].of(F32)
    place.store(place.load().call("tan"))
    module.add(f)
    with pytest.raises(RuntimeError, match="tanf"):
        link([module.object_code()])


def test_the_environment_chooses_the_target(monkeypatch):
    monkeypatch.setenv("FUSEWRIGHT_TARGET", "SSE4")
    assert current_target().lanes == 4
    monkeypatch.setenv("FUSEWRIGHT_TARGET", "mmx")
    with pytest.raises(fw.FusewrightError, match="avx2"):
        current_target()


def test_the_processor_tells_us_what_it_tells_llvm():
    needed = {feature for target in TARGETS.values() for feature in target.features} - {"neon"}
    assert host.features() & needed == host.features_by_llvm() & needed
