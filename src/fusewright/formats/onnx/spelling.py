"""How each core op is written in ONNX: as nodes that have ONNX's own inputs and attributes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusewright.errors import UnsupportedError
from fusewright.formats.converters.arithmetic import UNCHANGED
from fusewright.formats.converters.importer import MICROSOFT
from fusewright.formats.converters.resampling import DEFAULTS, scaled_length
from fusewright.formats.element_types import elem_type_of
from fusewright.ir import dims
from fusewright.ir.builder import Builder, expand
from fusewright.ir.dims import Dim, Shape
from fusewright.ir.graph import Graph, Node, Value
from fusewright.ir.op import Op, Type
from fusewright.ir.rebuild import copy_node, inline, rebuild
from fusewright.ops import compose
from fusewright.ops.blockwise import DEQUANTIZE_BLOCKS, pack_bits
from fusewright.ops.reduction import extreme
from fusewright.ops.window import window_axes

KEPT_WHOLE = ("onnx_numpy", "onnx_reference", "onnx_deferred")
_AS_IS = {
    *UNCHANGED,
    *("Min", "Max", "Transpose", "Concat", "Gather", "GatherElements", "ArgMax", "ArgMin"),
    *("Softmax", "LogSoftmax", "LayerNormalization", "BatchNormalization", "NonZero"),
    *("ScatterND", "ScatterElements", "NonMaxSuppression"),
    *("Sizes", "Bind", "If", "Loop", "Scan", *KEPT_WHOLE),
}
"""The ops that need no spelling. The writer itself handles those of the last row."""

_SPELLINGS: dict[str, Callable[..., Any]] = {}
OMITTED = Value("", np.dtype(bool), (), data=np.zeros((), bool))
"""Stands for an optional input that is left out."""


def spelled(graph: Graph) -> Graph:
    """`graph` in ONNX's own ops. Blockwise weights come last, as a product may take them packed."""
    while not all(is_spelled(node) or node.op is DEQUANTIZE_BLOCKS for node in graph.nodes):
        graph = rebuild(graph, spell)
    unpacked = inline(graph, lambda node: node.op is DEQUANTIZE_BLOCKS)
    return graph if unpacked is graph else spelled(unpacked)


def spell(b: Builder, node: Node) -> Sequence[Value]:
    """Add what stands for `node`. The result may hold core ops that need spelling in turn."""
    if is_spelled(node) or node.op is DEQUANTIZE_BLOCKS:
        return copy_node(b, node)
    spelling = _SPELLINGS.get(node.op.name)
    types = [v.type for v in copy_node(Builder(), node)] if spelling else []
    if spelling and (result := spelling(b, types[0], *node.inputs, **node.attrs)) is not None:
        return [result] if isinstance(result, Value) else result
    if node.op.expand is None:
        raise UnsupportedError(f"{node.label} has no ONNX form. Give its op an `expand` rule.")
    return expand(b, node, node.inputs)


def is_spelled(node: Node) -> bool:
    if node.op.name == "Where":
        return bool(node.inputs[1].dtype.kind != "b")
    return node.op.infer is _declared or (node.op.name in _AS_IS and node.op.name not in _SPELLINGS)


def _declared(c: Any, *inputs: Value, types: tuple[Type, ...], **attrs: Any) -> list[Type]:
    return list(types)


def _onnx(b: Builder, op_type: str, t: Type, *inputs: Any, **attrs: Any) -> Value:
    return b.op(Op(op_type, infer=_declared), *inputs, types=(t,), **attrs)


