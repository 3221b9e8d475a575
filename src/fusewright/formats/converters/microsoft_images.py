"""What ONNX Runtime's transformer optimizer writes into diffusion models, mostly channels-last."""

from __future__ import annotations

from typing import Any

from fusewright.formats.converters.importer import MICROSOFT, Importer, converts
from fusewright.formats.converters.normalization import normalize
from fusewright.formats.converters.window import conv
from fusewright.ir import dims
from fusewright.ir.graph import Value
from fusewright.ops import compose


@converts("NhwcConv", domain=MICROSOFT)
def _conv(b: Importer, x: Value, w: Value, bias: Value | None = None, **attrs: Any) -> Value:
    x, w = (compose.move_axis(b, v, -1, 1) for v in (x, w))
    return compose.move_axis(b, conv(b, x, w, bias, **attrs), 1, -1)


@converts("BiasAdd", domain=MICROSOFT)
def _bias_add(b: Importer, x: Value, bias: Value, skip: Value) -> Value:
    return b.Add(b.Add(x, bias), skip)


@converts("BiasSplitGelu", domain=MICROSOFT)
def _split_gelu(b: Importer, x: Value, bias: Value) -> Value:
    left, right = compose.split(b, b.Add(x, bias), x.rank - 1, [x.shape[-1] // 2] * 2)
    return b.Mul(left, b.Gelu(right, approximate="none"))


@converts("GroupNorm", "SkipGroupNorm", domain=MICROSOFT)
def _group_norm(
    b: Importer,
    x: Value,
    scale: Value,
    shift: Value,
    skip: Value | None = None,
    bias: Value | None = None,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> list[Value]:
    """A `skip` with two axes holds a number for each image and channel. The activation is SiLU."""
    channels = -1 if channels_last else 1

    def spread(v: Value) -> Value:
        if v.rank == x.rank:
            return compose.move_axis(b, compose.widen(b, v), channels, 1)
        return compose.reshape(b, compose.widen(b, v), (*v.shape, *[1] * (x.rank - 2)))

    total = compose.plus(
        b, compose.plus(b, spread(x), skip and spread(skip)), bias and spread(bias)
    )
    b.equal(total.shape[1] % groups, 0, "the channels left over by its groups")
    rows = compose.reshape(b, total, (x.shape[0], groups, dims.prod(x.shape[1:]) // groups))
    y = normalize(b, "LayerNormalization", rows, 2, None, None, epsilon)
    y = b.Add(b.Mul(compose.reshape(b, y, total.shape), spread(scale)), spread(shift))
    y = b.Mul(y, b.Sigmoid(y)) if activation else y
    return [compose.cast(b, compose.move_axis(b, v, 1, channels), x.dtype) for v in (y, total)]
