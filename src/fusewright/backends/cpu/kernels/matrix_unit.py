"""The micro-kernels of a matrix unit, and the shared routines that multiply a square with them.

A split product stands for one of float32. Each operand is cut into a high and a low bfloat16, which
keep 16 of its 24 bits between them, and the product of the two low parts is left out.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import cache, partial

from fusewright.backends.cpu.codegen import half
from fusewright.backends.cpu.codegen.function import Function
from fusewright.backends.cpu.codegen.memory import Pointer
from fusewright.backends.cpu.codegen.object_code import Module
from fusewright.backends.cpu.codegen.tiles import ROW_BYTES, ROWS, Tiles
from fusewright.backends.cpu.codegen.vector import BF16, F32, I32, I64, U8, Vec
from fusewright.backends.cpu.kernels.kernel import Kernel
from fusewright.backends.cpu.ops.packed import SQUARE
from fusewright.backends.cpu.targets import Target
from fusewright.ir.dims import Size
from fusewright.ir.op import DType

PANEL_ROW_BYTES = 2 * ROW_BYTES
STEP_BYTES = ROWS * PANEL_ROW_BYTES
"""Of one part of a panel. A step takes `ROW_BYTES` of each left row."""


@dataclass(frozen=True)
class TileKernel:
    name: str
    operand: DType
    """Of each part of the left operand."""
    sums: DType
    terms: tuple[tuple[int, int], ...] = ((0, 0),)
    """The part of the left and of the right operand in each product. Neighbours share one."""

    @property
    def parts(self) -> tuple[int, ...]:
        """How many the left operand has, and the right."""
        return tuple(1 + max(side) for side in zip(*self.terms, strict=True))

    def cut(self, x: Vec) -> list[Vec]:
        if self.parts[0] == 1:
            return [x]
        high = half.rounded(x, BF16)
        return [high, half.rounded(x - high, BF16)]

    def multiply(
        self,
        k: Kernel,
        out: tuple[Pointer, Size],
        left: tuple[Pointer, Size, Size],
        right: tuple[Pointer, Size],
        steps: Size,
        resume: Size = 0,
    ) -> None:
        """Add a square of products to `out` if `resume` is not 0, and else overwrite it.

        Each pointer comes with the bytes between its rows, if those vary, and between its parts.
        """
        k.routines[f"tile_{self.name}"] = partial(_compiled_routine, k.target, self)
        k.call(f"tile_{self.name}", *out, *left, *right, steps, resume)


SPLIT = TileKernel("amx_split", BF16, F32, ((0, 1), (0, 0), (1, 0)))
TILE_KERNELS = (
    SPLIT,
    TileKernel("amx_half_split", BF16, F32, ((1, 0), (0, 0))),
    TileKernel("amx_bfloat16", BF16, F32),
    TileKernel("amx_bytes", U8, I32),
)


def tile_kernel(activations: DType, weight_parts: int) -> TileKernel:
    wanted = (BF16, 2, weight_parts) if activations == F32 else (activations, 1, 1)
    return next(each for each in TILE_KERNELS if (each.operand, *each.parts) == wanted)


@cache
def _compiled_routine(target: Target, kernel: TileKernel) -> bytes:
    """Registers 0 to 3 hold the sums, 4 and 5 the left rows, and 6 and 7 the panel's halves."""
    f = Function(target, [None, I64, None, I64, I64, None, I64, I64, I64])
    out, left, right = (each for each in f.parameters if isinstance(each, Pointer))
    sizes = (f.name(each, 0) for each in f.parameters if isinstance(each, Vec))
    out_pitch, pitch, left_part, right_part, steps, resume = sizes
    tiles, quarters = Tiles.of(f), list(itertools.product(range(SQUARE // ROWS), repeat=2))
    corners = [out + (i * ROWS * out_pitch + j * ROW_BYTES) for i, j in quarters]
    for resumes in f.branches(f.less(0, resume)):
        for tile, corner in enumerate(corners):
            if resumes:
                tiles.load(tile, corner, out_pitch)
            else:
                tiles.zero(tile)
    with f.loop(steps) as step:
        held: dict[int, int] = {}
        for (p, q), (tile, (i, j)) in itertools.product(kernel.terms, enumerate(quarters)):
            rows = p * left_part + i * ROWS * pitch + step * ROW_BYTES
            columns = q * right_part + step * STEP_BYTES + j * ROW_BYTES
            if held.get(4 + i) != p:
                tiles.load(4 + i, left + rows, pitch)
            if held.get(6 + j) != q:
                tiles.load(6 + j, right + columns, PANEL_ROW_BYTES)
            held |= {4 + i: p, 6 + j: q}
            tiles.multiply(kernel.sums, tile, 4 + i, 6 + j)
    for tile, corner in enumerate(corners):
        tiles.store(tile, corner, out_pitch)
    module = Module(target)
    module.add(f, f"tile_{kernel.name}")
    return module.object_code()
