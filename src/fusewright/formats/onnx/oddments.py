"""NumPy forms that belong to no family."""

from __future__ import annotations

import io

import numpy as np

from fusewright.formats.onnx.numpy_forms import Lone, implements
from fusewright.ir.op import Array
from fusewright.ops import draws

implements("Equal")(lambda x, y: np.asarray(x == y, bool))
implements("Where")(lambda condition, x, y: np.where(condition, x, y))


@implements("Dropout")
def _dropout(
    x: Array,
    ratio: Array | None = None,
    training: Array | None = None,
    *,
    node: Lone,
    seed: int | None = None,
) -> tuple[Array, Array]:
    rate = (0.5 if ratio is None else float(ratio)) if training else 0
    state = draws.generator(node.proto.SerializeToString(), seed)
    kept = np.asarray(state.uniform(size=x.shape) >= rate)
    return np.asarray(kept * x / (1 - rate), x.dtype), kept


@implements("ImageDecoder")
def _decoded(data: Array, *, pixel_format: str = "RGB") -> Array:
    from PIL import Image

    with Image.open(io.BytesIO(data.tobytes())) as image:
        pixels = np.array(image.convert("L" if pixel_format == "Grayscale" else "RGB"))
    return np.atleast_3d(pixels)[..., :: -1 if pixel_format == "BGR" else 1]
