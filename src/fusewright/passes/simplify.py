"""Local identities: nodes that do nothing, chains that merge, and cheaper spellings."""

from __future__ import annotations

import itertools
import math

from fusewright.ir import dims
from fusewright.ir.builder import Builder
from fusewright.ir.graph import Node, Value
from fusewright.passes.patterns import either, filled, op, scalar
from fusewright.passes.rewrite import producer, require, rewrite_pass, rule


@rule(op("Reshape Expand Pad Cast ReduceSum ReduceMean ReduceProd ReduceMax ReduceMin", "x", ...))
def same_type(b: Builder, root: Node, x: Value) -> Value | None:
    return x if x.type == root.output.type else None


@rule(op("Slice", "x"))
def whole_slice(b: Builder, root: Node, x: Value) -> Value | None:
    forwards = all(step == 1 for step in root.attrs["steps"])
    return x if forwards and x.shape == root.output.shape else None


@rule(op("Concat", ...))
def empty_parts(b: Builder, root: Node) -> Value | None:
    parts = [x for x in root.inputs if x.shape[root.attrs["axis"]] != 0]
    if len(parts) == 1:
        return parts[0]
    return b.Concat(*parts, **root.attrs) if 1 < len(parts) < len(root.inputs) else None


@rule(either(op("Add Sub", "x", filled(0)), op("Mul Div Pow", "x", filled(1))))
def neutral_operand(b: Builder, x: Value) -> Value:
    return x


@rule(op("Reshape", op("Reshape", "x", shared=True)))
def merge_reshapes(b: Builder, root: Node, x: Value) -> Value:
    return b.Reshape(x, shape=root.output.shape)


@rule(op("Transpose", op("Transpose", "x", name="inner", shared=True)))
def merge_transposes(b: Builder, root: Node, x: Value, inner: Value) -> Value:
    perm = [producer(inner).attrs["perm"][axis] for axis in root.attrs["perm"]]
    return x if perm == sorted(perm) else b.Transpose(x, perm=perm)


@rule(op("Transpose", "x"))
def transpose_in_place(b: Builder, root: Node, x: Value) -> Value | None:
    """Moving axes of length 1 moves no data."""
    moved = [axis for axis in root.attrs["perm"] if x.shape[axis] != 1]
    return b.Reshape(x, shape=root.output.shape) if moved == sorted(moved) else None


_TURNED = op("Transpose", "x", name="turned", shared=True)


@rule(op("Transpose", op("Reshape", _TURNED, name="reshaped", shared=True)))
def there_and_back(
    b: Builder, root: Node, x: Value, turned: Value, reshaped: Value
) -> Value | None:
    """The transposes cancel if the axes that are merged or split stay together through both."""
    old, new = ([axis for axis, n in enumerate(v.shape) if n != 1] for v in (turned, reshaped))
    cuts = [
        (i, j)
        for i, j in itertools.product(range(len(old) + 1), range(len(new) + 1))
        if dims.prod(turned.shape[a] for a in old[:i])
        == dims.prod(reshaped.shape[a] for a in new[:j])
    ]
    if x.size == 0 or cuts[-1] != (len(old), len(new)):
        return None
    first = producer(turned).attrs["perm"]
    runs = sorted(
        ([first[axis] for axis in old[i:m]], new[j:n])
        for (i, j), (m, n) in itertools.pairwise(cuts)
    )
    before, after = ([axis for run in runs for axis in run[side]] for side in (0, 1))
    in_order = before == sorted(before) and after == [a for a in root.attrs["perm"] if a in new]
    return b.Reshape(x, shape=root.output.shape) if in_order else None


@rule(op("Pow", "x", scalar("exponent")))
def small_power(b: Builder, x: Value, exponent: Value) -> Value | None:
    if x.dtype.kind != "f" or x.dtype.itemsize < 4 or exponent.scalar not in (2, 3):
        return None
    return b.Mul(x, x) if exponent.scalar == 2 else b.Mul(b.Mul(x, x), x)


@rule(op("Div", "x", scalar("divisor")))
def exact_reciprocal(b: Builder, x: Value, divisor: Value) -> Value | None:
    """Only a power of two has a reciprocal that gives the same result."""
    if x.dtype.kind != "f":
        return None
    mantissa, exponent = math.frexp(divisor.scalar)
    return b.Mul(x, b.Reciprocal(divisor)) if abs(mantissa) == 0.5 and abs(exponent) < 14 else None


@rule(op("Conv", op("Pad", "x", 0, name="padded", shared=True), ...))
def pad_into_conv(b: Builder, root: Node, x: Value, padded: Value) -> Value:
    pad = producer(padded).attrs
    before, after = pad["before"], pad["after"]
    require(pad["mode"] == "constant", "only zeros can be a convolution's own padding")
    require(before[:2] == after[:2] == (0, 0), "the batch or channel axis is padded")
    pads = [p + q for p, q in zip(root.attrs["pads"], before[2:] + after[2:], strict=True)]
    return b.Conv(x, *root.inputs[1:], **{**root.attrs, "pads": pads})


MERGE_MOVEMENT = rewrite_pass(
    "merge_movement",
    [same_type, transpose_in_place, there_and_back, merge_reshapes, merge_transposes],
)
"""Runs after the named fusions, as it would hide a one-window Swin partition's transpose."""

SIMPLIFY = rewrite_pass(
    "simplify",
    [
        same_type,
        whole_slice,
        empty_parts,
        neutral_operand,
        merge_reshapes,
        merge_transposes,
        small_power,
        exact_reciprocal,
        pad_into_conv,
    ],
)
