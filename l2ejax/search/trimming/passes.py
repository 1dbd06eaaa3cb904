"""A trimmed objective over rows too many to sort, from sums alone.

One pass makes a histogram of the rows' losses, which ranks them. The next sums their gradients with
the weights of those ranks. Concentration steps would need dozens of such pairs, since each closes
only a seventh of the gap at k = n/2, so quasi-Newton steps take their place.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.criteria.evaluation import evaluate
from l2ejax.criteria.objective import Objective, Setting, Sums, on_block
from l2ejax.criteria.trimmed import Ranks
from l2ejax.execution.arrays import Arr, library, taken
from l2ejax.inputs.rows import Rows
from l2ejax.models.base import Params
from l2ejax.models.space import Origin, Space
from l2ejax.search.concentration import TrimmedRows
from l2ejax.search.quantiles import weighted_quantile
from l2ejax.search.weighted import finite_log_densities
from l2ejax.solvers import bfgs
from l2ejax.solvers.loop import descended
from l2ejax.solvers.newton import Evaluation
from l2ejax.solvers.status import Status
from l2ejax.sources.source import Source

_BINS = 1024

_MOST_STEPS, _MOST_TRIES = 30, 4
_TOLERANCE = 0.03
"""Stop when the mean squared distance to the minimum is about this, in standard errors."""


class Cut(NamedTuple):
    """Which rows are kept: those with a loss under `level`, and the first few that tie with it."""

    level: float
    slack: float
    """Losses this near `level` tie with it."""
    ties: float
    """The weight to keep among the tied rows."""


class Histogram(NamedTuple):
    """The first bin has every loss under `low`, and the last every loss past the others."""

    low: float
    width: float
    weight: np.ndarray
    loss: np.ndarray
    """The sum of each bin's losses."""


def block_losses(space: Space, block: Rows, theta: Arr, fixed: Params, origin: Origin) -> Arr:
    at, y = on_block(space, block, theta, fixed, origin)
    xp, log_f = library(y), at.log_density(y)
    return xp.where(xp.isfinite(log_f), -log_f, np.inf)


def likelihood_sums(space: Space, rows: Rows, theta: Array, fixed: Params, order: int) -> Sums:
    """The weighted sums of −log f and its derivatives, over centred rows."""
    member = theta[None, None], rows.take(None), Setting(fixed, 0.0, 0.0)
    return taken(evaluate(Objective.likelihood(space), *member, order), (0, 0))


def _bins(loss: Array, low: Array, width: Array) -> Array:
    return ((loss - low) / width + 1).clip(0, _BINS + 1).astype(np.int32)


def _histogram(space: Space, block: Rows, point: Any, low: Arr, width: Arr) -> Arr:
    loss = block_losses(space, block, *point)
    xp, at = library(loss), _bins(loss, low, width)
    both = xp.stack([block.weight, block.weight * xp.minimum(loss, 1e280)], 1)
    if xp is np:
        return np.stack([np.bincount(at, each, _BINS + 2) for each in both.T], 1)
    return jax.lax.platform_dependent(at, both, cpu=_scattered, default=_multiplied)


def _scattered(at: Array, values: Array) -> Array:
    return jnp.zeros((_BINS + 2, 2)).at[at].add(values, mode="promise_in_bounds")


def _multiplied(at: Array, values: Array) -> Array:
    """The same sums in a fixed order, which a GPU's scatter does not keep."""
    side = math.isqrt(_BINS + 2) + 1
    high, low = (jax.nn.one_hot(digit, side) for digit in jnp.divmod(at, side))
    return jnp.einsum("nak,nb->abk", high[..., None] * values[:, None], low).reshape(-1, 2)[
        : _BINS + 2
    ]


def _ranked_sums(
    static: tuple[Space, int], block: Rows, point: Any, low: Array, width: Array, table: Array
) -> Sums:
    (space, order), (theta, fixed, origin) = static, point
    weight = block.weight * table[_bins(block_losses(space, block, *point), low, width)]
    return likelihood_sums(
        space, origin.centred(block)._replace(weight=weight), theta, fixed, order
    )


