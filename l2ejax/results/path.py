"""The record of fits along a tuning value, and the choice among them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from l2ejax.errors import FitError
from l2ejax.results.fit import Fit
from l2ejax.results.many import CONVERGED, Fits


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Path(Fits):
    """One fit for each α, or each `keep`, with all that `Fits` has. `l2ejax.fit_path` makes one."""

    over: str
    """What varies: `"alpha"` or `"keep"`."""
    jumps: np.ndarray
    """The values, in increasing order, at which the fit leaps from one branch to another."""

    @property
    def values(self) -> np.ndarray:
        """The α, or the `keep`, of each fit."""
        return self.keys

    @property
    def branch(self) -> np.ndarray:
        """For each fit, the number of jumps below its value."""
        return np.searchsorted(self.jumps, self.values)

    @property
    def best(self) -> Fit:
        """The fit with the least `mse`."""
        return self[self.best_index]

    @property
    def best_index(self) -> int:
        """The position of `best`."""
        return int(np.nanargmin(self.mse))

    @cached_property
    def mse(self) -> np.ndarray:
        """The iterated Warwick–Jones estimate of each fit's mean squared error.

        It is the squared distance from a pilot plus the trace of the sandwich. The first pilot is
        the most robust fit, and each winner is the next (Basak, Basu and Jones 2021). As there, a
        location and its scale count alike. Other parameters are measured against the first pilot's
        covariance, so that no unit of y or X sways the choice.
        """
        code, natural = self.outcomes.code, self.outcomes.natural
        usable = np.flatnonzero(self.converged & np.isfinite(self.outcomes.stderr).any(1))
        if not len(usable):
            raise FitError(
                f"No fit on this path has standard errors, which choosing `{self.over}` needs. "
                "Choose from the estimates, in `to_frame()` or `plot()`."
            )
        if (code[usable] == CONVERGED).any():
            usable = usable[code[usable] == CONVERGED]
        shared = np.isfinite(self.outcomes.stderr[usable]).all(0)
        estimates = natural[np.ix_(usable, shared)]
        sandwiches = np.stack(
            [self.member(i).errors.sandwich[np.ix_(shared, shared)] for i in usable.tolist()]
        )
        pilot = (np.argmax if self.over == "alpha" else np.argmin)(self.values[usable])
        metric = self._metric(sandwiches[pilot], shared)
        variance = np.einsum("ij,kij->k", metric, sandwiches)
        for _ in usable:  # each new pilot has less variance than the last, so none returns
            gap = estimates - estimates[pilot]
            estimated = np.einsum("ki,ij,kj->k", gap, metric, gap) + variance
            if estimated.argmin() == pilot:
                break
            pilot = estimated.argmin()
        mse = np.full(len(self), np.nan)
        mse[usable] = estimated
        return mse

    def plot(self, ax: Any = None) -> Any:
        """Draw the estimates along the path, by `plots.path` or `plots.strengths`."""
        from l2ejax import plots

        return (plots.strengths if self.over == "strength" else plots.path)(self, ax=ax)

    def _leading(self) -> dict[str, Any]:
        return {self.over: self.values, "branch": self.branch}

    def _metric(self, covariance: np.ndarray, shared: np.ndarray) -> np.ndarray:
        """The quadratic form of a squared error, over the `shared` natural values."""
        slots, size = self.space.slots.items(), len(shared)
        owner = np.array([name for name, slot in slots for _ in range(size)[slot.flat]])[shared]
        location, spread = owner == self.model.location, owner == self.model.spread
        if not location.sum() == spread.sum() == 1:
            return _precision(covariance)
        others = _precision(covariance * np.outer(~spread, ~spread))
        return others / others[location, location] + np.diag(spread)


def _precision(covariance: np.ndarray) -> np.ndarray:
    """The inverse, in any units. Weights that sum to 1 and symmetric matrices make it singular."""
    deviation = np.sqrt(np.diag(covariance))
    scale = np.outer(*[1 / np.where(deviation > 0, deviation, np.inf)] * 2)
    return np.linalg.pinv(covariance * scale, 1e-10, hermitian=True) * scale
