"""Matrix products and Einsum."""

from __future__ import annotations

import re
from collections import Counter

from fusewright.formats.converters.blockwise import as_packed
from fusewright.formats.converters.importer import Importer, converts
from fusewright.ir import dims
from fusewright.ir.graph import Value
from fusewright.ops import compose

Labelled = tuple[Value, list[str]]
"""A tensor with a label for each axis."""


@converts("MatMul")
def _matmul(b: Importer, x: Value, y: Value) -> Value:
    return compose.matmul(b, x, as_packed(b, y))


@converts("Gemm")
def gemm(
    b: Importer,
    x: Value,
    y: Value,
    addend: Value | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    b.require(x.rank >= 1 and y.rank == 2, "its inputs must be rows and a matrix")
    x = compose.move_axis(b, x, -1, -2) if transA else x
    y = compose.transpose(b, y, (1, 0)) if transB else y
    product = compose.scaled(b, _matmul(b, x, y), alpha)
    return b.Add(product, compose.scaled(b, addend, beta)) if addend and beta else product


def _labels(b: Importer, text: str, rank: int) -> list[str]:
    """A label for each axis. Those under an ellipsis are numbered from its end, to broadcast."""
    b.require(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", text), f"it cannot read {text!r}")
    front, dots, back = text.partition("...")
    hidden = rank - len(front) - len(back)
    b.require(hidden >= 0 if dots else hidden == 0, f"{text!r} does not label {rank} axes")
    return [*front, *map(str, range(hidden, 0, -1)), *back]


def _arranged(b: Importer, term: Labelled, order: list[str]) -> Value:
    return compose.transpose(b, term[0], map(term[1].index, order))


def _diagonals(b: Importer, x: Value, labels: list[str]) -> Labelled:
    """`x` and its labels, after taking the diagonal wherever a label stands twice."""
    while twice := next((label for label in labels if labels.count(label) > 1), None):
        pair = [axis for axis, label in enumerate(labels) if label == twice][:2]
        others = [axis for axis in range(x.rank) if axis not in pair]
        x = compose.transpose(b, x, others + pair)
        *outer, size, again = x.shape
        b.equal(again, size, f"the length of axis {twice!r}")
        flat = compose.reshape(b, x, (*outer, size * size))
        x = b.Gather(flat, b.Mul(b.Iota(count=size), size + 1), axis=len(outer))
        labels = [*(labels[axis] for axis in others), twice]
    return x, labels


def _summed(b: Importer, term: Labelled, needed: set[str]) -> Labelled:
    x, labels = term
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    return compose.reduce(b, "ReduceSum", x, axes, keep=False), [k for k in labels if k in needed]


def _contracted(b: Importer, left: Labelled, right: Labelled, needed: set[str]) -> Labelled:
    left = _summed(b, left, needed | set(right[1]))
    right = _summed(b, right, needed | set(left[1]))
    batch = [k for k in left[1] if k in right[1] and k in needed]
    inner = [k for k in left[1] if k not in needed]
    rows = [k for k in left[1] if k not in right[1]]
    columns = [k for k in right[1] if k not in left[1]]
    x, y = _arranged(b, left, batch + rows + inner), _arranged(b, right, batch + inner + columns)
    p, q, r = len(batch), len(batch + rows), len(batch + inner)
    checks = b.check
    depth = checks.broadcast(x.shape[q:], y.shape[p:r])
    b.keep(checks)
    tall, wide = x.shape[p:q], y.shape[r:]
    x = compose.broadcast_to(b, x, (*x.shape[:q], *depth))
    y = compose.broadcast_to(b, y, (*y.shape[:p], *depth, *wide))
    x = compose.reshape(b, x, (*x.shape[:p], dims.prod(tall), dims.prod(depth)))
    y = compose.reshape(b, y, (*y.shape[:p], dims.prod(depth), dims.prod(wide)))
    product = b.MatMul(x, y) if inner else b.Mul(x, y)
    return compose.reshape(b, product, (*product.shape[:p], *tall, *wide)), batch + rows + columns


@converts("Einsum")
def _einsum(b: Importer, *inputs: Value, equation: str) -> Value:
    sources, arrow, target = equation.replace(" ", "").partition("->")
    texts = sources.split(",")
    b.require(len(texts) == len(inputs), f"{equation!r} does not have {len(inputs)} operands")
    labels = [_labels(b, text, x.rank) for text, x in zip(texts, inputs, strict=True)]
    counts = Counter(label for each in labels for label in each)
    if not arrow:
        target = "..." + "".join(sorted(k for k in counts if k.isalpha() and counts[k] == 1))
    hidden = sum(map(str.isdigit, counts)) if "..." in target else 0
    result = _labels(b, target, len(target.replace("...", "")) + hidden)
    valid = len(set(result)) == len(result) and set(result) <= set(counts)
    b.require(valid, f"the result of {equation!r} repeats a label or has one that no operand has")
    term, *others = (_diagonals(b, x, each) for x, each in zip(inputs, labels, strict=True))
    while others:
        other, *others = others
        term = _contracted(b, term, other, set(result).union(*(each for _, each in others)))
    return _arranged(b, _summed(b, term, set(result)), result)
