"""Fine-tuning a model without the framework that made it."""

from fusewright.train.optimizers import SGD, AdamW
from fusewright.train.precision import MixedPrecision
from fusewright.train.trainer import Trainer

__all__ = ["SGD", "AdamW", "MixedPrecision", "Trainer"]
