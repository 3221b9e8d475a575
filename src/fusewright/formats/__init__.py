"""Reading and writing models."""

from fusewright.formats.sources import load

__all__ = ["load"]
