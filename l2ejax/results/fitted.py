"""The part of a `Fit` that describes the rows it was fitted to."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from l2ejax.inference import intervals
from l2ejax.inputs.labels import Labels
from l2ejax.inputs.rows import Rows
from l2ejax.results import rowwise
from l2ejax.results.record import Record
from l2ejax.search.guards.exact import fits_exactly
from l2ejax.sources.memory import MemorySource
from l2ejax.sources.sampling import RESERVOIR


class Sampled(NamedTuple):
    fit: "FittedRows"
    """The same fit, as if to these rows alone."""
    rows: Rows
    tails: np.ndarray


class FittedRows(Record):
    """Per-row results. Each is computed on first use, and lines up with the rows of the input."""

    @cached_property
    def weights(self) -> np.ndarray:
        """Each row's weight in [0, 1]: (f/max f)^α. Rows left out or set aside have 0."""
        return _frozen(self._aligned(self.iter_weights(), 0.0))

    def outliers(self, level: float = 0.99) -> np.ndarray:
        """Per row, whether it is outside the model's highest-density region of that probability."""
        return self._aligned(self.iter_outliers(level), False)

    @cached_property
    def residuals(self) -> np.ndarray:
        """y minus its fitted mean. Rows that were left out have NaN."""
        return _frozen(self._aligned(self._over_rows(rowwise.residual), np.nan))

    def diagnostics(self, level: float = 0.99) -> Any:
        """A pandas frame with a row for each row of the input, under the input's index.

        Its columns are `fitted` and `residual` (for a scalar y), `weight`, `tail_probability`
        (the model's chance of a row with so low a density) and `outlier`.
        """
        import pandas as pd

        intervals.check_level(level)
        tail = self._tails()
        columns = {"weight": self.weights, "tail_probability": tail, "outlier": tail < 1 - level}
        if not self._space.layout.event:
            columns = {"fitted": self._fitted(), "residual": self.residuals, **columns}
        return pd.DataFrame(columns, self.labels.index)

    def iter_weights(self) -> Iterator[np.ndarray]:
        """`weights` of the rows used, piece by piece, for data larger than memory."""
        if self.status == "exact_fit":
            return self._iter_tails()
        return self._mapped(
            rowwise.block_weights, self.solution.objective, self.solution.setting[1:]
        )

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
    def _sampled(self) -> Sampled:
        """What the summary asks of the rows, for as many as it can have without a pass."""
        rows = self._own_rows(RESERVOIR)
        source = MemorySource(rows, self.source.layout, Labels())
        shown = replace(self, source=source, labels=Labels(), checksums={})
        return Sampled(shown, rows, shown._tails())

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
        return self._over_rows(rowwise.tail_probability)

    def _fitted(self) -> np.ndarray:
        return self._aligned(self._over_rows(rowwise.mean), np.nan) + self.solution.origin.y

    def _over_rows(self, function: rowwise.RowFunction) -> Iterator[Any]:
        return self._mapped(rowwise.on_fitted_rows, (self._space, function))

    def _aligned(self, pieces: Iterable[np.ndarray], fill: Any) -> np.ndarray:
        return self.labels.align(np.concatenate(list(pieces)), fill)


def _frozen(array: np.ndarray) -> np.ndarray:
    array.flags.writeable = False
    return array
