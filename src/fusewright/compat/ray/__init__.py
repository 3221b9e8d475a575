"""Running a model on many machines, with Ray. Ray itself is imported on first use."""

from fusewright.compat.ray.predictor import BatchPredictor

__all__ = ["BatchPredictor"]
