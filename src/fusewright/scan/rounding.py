"""Telling rounding from a fault.

The graph is run in float64, once exactly and a few times with every computed result disturbed by
about what its own dtype would round away. An error that such disturbances can cause says that the
program is ill-conditioned, and nothing about the code that ran it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from fusewright.ir.builder import expansion
from fusewright.ir.dims import Atom
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.op import DType
from fusewright.ops.draws import repeatable
from fusewright.ops.evaluator import Sizes, input_sizes, run_node
from fusewright.scan.compare import Difference, distances

STRENGTHS = (1, 2, 4)
"""The size of the disturbance in each trial, in units of the last place."""
MARGIN = 4
"""An error counts as rounding up to this many times the largest that the trials show."""

HALF_UNITS = {"fp16": 2.0**-10, "bf16": 2.0**-7}
"""The last place of 1, in each 16-bit precision."""
_FLOATS = (np.float16, np.float32, np.float64)
_SUMS = {"MatMul", "Conv", "ConvTranspose", "AveragePool", "ReduceSum", "ReduceMean", "Resize"}
_SUMS |= {"Gelu", "HardSwish"}
"""Ops that round partial sums too, so that their error follows the terms and not the total."""
_EXACT = {"Abs", "Ceil", "Clip", "Floor", "Max", "MaxPool", "Min", "Neg", "ReduceMax", "ReduceMin"}
_EXACT |= {"Relu", "Round", "Sign", "Where", "Cast"}

Noise: TypeAlias = Callable[[Any, Any, DType], Any]
"""Disturbs a result of a dtype, given the size of the terms that it was made of."""
RunNode: TypeAlias = Callable[[Graph, Node, Sequence[Any], Sizes], Sequence[Any]]


@repeatable()
def trace(
    graph: Graph,
    inputs: Sequence[Any],
    outer: Mapping[Atom, int] | None = None,
    run: RunNode = run_node,
) -> tuple[dict[Value, Any], Sizes]:
    """Every value of one run on the references, and every symbol's."""
    sizes = input_sizes(graph, inputs, outer)
    values = {value: value.data for value in graph.constants}
    values.update(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        results = run(graph, node, [values[value] for value in node.inputs], sizes)
        values.update(zip(node.outputs, results, strict=True))
    return values, sizes


def _in_float64(
    graph: Graph, inputs: Sequence[Any], outer: Mapping[Atom, int] | None, noise: Noise | None
) -> list[Any]:
    def run(graph: Graph, node: Node, arrays: Sequence[Any], sizes: Sizes) -> Sequence[Any]:
        if node.op.expand and not node.op.reference:
            return _in_float64(expansion(node), arrays, sizes, noise)
        if not (node.op.formula or node.op.index or _is_plain(node)):
            arrays = list(map(_narrowed, arrays, node.inputs))
        wide = tuple(
            replace(v, dtype=np.dtype(np.float64)) if v.dtype in _FLOATS else v
            for v in node.outputs
        )
        results = run_node(graph, replace(node, outputs=wide), arrays, sizes)
        if noise is None or node.op.index or node.op.name in _EXACT:
            return results
        terms = results
        if node.op.name in _SUMS:
            terms = run_node(graph, replace(node, outputs=wide), [abs(x) for x in arrays], sizes)
        return [
            noise(result, size, value.dtype) if value.dtype in _FLOATS else result
            for result, size, value in zip(results, terms, node.outputs, strict=True)
        ]

    values, _ = trace(graph, inputs, outer, run)
    return [values[value] for value in graph.outputs.values()]


def _is_plain(node: Node) -> bool:
    """Whether the op's reference takes floats of any width: it holds no typed model of its own."""
    simple = (int, float, str, tuple)
    return not node.op.specialize and all(isinstance(a, simple) for a in node.attrs.values())


def _narrowed(array: Any, value: Value) -> Any:
    return array.astype(value.dtype) if value.dtype in _FLOATS else array


def _disturbed(
    rng: np.random.Generator, strength: int, precision: str, result: Any, terms: Any, dtype: DType
) -> Any:
    """`result` with noise added, but for small whole numbers, which are exact in any order."""
    unit = (dtype == np.float32 and HALF_UNITS.get(precision)) or float(np.finfo(dtype.type).eps)
    reach = np.nan_to_num(abs(terms), posinf=0) * unit
    whole = (result == np.rint(result)) & (reach < 1)
    return np.where(whole, result, result + reach * rng.uniform(-strength, strength, result.shape))


class Rounding:
    """How far rounding can move the outputs of one run. Each float64 run is made when needed."""

    def __init__(self, graph: Graph, inputs: Sequence[Any], *, precision: str = "fp32") -> None:
        """With a 16-bit `precision`, float32 results may have been kept in 16 bits."""
        self.graph, self.inputs, self.precision = graph, inputs, precision
        self._runs: dict[int, dict[str, Any]] = {}

    def _run(self, strength: int) -> dict[str, Any]:
        if strength not in self._runs:
            noise = partial(_disturbed, np.random.default_rng(strength), strength, self.precision)
            with np.errstate(all="ignore"):
                outputs = _in_float64(self.graph, self.inputs, None, noise if strength else None)
            self._runs[strength] = dict(zip(self.graph.outputs, outputs, strict=True))
        return self._runs[strength]

    def _error(self, outputs: Mapping[str, Any], name: str) -> float:
        got, exact = np.asarray(outputs[name]), np.asarray(self._run(0)[name])
        return float(distances(got, exact).max(initial=0)) if got.shape == exact.shape else np.inf

    def explains(self, differences: Sequence[Difference], *results: Mapping[str, Any]) -> bool:
        """Whether, where they differ, all `results` are as near to exact as can be asked."""
        return all(
            difference.numeric and self._explains(difference, results)
            for difference in differences
            if difference.problem
        )

    def _explains(self, difference: Difference, results: Sequence[Mapping[str, Any]]) -> bool:
        name = difference.name
        excess = max(self._error(outputs, name) for outputs in results) - difference.allowed
        return any(excess <= MARGIN * self._error(self._run(n), name) for n in STRENGTHS)
