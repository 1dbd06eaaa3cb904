"""The record of a bootstrap, and its intervals."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import ndtr, ndtri

from l2ejax.errors import FitError, InputError
from l2ejax.inference import intervals, wald
from l2ejax.inference.intervals import moved, unbounded
from l2ejax.models.base import Params
from l2ejax.models.space import Space
from l2ejax.results.fit import Fit
from l2ejax.results.many import Fits, tally, tidy
from l2ejax.results.record import named, named_intervals, packed

_KINDS = ("bca", "percentile", "basic")


class Jackknife(NamedTuple):
    """The estimates without each of some units: a copy of a row, or a cluster."""

    values: np.ndarray
    copies: np.ndarray
    total: float
    """The copies of all units."""

    def acceleration(self) -> np.ndarray:
        """A sixth of the skewness of each estimate, from that of its influence values."""
        share = self.copies / self.copies.sum()
        with np.errstate(all="ignore"):
            influence = (share @ self.values - self.values) / np.minimum(self.copies, 1)[:, None]
            influence /= np.abs(influence).max(0, initial=0)
            skewness = share @ influence**3 / (share @ influence**2) ** 1.5
        return np.nan_to_num(skewness) / (6 * np.sqrt(self.total))


class _Values(NamedTuple):
    """Flat estimates, their replicates in rows, and BCa's constants if those apply."""

    estimate: np.ndarray
    draws: np.ndarray
    acceleration: np.ndarray | None

    def interval(self, level: float, kind: str | None, reflected: Callable[[], Any]) -> np.ndarray:
        intervals.check_level(level)
        if kind not in (None, *_KINDS):
            raise InputError(f"`kind` must be one of {', '.join(_KINDS)}, not {kind!r}.")
        (estimate, draws, acceleration), tails = self, np.array([[1 - level], [1 + level]]) / 2
        if kind == "basic" or (kind is None and acceleration is None):
            return _quantiles(reflected(), tails)
        if acceleration is None:
            raise InputError(
                f"`kind={kind!r}` would not cover here, as the estimates are far from normal. "
                "Leave it out, for the basic interval."
            )
        if kind != "percentile":
            below, least = (
                ((draws < estimate).mean(0) + (draws <= estimate).mean(0)) / 2,
                0.5 / len(draws),
            )
            bias = ndtri(np.clip(below, least, 1 - least))
            z = bias + ndtri(tails)
            tails = ndtr(bias + z / np.maximum(1 - acceleration * z, 1e-12))
        return _quantiles(draws, tails)


def _quantiles(draws: np.ndarray, tails: np.ndarray) -> np.ndarray:
    """Each column's order statistics of rank (R + 1)·p, for p of shape (2, 1 or values)."""
    rank = np.clip(np.rint((len(draws) + 1) * tails), 1, len(draws)).astype(int)
    return np.take_along_axis(np.sort(draws, axis=0), rank - 1, axis=0).T


@dataclass(frozen=True, eq=False, repr=False)
class DerivedReplicates:
    """A function of the parameters over the resamples. `Bootstrap.delta` makes one."""

    estimate: Any
    """At the original fit."""
    replicates: np.ndarray
    """With a leading axis of resamples."""
    acceleration: np.ndarray | None

    @property
    def stderr(self) -> Any:
        """The standard deviation of the replicates."""
        return self._defined.std(0, ddof=1)

    @property
    def bias(self) -> Any:
        """Their mean, less the estimate."""
        return self._defined.mean(0) - self.estimate

    def conf_int(self, level: float = 0.95, kind: str | None = None) -> np.ndarray:
        """Confidence intervals as for `Bootstrap`, with a last axis (low, high)."""
        estimate, draws = np.ravel(self.estimate), self._defined.reshape(len(self.replicates), -1)
        values = _Values(estimate, draws, self.acceleration)
        ends = values.interval(level, kind, lambda: 2 * estimate - draws)
        return ends.reshape(*np.shape(self.estimate), 2)

    def __repr__(self) -> str:
        estimate = np.array2string(self.estimate, precision=5)
        return f"<Derived: estimate {estimate}, with {len(self.replicates):,} replicates>"

    @property
    def _defined(self) -> np.ndarray:
        if count := np.isnan(self.replicates).reshape(len(self.replicates), -1).any(1).sum():
            raise InputError(
                f"The function is NaN in {count:,} of the {len(self.replicates):,} replicates, and "
                "leaving those out would bias the rest. Give it a value there, such as infinity."
            )
        return self.replicates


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
    jackknife: Jackknife | None = None
    """What gave that. A pickle from release 0.1.0 has none, so for a function the constant is 0."""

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

    def delta(self, function: Callable[[Params], Any] | str) -> "DerivedReplicates":
        """A function of the parameters in every replicate that converged. It is as for `Fit.delta`.

        Examples:
            >>> time = l2.datasets.load("newcomb")["time"]
            >>> found = l2.bootstrap(l2.fit(l2.Normal(), time), 200)
            >>> found.delta(lambda p: p["loc"] + 2 * p["scale"]).conf_int().round()
            array([36., 44.])
        """
        estimate, of_flat = self.fit.delta(function).estimate, self.fit._of_flat(function)

        def each(flats: np.ndarray) -> np.ndarray:
            with wald.in_jax():
                return np.array(jax.vmap(lambda flat: jnp.asarray(of_flat(flat), float))(flats))

        acceleration = None if self.acceleration is None else np.zeros(np.size(estimate))
        if self.jackknife:
            moved = each(self._space.nearest(self.jackknife.values, self._estimate))
            acceleration = self.jackknife._replace(
                values=moved.reshape(len(moved), -1)
            ).acceleration()
        return DerivedReplicates(estimate, each(self._draws), acceleration)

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
        values = _Values(self._estimate, self._draws, self.acceleration)
        return intervals.on_circle(
            values.interval(level, kind, self._reflected), self._space.angles
        )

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
