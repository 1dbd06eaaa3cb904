"""A `Fit` as its summary, its plots and its file read it, with its results for each row."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from l2ejax.errors import InputError
from l2ejax.inference import intervals
from l2ejax.inputs.rows import Rows
from l2ejax.results import rowwise
from l2ejax.results.adequacy import doubts, r_squared
from l2ejax.results.prediction import NewRows
from l2ejax.results.uncertainty import Uncertainty
from l2ejax.search.guards.exact import fits_exactly
from l2ejax.sources.memory import MemorySource
from l2ejax.sources.sampling import RESERVOIR

_COUNT_OUTLIERS_UP_TO = 100_000  # more rows would cost the summary a pass


class BaseFit(Uncertainty, NewRows):
    """All of a `Fit` but the methods that show and save it."""

    @cached_property
    def weights(self) -> np.ndarray:
        """Each row's weight in [0, 1]: (f/max f)^α. Rows left out or set aside have 0."""
        return frozen(self._aligned(self.iter_weights(), 0.0))

    def outliers(self, level: float = 0.99) -> np.ndarray:
        """Per row, whether it is outside the model's highest-density region of that probability."""
        return self._aligned(self.iter_outliers(level), False)

    @cached_property
    def residuals(self) -> np.ndarray:
        """y minus its fitted mean. Rows that were left out have NaN."""
        return frozen(self._aligned(self._over_rows(rowwise.residual), np.nan))

    @cached_property
    def rsquared(self) -> Any:
        """A regression's R² without its outliers, which under `MLE()` is the ordinary R².

        A vector y has one for each column. Beyond 32,768 rows it comes from a sample of that many.
        """
        if self.source.layout.columns is None:
            raise AttributeError(f"Only a regression has `rsquared`, and this is {self.model!r}.")
        if self.source.layout.censored:
            raise AttributeError("A censored y has no known variance, and so no `rsquared`.")
        return r_squared(*self._sampled)

    def diagnostics(self, level: float = 0.99) -> Any:
        """A pandas frame with a row for each row of the input, under the input's index.

        Its columns are `fitted` and `residual` (for a scalar y), `weight`, `tail_probability`
        (the model's chance of a row with so low a density) and `outlier`. A row that was left
        out of the fit has weight 0, and a missing value in the others.
        """
        import pandas as pd

        intervals.check_level(level)
        tail = self._tails()
        columns = {"weight": self.weights, "tail_probability": tail, "outlier": tail < 1 - level}
        if not self._space.layout.event:
            columns = {"fitted": self._fitted(), "residual": self.residuals, **columns}
        frame = pd.DataFrame(columns, self.labels.index).astype({"outlier": "boolean"})
        frame.loc[np.isnan(tail), "outlier"] = pd.NA
        return frame

    def iter_weights(self) -> Iterator[np.ndarray]:
        """`weights` of the rows used, piece by piece, for data larger than memory."""
        if self.status == "exact_fit":
            return self._iter_tails()
        objective, tuning = self.solution.objective, self.solution.setting[1:]
        return self._mapped(rowwise.block_weights, objective, tuning)

    def iter_outliers(self, level: float = 0.99) -> Iterator[np.ndarray]:
        """`outliers` of the rows used, piece by piece."""
        intervals.check_level(level)
        return (tail < 1 - level for tail in self._iter_tails())

    @cached_property
    def kept(self) -> np.ndarray:
        """The positions of the rows that a trimmed criterion keeps. Other fits have none."""
        raise self._untrimmed("kept", "`weights` and `outliers()` show which rows it discounts")

    @cached_property
    def raw(self) -> Any:
        """The fit at a trimmed criterion's bare optimum. Other fits have none."""
        raise self._untrimmed("raw", "`params` is already its bare optimum")

    def __getstate__(self) -> dict[str, Any]:
        """Without the cached values of each row, which would give a stream's rows away."""
        by_row = "weights", "residuals", "_sampled"
        return {key: value for key, value in vars(self).items() if key not in by_row}

    @cached_property
    def _sampled(self) -> tuple[Self, Rows, np.ndarray]:
        """The fit on as many rows as need no pass, those rows, and their tail probabilities."""
        fit, rows = self._on_sample(RESERVOIR)
        return fit, rows, fit._tails()

    def _on_sample(self, most: int) -> tuple[Self, Rows]:
        """At most so many of the rows, and the same fit as if to those alone."""
        rows, labels = self._own_rows(most), replace(self.labels, index=None, used=None)
        source = MemorySource(rows, self.source.layout, labels)
        return replace(self, source=source, labels=labels, checksums={}), rows

    @property
    def _statistics(self) -> tuple[int | None, Any]:
        """What the summary takes from the rows, if it can: the count of outliers, and R²."""
        outliers = rsquared = None
        with suppress(InputError):  # the rows may have been overwritten, or left out of a pickle
            if self.source.count == len(tails := self._sampled[2]):
                outliers = int((tails < 0.01).sum())
            elif self.source.count <= _COUNT_OUTLIERS_UP_TO:
                outliers = int(self.outliers().sum())
            if self._space.layout.columns is not None and not self._space.layout.censored:
                rsquared = self.rsquared
        return outliers, rsquared

    @property
    def _notes(self) -> list[str]:
        """What the search, the formula and the rows have to say. A loaded fit has it all stored."""
        notes = [*self.solution.notes, *getattr(self.encoder, "notes", ())]
        with suppress(InputError):  # the rows may be gone
            notes += doubts(*self._sampled) if self.converged else []
            notes += self._idle_rows if self.source.layout.censored else []
        return list(dict.fromkeys(notes))

    @cached_property
    def _idle_rows(self) -> list[str]:
        """A sentence on the censored rows that say nothing, if there are any."""
        idle = self._aligned(self._mapped(rowwise.says_nothing, self._space), False)
        return [
            f"{idle.sum():,} censored row(s) say nothing, as their interval holds every value that "
            f"the model allows. The first is row {idle.argmax()}. Look for a negative duration, or "
            "an exit before its entry."
        ] * bool(idle.any())

    def _untrimmed(self, name: str, remedy: str) -> AttributeError:
        return AttributeError(
            f"Only a fit by Trimmed or LeastQuantile has `{name}`. This one is by "
            f"{self.criterion.describe()}, and trims nothing: {remedy}."
        )

    def _tails(self) -> np.ndarray:
        return self._aligned(self._iter_tails(), np.nan)

    def _iter_tails(self) -> Iterator[np.ndarray]:
        if self.status == "exact_fit":
            exact = self._mapped(fits_exactly, self._space, self.solution.slack)
            return (piece.astype(float) for piece in exact)
        return self._mapped(rowwise.block_tails, self._space, self.solution.setting.widths)

    def _fitted(self) -> np.ndarray:
        return self._aligned(self._over_rows(rowwise.mean), np.nan) + self.solution.origin.y

    def _over_rows(self, function: rowwise.RowFunction) -> Iterator[Any]:
        return self._mapped(rowwise.on_fitted_rows, (self._space, function))

    def _aligned(self, pieces: Iterable[np.ndarray], fill: Any) -> np.ndarray:
        return self.labels.align(np.concatenate(list(pieces)), fill)


def frozen(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array
