"""The ops that only the cpu back end has. Importing this package registers them all."""

from fusewright.backends.cpu.ops import (  # noqa: F401
    blockwise,
    chains,
    group_norm,
    packed,
    places,
    small_groups,
    winograd,
)
