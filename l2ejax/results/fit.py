"""The record of one fit."""

from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike
from typing import Any

import numpy as np

from l2ejax.models.base import Params
from l2ejax.results.fitted import BaseFit
from l2ejax.results.summary import Summary, summarise


@dataclass(frozen=True, eq=False, repr=False)
class Fit(BaseFit):
    """An estimate, its uncertainty, and how it was found. `l2ejax.fit` makes one.

    Per-row results are computed on first use, and line up with the rows of the input.
    """

    def summary(self, level: float = 0.95) -> Summary:
        """The method, the coefficient table and any notes, as text that also shows as HTML."""
        return summarise(self, level)

    def profile(self, function: Callable[[Params], Any] | str, level: float = 0.95) -> np.ndarray:
        """A confidence interval (low, high) that follows the objective, and need not be symmetric.

        It holds the values that the function takes while the objective stays near its minimum. An
        end is infinite if the data do not bound it.

        Args:
            function: One of `names`, or anything else that `delta` takes. For several values, the
                result has their axes and then (low, high).

        Examples:
            >>> time = l2.datasets.load("newcomb")["time"]
            >>> l2.fit(l2.Normal(), time).profile("scale").round(1)
            array([4.3, 7.2])
        """
        from l2ejax.results.profiles import profile_ends

        return profile_ends(self, function, level)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fit to one small file, without its rows, for any later `l2ejax.load`.

        A file that is already there is replaced, or left whole if the writing fails.
        """
        from l2ejax.storage.writing import save

        save(self, path)

    def plot(self, ax: Any = None) -> Any:
        """Draw the picture of `l2ejax.plots` that suits the model. Returns its axes."""
        from l2ejax.plots import overview

        return overview(self, ax=ax)

    def __repr__(self) -> str:
        return f"<Fit of {self.model!r} by {self.criterion.describe()}: {self.status}>"

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()