def _spells(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda spelling: _SPELLINGS.setdefault(name, spelling)


def _reduction(name: str, b: Builder, t: Type, x: Value, *, axes: Shape) -> Value:
    return _onnx(b, name, t, x, b.sizes(axes)) if axes else x


_SPELLINGS |= {
    **{n: functools.partial(_reduction, n) for n in ("ReduceSum", "ReduceProd", "ReduceMean")},
    **{n: functools.partial(_reduction, n) for n in ("ReduceMax", "ReduceMin")},
    "Cast": lambda b, t, x, to: _onnx(b, "Cast", t, x, to=elem_type_of(t.dtype)),
    "Expand": lambda b, t, x, shape: _onnx(b, "Expand", t, x, b.sizes(shape)),
    "Iota": lambda b, t, count: _onnx(b, "Range", t, 0, b.sizes(count), 1),
    "CumSum": lambda b, t, x, axis: _onnx(b, "CumSum", t, x, b.sizes(axis)),
    "CumProd": lambda b, t, x, axis: _onnx(b, "CumProd", t, x, b.sizes(axis)),
    "Where": lambda b, t, c, x, y: b.Or(b.And(c, x), b.And(b.Not(c), y)),
}


def _random(op_type: str, b: Builder, t: Type, x: Value, seed: Any = None, **_: Any) -> Value:
    return _onnx(b, op_type, t, x, **{} if seed is None else {"seed": float(seed)})


_SPELLINGS |= {n: functools.partial(_random, n) for n in ("RandomNormalLike", "RandomUniformLike")}


@_spells("random_key")
def _random_key(b: Builder, t: Type, **attrs: Any) -> Value:
    return b.Cast(b.Mul(b.RandomUniformLike(np.zeros(()), **attrs), 2.0**53), to=t.dtype)


@_spells("Clip")
def _clip(b: Builder, t: Type, x: Value, low: Value, high: Value) -> Value:
    if low.rank or high.rank:
        return b.Min(b.Max(x, low), high)
    return _onnx(b, "Clip", t, x, low, high)


@_spells("batch_norm_training")
def _batch_norm_training(b: Builder, t: Type, x: Value, *vectors: Value, **attrs: Any) -> Any:
    if any(vector.type != Type(x.dtype, x.shape[1:2]) for vector in vectors):
        return None
    norm, types = Op("BatchNormalization", infer=_declared), (t, *(v.type for v in vectors[2:]))
    return b.ops(norm, x, *vectors, types=types, training_mode=1, **attrs)[0]


@_spells("PRelu")
def _prelu(b: Builder, t: Type, x: Value, slope: Value) -> Value:
    return _onnx(b, "PRelu", t, compose.broadcast_to(b, x, t.shape), slope)


@_spells("TopK")
def _top_k(b: Builder, t: Type, x: Value, *, k: Any, **attrs: Any) -> Sequence[Value]:
    types = (t, Type(np.dtype(np.int64), t.shape))
    return b.ops(Op("TopK", infer=_declared), x, b.sizes([k]), types=types, **attrs)


@_spells("Reshape")
def _reshape(b: Builder, t: Type, x: Value, *, shape: Shape) -> Value:
    """Reshape, to a constant shape wherever ONNX's 0 and -1 can stand for the dynamic sizes."""
    dynamic = [axis for axis, size in enumerate(shape) if isinstance(size, Dim)]
    copied = all(shape[axis] in x.shape[axis : axis + 1] for axis in dynamic)
    if 0 in shape or (len(dynamic) > 1 and not copied):
        return _onnx(b, "Reshape", t, x, b.sizes(shape), allowzero=1)
    sizes = [(0 if copied else -1) if isinstance(size, Dim) else size for size in shape]
    return _onnx(b, "Reshape", t, x, b.sizes(sizes))


@_spells("Slice")
def _slice(b: Builder, t: Type, x: Value, *, starts: Shape, steps: Any, shape: Shape) -> Value:
    ranges = []
    for axis, (start, step, count) in enumerate(zip(starts, steps, shape, strict=True)):
        size = x.shape[axis]
        if step < 0:  # Counted from the back, the end can lie before the first element.
            start, end = start - size, dims.maximum(start + count * step, -1) - size
        else:
            end = 2**63 - 1 if start + count * step == size else start + count * step
        if (start, step, count) != (0, 1, size):
            ranges.append((0, 0, axis, 1) if count == 0 else (start, end, axis, step))
    return _onnx(b, "Slice", t, x, *map(b.sizes, zip(*ranges, strict=True))) if ranges else x


@_spells("Pad")
def _pad(
    b: Builder, t: Type, x: Value, fill: Value, *, before: Any, after: Any, mode: str
) -> Value:
    return _onnx(b, "Pad", t, x, b.sizes(before + after), fill, mode=mode) if x.rank else x


@_spells("Resize")
def _resize(b: Builder, t: Type, x: Value, *, scales: Any, **attrs: Any) -> Value | None:
    """Runtimes resize only [N, C, H, W] images. Any other use gives None, and is expanded."""
    factors = [1.0 if scale is None else scale for scale in scales]
    image = x.rank == 4 and t.shape[:2] == x.shape[:2] and factors[:2] == [1, 1]
    if not image or attrs["coordinate_transformation_mode"].startswith("tf_"):
        return None
    options = {name: attrs[name] for name, default in DEFAULTS.items() if attrs[name] != default}
    if tuple(map(scaled_length, x.shape, factors)) == t.shape:
        return _onnx(b, "Resize", t, x, OMITTED, np.array(factors, np.float32), **options)
    if set(factors) == {1} and all(
        s is None or p == q for s, p, q in zip(scales, x.shape, t.shape, strict=True)
    ):
        return _onnx(b, "Resize", t, x, OMITTED, OMITTED, b.sizes(t.shape), **options)
    return None


def _quantization(b: Builder, op_type: str, t: Type, x: Value, *others: Value) -> Value | None:
    shapes = [(*[1] * (len(t.shape) - v.rank), *v.shape) for v in others]
    axes = {axis for shape in shapes for axis, size in enumerate(shape) if size != 1}
    if len(axes) > 1 or x.shape != t.shape or others[0].dtype == np.float64:
        return None
    length = [x.shape[axis] for axis in axes]
    flat = (compose.reshape(b, v, [v.size][: len(axes)]) for v in others)
    scale, zero = (
        b.constant(np.broadcast_to(v.data, dims.static(length)), name=v.name)
        if v.data is not None and dims.is_static(length)
        else compose.broadcast_to(b, v, length)
        for v in flat
    )
    return _onnx(b, op_type, t, x, scale, zero, **{"axis": axes.pop()} if axes else {})


@_spells("QuantizeLinear")
def _quantize(b: Builder, t: Type, x: Value, scale: Value, zero: Value) -> Value:
    if direct := _quantization(b, "QuantizeLinear", t, x, scale, zero):
        return direct
    quotient = b.Div(compose.widen(b, x), compose.widen(b, scale))
    steps = b.Add(b.Round(compose.cast(b, quotient, np.float32)), compose.cast(b, zero, np.float32))
    return compose.cast(b, b.Clip(steps, np.iinfo(t.dtype).min, np.iinfo(t.dtype).max), t.dtype)


@_spells("DequantizeLinear")
def _dequantize(b: Builder, t: Type, x: Value, scale: Value, zero: Value) -> Value:
    if direct := _quantization(b, "DequantizeLinear", t, x, scale, zero):
        return direct
    steps = b.Sub(compose.cast(b, x, np.int32), compose.cast(b, zero, np.int32))
    return b.Mul(compose.cast(b, steps, t.dtype), scale)


def _digits(b: Builder, x: Value) -> list[tuple[Value, Value]]:
    """int32 `x` in base 256, lowest first: each digit as 8-bit integers and their zero point."""
    if x.data is not None:
        rest, digits = x.data.astype(np.int64), list[tuple[Value, Value]]()
        while rest.any() or not digits:
            rest, digit = np.divmod(rest + 128, 256)
            digits.append((b.constant(digit, np.uint8, x.name), b.constant(128, np.uint8)))
        return digits
    whole, *zero = x.node.inputs if x.node and x.node.op.name == "Sub" else [x]
    data, *point = (
        v.node.inputs[0] if v.node and v.node.op.name == "Cast" else v for v in (whole, *zero)
    )
    if data.dtype in (np.int8, np.uint8) and data.shape == x.shape:
        if point and point[0].dtype == data.dtype and point[0].rank == 0:
            return [(data, point[0])]
        number, limits = point[0].scalar if point else 0, np.iinfo(data.dtype)
        if number in range(limits.min, limits.max + 1):
            return [(data, b.constant(number, data.dtype))]
    digits = []
    for _ in range(4):
        low = b.Mod(x, 256, fmod=0)
        digits.append((compose.cast(b, low, np.uint8), b.constant(0, np.uint8)))
        x = b.Div(b.Sub(x, low), 256)
    return digits


def _matmul_n_bits(b: Builder, t: Type, x: Value, weights: Node) -> Value | None:
    """None for what ONNX Runtime has no kernel for."""
    (packed, scales, *zeros), attrs = weights.inputs, weights.attrs
    bits, block = attrs["bits"], attrs["block"]
    if t.dtype not in (np.float32, np.float16) or block not in (16, 32, 64, 128, 256):
        return None
    if packed.size == 0 or any(value.data is None for value in weights.inputs):
        return None
    if zeros and (data := zeros[0].data) is not None:
        if data.dtype == np.uint8 and data.max() < 1 << bits:
            zeros = [b.constant(pack_bits(data, bits), name=zeros[0].name)]
        elif data.dtype == np.uint8 or bits != 4:
            return None
    sizes = {"K": attrs["depth"], "N": packed.shape[0], "bits": bits, "block_size": block}
    return _onnx(b, "MatMulNBits", t, x, packed, scales, *zeros, domain=MICROSOFT, **sizes)


@_spells("MatMul")
def _matmul(b: Builder, t: Type, x: Value, y: Value) -> Value:
    if y.node and y.node.op is DEQUANTIZE_BLOCKS and (packed := _matmul_n_bits(b, t, x, y.node)):
        return packed
    if t.dtype == np.int32:
        match _digits(b, x), _digits(b, y):
            case [(left, left_zero)], [(right, right_zero)]:
                return _onnx(b, "MatMulInteger", t, left, right, left_zero, right_zero)
    return _onnx(b, "MatMul", t, x, y)


def _with_bias(b: Builder, y: Value, bias: Sequence[Value]) -> Value:
    return b.Add(y, compose.along(b, bias[0], 1, y.rank)) if bias else y


def _padded(b: Builder, x: Value, pads: Sequence[Any], fill: Any = 0) -> Value:
    return compose.pad(b, x, [0, 0, *pads[: x.rank - 2]], [0, 0, *pads[x.rank - 2 :]], fill)


@_spells("Conv")
def _conv(
    b: Builder, t: Type, x: Value, w: Value, *bias: Value, pads: Shape, **attrs: Any
) -> Value:
    if not dims.is_static(pads) or min(dims.static(pads)) < 0:
        x, pads = _padded(b, x, pads), (0,) * len(pads)
    attrs |= {"kernel_shape": w.shape[2:], "pads": pads}
    if t.dtype != np.int32:
        return _onnx(b, "Conv", t, x, w, *bias, **attrs)
    pairs = itertools.product(enumerate(_digits(b, x)), enumerate(_digits(b, w)))
    terms = [
        compose.scaled(b, _onnx(b, "ConvInteger", t, p, q, p0, q0, **attrs), 256 ** (i + j))
        for (i, (p, p0)), (j, (q, q0)) in pairs
        if i + j < 4
    ]
    return _with_bias(b, functools.reduce(b.Add, terms), bias)


@_spells("ConvTranspose")
def _conv_transpose(b: Builder, t: Type, x: Value, w: Value, *bias: Value, **attrs: Any) -> Value:
    attrs["kernel_shape"], pads, rank = w.shape[2:], attrs.pop("pads"), x.rank - 2
    if dims.is_static(pads):
        extra = [max(-amount, 0) for amount in pads[rank:]]
        if min(pads[:rank]) >= 0 and all(np.less(extra, attrs["strides"])):
            kept = [max(amount, 0) for amount in pads]
            return _onnx(
                b, "ConvTranspose", t, x, w, *bias, pads=kept, output_padding=extra, **attrs
            )
    full = [size + pads[i] + pads[rank + i] for i, size in enumerate(t.shape[2:])]
    y = _onnx(b, "ConvTranspose", Type(t.dtype, (*t.shape[:2], *full)), x, w, **attrs)
    return _with_bias(b, _padded(b, y, [-amount for amount in pads]), bias)


def _pool(op_type: str, b: Builder, t: Type, x: Value, **attrs: Any) -> Value:
    """A pool. Padding that runtimes refuse, or disagree about, becomes a Pad node before it."""
    axes, pads = window_axes(x.shape[2:], **attrs), attrs["pads"]
    overhang = [a.source(a.outputs - 1, a.taps - 1) + 1 - a.size - a.after for a in axes]
    small = all(n in range(k) for n, k in zip(pads, attrs["kernel_shape"] * 2, strict=True))
    drops = not all(dims.proves_at_most(a.after + a.stride, a.span) for a in axes)
    if small and not (attrs.get("ceil_mode") and (drops or attrs.get("count_include_pad"))):
        return _onnx(b, op_type, t, x, **attrs)
    none, counted = [0] * len(axes), attrs.pop("count_include_pad", 0)

    def pooled(data: Value, inside: Any, beyond: Any) -> Value:
        data = _padded(b, _padded(b, data, pads, inside), [*none, *overhang], beyond)
        shape = (*data.shape[:2], *t.shape[2:])
        return _onnx(
            b, op_type, Type(t.dtype, shape), data, **attrs | {"pads": none * 2, "ceil_mode": 0}
        )

    overhang = [dims.maximum(amount, 0) for amount in overhang]
    if op_type == "MaxPool":
        return pooled(x, *[extreme(x.dtype, highest=False)] * 2)
    ones = compose.full(b, (1, 1, *x.shape[2:]), 1, x.dtype)
    return b.Div(pooled(x, 0, 0), pooled(ones, counted, 0))


_SPELLINGS |= {name: functools.partial(_pool, name) for name in ("MaxPool", "AveragePool")}
