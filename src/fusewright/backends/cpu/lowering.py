"""The passes that the cpu back end cannot do without: they put ops in the form of its kernels."""

from __future__ import annotations

from functools import cache

from fusewright.backends.cpu.support import is_native
from fusewright.codegen.targets import Target
from fusewright.ir import dims
from fusewright.ir.builder import Builder
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.rebuild import inline
from fusewright.kernels.tile import Tile
from fusewright.ops.delegated import ENGINE
from fusewright.ops.fused import is_group
from fusewright.ops.packed import PACKED, pack, pack_filters
from fusewright.passes.conv_transpose import by_phases
from fusewright.passes.layout import come_to_rest, windowed
from fusewright.passes.patterns import op
from fusewright.passes.pipeline import Context, Pass, in_turn
from fusewright.passes.rewrite import Rule, rewrite_pass, rule
from fusewright.passes.simplify import merge_transposes

FEW_CHANNELS = 8
"""With fewer, a tap is too short to be worth a pointer of its own."""

UNGROUP = Pass(
    "ungroup",
    lambda graph, _: inline(graph, lambda n: is_group(n) or n.op in (*PACKED, ENGINE), fold=True),
)
"""A graph that was optimized or compiled before may have been so for another target."""


def _packing_rules(target: Target) -> list[Rule]:
    @rule(op("MatMul", "a", "w"))
    def pack_matmul(b: Builder, context: Context, root: Node, a: Value, w: Value) -> Value | None:
        if not is_native(root):
            return None
        tile = Tile.best(target, a.dtype, context.estimate(w.shape[-1]))
        return b.packed_matmul(a, pack(b, w, tile.width), columns=w.shape[-1])

    @rule(op("conv_nhwc", "x", "w"))
    def pack_conv(b: Builder, root: Node, x: Value, w: Value) -> Value | None:
        if not is_native(root):
            return None
        attrs, (filters, channels, *kernel) = dict(root.attrs), dims.static(w.shape)
        if channels == 1 and filters == attrs["group"] > 1:
            del attrs["group"]
            taps_first = b.Transpose(w, perm=(*range(2, w.rank), 0, 1))
            return b.depthwise_conv(x, b.Reshape(taps_first, shape=(*kernel, filters)), **attrs)
        pads, rank = attrs["pads"], len(kernel)
        padded = any(pad != 0 for pad in pads) and all(dims.bounds(pad)[0] >= 0 for pad in pads)
        if attrs["group"] == 1 and channels < FEW_CHANNELS and padded:
            before, after = (0, *pads[:rank], 0), (0, *pads[rank:], 0)
            x = b.Pad(x, 0, before=before, after=after, mode="constant")
            attrs["pads"] = [0] * len(pads)
        tile = Tile.best(target, x.dtype, filters // attrs["group"])
        return b.packed_conv(
            x, pack_filters(b, w, attrs["group"], tile.width), filters=w.shape, **attrs
        )

    return [pack_matmul, pack_conv]


@cache
def lowering(target: Target) -> Pass:
    def expand(graph: Graph, context: Context) -> Graph:
        return inline(graph, lambda node: not is_native(node) and node.op is not ENGINE, fold=True)

    return in_turn(
        Pass("lower", expand),
        rewrite_pass(
            "lower",
            [by_phases, windowed, come_to_rest, merge_transposes, *_packing_rules(target)],
            written_for="Add AveragePool Conv ConvTranspose MatMul MaxPool Pad Reshape Slice Transpose "
            "average_pool_nhwc conv_nhwc depthwise_conv max_pool_nhwc packed_conv "
            "packed_matmul to_channels_first",
        ),
    )
