"""The layers that `benchmarks.layers` sweeps, and the ONNX models that repeat them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

Shape = tuple[int, ...]
SEED_CHANNELS = 4
"""An image with more channels is made inside the model, so that it has the engine's own layout."""


class Net:
    """ONNX nodes with seeded weights, which keep activations near 1."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._random = np.random.default_rng(0)

    def op(self, op: str, *inputs: str, **attrs: Any) -> str:
        self.nodes.append(helper.make_node(op, inputs, [name := f"v{len(self.nodes)}"], **attrs))
        return name

    def constant(self, array: Any) -> str:
        name = f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def weights(self, shape: Shape, terms: int) -> str:
        return self.constant(self._random.standard_normal(shape, np.float32) * (2 / terms) ** 0.5)

    def conv(self, x: str, c: int, f: int, kernel: Shape = (1, 1), **attrs: Any) -> str:
        """From `c` channels to `f`, padded so that only a stride changes the size."""
        shape = (f, c // attrs.get("group", 1), *kernel)
        pads = [k // 2 * attrs.get("dilations", [1])[0] for k in kernel] * 2
        operands = self.weights(shape, math.prod(shape[1:])), self.weights((f,), 200)
        return self.op("Conv", x, *operands, kernel_shape=kernel, pads=pads, **attrs)

    def linear(self, x: str, k: int, n: int) -> str:
        return self.op(
            "Add", self.op("MatMul", x, self.weights((k, n), k)), self.weights((n,), 200)
        )

    def excite(self, x: str, c: int) -> str:
        squeezed = self.op("Relu", self.conv(self.op("GlobalAveragePool", x), c, c // 4))
        return self.op("Mul", x, self.op("HardSigmoid", self.conv(squeezed, c // 4, c), beta=0.9))


@dataclass(frozen=True)
class Layer:
    name: str
    shape: Shape
    """Of its input."""
    flops: int
    weights: int
    build: Callable[[Net, str], str]
    chains: bool = True
    """Whether its result has its input's shape. If not, the copies' results are summed."""
    is_image: bool = True

    @property
    def input_shape(self) -> Shape:
        batch, channels, *size = self.shape
        return (batch, min(channels, SEED_CHANNELS), *size) if self.is_image else self.shape

    def model(self, copies: int) -> onnx.ModelProto:
        net, x = Net(), "x"
        if self.input_shape != self.shape:
            x = net.op(
                "Relu", net.conv(x, SEED_CHANNELS, self.shape[1], (1,) * len(self.shape[2:]))
            )
        y = self.build(net, x)
        for _ in range(copies - 1):
            y = self.build(net, y) if self.chains else net.op("Add", self.build(net, x), y)
        ports = [
            [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)]
            for name, shape in (("x", self.input_shape), (y, [None] * len(self.shape)))
        ]
        graph = helper.make_graph(net.nodes, "layers", ports[0], ports[1], net.constants)
        return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def _by(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes))


def conv(
    kind: str,
    c: int,
    f: int,
    size: Shape,
    kernel: Shape,
    stride: Shape = (),
    g: int = 1,
    d: int = 1,
) -> Layer:
    strides = stride or (1,) * len(size)
    notes = [f" stride {_by(stride)}" * bool(stride), f" groups {g}" * (1 < g < c)]
    name = f"{kind} {_by(kernel)} {c}>{f} at {_by(size)}{''.join(notes)}" + f" dilation {d}" * (
        d > 1
    )
    weights, chains = f * c // g * math.prod(kernel), c == f and not stride
    pixels = math.prod(-(-n // s) for n, s in zip(size, strides, strict=True))

    def build(net: Net, x: str) -> str:
        y = net.conv(x, c, f, kernel, strides=strides, group=g, dilations=[d] * len(size))
        return net.op("Relu", y) if chains else y

    return Layer(name, (1, c, *size), 2 * weights * pixels, weights, build, chains)


def depthwise(c: int, size: Shape, kernel: Shape, stride: Shape = ()) -> Layer:
    return conv("depthwise", c, c, size, kernel, stride, c)


def transposed(c: int, f: int, size: Shape, k: int, stride: int, g: int = 1) -> Layer:
    rank, weights = len(size), c * f // g * k ** len(size)
    attrs = {"strides": [stride] * rank, "pads": [(k - stride) // 2] * 2 * rank, "group": g}

    def build(net: Net, x: str) -> str:
        w = net.weights((c, f // g, *[k] * rank), c // g)
        return net.op("ConvTranspose", x, w, net.weights((f,), 200), **attrs)

    name = f"transposed {_by([k] * rank)} {c}>{f} at {_by(size)} stride {stride}"
    name += f" groups {g}" * (g > 1)
    return Layer(name, (1, c, *size), 2 * weights * math.prod(size), weights, build, False)


def excite(c: int, size: Shape) -> Layer:
    """A squeeze-and-excite block."""
    flops = c * c + 2 * c * math.prod(size)
    name = f"excite {c} at {_by(size)}"
    return Layer(name, (1, c, *size), flops, c * c // 2, lambda net, x: net.excite(x, c))


def inverted(c: int, wide: int, size: Shape, k: int, excites: bool = False) -> Layer:
    """An inverted residual block, as in a MobileNet."""

    def build(net: Net, x: str) -> str:
        y = net.op("HardSwish", net.conv(x, c, wide))
        y = net.op("HardSwish", net.conv(y, wide, wide, (k, k), group=wide))
        y = net.conv(net.excite(y, wide) if excites else y, wide, c)
        return net.op("Add", y, x)

    name = f"inverted {k}x{k} {c}>{wide}>{c} at {_by(size)}" + " with excite" * excites
    weights, gate = wide * (2 * c + k * k), wide * wide // 2 * excites
    return Layer(name, (1, c, *size), 2 * (weights * math.prod(size) + gate), weights + gate, build)


def attention(tokens: int, heads: int, width: int) -> Layer:
    """Without its projections."""

    def build(net: Net, x: str) -> str:
        split = net.op("Reshape", x, net.constant(np.int64([1, tokens, heads, width])))
        q, k = (net.op("Transpose", split, perm=order) for order in ([0, 2, 1, 3], [0, 2, 3, 1]))
        scores = net.op("Mul", net.op("MatMul", q, k), net.constant(np.float32(1 / width)))
        y = net.op("Transpose", net.op("MatMul", net.op("Softmax", scores), q), perm=[0, 2, 1, 3])
        return net.op("Reshape", y, net.constant(np.int64([1, tokens, heads * width])))

    name, shape = f"attention {tokens} tokens, {heads} heads of {width}", (1, tokens, heads * width)
    return Layer(name, shape, 4 * tokens * math.prod(shape), 0, build, is_image=False)


def matmul(rows: int, k: int, n: int) -> Layer:
    """Two products, from `k` columns to `n` and back."""

    def build(net: Net, x: str) -> str:
        return net.linear(net.op("Relu", net.linear(x, k, n)), n, k)

    name = f"matmul {rows} rows {k}>{n}>{k}"
    return Layer(name, (1, rows, k), 4 * rows * k * n, 2 * k * n, build, is_image=False)


def _layers() -> Iterator[Layer]:
    for c, size in ((16, (160, 160)), (72, (56, 56)), (240, (14, 14)), (128, (12, 80))):
        yield depthwise(c, size, (3, 3))
        yield depthwise(c, size, (3, 3), (2, 1) if size[0] < size[1] else (2, 2))
    for c, size in ((88, (3, 96)), (120, (28, 28)), (576, (7, 7)), (240, (12, 80))):
        yield depthwise(c, size, (5, 5))
    yield depthwise(96, (28, 28), (5, 5), (2, 2))
    yield depthwise(480, (6, 80), (5, 5), (2, 1))
    yield depthwise(96, (56, 56), (7, 7))
    yield depthwise(384, (14, 14), (7, 7))
    yield depthwise(64, (40, 40), (7, 7), (2, 2))
    yield depthwise(96, (40, 40), (9, 9))
    yield depthwise(120, (1, 40), (1, 7))
    yield depthwise(64, (40, 40), (1, 11))
    yield depthwise(64, (40, 40), (11, 1))
    yield depthwise(64, (24, 80), (3, 1), (2, 1))
    for c, f, side in (
        *((8, 8, 96), (16, 72, 56), (72, 24, 56), (24, 88, 28), (40, 120, 28), (42, 18, 80)),
        *((200, 200, 14), (360, 100, 20), (96, 576, 7), (12, 96, 160)),
    ):
        yield conv("pointwise", c, f, (side, side), (1, 1))
    yield conv("pointwise", 64, 128, (56, 56), (1, 1), (2, 2))
    for c, f, side in ((16, 1, 160), (32, 2, 80), (64, 4, 80), (8, 8, 160), (48, 12, 80)):
        yield conv("narrow", c, f, (side, side), (3, 3))
    yield conv("narrow", 96, 24, (80, 80), (3, 3))
    yield conv("narrow", 24, 24, (40, 40), (3, 3))
    yield conv("narrow", 64, 1, (160, 160), (1, 1))
    yield conv("narrow", 3, 16, (320, 320), (3, 3), (2, 2))
    yield conv("narrow", 3, 8, (48, 192), (3, 3), (2, 2))
    yield conv("narrow", 1, 24, (48, 320), (3, 3))
    for c, f, side, kernel in (
        *((32, 32, 40, (5, 5)), (32, 32, 40, (7, 7)), (64, 64, 20, (9, 9)), (64, 16, 40, (9, 9))),
        *((32, 32, 40, (1, 7)), (32, 32, 40, (7, 1))),
    ):
        yield conv("large", c, f, (side, side), kernel)
    yield conv("large", 3, 64, (224, 224), (7, 7), (2, 2))
    for c, side, k, g in ((128, 56, 3, 32), (256, 28, 3, 32), (96, 28, 3, 4), (240, 28, 1, 3)):
        yield conv("grouped", c, c, (side, side), (k, k), g=g)
    yield conv("grouped", 128, 128, (28, 28), (3, 3), g=2)
    yield conv("grouped", 32, 64, (56, 56), (3, 3), (2, 2), g=32)
    for c, side, g, d in ((64, 40, 1, 2), (128, 32, 1, 6), (192, 32, 192, 2), (256, 33, 1, 24)):
        yield conv("dilated", c, c, (side, side), (3, 3), g=g, d=d)
    yield transposed(24, 24, (80, 80), 2, 2)
    yield transposed(24, 1, (160, 160), 2, 2)
    yield transposed(64, 32, (32, 32), 4, 2)
    yield transposed(64, 64, (32, 32), 4, 2, 64)
    yield transposed(128, 64, (200,), 16, 8)
    yield conv("1-D", 192, 192, (100,), (5,))
    yield conv("1-D", 32, 32, (8000,), (7,), d=3)
    yield conv("1-D", 80, 256, (500,), (3,), (2,))
    yield conv("1-D", 256, 256, (200,), (31,), g=256)
    yield conv("1-D", 1, 64, (16000,), (11,), (5,))
    yield conv("3-D", 32, 32, (16, 32, 32), (3, 3, 3))
    yield conv("3-D", 64, 64, (8, 28, 28), (3, 1, 1))
    yield from (excite(16, (56, 56)), excite(96, (80, 80)), excite(240, (14, 14)))
    yield excite(576, (7, 7))
    yield inverted(16, 64, (112, 112), 3)
    yield inverted(24, 88, (28, 28), 3)
    yield inverted(40, 240, (14, 14), 5, True)
    yield inverted(96, 576, (7, 7), 5, True)
    yield inverted(32, 200, (2, 96), 5, True)
    for tokens, heads, width in (
        *((16, 4, 16), (40, 8, 15), (49, 12, 32), (80, 8, 15), (100, 6, 48), (128, 12, 32)),
        *((25, 8, 64), (200, 12, 64)),
    ):
        yield attention(tokens, heads, width)
    for rows, k, n in (
        *((1, 256, 256), (1, 576, 1536), (4, 384, 1536), (16, 384, 1536), (40, 120, 240)),
        *((40, 120, 6625), (100, 100, 300), (197, 384, 1536), (512, 256, 1024)),
    ):
        yield matmul(rows, k, n)


LAYERS = {layer.name: layer for layer in _layers()}
