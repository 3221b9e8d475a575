"""The back end that runs graphs on generated kernels."""

from fusewright.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
