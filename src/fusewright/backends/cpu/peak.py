"""Which unit a kernel multiplies on, and how much that can do in a second on this machine."""

from __future__ import annotations

from fusewright.backends.cpu.calling import THREADS, Base
from fusewright.backends.cpu.codegen import tiles
from fusewright.backends.cpu.codegen.linking import link
from fusewright.backends.cpu.codegen.object_code import Module
from fusewright.backends.cpu.codegen.vector import F32, U8
from fusewright.backends.cpu.kernels.dispatch import dispatcher_code
from fusewright.backends.cpu.kernels.kernel import Kernel
from fusewright.backends.cpu.kernels.matrix_unit import (
    SPLIT,
    STEP_BYTES,
    TILE_KERNELS,
    TileKernel,
    tile_kernel,
)
from fusewright.backends.cpu.kernels.micro import MICRO_KERNELS, MicroKernel, micro_kernel
from fusewright.backends.cpu.kernels.pair_tile import PairTile
from fusewright.backends.cpu.layout import Launch, Layout
from fusewright.backends.cpu.ops.packed import SQUARE, is_paired
from fusewright.backends.cpu.ops.pairs import BLOCK
from fusewright.backends.cpu.region import CpuRegion, RegionCode
from fusewright.backends.cpu.targets import Target
from fusewright.ir.graph import Node
from fusewright.ops.fused import is_group
from fusewright.runtime.memory import allocate

ROUNDS, TASKS_PER_THREAD, RUNS = 1 << 16, 4, 40
PAIRED, PAIRED_ROUNDS, PAIRED_BLOCKS = "paired_float32", 1 << 9, 4
TILE_ROUNDS, TILE_STEPS = 1 << 7, 4


def unit_of(target: Target, node: Node) -> str:
    """The micro-kernel that does most of its arithmetic. Widened weights count as float32."""
    parts = node.attrs["body"].nodes if is_group(node) else [node]
    names = ("packed_matmul", "packed_conv", "winograd_conv", "split_attention")
    product = next((part for part in parts if part.op.name in names), None)
    if product is None or product.op.name == "split_attention":
        return SPLIT.name if product else "float32"
    x, weights, *_ = product.inputs
    if is_paired(product):
        return PAIRED
    if "parts" in product.attrs:
        return tile_kernel(x.dtype, product.attrs["parts"]).name
    micro = micro_kernel(target, weights.dtype)
    return micro.name if micro and micro.name != "float16" else "float32"


def _on_vectors(k: Kernel, micro: MicroKernel) -> int:
    """Independent multiply-adds that fill nearly all registers. Returns how many there are."""
    lanes, chains = micro.lanes(k.target), k.target.registers - 3 - micro.instructions
    memory = k.scratch(micro.sums, lanes * (chains + 1))
    totals = [k.variable((memory + i * lanes).load(lanes)) for i in range(chains)]
    factor = (memory + chains * lanes).load(lanes)
    with k.loop(ROUNDS):
        for total in totals:
            total.set(micro.add_products(total.get(), total.get(), factor))
    for i, total in enumerate(totals):
        (memory + i * lanes).store(total.get())
    return ROUNDS * chains * lanes * micro.cell


def _with_adders(k: Kernel) -> int:
    """One tile of Winograd's inner product again and again, from first-level cache."""
    tile, terms = PairTile(3), PAIRED_BLOCKS * BLOCK
    out, staged = (k.scratch(F32, tile.staged_length(terms)) for _ in range(2))
    panel = k.scratch(F32, terms * tile.width)
    with k.loop(PAIRED_ROUNDS):  # A block is left, so that the tile is never completed.
        tile.multiply(
            k,
            out,
            staged,
            panel,
            (out, out),
            rows=tile.rows,
            terms=terms + BLOCK,
            blocks=(0, PAIRED_BLOCKS),
            ahead=(out, 0),
        )
    return PAIRED_ROUNDS * tile.rows * terms * tile.width


def _on_tiles(k: Kernel, micro: TileKernel) -> int:
    """One square again and again, from first-level cache."""
    part = TILE_STEPS * STEP_BYTES
    out, left, right = (k.scratch(U8, 2 * part) for _ in range(3))
    with tiles.configured(k), k.loop(TILE_ROUNDS):
        rows = left, part // SQUARE, part
        micro.multiply(k, (out, 4 * SQUARE), rows, (right, part), TILE_STEPS)
    return TILE_ROUNDS * SQUARE * part // micro.operand.itemsize


def peak_flops(target: Target, threads: int, unit: str = "float32") -> float:
    """The best of many short runs."""
    k = Kernel(target, [], [], estimate=lambda size: 0, pitch=lambda value: 0)
    k.task(THREADS * TASKS_PER_THREAD)
    if unit in MICRO_KERNELS:
        products = _on_vectors(k, MICRO_KERNELS[unit])
    elif unit == PAIRED:
        products = _with_adders(k)
    else:
        products = _on_tiles(k, next(each for each in TILE_KERNELS if each.name == unit))
    module = Module(target)
    layout = Layout((Launch(module.add(k), k.tasks, k.scratch_bytes, ()),), (), Base.EXTERNAL, ())
    objects = [module.object_code(), *(make() for make in k.routines.values())]
    region = CpuRegion(
        RegionCode(link(objects), dispatcher_code(target.arch), layout, allocate(0)), threads
    )
    seconds: list[float] = []
    for _ in range(RUNS):
        region([], (), seconds)
    return threads * TASKS_PER_THREAD * 2 * products / min(seconds)
