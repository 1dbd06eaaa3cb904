"""A `Fit` as its summary, its plots and its file read it."""

from contextlib import suppress
from functools import cached_property
from typing import Any

from l2ejax.errors import InputError
from l2ejax.results.adequacy import doubts
from l2ejax.results.explained import r_squared
from l2ejax.results.fitted import FittedRows
from l2ejax.results.prediction import NewRows
from l2ejax.results.uncertainty import Uncertainty

_COUNT_OUTLIERS_UP_TO = 100_000  # more rows would cost the summary a pass


class BaseFit(Uncertainty, FittedRows, NewRows):
    """All of a `Fit` but the methods that show and save it."""

    @cached_property
    def rsquared(self) -> Any:
        """A regression's R² without its outliers, which under `MLE()` is the ordinary R².

        A vector y has one for each column. Beyond 32,768 rows it comes from a sample of that many.
        """
        return r_squared(self)

    @property
    def _statistics(self) -> tuple[int | None, Any]:
        """What the summary takes from the rows, if it can: the count of outliers, and R²."""
        outliers = rsquared = None
        with suppress(InputError):  # the rows may have been overwritten, or left out of a pickle
            if self.source.count == len(tails := self._sampled.tails):
                outliers = int((tails < 0.01).sum())
            elif self.source.count <= _COUNT_OUTLIERS_UP_TO:
                outliers = int(self.outliers().sum())
            if self._space.layout.columns is not None and not self._space.layout.censored:
                rsquared = self.rsquared
        return outliers, rsquared

    @property
    def _notes(self) -> list[str]:
        """What the search, the formula and the rows have to say."""
        notes = [*self.solution.notes, *getattr(self.encoder, "notes", ())]
        with suppress(InputError):  # the rows may be gone
            notes += doubts(self)
        return notes
