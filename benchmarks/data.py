"""Seeded inputs of a given shape."""

from __future__ import annotations

from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

Inputs = dict[str, Any]

_LINE = 48
_WORDS = "Invoice total 1,284.50 due 17 March Harbour Street 42 quantity north ledger No. 9031"


def noise(shape: tuple[int, ...]) -> Inputs:
    return {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}


def tokens(shape: tuple[int, ...]) -> Inputs:
    """Each row has more padding than the one before, and the first has an eighth."""
    rows, length = shape
    used = length - length * np.minimum(np.arange(1, rows + 1), 6) // 8
    mask = (np.arange(length) < used[:, None]).astype(np.int64)
    words = np.random.default_rng(0).integers(1000, 30000, shape)
    return {"input_ids": words * mask, "attention_mask": mask, "token_type_ids": 0 * mask}


def text(shape: tuple[int, ...]) -> Inputs:
    """Lines of black on white, from -1 to 1. On noise, a text detector gives all but zero."""
    count, channels, height, width = shape
    random, font = np.random.default_rng(0), ImageFont.load_default(_LINE * 5 // 8)
    pages = [Image.new("L", (width, height), "white") for _ in range(count)]
    for page in pages:
        for top in range(0, height, _LINE):
            line = " ".join(random.permutation(_WORDS.split()))
            ImageDraw.Draw(page).text((8, top + _LINE // 8), line, "black", font)
    pixels = np.array(pages, np.float32)[:, None] / 127.5 - 1
    return {"x": pixels.repeat(channels, axis=1)}
