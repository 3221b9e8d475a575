"""Every kind of kernel compiles to machine code that is on the fast path."""

import re
import subprocess
from dataclasses import replace

import pytest

import fusewright as fw
from fusewright.backends import GpuBackend
from fusewright.backends.gpu import compiler
from fusewright.backends.gpu.tiles import Tile, shared_limit
from tests.conftest import THOROUGH
from tests.gpu.every_kernel import PROGRAMS
from tests.gpu.support import Always, images_of, needs_triton

pytestmark = needs_triton

TENSOR_CORES = {
    "fp32": "TF32",
    "fp16": r"\.F32\b",
    "bf16": "BF16",
    "integers": "S8",
    "training": "TF32",
    "decoding": "TF32",
}


def image_of(name, arch, tile=None):
    (program, precision), backend = PROGRAMS[name](), GpuBackend(arch=arch)
    backend._tiles = Always(tile)
    (image,) = images_of(fw.compile(program.graph, backend=backend, precision=precision))
    return image


def machine_code(cubin, folder):
    import triton

    (folder / "kernel.cubin").write_bytes(cubin.binary)
    command = [triton.knobs.nvidia.nvdisasm.path, "-c", folder / "kernel.cubin"]
    return subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("name", PROGRAMS if THOROUGH else ["fp16", "integers"])
def test_no_spills_and_products_on_tensor_cores(name, arch, tmp_path):
    image = image_of(name, arch)
    for source, cubin in zip(image.sources, image.cubins, strict=True):
        assert not cubin.spilled_bytes and cubin.shared_bytes <= shared_limit(arch), source.text
        assert cubin.parameters >= len(source.parameters)
        if "tl.dot" in source.text:
            code = machine_code(cubin, tmp_path)
            products = " ".join(re.findall(r"\b[HI]G?MMA\.[\w.]+", code))
            assert re.search(TENSOR_CORES[name], products) and "LDGSTS" in code, source.text
            assert cubin.instruction and cubin.asynchronous_copies


def test_a_tile_that_is_too_large_is_cut_down(monkeypatch):
    build = compiler.build

    def cramped(source, arch):
        """Building a kernel that really spills takes long."""
        if "arange(0, 256)[:, None]" in source.text and "tl.dot" in source.text:
            return replace(small, spilled_bytes=8)
        return build(source, arch)

    small = image_of("integers", "sm_80").cubins[0]
    monkeypatch.setattr(compiler, "build", cramped)
    image = image_of("integers", "sm_80", Tile(256, 16, 32, 4, 2))
    assert not any(cubin.spilled_bytes for cubin in image.cubins)
    assert any("arange(0, 128)[:, None]" in source.text for source in image.sources)
