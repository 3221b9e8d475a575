"""Telling rounding from a fault.

The graph is run in float64, once exactly and a few times with every computed result disturbed by
about what its own dtype would round away. An error that such disturbances can cause says that the
program is ill-conditioned, and nothing about the code that ran it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from fusewright.ir.builder import expansion
from fusewright.ir.dims import Atom
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ops.evaluator import Sizes, input_sizes, run_node
from fusewright.scan.compare import Difference, distances

TRIALS = 3
MARGIN = 4
"""An error counts as rounding up to this many times the largest that the trials show."""

_FLOATS = (np.float16, np.float32, np.float64)
_SUMS = {"MatMul", "Conv", "ConvTranspose", "AveragePool", "ReduceSum", "ReduceMean", "Resize"}
"""Their partial sums are rounded too, so the error follows the terms and not the total."""
_EXACT = {"Abs", "Ceil", "Clip", "Floor", "Max", "MaxPool", "Min", "Neg", "ReduceMax", "ReduceMin"}
_EXACT |= {"Relu", "Round", "Sign", "Where", "Cast"}

Step: TypeAlias = Callable[[Graph, Node, Sequence[Any], Sizes], Sequence[Any]]


def trace(
    graph: Graph,
    inputs: Sequence[Any],
    outer: Mapping[Atom, int] | None = None,
    step: Step = run_node,
) -> tuple[dict[Value, Any], Sizes]:
    """Every value of one run on the references, and every symbol's."""
    sizes = input_sizes(graph, inputs, outer)
    values = {value: value.data for value in graph.constants}
    values.update(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        results = step(graph, node, [values[value] for value in node.inputs], sizes)
        values.update(zip(node.outputs, results, strict=True))
    return values, sizes


def _in_float64(
    graph: Graph,
    inputs: Sequence[Any],
    outer: Mapping[Atom, int] | None,
    rng: np.random.Generator | None,
) -> list[Any]:
    def step(graph: Graph, node: Node, arrays: Sequence[Any], sizes: Sizes) -> Sequence[Any]:
        if node.op.expand and not node.op.reference:
            return _in_float64(expansion(node), arrays, sizes, rng)
        if not (node.op.formula or node.op.index or _is_plain(node)):
            arrays = list(map(_narrowed, arrays, node.inputs))
        wide = tuple(
            replace(v, dtype=np.dtype(np.float64)) if v.dtype in _FLOATS else v
            for v in node.outputs
        )
        results = run_node(graph, replace(node, outputs=wide), arrays, sizes)
        if rng is None or node.op.index or node.op.name in _EXACT:
            return results
        terms = results
        if node.op.name in _SUMS:
            terms = run_node(graph, replace(node, outputs=wide), [abs(x) for x in arrays], sizes)
        return [
            _disturbed(result, size, value, rng) if value.dtype in _FLOATS else result
            for result, size, value in zip(results, terms, node.outputs, strict=True)
        ]

    values, _ = trace(graph, inputs, outer, step)
    return [values[value] for value in graph.outputs.values()]


def _is_plain(node: Node) -> bool:
    """Whether the op's reference takes floats of any width: it holds no typed model of its own."""
    simple = (int, float, str, tuple)
    return not node.op.specialize and all(isinstance(a, simple) for a in node.attrs.values())


def _narrowed(array: Any, value: Value) -> Any:
    return array.astype(value.dtype) if value.dtype in _FLOATS else array


def _disturbed(result: Any, terms: Any, value: Value, rng: np.random.Generator) -> Any:
    reach = np.nan_to_num(abs(terms), posinf=0) * float(np.finfo(value.dtype).eps)
    return np.asarray(result + reach * rng.uniform(-1, 1, result.shape))


def is_rounding(
    graph: Graph,
    inputs: Sequence[Any],
    results: Sequence[Mapping[str, Any]],
    differences: Sequence[Difference],
    sizes: Mapping[Atom, int] | None = None,
) -> bool:
    """Whether, wherever they differ, all `results` are as near to exact as rounding leaves them."""
    wrong = {
        difference.name: difference.allowed for difference in differences if difference.problem
    }
    if not all(difference.same_type for difference in differences):
        return False
    if not all(graph.outputs[name].ranked for name in wrong):
        return False

    def run(rng: np.random.Generator | None) -> dict[str, Any]:
        with np.errstate(all="ignore"):
            return dict(zip(graph.outputs, _in_float64(graph, inputs, sizes, rng), strict=True))

    def error(outputs: Mapping[str, Any], name: str) -> float:
        if np.shape(outputs[name]) != np.shape(exact[name]):
            return np.inf
        return float(distances(np.asarray(outputs[name]), np.asarray(exact[name])).max(initial=0))

    exact, rng = run(None), np.random.default_rng(0)
    unexplained = {name: max(error(outputs, name) for outputs in results) for name in wrong}
    for _ in range(TRIALS):
        disturbed = run(rng)
        unexplained = {
            name: worst
            for name, worst in unexplained.items()
            if worst > wrong[name] + MARGIN * error(disturbed, name)
        }
        if not unexplained:
            return True
    return False
