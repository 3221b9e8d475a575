"""Where a small error in a value can become a large one in the model's results.

Some fast methods, such as Winograd's, move each result by about 1e-5 of its neighbours' size, and
so turn exact zeros into noise. They must not make a value that reaches a comparison, a rounding,
or an unguarded division, root or logarithm by way of elementwise ops, data movement and
reductions. A product or a convolution ends such a path: else a single threshold at a network's end
would rule those methods out for all its layers.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from fusewright.ir.builder import expansion
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ops.numpy_math import NumpyMath, is_float

Range: TypeAlias = tuple[float, float]

GUARD = 2.0**-10
"""A divisor that stays this far from 0 is guarded. So an epsilon of 1e-6 under a root guards, and
one of 1e-12, which the noise would drown, does not."""

ROUNDINGS = frozenset({"Floor", "Ceil", "Round", "Mod"})
_COMPARISONS = frozenset(
    {"Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "Sign", "ThresholdedRelu"}
    | {"ArgMax", "ArgMin", "TopK", "NonZero", "NonMaxSuppression", "multiclass_nms"}
)
_STEEP_AT_ONE = frozenset({"Asin", "Acos", "Acosh", "Atanh"})
"""Roots and logarithms under other names."""
_MONOTONIC = frozenset(
    {"Add", "Sub", "Mul", "Min", "Max", "Clip", "Neg", "Relu", "Exp", "Sigmoid", "HardSigmoid"}
    | {"Softplus", "Tanh", "Erf", "Elu"}
)
"""In each operand, so that the ends of the operands' ranges give those of the result."""
_CHOOSING = frozenset(
    {"Where", "Cast", "ReduceMean", "ReduceMax", "ReduceMin", "MaxPool", "max_pool_nhwc"}
)
"""Their results lie within the range of their operands."""
_SUMMING = frozenset({"ReduceSum", "CumSum", "AveragePool", "average_pool_nhwc"})
_LAYERS = frozenset({"MatMul", "Conv", "ConvTranspose"})
_ANY: Range = (-math.inf, math.inf)


def is_layer(node: Node) -> bool:
    return node.op.name in _LAYERS or node.op.family in ("matmul", "conv", "attention")


def casts_to_integers(node: Node) -> bool:
    return node.op.name == "Cast" and not is_float(node.output.dtype)


def fragile_values(graph: Graph, *, keeps_zeros: bool = False) -> dict[Value, Node]:
    """The values of `graph` that bear no noise, each with a node that would magnify it.

    A norm magnifies noise only in a row of zeros, which a method that `keeps_zeros` leaves alone.
    """
    return _trace(graph, {}, _Ranges(graph, keeps_zeros=keeps_zeros))


def magnifiers(graph: Graph, *, keeps_zeros: bool = False) -> Callable[[Node], Node | None]:
    """For a layer that a rule has matched in `graph`: a node that cannot bear its noise, if any.

    The matcher copies nodes as it goes, so a layer is known by its constants and its names.
    """

    def key(layer: Node) -> Hashable:
        return layer.op, layer.names, *(x for x in layer.inputs if x.data is not None)

    @functools.cache
    def by_layer() -> dict[Hashable, Node]:
        found = fragile_values(graph, keeps_zeros=keeps_zeros).items()
        return {key(value.node): reader for value, reader in found if value.node}

    return lambda layer: by_layer().get(key(layer))


def _trace(graph: Graph, found: dict[Value, Node], ranges: _Ranges) -> dict[Value, Node]:
    """Extend `found`, which holds the fragile ones among the outputs, back through `graph`."""
    for node in reversed(graph.nodes):
        if is_layer(node):
            continue
        later = next((found[value] for value in node.outputs if value in found), None)
        reached: Iterable[tuple[Value, Node]] = ()
        if _magnifies(node, ranges):
            reached = [(value, node) for value in node.inputs]
        elif node.bodies or (node.op.expand and not node.op.reference):
            reached = _through_bodies(node, later, ranges)
        elif later:
            reached = [(value, later) for value in node.inputs]
        found.update((value, cause) for value, cause in reached if is_float(value.dtype))
    return found


def _through_bodies(node: Node, later: Node | None, outer: _Ranges) -> Iterator[tuple[Value, Node]]:
    for body in node.bodies or [expansion(node)]:
        # The last inputs of a body stand for the last of the node's: an If keeps its condition.
        pairs = list(zip(reversed(body.inputs), reversed(node.inputs), strict=False))
        repeats = node.op.name in ("Loop", "Scan")
        given = [] if repeats else [(own, outer.known(x)) for own, x in pairs]
        ranges = _Ranges(body, given, keeps_zeros=outer.keeps_zeros)
        found = _trace(body, dict.fromkeys(body.outputs.values(), later) if later else {}, ranges)
        if repeats and found and not later:  # One round's results are the next one's inputs.
            found = _trace(body, dict.fromkeys(body.outputs.values(), node), ranges)
        yield from ((x, found[own]) for own, x in pairs if own in found)


