"""The ops that count or hash values, which may be strings."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusewright.formats.converters.importer import MICROSOFT
from fusewright.formats.onnx.numpy_forms import Lone, implements
from fusewright.ir.op import Array


@implements("Unique")
def _unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape) if x.dtype == object else x
    _, first, inverse, counts = np.unique(ranks, True, True, True, axis)
    order = np.arange(len(first)) if sorted else np.argsort(first)
    places = (first[order], np.argsort(order)[inverse.ravel()], counts[order])
    return x.take(first[order], axis), *(each.astype(np.int64) for each in places)


@functools.lru_cache(64)
def _grams(node: Lone) -> dict[tuple[Any, ...], int]:
    """Each n-gram's number in the pool, which lists those of one word, then those of two, ..."""
    pool = node.attrs.get("pool_strings") or node.attrs["pool_int64s"]
    spans = enumerate(itertools.pairwise([*node.attrs["ngram_counts"], len(pool)]), 1)
    grams = (pool[at : at + n] for n, (start, end) in spans for at in range(start, end, n))
    return {gram: number for number, gram in enumerate(grams)}


@implements("TfIdfVectorizer")
def _word_counts(
    x: Array,
    *,
    node: Lone,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_indexes: Sequence[int],
    weights: Sequence[float] = (),
    **_: Any,
) -> Array:
    grams, rows = _grams(node), np.atleast_2d(x).tolist()
    y = np.zeros((len(rows), max(ngram_indexes) + 1), np.float32)
    for words, counts in zip(rows, y, strict=True):
        for n in range(min_gram_length, min(max_gram_length, len(words)) + 1):
            for step in range(1, min(max_skip_count, len(words)) + 2 if n > 1 else 2):
                for gram in zip(*(words[i * step :] for i in range(n)), strict=False):
                    if (number := grams.get(gram)) is not None:
                        weight = weights[number] if weights and mode != "TF" else 1
                        column = ngram_indexes[number]
                        counts[column] = weight + (counts[column] if mode != "IDF" else 0)
    return y.reshape(*x.shape[:-1], y.shape[1])


_WORD = 2**32


def _turned(word: int, bits: int) -> int:
    word %= _WORD
    return (word << bits | word >> 32 - bits) % _WORD


def _murmur(data: bytes, state: int) -> int:
    """Austin Appleby's MurmurHash3, in its 32-bit form."""
    for start in range(0, len(data), 4):
        word = int.from_bytes(data[start : start + 4], "little")
        state ^= _turned(word * 0xCC9E2D51, 15) * 0x1B873593 % _WORD
        if start + 4 <= len(data):
            state = (_turned(state, 13) * 5 + 0xE6546B64) % _WORD
    state ^= len(data)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * factor % _WORD
    return state


@implements("MurmurHash3", MICROSOFT)
def _hashes(x: Array, *, seed: int = 0, positive: int = 1) -> Array:
    keys = (key.encode() if isinstance(key, str) else key.tobytes() for key in x.flat)
    hashes = np.array([_murmur(key, seed % _WORD) for key in keys], np.uint32).reshape(x.shape)
    return hashes if positive else hashes.view(np.int32)
