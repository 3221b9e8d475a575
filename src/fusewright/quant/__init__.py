"""Quantization by hand: inserting Q/DQ pairs, reading their steps, and simulating them."""

from fusewright.quant.explicit import insert_qdq
from fusewright.quant.pairs import scales
from fusewright.quant.simulation import simulate

__all__ = ["insert_qdq", "scales", "simulate"]
