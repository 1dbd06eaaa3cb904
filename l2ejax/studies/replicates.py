"""The record of a bootstrap, and its intervals."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from l2ejax.errors import FitError, InputError
from l2ejax.inference import intervals
from l2ejax.inference.intervals import moved, unbounded
from l2ejax.models.space import Space
from l2ejax.results.fit import Fit
from l2ejax.results.many import Fits, tally, tidy
from l2ejax.results.record import named, named_intervals, packed

_KINDS = ("bca", "percentile", "basic")


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap:
    """The fits to many resamples. `l2ejax.bootstrap` makes one.

    Errors and intervals use the replicates that converged, and `failures` counts the others.
    """

    fit: Fit
    """The original."""
    method: str
    replicates: Fits
    """Every replicate's estimates and status. `replicates[i]` is its `Fit`."""
    acceleration: np.ndarray | None
    """BCa's constant for each flattened value; None if the estimates are not nearly normal."""

    @property
    def failures(self) -> int:
        """How many replicates did not converge."""
        return int((~self.replicates.converged).sum())

    @property
    def stderr(self) -> dict[str, Any]:
        """The standard deviation of each parameter's replicates."""
        return named(self._space, self._moments[1])

    @property
    def bias(self) -> dict[str, Any]:
        """The mean of each parameter's replicates, less its estimate."""
        return named(self._space, self._moments[0])

    def conf_int(self, level: float = 0.95, kind: str | None = None) -> dict[str, np.ndarray]:
        """Confidence intervals inside each parameter's range, with a last axis (low, high).

        Args:
            kind: `"bca"` (Efron 1987), `"percentile"` or `"basic"`. The default is BCa; or basic
                for a fit without Wald errors, since the others need a nearly normal estimate.
        """
        return named_intervals(self._space, self._interval(level, kind))

    def to_frame(self, level: float = 0.95, kind: str | None = None) -> Any:
        """A pandas frame with one row for each free value."""
        (bias, stderr), (low, high) = self._moments, self._interval(level, kind).T
        values = {"estimate": self._estimate, "bias": bias, "stderr": stderr}
        values |= {"low": low, "high": high, "failures": np.array([[self.failures]])}
        return tidy(self._space, self.fit.labels, {}, values)

    def __repr__(self) -> str:
        counts = tally(self.replicates.outcomes.code)
        return f"<Bootstrap ({self.method}) of {self.fit.model!r}: {counts}>"

    @property
    def _space(self) -> Space:
        return self.replicates.space

    @cached_property
    def _estimate(self) -> np.ndarray:
        return packed(self._space, self.fit.params)

    @cached_property
    def _draws(self) -> np.ndarray:
        draws = self.replicates.outcomes.natural[self.replicates.converged]
        if len(draws) < max(len(self.replicates) / 2, 2):
            raise FitError(
                f"{self.failures} of the {len(self.replicates)} replicates did not converge, so "
                f"the rest say little. The first: {next(iter(self.replicates.messages.values()))}"
            )
        return self._space.nearest(draws, self._estimate)

    @cached_property
    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        with np.errstate(invalid="ignore"):
            return self._draws.mean(0) - self._estimate, self._draws.std(0, ddof=1)

    def _interval(self, level: float, kind: str | None) -> np.ndarray:
        intervals.check_level(level)
        if kind not in (None, *_KINDS):
            raise InputError(f"`kind` must be one of {', '.join(_KINDS)}, not {kind!r}.")
        tails = np.array([[1 - level], [1 + level]]) / 2
        if kind == "basic" or (kind is None and self.acceleration is None):
            return self._quantiles(self._reflected(), tails)
        if self.acceleration is None:
            raise InputError(
                f"`kind={kind!r}` would not cover here, as the estimates are far from normal. "
                "Leave it out, for the basic interval."
            )
        if kind != "percentile":
            draws, least = self._draws, 0.5 / len(self._draws)
            below = ((draws < self._estimate).mean(0) + (draws <= self._estimate).mean(0)) / 2
            bias = ndtri(np.clip(below, least, 1 - least))
            z = bias + ndtri(tails)
            tails = ndtr(bias + z / np.maximum(1 - self.acceleration * z, 1e-12))
        return self._quantiles(self._draws, tails)

    def _reflected(self) -> np.ndarray:
        """The estimate less each replicate's error, on the log or logit scale where a range ends.

        An error in a location is taken in units of its own fit's scale. It is then a pivot.
        """
        space, estimate, draws = self._space, self._estimate, self._draws
        low, high = intervals.ranges(space)
        ratio, spread = 1.0, space.slots.get(str(space.model.spread))
        if spread is not None and not spread.parameter.shape:
            ratio = estimate[spread.flat] / draws[:, spread.flat]
        with np.errstate(all="ignore"):
            error = unbounded(draws, low, high) - unbounded(estimate, low, high)
            error *= np.where(np.isinf(low) & np.isinf(high), ratio, 1)
            return moved(estimate, -error, low, high)

    def _quantiles(self, draws: np.ndarray, tails: np.ndarray) -> np.ndarray:
        """Each column's order statistics of rank (R + 1)·p, for p of shape (2, 1 or values)."""
        rank = np.clip(np.rint((len(draws) + 1) * tails), 1, len(draws)).astype(int)
        ends = np.take_along_axis(np.sort(draws, axis=0), rank - 1, axis=0).T
        return intervals.on_circle(ends, self._space.angles)
