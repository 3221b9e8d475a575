"""Random numbers. Each is a hash of its position and of a key that is drawn for the whole tensor.

Each engine has its own state for seeded ops, which goes on from run to run. Whatever compares two
engines makes their runs `repeatable`.
"""

from __future__ import annotations

import math
import os
import zlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

from fusewright.ir.builder import Builder
from fusewright.ir.graph import Node, Value
from fusewright.ir.guards import Checks
from fusewright.ir.op import Type, define
from fusewright.ops import compose
from fusewright.ops.numpy_math import is_float

Streams = dict[Hashable, Any]
Result = TypeVar("Result")

UNSEEDED = object()
"""The key of a generator that all ops without a seed share, if the streams hold one."""

_STREAMS: ContextVar[Streams | None] = ContextVar("streams", default=None)
_REPEATING = ContextVar("repeating", default=False)


@contextmanager
def repeatable() -> Iterator[None]:
    """Inside it, each run of an engine is its first, and an op with no seed has one by its name."""
    tokens = _REPEATING.set(True), _STREAMS.set({})
    try:
        yield
    finally:
        _REPEATING.reset(tokens[0])
        _STREAMS.reset(tokens[1])


def drawing_from(streams: Streams, run: Callable[[Any], Result], inputs: Any) -> Result:
    """`run(inputs)`, whose seeded ops use `streams`. Outside it, each draw is a first one."""
    token = _STREAMS.set({} if _REPEATING.get() else streams)
    try:
        return run(inputs)
    finally:
        _STREAMS.reset(token)


def generator(node: Hashable, seed: float | None) -> np.random.RandomState:
    streams = _STREAMS.get()
    streams = {} if streams is None else streams
    if seed is None or np.isnan(seed):
        if not _REPEATING.get():
            return streams.get(UNSEEDED) or np.random.RandomState()
        seed = zlib.crc32(repr(node).encode())
    if node not in streams:
        streams[node] = np.random.RandomState(int(seed) % 2**32)
    state: np.random.RandomState = streams[node]
    return state


def _key(*, seed: float | None, stream: str) -> Any:
    free = seed is None and not _REPEATING.get() and UNSEEDED not in (_STREAMS.get() or ())
    return np.frombuffer(os.urandom(8) if free else generator(stream, seed).bytes(8), "u8")[0]


def is_drawn(node: Node) -> bool:
    """Whether `node`, or one in its bodies, makes random numbers."""
    nodes = (node, *(inner for body in node.bodies for inner in body.walk()))
    return any(n.op.name in ("RandomUniformLike", "RandomNormalLike", "random_key") for n in nodes)


def _bits(b: Builder, x: Value, seed: float | None, stream: str) -> Value:
    """64 random bits for each element of `x`: the SplitMix64 sequence that starts at a key."""
    places = b.Cast(compose.reshape(b, b.Iota(count=x.size), x.shape), to=np.dtype(np.uint64))
    z = b.Add(b.Mul(places, 0x9E3779B97F4A7C15), b.random_key(seed=seed, stream=stream))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        z = b.BitwiseXor(z, b.BitShift(z, shift, direction="RIGHT"))
        z = z if factor == 1 else b.Mul(z, factor)
    return z


def _fraction(b: Builder, bits: Value, count: int, dtype: Any) -> Value:
    """The highest `count` bits, as a number from 0 up to but without 1."""
    whole = b.BitShift(bits, 64 - count, direction="RIGHT")
    whole = compose.cast(b, whole, np.int32 if count < 32 else np.int64)
    return b.Mul(compose.cast(b, whole, dtype), 0.5**count)


def _uniform(b: Builder, x: Value, *, seed: float | None = None, stream: str = "") -> Value:
    digits = {"float64": 53, "float32": 24, "float16": 11}.get(x.dtype.name, 8)
    wide = np.float64 if x.dtype == np.float64 else np.float32
    return compose.cast(b, _fraction(b, _bits(b, x, seed, stream), digits, wide), x.dtype)


def _normal(b: Builder, x: Value, *, seed: float | None = None, stream: str = "") -> Value:
    """By the Box-Muller transform."""
    bits, wide = _bits(b, x, seed, stream), np.float64 if x.dtype == np.float64 else np.float32
    radius = b.Sqrt(b.Mul(b.Log(b.Add(_fraction(b, bits, 31, wide), 0.5**32)), -2))
    turn = _fraction(b, b.BitShift(bits, 32, direction="LEFT"), 24, np.float32)
    cosine = compose.cast(b, b.Cos(b.Mul(turn, 2 * math.pi)), wide)
    return compose.cast(b, b.Mul(radius, cosine), x.dtype)


def _like(c: Checks, x: Value, **_: Any) -> Type:
    """Only the type of `x` counts. Nodes of one `stream` draw from one sequence in turn."""
    c.require(is_float(x.dtype), "its numbers must be floats")
    return x.type


define(
    "random_key",
    infer=lambda c, **_: Type(np.dtype(np.uint64), ()),
    reference=_key,
    folding="random",
)
define("RandomUniformLike", infer=_like, expand=_uniform, folding="random")
define("RandomNormalLike", infer=_like, expand=_normal, folding="random")
