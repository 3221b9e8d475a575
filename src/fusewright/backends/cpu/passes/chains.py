"""Joining layers into chains, so that the large tensors between them stay in a core's cache."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache

from fusewright.backends.cpu.kernels import KERNELS
from fusewright.backends.cpu.ops.chains import ANCHORS, Link, line_bytes
from fusewright.backends.cpu.support import SUPPORT
from fusewright.backends.cpu.targets import Target
from fusewright.ir.builder import Builder
from fusewright.ir.graph import Clone, Graph, Node, Value
from fusewright.ops.fused import GROUPS
from fusewright.passes.groups import is_pointwise, make_group
from fusewright.passes.pipeline import Context, Pass

MOST_LINKS = 4
ELEMENT_WORK, BYTE_WORK = 40, 12
"""In operations of a product: finishing an element, and passing a byte through the shared cache."""
STAYS = 1
"""So much of a core's cache holds a tensor anyway, and separate kernels share out better."""
BANDS = 2
"""An image is taken to have at least so many, for the threads' sake."""


def _link(node: Node) -> Link | None:
    """The node's parts, if its kernel can make any run of lines."""
    plain = node.op in GROUPS.values() or node.op.name in ANCHORS or is_pointwise(node)
    if not (plain and len(node.outputs) == 1 and node.output.rank > 2 and SUPPORT.admits(node)):
        return None
    parts, (result,) = KERNELS.opened(node)
    anchors = [part for part in parts if not is_pointwise(part)]
    if not anchors:
        is_view = node.op.name in ("Reshape", "Slice")
        turns = any(p.attrs["perm"][-1] != p.output.rank - 1 for p in parts if "perm" in p.attrs)
        return None if is_view or turns else Link(parts, result)
    anchor, *others = anchors
    by_lines = result.rank > 3 or anchor.op.name.startswith("packed")
    suits = anchor.op.name in ANCHORS and by_lines and "parts" not in anchor.attrs and not others
    fixed = all(x.data is not None for x in anchor.inputs[1:])
    stacked = anchor.op.name == "packed_matmul" and math.prod(anchor.inputs[1].shape[:-3]) != 1
    keeps_shape = anchor.output.shape == result.shape
    return Link(parts, result) if suits and fixed and keeps_shape and not stacked else None


@dataclass(frozen=True)
class _Chain:
    nodes: tuple[Node, ...]
    links: tuple[Link, ...]
    lines: int = 0
    gain: float = 0


def _planned(
    target: Target, context: Context, nodes: tuple[Node, ...], links: tuple[Link, ...]
) -> _Chain:
    """The chain with the tallest bands that fit in cache, and the work that it saves."""
    estimate = context.estimate
    weights = sum(x.data.nbytes for node in nodes for x in node.inputs if x.data is not None)
    between = [node.output for node in nodes[:-1]]
    height = estimate(nodes[-1].output.shape[1])

    def band(lines: int) -> list[int]:
        counts = [lines]
        for link, source in zip(links[:0:-1], between[::-1], strict=True):
            counts.insert(0, estimate(link.most_needed(source, counts[0])))
        return counts[:-1]

    def fits(lines: int) -> bool:
        held = sum(n * estimate(line_bytes(x)) for n, x in zip(band(lines), between, strict=True))
        return held + weights <= target.cache_bytes * 5 // 8

    tallest = height // BANDS
    lines = next(
        filter(fits, (tallest // n for n in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128))), 0
    )
    gain = 0.0
    for link, x, count in zip(links, between, band(lines), strict=False) if lines else ():
        repeated = max(count * height / lines / max(estimate(x.shape[1]), 1) - 1, 0)
        work = estimate(KERNELS.flops(link.nodes) + ELEMENT_WORK * x.size)
        size = estimate(x.size) * x.dtype.itemsize
        spilled = min(max(size / target.cache_bytes - STAYS, 0), 1)
        gain += BYTE_WORK * size * spilled - repeated * work
    return _Chain(nodes, links, lines, gain)


def _joined(chain: _Chain) -> Node:
    b, clone = Builder(), Clone()
    for node, link in zip(chain.nodes, chain.links, strict=True):
        b.nodes += clone.extend(link.nodes)
        result: Value = clone[link.result]
        if node is not chain.nodes[-1]:
            b.names = node.names
            clone.values[node.output] = b.in_cache(result, lines=chain.lines)
    return make_group(b.nodes, [result], GROUPS["conv"])


def _chain_layers(target: Target, graph: Graph, context: Context) -> Graph:
    """Each layer joins the best chain that ends in one of its operands, if that gains more."""
    ending: dict[Value, _Chain] = {}
    for node in graph.nodes:
        if not (link := _link(node)):
            continue
        best, gained = _Chain((node,), (link,)), 0.0
        for x in node.inputs:
            chain = ending.get(x)
            if (
                chain
                and len(chain.nodes) < MOST_LINKS
                and graph.users[x] == [node]
                and link.repeats(x)
            ):
                longer = _planned(target, context, (*chain.nodes, node), (*chain.links, link))
                if longer.gain - chain.gain > gained:
                    best, gained = longer, longer.gain - chain.gain
        ending[node.output] = best
    clone, taken = Clone(), set[Node]()
    chosen: dict[Node, _Chain] = {}
    for chain in reversed(ending.values()):
        if len(chain.nodes) > 1 and chain.nodes[-1] not in taken:
            taken.update(chain.nodes)
            chosen[chain.nodes[-1]] = chain
    for node in graph.nodes if chosen else ():
        clone.add(_joined(chosen[node]) if node in chosen else node, node.outputs)
    context.fired["chain_layers.chain"] += len(chosen)
    return clone.finish(graph) if chosen else graph


@cache
def chain_layers(target: Target) -> Pass:
    return Pass("chain_layers", lambda graph, context: _chain_layers(target, graph, context))
