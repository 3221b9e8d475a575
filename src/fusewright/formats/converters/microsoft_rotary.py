"""MRotaryEmbedding, where each frequency follows one of a token's three positions."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusewright.formats.converters.importer import CONVERTERS, MICROSOFT, Importer, Ints, converts
from fusewright.ir import dims
from fusewright.ir.graph import Value
from fusewright.ops import compose


@converts("MRotaryEmbedding", domain=MICROSOFT)
def _multimodal_rotary(
    b: Importer,
    x: Value,
    positions: Value,
    *tables: Value,
    mrope_section: Ints,
    mrope_layout: int = 0,
    **attrs: Any,
) -> Value:
    """It is RotaryEmbedding on tables that have a row for each token."""
    half = attrs.get("rotary_embedding_dim", 0) // 2 or dims.static(tables[0].shape[1:])[0]
    b.require(sum(mrope_section) == half, f"its sections must add up to {half}")
    b.require(mrope_layout in (0, 1), "its mrope_layout must be 0 or 1")
    streams = np.repeat(np.arange(3), mrope_section)
    if mrope_layout:
        turn, stream = np.divmod(np.arange(half), 3)
        streams = np.where(turn < np.take(mrope_section, stream), stream, 0)
    rows = b.Gather(compose.transpose(b, b.matrix(positions, 1), (1, 0)), streams, axis=1)
    own = [b.GatherElements(compose.narrow(b, t, 1, 0, half), rows, axis=0) for t in tables]
    places = compose.reshape(b, b.Iota(count=rows.shape[0]), positions.shape[1:])
    y: Value = CONVERTERS[MICROSOFT, "RotaryEmbedding"](b, x, places, *own, **attrs)
    return y
