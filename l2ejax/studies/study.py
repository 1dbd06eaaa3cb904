"""The record of a simulation study."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from l2ejax.criteria.base import Criterion
from l2ejax.inference import intervals
from l2ejax.inputs.labels import Labels
from l2ejax.models.base import Model
from l2ejax.models.space import Space
from l2ejax.results.many import BOUNDARY, STATUSES, tally, tidy
from l2ejax.results.record import named


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """Every estimate of a simulation. `l2ejax.simulate` makes one.

    Its arrays have the leading axes (setting, criterion, replication).
    """

    space: Space
    settings: tuple[dict[str, Any], ...]
    """Every combination of the grid's values. Without a grid, one empty dict."""
    criteria: dict[str, Criterion | Callable]
    """By label, with any rival estimators."""
    level: float
    """Of the intervals whose coverage is counted."""
    messages: dict[tuple[int, int, int], str]
    """Why a replication failed, for the first few of each setting and criterion."""
    true_values: np.ndarray
    """The flattened free parameters of each setting, or NaN where they were not given."""
    natural: np.ndarray
    errors: np.ndarray
    covered: np.ndarray
    code: np.ndarray
    draw: Callable[[int, int], Any]

    @property
    def model(self) -> Model:
        """The fitted model."""
        return self.space.model

    @property
    def truth(self) -> dict[str, np.ndarray]:
        """The true parameters, with a leading axis of settings."""
        return named(self.space, self.true_values)

    @property
    def params(self) -> dict[str, np.ndarray]:
        """Every estimate. It is NaN where there was no fit."""
        return named(self.space, self.natural)

    @property
    def stderr(self) -> dict[str, np.ndarray]:
        """Every standard error."""
        return named(self.space, self.errors)

    @property
    def status(self) -> np.ndarray:
        """As `Fits.status`."""
        return STATUSES[self.code]

    @property
    def converged(self) -> np.ndarray:
        """Which replications are at a checked minimum. The others count as failures."""
        return self.code <= BOUNDARY

    @property
    def names(self) -> list[str]:
        """The labels of the free values, as in `Fit.names`."""
        return list(intervals.labelled(self.space, Labels()).values())

    def sample(self, replication: int, setting: int = 0) -> Any:
        """Draw one replication's y, or its (y, X), again."""
        return self.draw(range(len(self.settings))[setting], range(self.code.shape[2])[replication])

    def table(self) -> Any:
        """A pandas frame with one row for each setting, criterion and free value.

        `bias`, `sd`, `rmse` and `coverage` each have a Monte Carlo standard error, as `bias_mc`.
        They describe the replications that converged, and `failures` counts the others. `coverage`
        is over those with an interval, and `no_interval` counts the converged ones without.
        """
        return tidy(self.space, Labels(), self._cases(1), self._statistics)

    def to_frame(self) -> Any:
        """A pandas frame with one row for each setting, criterion, replication and free value."""
        settings, criteria, replications, size = self.natural.shape
        leading = self._cases(replications)
        leading["replication"] = np.tile(np.arange(replications), settings * criteria)
        values = {
            "truth": np.repeat(self.true_values, criteria * replications, axis=0),
            "estimate": self.natural.reshape(-1, size),
            "stderr": self.errors.reshape(-1, size),
            "status": self.status.reshape(-1, 1),
        }
        return tidy(self.space, Labels(), leading, values)

    def plot(self, ax: Any = None) -> Any:
        """Draw the distribution of the estimates by setting and criterion. Returns the axes."""
        from l2ejax import plots

        return plots.study(self, ax=ax)

    def __repr__(self) -> str:
        settings, criteria, replications = self.code.shape
        sizes = f"{settings} setting(s) × {criteria} criteria × {replications:,} replications"
        return f"<Study of {self.model!r}, {sizes}: {tally(self.code)}>"

    def _cases(self, repeats: int) -> dict[str, Any]:
        import pandas as pd

        cases = [(setting, label) for setting in self.settings for label in self.criteria]
        columns = {name: [setting[name] for setting, _ in cases] for name in self.settings[0]}
        columns["criterion"] = [label for _, label in cases]
        return {name: pd.Series(v).to_numpy().repeat(repeats) for name, v in columns.items()}

    @cached_property
    def _statistics(self) -> dict[str, np.ndarray]:
        converged, cells = self.converged, []
        for cell in np.ndindex(self.code.shape[:2]):
            arrays = (a[cell][converged[cell]] for a in (self.natural, self.errors, self.covered))
            cells.append(_summarised(self.true_values[cell[0]], *arrays))
        columns = {name: np.stack([cell[name] for cell in cells]) for name in cells[0]}
        return columns | {"failures": (~converged).sum(2).reshape(-1, 1)}


def _summarised(
    truth: np.ndarray, estimates: np.ndarray, stderr: np.ndarray, covered: np.ndarray
) -> dict[str, np.ndarray]:
    """The Monte Carlo errors are by the delta method, and do not assume normal estimates."""
    count = np.float64(len(estimates))
    with np.errstate(all="ignore"):

        def average(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            mean = values.sum(0) / count
            return mean, np.sqrt(((values - mean) ** 2).sum(0) / (count - 1) / count)

        mean, mean_error = average(estimates)
        sd = mean_error * np.sqrt(count)
        rmse = np.sqrt(((estimates - truth) ** 2).sum(0) / count)
        with_interval = np.isfinite(stderr).sum(0)
        coverage = np.where(np.isnan(truth), np.nan, covered.sum(0) / with_interval)
        return {
            "truth": truth,
            "mean": mean,
            "bias": mean - truth,
            "bias_mc": mean_error,
            "sd": sd,
            "sd_mc": sd * average(((estimates - mean) / sd) ** 2)[1] / 2,
            "rmse": rmse,
            "rmse_mc": rmse * average(((estimates - truth) / rmse) ** 2)[1] / 2,
            "coverage": coverage,
            "coverage_mc": np.sqrt(coverage * (1 - coverage) / with_interval),
            "no_interval": len(estimates) - with_interval,
        }
