"""The ops that only the cpu back end has. Importing this package registers them all."""

from fusewright.backends.cpu.ops import blockwise, chains, packed, places, small_groups, winograd  # noqa: F401
