"""The exceptions and warnings that l2ejax defines. An argument of the wrong type is a TypeError."""

from typing import Any, Self


class InputError(ValueError):
    """The data or an option is wrong. The message names the cause, and a remedy."""


class FitError(RuntimeError):
    """The input is well formed, but the criterion has no valid minimum for it."""


class SeparationError(FitError):
    """Some rows are all at one end of their range, so a coefficient would be infinite."""

    ends: Any = None
    """If known, whether each row of the input is at the lower end, and at the upper: (rows, 2)."""

    @classmethod
    def of(cls, fact: str, ends: Any, censored: bool) -> Self:
        cause = "The predictors separate the outcomes, so no fit is finite."
        if censored:
            cause = "No fit is finite, as happens when all rows of a level are censored."
        error = cls(f"{cause} {fact}")
        error.ends = ends
        return error

    @staticmethod
    def side(y: Any, censored: bool) -> str:
        """Where such rows are, in words."""
        if censored:
            return "censored on one side, with no event,"
        return "at one end of its range" if y.any() else "0"


class ExactFitWarning(UserWarning):
    """Most rows fit the model exactly, so the fitted scale is 0."""
