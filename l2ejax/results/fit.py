"""The record of one fit."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from typing import Any

from l2ejax.errors import InputError
from l2ejax.results.explained import r_squared
from l2ejax.results.fitted import FittedRows
from l2ejax.results.prediction import NewRows
from l2ejax.results.summary import Summary, summarise
from l2ejax.results.uncertainty import Uncertainty

_COUNT_OUTLIERS_UP_TO = 100_000  # more rows would cost the summary a pass


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Uncertainty, FittedRows, NewRows):
    """An estimate, its uncertainty, and how it was found. `l2ejax.fit` makes one.

    Per-row results are computed on first use, and line up with the rows of the input.
    """

    def summary(self, level: float = 0.95) -> Summary:
        """The method, the coefficient table and any notes, as text that also shows as HTML."""
        return summarise(self, level)

    @cached_property
    def rsquared(self) -> Any:
        """A regression's R² without its outliers, which under `MLE()` is the ordinary R².

        A vector y has one for each column. Beyond 32,768 rows it comes from a sample of that many.
        """
        return r_squared(self)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fit to one small file, without its rows, for any later `l2ejax.load`.

        A file that is already there is replaced, or left whole if the writing fails.
        """
        from l2ejax.storage.fits import save

        save(self, path)

    def plot(self, ax: Any = None) -> Any:
        """Draw the picture of `l2ejax.plots` that suits the model. Returns its axes."""
        from l2ejax.plots import overview

        return overview(self, ax=ax)

    @property
    def _statistics(self) -> tuple[int | None, Any]:
        """What the summary takes from the rows, if it can: the count of outliers, and R²."""
        outliers = rsquared = None
        with suppress(InputError):  # the rows may have been overwritten, or left out of a pickle
            if self.source.count <= _COUNT_OUTLIERS_UP_TO:
                outliers = int(self.outliers().sum())
            if self._space.layout.columns is not None and not self._space.layout.censored:
                rsquared = self.rsquared
        return outliers, rsquared

    def __repr__(self) -> str:
        return f"<Fit of {self.model!r} by {self.criterion.describe()}: {self.status}>"

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()
