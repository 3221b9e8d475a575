"""The errors that a user's input can cause."""


class FusewrightError(Exception):
    """Base of every error that a model, an input or an option can cause."""


class ModelError(FusewrightError):
    """The model cannot be read, or contradicts itself."""


class UnsupportedError(FusewrightError):
    """The model is valid, but needs something that is not implemented or not installed."""


class InputError(FusewrightError):
    """An input tensor or an option does not fit the model."""


class IndexRangeError(InputError):
    """An index held in a tensor points outside the axis that it selects from."""

    def __init__(self, index: int, size: int, where: str = "") -> None:
        super().__init__(index, size, where)
        self.index, self.size, self.where = index, size, where

    def __str__(self) -> str:
        expected = f"indices from {-self.size} to {self.size - 1}" if self.size else "no indices"
        return f"{self.where or 'Index out of range'}: expected {expected}, got {self.index}."


MALFORMED = (TypeError, ValueError, AttributeError, LookupError, ArithmeticError, RuntimeError)
"""What code that trusts a model raises on one that no exporter can have written."""


def misfit(node: str, error: Exception) -> ModelError:
    """What to raise for one of those."""
    return ModelError(
        f"{node}: its inputs, outputs or attributes do not fit the op ({type(error).__name__}: "
        f"{error}). The model is damaged or invalid: export it again."
    )
