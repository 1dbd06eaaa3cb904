"""The names and positions under which a user knows the rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Labels:
    """How the user knows the rows and columns."""

    y: tuple[str, ...] | None = None
    x: tuple[str, ...] | None = None
    index: Any = None
    """The pandas index of the input, if it had one."""
    used: np.ndarray | None = None
    """Which input rows the source holds, or None for all. Missing and weightless rows are out."""
    dropped: int = 0
    """The number of rows left out by `missing="drop"`."""
    intercept: str = "intercept"
    """What `Fit.names` calls the constant term."""
    weights: tuple[str, float] | None = None
    """For sampling or precision weights: their kind, and how many equal rows they are worth."""

    @property
    def weight_kind(self) -> str:
        return self.weights[0] if self.weights else "frequency"

    def position(self, row: int) -> int:
        """The input position of the source's `row`."""
        return row if self.used is None else int(np.flatnonzero(self.used)[row])

    def align(self, values: np.ndarray, fill: Any) -> np.ndarray:
        """Spread one value per source row over the input's rows."""
        if self.used is None:
            return values
        aligned = np.full((len(self.used), *values.shape[1:]), fill, dtype=values.dtype)
        aligned[self.used] = values
        return aligned
