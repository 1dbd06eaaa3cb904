"""The descent of a cohort under a divergence, and which of its members need nothing more."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from l2ejax.criteria.dpd import DPD
from l2ejax.criteria.objective import Objective, Setting, Sums
from l2ejax.execution.arrays import taken
from l2ejax.search.cohort import Cohort
from l2ejax.search.descent import Lanes, sample_means
from l2ejax.search.guards.kinks import secant_hessians, stuck_at_kink
from l2ejax.search.guards.limits import running_off
from l2ejax.search.minima import explore, merged, valid
from l2ejax.search.problem import Problem
from l2ejax.search.samples import Samples
from l2ejax.search.stages import on_pool
from l2ejax.search.starts import Starts, starts
from l2ejax.solvers.minibatch import Minibatch
from l2ejax.solvers.status import Status

SUSPICIOUS_GAIN = 8.0
"""Half of the rows fitted this many nats better than by the minimum suggest an exact fit."""


class Endings(NamedTuple):
    """Where the starts of a cohort ended. Every array has a leading member axis."""

    alpha: Any
    lanes: Any
    """Of `Lanes`, or None where they add nothing to the minima."""
    minima: Lanes
    """The distinct ones, best first."""
    rows: Any
    """On how many rows those are minima: the sample's, or the pool's."""
    starts: Any
    tightest: Any
    """As in `Starts`."""
    kinked: Any
    """Whether Newton's method has met a kink that the model did not declare."""


def has_starts(problem: Problem) -> bool:
    """False for a model with its own search, and for an optimiser on minibatches."""
    direct = problem.space.model.own_search and not problem.space.layout.censored
    return not (direct or isinstance(problem.solver, Minibatch))


def ended(
    problem: Problem, cohort: Cohort, criterion: DPD, alpha: np.ndarray, begun: Starts | None = None
) -> Endings:
    """Descend on the samples, and then on the pool if that is needed or has all of the rows."""
    samples, objective = cohort.samples, criterion.objective(problem.space)
    begun, rows = begun or starts(problem, samples, criterion), samples.count
    lanes = explore(problem, objective, samples, alpha, begun, rows / cohort.count)
    among = valid(problem, lanes)
    if not cohort.whole:  # what separates a sample may not separate all the rows
        among |= (lanes.status == Status.DRIFTED) & np.isfinite(lanes.score)
    minima = merged(problem, lanes, samples, among)
    kinked = problem.newton & stuck_at_kink(problem, samples, lanes)
    needed = problem.newton and (criterion.adapts or cohort.pooled_whole)
    if needed and cohort.pool is not samples and np.any(among.any(1) & ~kinked):
        ranked = cohort.pool.ordinary | (criterion.ranking == "all")
        minima, carried = on_pool(problem, objective, cohort.pool, minima, alpha, ranked)
        rows = np.where(carried, cohort.pool.count, rows)
    return Endings(alpha, lanes, minima, rows, lanes.hits.sum(1), begun.tightest, kinked)


def are_ordinary(
    problem: Problem, objective: Objective, cohort: Cohort, endings: Endings
) -> tuple[np.ndarray, Sums | None]:
    """Which members `minima_at` would leave, but for lost levels; and `are_regular`'s means."""
    alpha, lanes = endings.alpha, endings.lanes
    ordinary = ~endings.kinked & (endings.rows == cohort.pool_count)
    ordinary &= ~(lanes.undefined & valid(problem, lanes)).any(1)
    best = taken(endings.minima, np.s_[:, 0])
    with np.errstate(invalid="ignore"):
        ordinary &= ~((alpha > 0) & (endings.tightest + best.score > SUSPICIOUS_GAIN))
    if not np.any(ordinary):
        return ordinary, None
    setting = Setting(problem.fixed, alpha, best.level, 0 * alpha)
    regular, means = are_regular(problem, objective, cohort.pool, best, setting)
    return ordinary & regular, means


def are_regular(
    problem: Problem, objective: Objective, samples: Samples, lane: Lanes, setting: Setting
) -> tuple[np.ndarray, Sums | None]:
    """Whose lane `finished` would leave, but for lost levels; and at a kink, the means there."""
    regular = (lane.status == Status.CONVERGED) & np.isfinite(lane.score) & (lane.hits > 0)
    if problem.smooth:
        return regular, None
    means = partial(sample_means, objective, *setting.applied(samples.rows))
    far = running_off(problem.space, lane.theta[:, None], lambda theta: means(theta, 1).value)
    secant = secant_hessians(means, lane.theta, samples.rows.weight.sum(1))
    return regular & secant.curved & ~far.any((1, 2)), secant.means
