"""The one form in which rows reach a model."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

PREDICTORS = "X"
"""The key under which a row's predictors travel beside its other known values."""
ENDS = "low end of y", "high end of y"
"""The keys under which a censored y's interval does. y is then a value inside that interval."""
BASES = "l2ejax.bases"
"""The key in a pandas frame's `attrs` under which a formula marks the columns of its splines."""
PRECISION = "precision weight"
"""The key for a row's weight, where that divides its variance."""
OPEN = 1e300
"""Stands for an infinite end, since rows are finite."""


def without_ends(known: dict[str, Any]) -> dict[str, Any]:
    """A row's known values, less those that describe its y."""
    return {name: value for name, value in known.items() if name not in ENDS}


class Block(NamedTuple):
    """Some rows, as the user gave them."""

    y: Any
    X: Any = None
    sample_weight: Any = None
    fixed: Mapping[str, Any] | None = None
    place: str = ""
    """Where they came from, for an error."""


class Layout(NamedTuple):
    """The shape of one row."""

    event: tuple[int, ...] = ()
    """The shape of its y: `()` or `(d,)`."""
    columns: int | None = None
    """The length of its x, or None without X."""
    censored: bool = False
    """Whether it has `ENDS`."""


class Rows(NamedTuple):
    """Finite float64 rows. Every array has the same leading axes."""

    y: Any
    known: dict[str, Any]
    """X under `PREDICTORS`, any `ENDS`, and each parameter that is fixed at one value a row."""
    weight: Any
    """Frequencies. Padding repeats a real row with weight 0."""
    width: Any = None
    """Each row's spread over the model's, where the default has found that it follows X."""

    @property
    def x(self) -> Any:
        """The predictors, of which there may be no columns."""
        return self.known.get(PREDICTORS, np.zeros((*self.weight.shape, 0)))

    @property
    def ends(self) -> tuple[Any, Any]:
        """The interval that holds each y."""
        return self.known.get(ENDS[0], self.y), self.known.get(ENDS[1], self.y)

    @property
    def fixed(self) -> dict[str, Any]:
        """The parameters that are fixed at one value a row."""
        return {name: v for name, v in without_ends(self.known).items() if name != PREDICTORS}

    def take(self, index: Any) -> "Rows":
        """Index the leading axes of every array."""
        return jax.tree.map(lambda column: column[index], self)

    def padded(self, size: int) -> "Rows":
        """Lengthen NumPy rows to `size` with weightless copies of the first."""
        count = len(self.weight)
        if count == size:
            return self
        real = np.arange(size) < count
        rows = self.take(np.arange(size) * real)
        return rows._replace(weight=rows.weight * real)


def bucket(count: int) -> int:
    """The padded length for `count` rows. Few lengths exist, so a new count rarely compiles."""
    return max(32, 1 << (count - 1).bit_length())
