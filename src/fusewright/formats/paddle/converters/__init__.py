"""From Paddle's ops to core ops, a file per family. Importing this package registers them all."""

from fusewright.formats.paddle.converters import (  # noqa: F401
    arithmetic,
    control,
    creation,
    decoding,
    detection,
    indexing,
    layout,
    linear,
    normalization,
    quantization,
    recurrent,
    reduction,
    regions,
    resampling,
    searching,
    sequences,
    spectral,
    suppression,
    window,
)
