"""Convolutions, pooling and resizing, and the ops that a change of layout moves through."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fusewright.scan.generator import surroundings
from fusewright.scan.generator.draft import ANY, FILLED, Draft, Free, Traced, least, most
from fusewright.scan.generator.operands import SLIP, operand, reduced
from fusewright.scan.generator.plants import plant
from fusewright.scan.generator.products import batch_norm, parameters, with_constant
from fusewright.scan.generator.surroundings import epilogue

BATCH = Free(0, 3)
CHANNELS = Free(1, 140, static=True)
SAME = ("SAME_UPPER", "SAME_LOWER")


def image(d: Draft, side: int = 2) -> Traced:
    """An operand with a batch, channels and two spatial axes, or now and then one or three."""
    return operand(d, BATCH, CHANNELS, *[Free(side, 70)] * d.pick(1, 2, 2, 2, 2, 2, 2, 3))


def _window(d: Draft, x: Traced, *, dilate: bool = True) -> dict[str, Any]:
    """A window that fits the input in every run, and always covers some of it."""
    kernel, dilations, pads = [], [], []
    taps, padded = d.pick(1, 2, 3, 3, 3, 5), d.chance(0.6)
    for size in map(least, x.shape[2:]):
        count = taps if d.chance(0.8) else d.between(1, 4)
        dilation = d.pick(1, 1, 1, 2) if dilate and size > 1 else 1
        before, after = (d.pick(count // 2, d.between(0, count - 1)) * padded for _ in range(2))
        if (count - 1) * dilation + 1 > size + before + after:
            count, dilation, before, after = min(count, size), 1, 0, 0
        kernel.append(count)
        dilations.append(dilation)
        pads.append((before, after))
    stride = d.pick(1, 1, 2, 2, 3)
    strides = [stride if d.chance(0.8) else 1 for _ in kernel]
    attrs = {"kernel_shape": kernel, "strides": strides}
    if d.chance(0.15) and all(map(int.__ge__, kernel, strides)):
        return attrs | {"auto_pad": d.pick(*SAME)}
    attrs["pads"] = [pair[side] for side in (0, 1) for pair in pads]
    return attrs | {"dilations": dilations} if dilate else attrs


def _groups(d: Draft, channels: int) -> tuple[int, int]:
    """How many groups, and how many filters in each."""
    group = d.pick(1, 1, 1, channels, d.pick(*(n for n in range(1, 5) if channels % n == 0)))
    if group == channels > 1:
        return group, d.pick(1, 1, 1, 2)
    return group, d.pick(1, 2, 3, 5, 8, 9, 16, 17, 34) if group < 5 else 2


def conv(d: Draft, x: Traced) -> Traced:
    attrs, channels = _window(d, x), x.fixed(1)
    (group, each), kernel = _groups(d, channels), attrs["kernel_shape"]
    fan_in = channels // group * math.prod(kernel)
    w = parameters(d, group * each, channels // group, *kernel, fan_in=fan_in)
    return d.op("Conv", x, w, *[d.weights(group * each)] * d.chance(0.6), group=group, **attrs)


def _folded_into(d: Draft, y: Traced) -> Traced:
    for _ in range(d.pick(0, 1, 1, 2)):
        y = batch_norm(d, y) if y.rank > 1 and d.chance(0.4) else with_constant(d, y, 1)
        if not isinstance(y.shape[1], int):
            break
    return epilogue(d, y)


@plant("batchnorm-fold conv-add-fusion fused-tensor-is-output operand-order", weight=6)
def convolution(d: Draft) -> None:
    _folded_into(d, conv(d, image(d)))


@plant("batchnorm-fold fused-tensor-is-output", float32_only=True)
def residual_unit(d: Draft) -> None:
    """BatchNorm in training mode, which must never be folded. By a slip, one is not in it."""
    channels, side = d.pick(3, 8, 17), Free(4, 12)
    x = d.input(Free(1, 3), channels, side, side)

    def layer(x: Traced) -> Traced:
        taps = d.pick(1, 3, 3)
        w = d.weights(channels, channels, taps, taps)
        y = d.Conv(x, w, pads=[taps // 2] * 4)
        if d.chance(SLIP):
            return batch_norm(d, y)
        vectors = (d.weights(channels, low=0.3, high=1) for _ in range(4))
        return d.ops("BatchNormalization", 3, y, *vectors, training_mode=1)[0]

    y = layer(d.Relu(layer(x)))
    d.Relu(d.Add(*d.shuffled([y, layer(x) if d.chance(0.5) else x])))


@plant("conv-add-fusion")
def wide_groups(d: Draft) -> None:
    group, each = d.between(2, 4), d.pick(17, 34, 40)
    x = operand(d, 1, group * each, d.between(2, 7), d.between(2, 7))
    y = d.Conv(x, parameters(d, group * each, each, 1, 1, fan_in=each), group=group)
    d.Add(y, d.weights(*y.shape))


@plant("operand-order")
def constant_over_conv(d: Draft) -> None:
    x = d.input(BATCH, d.between(1, 9), FILLED, FILLED, low=0.5, high=1)
    y = d.Conv(x, d.weights(d.between(1, 9), x.shape[1], 1, 1, low=0.2, high=1))
    d.op(d.pick("Div", "Sub"), d.weights(y.shape[1], 1, 1), y)


@plant("batchnorm-fold same-padding", weight=3)
def transposed_convolution(d: Draft) -> None:
    rank = d.pick(1, 2, 2, 2, 3)
    x = operand(d, BATCH, Free(1, 17, static=True), *[Free(1, 24 // rank)] * rank)
    (group, each), channels = _groups(d, x.fixed(1)), x.fixed(1)
    kernel, strides = ([d.between(1, top) for _ in range(rank)] for top in (4, 3 - rank // 3))
    attrs: dict[str, Any] = {"strides": strides, "group": group}
    if d.chance(0.3):
        kernel, attrs["auto_pad"] = list(map(max, kernel, strides)), d.pick(*SAME)
    else:
        attrs["pads"] = [d.between(0, (taps - 1) // 2) for taps in kernel * 2]
        attrs["dilations"] = [d.pick(1, 1, 1, 2) for _ in kernel]
        attrs["output_padding"] = [d.pick(0, d.between(0, stride - 1)) for stride in strides]
    each = min(each, 9)
    w = parameters(d, channels, each, *kernel, fan_in=channels // group * math.prod(kernel))
    _folded_into(d, d.ConvTranspose(x, w, *[d.weights(group * each)] * d.chance(0.6), **attrs))


def _padded(d: Draft, x: Traced) -> Traced:
    outer = [0, int(d.chance(SLIP))]
    pads = [n for _ in range(2) for n in (*outer, *(d.between(0, 2) for _ in x.shape[2:]))]
    if d.chance(2 * SLIP):
        return d.op("Pad", x, pads, mode="edge")
    return d.op("Pad", x, pads, 0.5 if d.chance(2 * SLIP) else 0)


@plant("shared-pad")
def padded_convolutions(d: Draft) -> None:
    padded = _padded(d, operand(d, Free(1, 3), CHANNELS, Free(2, 40), Free(2, 40)))
    for _ in range(d.between(1, 2)):
        conv(d, padded)


def _last_window_starts_inside(x: Traced, attrs: dict[str, Any]) -> bool:
    """Whether `ceil_mode`'s last window starts in the input. Opsets before 22 are vague if not."""
    taps, strides = np.array(attrs["kernel_shape"]), np.array(attrs["strides"])
    before, after = np.reshape(attrs["pads"], (2, -1))
    sizes = np.array([array.shape[2:] for array in x.arrays])
    room = sizes + before + after - (taps - 1) * attrs.get("dilations", 1) - 1
    return bool((-(-room // strides) * strides < sizes + before).all())


def pool(d: Draft, x: Traced, op_type: str) -> Traced:
    attrs = _window(d, x, dilate=op_type == "MaxPool" or d.opset >= 19)
    if "pads" in attrs and (d.opset >= 22 or _last_window_starts_inside(x, attrs)):
        attrs["ceil_mode"] = d.pick(0, 1, 1)
    if op_type == "AveragePool":
        attrs["count_include_pad"] = d.between(0, 1)
    return d.op(op_type, x, **attrs)


@plant("average-pool-edges", weight=3)
def pooling(d: Draft) -> None:
    epilogue(d, pool(d, image(d), d.pick("AveragePool", "AveragePool", "MaxPool")))


@plant("pad-before-maxpool")
def padded_pooling(d: Draft) -> None:
    x = d.input(Free(1, 3), CHANNELS, Free(2, 40), Free(2, 40), high=d.pick(-0.5, 1))
    pool(d, _padded(d, x), d.pick("MaxPool", "MaxPool", "AveragePool"))


def _resize(d: Draft, x: Traced) -> Traced:
    """A Resize. Nearest-neighbour scales avoid the ties that float32 may round either way."""
    mode = d.pick("nearest", "nearest", "linear", "linear", "cubic")
    coordinates = d.pick("half_pixel", "asymmetric", "pytorch_half_pixel", "align_corners")
    attrs = {"mode": mode, "coordinate_transformation_mode": coordinates}
    if mode == "nearest":
        attrs["nearest_mode"] = d.pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
        attrs["coordinate_transformation_mode"] = d.pick("half_pixel", "asymmetric")
        scales = [d.pick(2, 2, 1, 4, 0.5) for _ in range(2)]
    elif coordinates == "align_corners" or d.chance(0.3):
        sizes = [d.between(2, 2 * min(most(length), 20)) for length in x.shape[2:]]
        whole = d.Concat(d.Shape(x, end=2), sizes, axis=0)
        return d.op("Resize", x, None, None, whole, **attrs)
    else:
        scales = [d.pick(2, 1.5, 0.75, 0.625, 1.25, 3) for _ in range(2)]
    return d.op("Resize", x, None, np.array([1, 1, *scales], np.float32), **attrs)


@plant("resize-coordinates", weight=2, float32_only=True)
def resizing(d: Draft) -> None:
    x = operand(d, Free(1, 2), Free(1, 17, static=True), Free(2, 17), Free(2, 17))
    if d.chance(0.4):
        x = d.Conv(x, d.weights(d.between(1, 17), x.shape[1], 1, 1, low=-0.5, high=0.5))
    epilogue(d, _resize(d, x))


@plant(weight=4)
def between_convolutions(d: Draft) -> None:
    """Ops between two windowed ones, which a back end may run in those ops' layout."""
    x = operand(d, BATCH, Free(1, 20, static=True), Free(2, 12), Free(2, 12))
    y = conv(d, x) if d.chance(0.7) else pool(d, x, "MaxPool")
    match d.between(0, 5):
        case 0:
            mean = d.GlobalAveragePool(y) if d.chance(0.5) else reduced(d, "ReduceMean", y, [2, 3])
            excited = d.Conv(mean, parameters(d, *[y.shape[1]] * 2, 1, 1, fan_in=y.fixed(1)))
            z = d.Mul(y, d.HardSigmoid(excited))
        case 1:
            z = d.Concat(y, surroundings.activation(d, y), axis=d.pick(1, 1, 2, 3))
        case 2:
            z = surroundings.sliced(d, y)
        case 3:
            z = _padded(d, y) if least(y.shape[0]) else y
        case 4:
            z = surroundings.reduction(d, y)
        case _:
            z = surroundings.binary(d, y)
    fits = z in d.usable() and z.rank == 4 and CHANNELS.admits(z.shape[1])
    if fits and all(map(least, z.shape[2:])) and d.chance(0.6):
        conv(d, z)


@plant()
def depth_and_space(d: Draft) -> None:
    block = d.between(2, 3)
    x = operand(d, BATCH, block * block * d.between(1, 3), ANY, Free(0, 9))
    y = d.DepthToSpace(x, blocksize=block, mode=d.pick("DCR", "CRD"))
    if d.chance(0.4):
        d.SpaceToDepth(surroundings.activation(d, y), blocksize=block)


@plant(weight=2, float32_only=True)
def wide_convolution(d: Draft) -> None:
    """A convolution large enough for the fast 3x3 algorithm, which must not smear an infinity."""
    channels, filters = (d.pick(24, 32, 40, 61, 64) for _ in range(2))
    x = d.input(Free(0, 2), channels, *(d.pick(d.between(6, 20), Free(3, 20)) for _ in range(2)))
    infinite = d.chance(0.15)
    for array in x.arrays if infinite else ():
        array.flat[d.numbers.integers(0, max(array.size, 1), min(array.size, 1))] = np.inf
    pads = d.pick([1] * 4, [1] * 4, [0] * 4, [d.between(0, 2) for _ in range(4)])
    strides = [1, 2] if d.chance(SLIP) else [1, 1]
    w = parameters(d, filters, channels, 3, 3, fan_in=9 * channels)
    y = d.Conv(x, w, d.weights(filters), pads=pads, strides=strides)
    if not infinite:
        _folded_into(d, y)


@plant(float32_only=True)
def wide_in_other_ways(d: Draft) -> None:
    """As large, but in groups, over a volume, or so dilated that most taps are on the padding."""
    group, rank, apart = d.pick((2, 2, 1), (3, 1, 2), (1, 3, 1), (2, 3, 1), (1, 2, 9), (2, 2, 40))
    channels, filters = d.pick(64, 70) if apart > 2 else d.pick(16, 33), d.pick(16, 24, 40)
    sides = (d.pick(d.between(4, 11), Free(1, 11)) for _ in range(rank))
    x = d.input(Free(0, 2), group * channels, *sides)
    w = parameters(d, group * filters, channels, *[3] * rank, fan_in=3**rank * channels)
    _folded_into(d, d.Conv(x, w, group=group, dilations=[apart] * rank, pads=[apart] * 2 * rank))