@dataclass(frozen=True)
class Passes:
    """The objective over a source. `guide` and `sample` hold the same few of its rows."""

    guide: TrimmedRows
    sample: Source
    source: Source
    keep: float

    def _point(self, theta: np.ndarray) -> Any:
        return theta, self.guide.problem.fixed, self.guide.samples.take(0).origin

    def _counted(self, theta: np.ndarray, low: float, width: float) -> Histogram:
        space = self.guide.problem.space
        both = self.source.sum(_histogram, space, self._point(theta), low, width)
        return Histogram(low, width, *both.T)

    def _bin(self, found: Histogram) -> int:
        """Where the last kept row is."""
        return int(np.searchsorted(np.cumsum(found.weight), self.keep * (1 - 1e-14)))

    def histogram(self, theta: np.ndarray, ranks: Ranks) -> Histogram | None:
        """One whose bins resolve the ranks where the weights change. None if the objective is ∞."""
        guide, weight = self.guide, self.guide.samples.rows.weight[0]
        loss = -finite_log_densities(guide.problem, guide.samples, theta[None, None])[0, 0]
        share, margin = self.keep / self.source.total, 2.5 / np.sqrt(guide.samples.count[0])
        first = ranks.position[1] * share - margin
        shares = np.array([max(first, 1e-9), min(share + margin, 1)])
        finite = weight * np.isfinite(loss)
        wanted = np.minimum(shares * weight.sum(), finite.sum())
        low, high = weighted_quantile(np.stack([loss, loss]), finite, wanted).tolist()
        span = max(high - low, 1e-6)
        for reach in (0.01, 4, 1e3, 1e9) if span < 1e290 else ():
            found = self._counted(theta, low - reach * span, (1 + 2 * reach) * span / _BINS)
            if 0 < self._bin(found) <= _BINS:
                return found
        return None

    def weighed(self, found: Histogram, ranks: Ranks) -> tuple[float, np.ndarray]:
        """The objective, and the factor on the weight of a row in each bin."""
        shares = ranks.between(np.cumsum(found.weight) / self.keep)
        table = np.divide(shares, found.weight, np.zeros_like(shares), where=found.weight > 0)
        return float(table @ found.loss), table * self.keep

    def cut(self, theta: np.ndarray, found: Histogram, ranks: Ranks) -> tuple[Cut, float]:
        """The exact boundary of the kept rows, by ever finer histograms, and the objective."""
        value = self.weighed(found, ranks)[0]
        while True:
            at = min(self._bin(found), _BINS + 1)
            last, ties = found.loss[at] / found.weight[at], self.keep - found.weight[:at].sum()
            if found.weight[at] <= 1 or found.width < 1e-8 * (1 + abs(last)):
                cut = Cut(found.low + (at - 0.5) * found.width, found.width / 2, ties)
                mean = (found.loss[:at].sum() + ties * last) / self.keep
                return cut, last if ranks.last else mean if ranks.flat else value
            low = found.low + (at - 1.01) * found.width
            found = self._counted(theta, low, 1.02 * found.width / _BINS)

    def minimised(self, theta: np.ndarray, ranks: Ranks) -> tuple[np.ndarray, Histogram | None]:
        """L-BFGS, in coordinates where a step down the gradient is a concentration step."""
        problem = self.guide.problem
        found = self.histogram(theta, ranks)
        if found is None:
            return theta, None

        def sums(theta: np.ndarray, found: Histogram, order: int, source: Source) -> Sums:
            ranking = found.low, found.width, self.weighed(found, ranks)[1]
            static = problem.space, order
            return source.sum(_ranked_sums, static, self._point(theta), *ranking).mean()

        # A sample misjudges the curvature along a rare category, but is enough without predictors.
        first = sums(theta, found, 3, self.source if self.source.per_row else self.sample)
        axes = whitener(first.hessian if problem.smooth else first.meat, problem.space.unitless)
        seen: dict[bytes, Any] = {}

        def evaluation(state: Any) -> Evaluation:
            moved, begun = theta + axes @ state.trial, not seen
            there = seen[state.trial.tobytes()] = found if begun else self.histogram(moved, ranks)
            value = np.float64(np.inf if there is None else self.weighed(there, ranks)[0])
            gradient = first.gradient  # a step that fails needs no pass for its own
            if there and value < state.at_point.value and not (begun and self.source.per_row):
                gradient = sums(moved, there, 1, self.source).gradient
            return Evaluation(value, np.float64(1), axes.T @ gradient, None)

        def step(state: Any, new: Evaluation) -> Any:
            state = bfgs.step(state, new)
            near = self.keep * np.mean(state.at_point.gradient**2) < _TOLERANCE
            done = near or state.tries > _MOST_TRIES
            return state._replace(status=np.float64(Status.CONVERGED)) if done else state

        zero = np.zeros(axes.shape[1])
        ended = descended(step, evaluation, bfgs.init(zero, limited=True), _MOST_STEPS)
        return theta + axes @ ended.point, seen[ended.point.tobytes()]


def whitener(curvature: np.ndarray, unitless: np.ndarray) -> np.ndarray:
    """Axes along which the curvature is 1. A direction that has none is left out."""
    curvature = curvature + np.diag(1e-4 * unitless)
    scale = 1 / np.sqrt(np.abs(np.diag(curvature)) + 1e-300)
    values, vectors = np.linalg.eigh(np.nan_to_num(curvature * scale * scale[:, None]))
    some = np.abs(values) > 1e-12
    return scale[:, None] * vectors[:, some] / np.sqrt(np.abs(values[some]))
