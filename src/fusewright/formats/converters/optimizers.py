"""The steps of `ai.onnx.preview.training`'s optimizers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from fusewright.formats.converters.importer import Importer, converts
from fusewright.ir.graph import Value
from fusewright.ops import compose

TRAINING = "ai.onnx.preview.training"


def _each(
    b: Importer,
    tensors: Sequence[Value],
    kinds: int,
    decay: float,
    step: Callable[..., list[Value]],
) -> list[Value]:
    """`tensors` are all the weights, then all their gradients, then each further kind in turn."""
    b.require(tensors and len(tensors) % kinds == 0, f"it needs {kinds} tensors for each weight")
    count, results = len(tensors) // kinds, []
    for first in range(count):
        x, gradient, *state = (compose.cast(b, v, np.float64) for v in tensors[first::count])
        new = step(x, b.Add(b.Mul(x, decay), gradient), *state)
        results.append([compose.cast(b, v, tensors[first].dtype) for v in new])
    return [value for kind in zip(*results, strict=True) for value in kind]


def _scalars(b: Importer, *values: Value) -> list[Value]:
    return [compose.cast(b, compose.reshape(b, value, ()), np.float64) for value in values]


@converts("Adagrad", domain=TRAINING)
def _adagrad(
    b: Importer,
    rate: Value,
    time: Value,
    *tensors: Value,
    decay_factor: float = 0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0,
) -> list[Value]:
    rate, time = _scalars(b, rate, time)
    rate = b.Div(rate, b.Add(b.Mul(time, decay_factor), 1))

    def step(x: Value, g: Value, squares: Value) -> list[Value]:
        squares = b.Add(squares, b.Mul(g, g))
        return [b.Sub(x, b.Div(b.Mul(rate, g), b.Add(b.Sqrt(squares), epsilon))), squares]

    return _each(b, tensors, 3, norm_coefficient, step)


@converts("Adam", domain=TRAINING)
def _adam(
    b: Importer,
    rate: Value,
    time: Value,
    *tensors: Value,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0,
    norm_coefficient_post: float = 0,
) -> list[Value]:
    rate, time = _scalars(b, rate, time)
    first, second = (b.Sub(1, b.Exp(b.Mul(time, b.Log(np.float64(n))))) for n in (alpha, beta))
    rate = b.Where(b.Greater(time, 0), b.Div(b.Mul(rate, b.Sqrt(second)), first), rate)

    def step(x: Value, g: Value, mean: Value, squares: Value) -> list[Value]:
        mean = b.Add(b.Mul(mean, alpha), b.Mul(g, 1 - alpha))
        squares = b.Add(b.Mul(squares, beta), b.Mul(b.Mul(g, g), 1 - beta))
        x = b.Sub(x, b.Div(b.Mul(rate, mean), b.Add(b.Sqrt(squares), epsilon)))
        return [b.Mul(x, 1 - norm_coefficient_post), mean, squares]

    return _each(b, tensors, 4, norm_coefficient, step)


@converts("Momentum", domain=TRAINING)
def _momentum(
    b: Importer,
    rate: Value,
    time: Value,
    *tensors: Value,
    alpha: float,
    beta: float,
    mode: str,
    norm_coefficient: float,
) -> list[Value]:
    b.require(mode in ("standard", "nesterov"), f"there is no mode {mode!r}")
    rate, time = _scalars(b, rate, time)
    share = b.Where(b.Greater(time, 0), np.float64(beta), np.float64(1))

    def step(x: Value, g: Value, speed: Value) -> list[Value]:
        speed = b.Add(b.Mul(speed, alpha), b.Mul(g, share))
        way = b.Add(g, b.Mul(speed, alpha)) if mode == "nesterov" else speed
        return [b.Sub(x, b.Mul(rate, way)), speed]

    return _each(b, tensors, 3, norm_coefficient, step)
