"""Valid inputs for a model of which nothing is known but its graph."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from fusewright.engine.shapes import Range, Shapes, constrain, guess_sizes
from fusewright.errors import FusewrightError, InputError
from fusewright.ir import dims
from fusewright.ir.dims import Atom
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.guards import GuardError, GuardSet
from fusewright.ir.op import Array
from fusewright.ir.rebuild import inline
from fusewright.ops.fused import is_group
from fusewright.ops.numpy_math import is_float

SEARCH_LIMIT = 1024
"""Every length up to this is tried for a dynamic axis, besides those that the guards mention."""
MAX_MADE_UP = 1 << 30
"""The most elements of one input that are made up."""
REGION_LENGTH = 8
"""An input with no axis this long is more likely to hold settings, such as scales, than data."""

_LIKELY_SHAPES = ((2, 8), (1, 3, 224, 224), (1, 8, 8), (8,), ())
_LOOK_UPS = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")
_DOMAINS = {
    **dict.fromkeys(("Log", "Sqrt", "Pow", "Reciprocal", "Div", "Mod"), (0.5, 1.5)),
    **dict.fromkeys(("Asin", "Acos", "Atanh"), (0.1, 0.9)),
    "Acosh": (1.1, 2.0),
}


def sample_inputs(graph: Graph, shapes: Shapes | None = None, seed: int = 0) -> dict[str, Array]:
    """Random inputs that `graph` accepts, of the given `shapes` or else of likely ones."""
    graph = constrain(inline(graph, is_group), _with_ranks(graph, shapes or {}))
    sizes = _valid_sizes(graph, guess_sizes(graph))
    random = np.random.default_rng(seed)
    return {
        value.name: copy.copy(graph.defaults[value.name])
        if value.name in graph.defaults and value.name not in (shapes or {})
        else _elements(graph, value, sizes, random)
        for value in graph.inputs
        if not _is_optional(graph, value)
    }


def _is_optional(graph: Graph, value: Value) -> bool:
    return value.name in graph.defaults and graph.defaults[value.name] is None


def with_zero_regions(
    graph: Graph, inputs: Mapping[str, Array], names: Collection[str]
) -> dict[str, Array]:
    """Those of the named inputs that can bear it, with holes and padding as real data has them."""
    zeroed = {}
    for value in (value for value in graph.inputs if value.name in names):
        array, uses = inputs[value.name], _uses(graph, value, set())
        free = is_float(value.dtype) and not any(_restricts(node, at) for node, at in uses)
        if (free or _is_mask(value)) and max(array.shape, default=0) >= REGION_LENGTH:
            zeroed[value.name] = np.where(zero_region(array.shape), np.zeros_like(array), array)
    return zeroed


def zero_region(shape: tuple[int, ...]) -> Array:
    """A box across the two longest axes, and the end of the first of them. It spares index 0."""
    region, box = np.zeros(shape, bool), [slice(None)] * len(shape)
    axes = sorted(np.argsort(shape, kind="stable")[-2:])
    for axis in (axes := [axis for axis in axes if shape[axis] > 1]):
        box[axis] = slice(shape[axis] // 7 + 1, shape[axis] * 2 // 3 + 1)
    if axes:
        region[tuple(box)] = True
        np.moveaxis(region, axes[0], 0)[shape[axes[0]] - shape[axes[0]] // 5 :] = True
    return region


def _is_mask(value: Value) -> bool:
    return value.dtype.kind not in "OSU" and (value.dtype == bool or "mask" in value.name.lower())


def _with_ranks(graph: Graph, shapes: Shapes) -> Shapes:
    """`shapes`, with one more for each input whose rank the model leaves open."""
    unranked = [
        v for v in graph.inputs if not (v.ranked or v.name in shapes or _is_optional(graph, v))
    ]
    if not unranked:
        return shapes
    for shape in _LIKELY_SHAPES if all(value.dtype != object for value in unranked) else ():
        tried: dict[str, Range | tuple[int, ...]] = {value.name: shape for value in unranked}
        try:
            constrain(graph, {**shapes, **tried})
        except FusewrightError:
            continue
        return {**shapes, **tried}
    raise InputError(f"Cannot make up input {unranked[0].name!r}: give its shape or its data.")


def _valid_sizes(graph: Graph, typical: Mapping[Atom, int]) -> dict[Atom, int]:
    """Sizes near the `typical` ones that satisfy the guards, by mending one guard at a time."""
    guards = GuardSet(guard for guard in graph.guards if guard.symbols <= typical.keys())
    position = {guard: number for number, guard in enumerate(guards.guards)}

    def failing(sizes: Mapping[Atom, int]) -> list[GuardError]:
        return list(guards.failures([sizes[atom] for atom in guards.symbols]))

    sizes = dict(typical)
    while broken := failing(sizes):
        first = broken[0]
        best, fewest = None, len(position)
        for change in _changes(sorted(first.guard.symbols), sizes, (first.left, first.right)):
            if not (left := failing(sizes | change)):
                return sizes | change
            if position[left[0].guard] > position[first.guard] and len(left) < fewest:
                best, fewest = change, len(left)
        if best is None:
            raise InputError(
                f"Found no input shapes that the model takes. Give them explicitly. {first}"
            )
        sizes |= best
    return sizes


def _changes(
    atoms: list[Atom], sizes: Mapping[Atom, int], hints: tuple[int, ...]
) -> Iterator[dict[Atom, int]]:
    """Candidate new lengths for one or two of `atoms`: multiples of 16 first, then the nearest."""
    lengths = {*range(1, SEARCH_LIMIT + 1), *(1 << n for n in range(18)), *map(abs, hints)} - {0}
    for group in (*itertools.combinations(atoms, 1), *itertools.combinations(atoms, 2)):
        start = sizes[group[0]]
        for length in sorted(lengths, key=lambda n: (start > 1 and n % 16 > 0, abs(n - start), n)):
            if all(atom.bounds[0] <= length <= atom.bounds[1] for atom in group):
                yield dict.fromkeys(group, length)


def _elements(
    graph: Graph, value: Value, sizes: Mapping[Atom, int], random: np.random.Generator
) -> Array:
    shape = tuple(dims.evaluate(size, sizes) for size in value.shape)
    if math.prod(shape) > MAX_MADE_UP:
        raise _too_large(value, shape)
    uses = list(_uses(graph, value, set()))
    limits = [_index_limit(node, sizes) for node, at in uses if at == 1 and _looks_up(node)]
    domains = [_DOMAINS[node.op.name] for node, at in uses if _restricts(node, at)]
    try:
        if value.dtype.kind in "OSU":
            data: object = random.choice(["one", "two", "three"], shape)
        elif limits:
            most = int(np.iinfo(value.dtype).max) if value.dtype.kind in "iu" else dims.MAX_SIZE
            data = random.integers(0, max(1, min(*limits, most)), shape)
        elif _is_mask(value):
            data = _padding_mask(shape)
        elif value.dtype.kind not in "iu":
            normal = random.standard_normal(shape, np.float32)
            data = random.uniform(*domains[0], shape) if domains else normal
        elif value.dtype.itemsize == 1 and not domains:
            data = random.integers(0, 256, shape, np.uint8)
        else:  # Counts, lengths and divisors are safest when small and not zero.
            data = random.integers(1, 4, shape)
        return np.asarray(data).astype(value.dtype, copy=False)
    except (MemoryError, ValueError):
        raise _too_large(value, shape) from None


def _too_large(value: Value, shape: tuple[int, ...]) -> InputError:
    return InputError(
        f"Input {value.name!r} of shape {list(shape)} is too large to fill with random data. "
        "Give a smaller shape, or the data."
    )


def _padding_mask(shape: tuple[int, ...]) -> Array:
    mask = np.ones(shape, bool)
    if shape:
        mask[..., shape[-1] - shape[-1] // 8 :] = False
    return mask


def _uses(graph: Graph, value: Value, seen: set[Value]) -> Iterator[tuple[Node, int]]:
    """The nodes that read the elements of `value`, however they were moved, and as which input."""
    pending = [value]
    while pending:
        value = pending.pop()
        if value in seen:
            continue
        seen.add(value)
        for node in filter(None, graph.users.get(value, ())):
            at = node.inputs.index(value)
            yield node, at
            moves = node.op.index and not (_looks_up(node) and at == 1)
            if moves or node.op.name in ("Cast", "Where", "Clip", "Min", "Max"):
                pending.append(node.output)
            for body in node.bodies:
                for outer, inner in zip(node.inputs[::-1], body.inputs[::-1], strict=False):
                    yield from _uses(body, inner, seen) if outer is value else ()


def _looks_up(node: Node) -> bool:
    return node.op.name in _LOOK_UPS


def _restricts(node: Node, at: int) -> bool:
    return node.op.name in _DOMAINS and at == (node.op.name in ("Div", "Mod"))


def _index_limit(node: Node, sizes: Mapping[Atom, int]) -> int:
    shape = node.inputs[0].shape
    axes = [shape[node.attrs["axis"]]] if "axis" in node.attrs and shape else shape
    return min((dims.bounds(dims.substitute(size, sizes))[0] for size in axes), default=1)