def _magnifies(node: Node, ranges: _Ranges) -> bool:
    name = node.op.name
    if name in _COMPARISONS or name in ROUNDINGS or name in _STEEP_AT_ONE:
        return True
    if name == "QuantizeLinear" or casts_to_integers(node) or _divides_freely(node, ranges):
        return True
    match name, node.inputs:
        case "Mul", operands:
            return not ranges.quotients.isdisjoint(operands)
        case "Sqrt", (x,):
            return ranges[x][0] < GUARD**2
        case "Pow", (x, exponent):
            return ranges[exponent][0] < 1 and ranges[x][0] < GUARD**2
        case "Log", (x,):
            return ranges[x][0] < GUARD
        case "Log1p", (x,):
            return ranges[x][0] + 1 < GUARD
        case "LayerNormalization" | "RMSNormalization", _:
            return bool(node.attrs["epsilon"] < GUARD**2) and not ranges.keeps_zeros
    return False


def _divides_freely(node: Node, ranges: _Ranges) -> bool:
    """Whether `node` divides by a value that may come near 0. A fixed one is merely a scale."""
    match node.op.name, node.inputs:
        case ("Div", (_, divisor)) | ("Reciprocal", (divisor,)):
            low, high = ranges[divisor]
            return divisor.known is None and low < GUARD and high > -GUARD
        case "Pow", (x, exponent) if (power := ranges[exponent][0]) < 0:
            return ranges[x][0] < math.pow(GUARD, 1 / -power)
    return False


class _Ranges:
    """The least and the most that each value of a graph can hold, as far as that is plain."""

    def __init__(
        self,
        graph: Graph,
        given: Iterable[tuple[Value, Value | Range]] = (),
        *,
        keeps_zeros: bool = False,
    ) -> None:
        self.keeps_zeros = keeps_zeros
        self._found: dict[Value, Value | Range] = dict(given)
        self.quotients: set[Value] = set()
        """The results of unguarded divisions. To multiply by one is to divide as well."""
        for node in graph.nodes:
            if not node.outputs or not is_float(node.output.dtype):
                continue
            self._found[node.output] = self._of_result(node)
            keeps_size = node.op.index or node.op.name in ("Mul", "Neg", "Cast", "Where")
            inherits = keeps_size and not self.quotients.isdisjoint(node.inputs)
            if inherits or _divides_freely(node, self):
                self.quotients.add(node.output)

    def known(self, value: Value) -> Value | Range:
        """What to tell a body of `value`. A constant is read only if its range is asked for."""
        return value if value.data is not None else self._found.get(value, _ANY)

    def __getitem__(self, value: Value) -> Range:
        known = self.known(value)
        if not isinstance(known, Value):
            return known
        if known.data is None or not known.data.size or known.dtype.kind in "OSUc":
            return _ANY
        return _hull(known.data)

    def _of_result(self, node: Node) -> Range:
        name, inputs = node.op.name, node.inputs
        if name == "Sizes":
            return 1, math.inf  # A length of 0 leaves no element that it could divide.
        if node.op.index or name in _CHOOSING:
            return _hull([self[x] for x in inputs if is_float(x.dtype)] or _ANY)
        if name in ("Softmax", "Sin", "Cos"):
            return (0 if name == "Softmax" else -1), 1
        if name in _SUMMING:
            return (0, math.inf) if self[inputs[0]][0] >= 0 else _ANY
        if not node.op.formula:
            return _ANY
        ends = [self[x] for x in inputs]
        even = name == "Pow" and ends[1][0] == ends[1][1] and ends[1][0] % 2 == 0
        if name == "Abs" or even or (name == "Mul" and inputs[0] is inputs[1]):
            return 0, math.inf
        if name == "Sqrt":
            return math.sqrt(max(ends[0][0], 0)), math.inf
        positive = name in ("Div", "Reciprocal") and ends[-1][0] > 0
        if name in _MONOTONIC or positive or (name == "Pow" and ends[0][0] >= 0):
            return _at_corners(node, ends)
        return _ANY


def _at_corners(node: Node, ends: Sequence[Range]) -> Range:
    assert node.op.formula
    with np.errstate(all="ignore"):
        corners = np.meshgrid(*(np.array(pair, np.float64) for pair in ends))
        results = node.op.formula(NumpyMath(), *corners, **node.attrs)
    if node.op.name in ("Mul", "Div"):  # The other corners bound 0 * inf and inf / inf.
        results = np.where(np.isnan(results), 0, results)
    return _hull(results)


def _hull(numbers: object) -> Range:
    array = np.asarray(numbers)
    low, high = float(array.min()), float(array.max())
    return (low, high) if low <= high else _ANY
