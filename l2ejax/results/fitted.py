"""A `Fit` as its summary, its plots and its file read it, with its results for each row."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from numbers import Real
from typing import Any, Self

import numpy as np
from scipy.special import ndtri, softmax

from l2ejax.errors import InputError
from l2ejax.inference import intervals
from l2ejax.inputs.rows import ENDS, Rows
from l2ejax.results import rowwise
from l2ejax.results.adequacy import doubts, r_squared
from l2ejax.results.margins import Margins
from l2ejax.search.grouped.weights import CUT, Taper
from l2ejax.search.guards.exact import fits_exactly
from l2ejax.sources.memory import MemorySource
from l2ejax.sources.sampling import RESERVOIR

_COUNT_OUTLIERS_UP_TO = 100_000  # more rows would cost the summary a pass
_SCORES = np.linspace(-5, 5, 101)
"""Of a new group's effect."""


class BaseFit(Margins):
    """All of a `Fit` but the methods that show and save it."""

    @cached_property
    def weights(self) -> np.ndarray:
        """Each row's weight in [0, 1]: (f/max f)^α. Rows left out or set aside have 0."""
        return frozen(self._aligned(self.iter_weights(), 0.0))

    def outliers(
        self, level: float = 0.99, *, data: Any = None, fixed: Mapping[str, Any] | None = None
    ) -> np.ndarray:
        """Per row, whether it is outside the model's highest-density region of that probability.

        Args:
            data: New rows: a frame after a formula, and otherwise y or `(y, X)`.
            fixed: Their offsets, trials and the like, as in `predict`.
        """
        _check_level(level)
        if data is not None:
            return self._on_rows(data, fixed)[1] < 1 - level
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

    def diagnostics(
        self, level: float = 0.99, *, data: Any = None, fixed: Mapping[str, Any] | None = None
    ) -> Any:
        """A pandas frame with a row for each row of the input, under the input's index.

        Its columns are `fitted` and `residual` (for a scalar y), `weight`, `tail_probability`
        (the model's chance of a row with so low a density) and `outlier`. A row that was left
        out of the fit has weight 0, and a missing value in the others. `data` and `fixed` are
        new rows, as for `outliers`.
        """
        import pandas as pd

        _check_level(level)
        fit, tail = (self, self._tails()) if data is None else self._on_rows(data, fixed)
        weight = self.weights if data is None else fit._weights_of_new(tail)
        columns = {"weight": weight, "tail_probability": tail, "outlier": tail < 1 - level}
        if not self._space.layout.event:
            columns = {"fitted": fit._fitted(), "residual": fit.residuals, **columns}
        frame = pd.DataFrame(columns, fit.labels.index).astype({"outlier": "boolean"})
        frame.loc[np.isnan(tail), "outlier"] = pd.NA
        return frame

    def iter_weights(self) -> Iterator[np.ndarray]:
        """`weights` of the rows used, piece by piece, for data larger than memory."""
        if self.status == "exact_fit":
            return self._iter_tails()
        objective, tuning = self.solution.objective, self.solution.setting[1:]
        return self._mapped(rowwise.block_weights, objective, tuning, asks="log_peak")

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

    def _on_rows(self, data: Any, fixed: Any) -> tuple["BaseFit", np.ndarray]:
        """The same estimate on new rows, and their tail probabilities."""
        fixed, layout = dict(fixed or {}), self._space.layout
        if self.encoder is not None:
            from l2ejax.formulas import new_frames  # no other fit depends on formulaic

            (y, trials), X = new_frames.response(self.encoder, data), data
            fixed = trials | fixed
        elif layout.columns is None:
            y, X = data, None
        elif isinstance(data, tuple) and len(data) == 2:
            y, X = data
        else:
            raise TypeError("This fit has predictors, so `data` must be a pair `(y, X)`.")
        values, known = self._new_rows(y, X, fixed)
        known = {name: self._along(name, column, len(values)) for name, column in known.items()}
        arrays = values, *known.values()
        used = np.all([~np.isnan(each).reshape(len(values), -1).any(1) for each in arrays], 0)
        index = next((each.index for each in (X, y) if hasattr(each, "iloc")), None)
        labels = replace(self.labels, index=index, used=used)
        rows = Rows(values, known, np.ones(len(values))).take(used)
        source = MemorySource(rows, layout._replace(censored=ENDS[0] in known), labels)
        fit = BaseFit(self.problem, self.solution, self.errors, source, labels, checksums={})
        tail, places = fit._tails(), self._places(X)
        if places:
            variance = self._effects("effects").unknown(places)[used]
            if (unseen := variance > 0).any():
                where = np.flatnonzero(used)[unseen]
                tail[where] = self._among_groups(rows.take(unseen), np.sqrt(variance[unseen]))
        return fit, tail

    def _among_groups(self, rows: Rows, deviation: np.ndarray) -> np.ndarray:
        """Twice the lesser tail of rows in new groups, over the effects that those may have."""
        below = np.zeros((2, len(rows.y)))
        for score, share in zip(_SCORES, softmax(-(_SCORES**2) / 2), strict=True):
            known = rows.known | {"offset": rows.known["offset"] + score * deviation}
            for total, y in zip(below, (rows.y, rows.y - self.model.discrete), strict=True):
                total += share * self._on_new(rowwise.cdf, y, known)
        return np.clip(2 * np.minimum(below[0], 1 - below[1]), 0, 1)

    def _weights_of_new(self, tail: np.ndarray) -> np.ndarray:
        """Those that a divergence would give. Without an α, they fall from 3 to 4.5 deviations."""
        if self.criterion.power or self._is_likelihood or self.status == "exact_fit":
            return self.weights
        return np.nan_to_num(Taper(cut=CUT)(ndtri(np.maximum(tail / 2, 1e-300)) ** 2))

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
        widths = self.solution.setting.widths
        return self._mapped(rowwise.block_tails, self._space, widths, asks="tail_probability")

    def _fitted(self) -> np.ndarray:
        return self._aligned(self._over_rows(rowwise.mean), np.nan) + self.solution.origin.y

    def _over_rows(self, function: rowwise.RowFunction) -> Iterator[Any]:
        return self._mapped(rowwise.on_fitted_rows, (self._space, function), asks="mean")

    def _aligned(self, pieces: Iterable[np.ndarray], fill: Any) -> np.ndarray:
        return self.labels.align(np.concatenate(list(pieces)), fill)


def _check_level(level: Any) -> None:
    if not isinstance(level, Real):
        raise TypeError(
            f"`level` must be a number. For new rows, pass data=. It is a {type(level).__name__}."
        )
    intervals.check_level(float(level))


def frozen(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array
