"""Images whose channels are split into groups, or whose pixels become tokens."""

from __future__ import annotations

from fusewright.scan.generator.draft import Draft, Free, Traced
from fusewright.scan.generator.operands import SLIP, operand, reduced
from fusewright.scan.generator.plants import plant
from fusewright.scan.generator.products import parameters


def _mixed(d: Draft, x: Traced, filters: int) -> Traced:
    window = [1] * (x.rank - 2)
    return d.op("Conv", x, parameters(d, filters, x.shape[1], *window, fan_in=x.fixed(1)))


def _features(d: Draft, channels: int) -> Traced:
    x = operand(d, Free(1, 3), d.between(3, 9), *[Free(3, 9)] * d.pick(1, 2, 2, 3))
    return _mixed(d, x, channels)


def _with_channels(d: Draft, x: Traced, images: Traced, *channels: int) -> Traced:
    """`x` in the shape of `images`, but with these axes for their channels."""
    shape = d.Concat(d.Shape(images, end=1), list(channels), d.Shape(images, start=2), axis=0)
    return d.op("Reshape", x, shape)


@plant(float32_only=True)
def group_norm(d: Draft) -> None:
    """As PyTorch exports it. By a slip, the groups have scales of their own."""
    groups = d.pick(2, 3, 4)
    y = _features(d, groups * d.pick(4, 5, 8))
    scale, bias = (d.Cast([n] * groups, to=1) for n in (1, 0))
    rows = d.Reshape(y, [0, groups, -1])
    normal = d.InstanceNormalization(rows, d.weights(groups) if d.chance(SLIP) else scale, bias)
    _mixed(d, d.Relu(d.Reshape(normal, d.Shape(y))), d.between(1, 9))


@plant()
def split_attention(d: Draft) -> None:
    groups, each = d.pick(2, 3), d.pick(3, 8, 17)
    y = _features(d, groups * each)
    gates = d.weights(groups, each, *[1] * (y.rank - 2))
    total = reduced(d, "ReduceSum", d.Mul(_with_channels(d, y, y, groups, each), gates), [1])
    _mixed(d, _with_channels(d, total, y, each), d.between(1, 9))


@plant()
def tokens(d: Draft) -> None:
    """By a slip, the pixels are read down the columns."""
    y = _features(d, d.between(2, 9))
    if d.chance(SLIP):
        y = d.Transpose(y, perm=[0, 1, *reversed(range(2, y.rank))])
    d.Relu(d.Transpose(d.Reshape(y, [0, 0, -1]), perm=[0, 2, 1]))
