"""The core ops, a file per family. Importing this package registers them all."""

from fusewright.ops import (  # noqa: F401
    attention,
    batch_norm,
    blockwise,
    control,
    delegated,
    draws,
    elementwise,
    forest,
    fused,
    linear,
    movement,
    normalization,
    quantization,
    reduction,
    resize,
    selection,
    simulated,
    suppression,
    swin,
    window,
)
