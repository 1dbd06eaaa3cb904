"""From one member's endings to its minimum of a divergence at one α, checked on all rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from l2ejax.criteria.dpd import DPD
from l2ejax.criteria.objective import Objective, Setting
from l2ejax.errors import InputError
from l2ejax.search.cohort import Cohort
from l2ejax.search.endings import SUSPICIOUS_GAIN, Endings, ended
from l2ejax.search.given import placed
from l2ejax.search.guards.checks import refinement
from l2ejax.search.guards.diagnosis import (
    failure,
    refuse_impossible,
    refuse_undefined,
    refuse_undefined_slope,
)
from l2ejax.search.guards.edges import slid
from l2ejax.search.guards.exact import contradicts, exact_fit
from l2ejax.search.guards.kinks import with_secant_hessian
from l2ejax.search.guards.levels import recentred, retried
from l2ejax.search.guards.limits import at_limits, short_of_limits
from l2ejax.search.guards.spikes import refuse_spike
from l2ejax.search.minima import valid
from l2ejax.search.passes import Candidate, Descent, pass_sums
from l2ejax.search.problem import Answer, Problem
from l2ejax.search.samples import Samples, search_size
from l2ejax.search.solutions import candidates, exact_solution, solution_of
from l2ejax.search.stages import refined
from l2ejax.search.training import trained
from l2ejax.solvers.minibatch import Minibatch
from l2ejax.solvers.status import Status
from l2ejax.sources.source import Source

_MOST_GATHERED = 20_000_000


class Minima(NamedTuple):
    """What one member's search found, best first, with the problem and rows that it ended on."""

    problem: Problem
    cohort: Cohort
    found: list[Candidate]
    starts: int


def minimise_at(
    problem: Problem, cohort: Cohort, criterion: DPD, endings: Endings | None = None
) -> Answer:
    """Solve for one member at the criterion's own α, from its `endings` if it has been searched."""
    solution = integrated(problem, cohort.samples, partial(_minimise, cohort, criterion), endings)
    refuse_spike(problem, cohort.samples, solution)
    return solution


def integrated(
    problem: Problem, samples: Samples, solve: Callable[[Problem, Any], Answer], found: Any
) -> Answer:
    """Solve from what was `found`, and then afresh until the numerical integral holds."""
    solution = solve(problem, found)
    finer = refinement(problem, samples, solution, solution.setting.alpha)
    return solution if finer is None else integrated(finer, samples, solve, None)


def _minimise(cohort: Cohort, criterion: DPD, problem: Problem, endings: Endings | None) -> Answer:
    objective, alpha = criterion.objective(problem.space), criterion.power
    where = problem, objective, cohort.source, cohort.samples, alpha
    if (direct := _direct(*where)) is not None:
        minima: Minima | Answer = Minima(replace(problem, smooth=False), cohort, [direct], 1)
    elif isinstance(problem.solver, Minibatch):
        minima = Minima(problem, cohort, [trained(*where)], 1)
    else:
        endings = endings or ended(problem, cohort, criterion, np.array([alpha]))
        minima = minima_at(problem, cohort, criterion, endings)
    if not isinstance(minima, Minima):
        return minima
    return solution_of(minima.problem, objective, criterion, minima.cohort.samples, *minima[2:])


def minima_at(
    problem: Problem, cohort: Cohort, criterion: DPD, endings: Endings
) -> Minima | Answer:
    """Check one member's minima: on its pool for the default, and otherwise on all of its rows.

    An exact fit is a whole solution.
    """

    def again(problem: Problem, cohort: Cohort) -> Minima | Answer:
        found = ended(problem, cohort, criterion, endings.alpha)
        return minima_at(problem, cohort, criterion, found)

    if endings.kinked[0]:
        return again(replace(problem, smooth=False), cohort)
    source, samples, lanes = cohort.source, cohort.samples, endings.lanes or endings.minima
    alpha, ranking, count = float(endings.alpha[0]), criterion.ranking, int(endings.starts[0])
    objective = criterion.objective(problem.space)
    pool = cohort.pool_source if criterion.adapts else source
    setting = Setting(problem.fixed, np.float64(alpha), 0.0)
    rough = candidates(problem, endings.minima, setting, endings.rows[0])
    if rough and problem.limited and alpha > 0:  # lost levels would keep Newton's method out
        theta = recentred(problem, pool, samples, rough[0].theta)
        rough[0] = rough[0] if theta is None else replace(rough[0], theta=theta)
    found = finished(problem, objective, pool, samples, rough, str(ranking), final=pool is source)
    if not found and pool is not source:
        found = finished(problem, objective, source, samples, rough, str(ranking))

    if not found or (alpha > 0 and endings.tightest[0] + found[0].score > SUSPICIOUS_GAIN):
        exact = exact_fit(problem, source, samples)
        if exact and (not found or contradicts(problem, samples, exact, found[0].theta)):
            return exact_solution(problem, DPD(alpha, ranking), source, samples, exact, count)
    theta = found[0].theta if found else lanes.theta[0, 0]
    if lanes.undefined.all() or (found and lanes.undefined[valid(problem, lanes)].any()):
        refuse_undefined(problem, source, samples, theta)
    if found:
        return Minima(problem, cohort, found, count)
    if alpha == 0 and np.isfinite(theta).all():
        refuse_impossible(problem, source, samples, theta, lanes)
    if rough or (lanes.status == Status.INVALID).any():
        refuse_undefined_slope(problem, source, samples, rough[0].theta if rough else theta)
    if samples.count[0] < min(source.count, 8 * search_size(problem)):
        # Rare events may be missing from a small sample.
        return again(problem, Cohort.of(problem, source, 8 * search_size(problem)))
    raise failure(problem, samples, lanes, alpha)


def finished(
    problem: Problem,
    objective: Objective,
    source: Source,
    samples: Samples,
    found: list[Candidate],
    ranking: str,
    *,
    final: bool = True,
) -> list[Candidate]:
    """The minima of some rows, with the best first and checked on all of them; none if it fails.

    Args:
        final: Whether `source` has the last word, and is not a pool from a larger one.
    """
    origin, found = samples.take(0).origin, list(found)
    part = any(each.rows < source.count for each in found)
    if part and not problem.smooth:
        found = [short_of_limits(objective, samples, each) for each in found]
    if found and (part or problem.limited or not found[0].checked):
        found = refined(problem, objective, source, samples, found, ranking, final=final)
    if found and found[0].setting.alpha > 0:
        descend = Descent(problem, objective, source, samples.take(0), final=True)
        found[0] = retried(problem, source, samples, found[0], descend.from_elsewhere)
    while found and not (problem.smooth or problem.limited):
        if (checked := with_secant_hessian(objective, source, origin, found[0])) is not None:
            found[0] = checked if checked.sums else slid(objective, source, samples, checked)
            break
        del found[0]
    if found and not problem.newton:
        found[0] = at_limits(objective, source, origin, found[0])
    return found


def _direct(
    problem: Problem, objective: Objective, source: Source, samples: Samples, alpha: float
) -> Candidate | None:
    """The model's own exact minimiser, if it has one."""
    model, origin = problem.space.model, samples.take(0).origin
    if not model.own_search or problem.space.layout.censored:
        return None
    rows = samples.rows.take((0, slice(samples.count[0])))
    if (params := model.minimise(rows.y, rows.weight, alpha, problem.fixed)) is None:
        return None
    if source.count > _MOST_GATHERED:
        raise InputError(
            f"{model!r} is fitted by a search of all the rows at once, of which there may be "
            f"{_MOST_GATHERED:,}, not {source.count:,}. Fit a random sample of them."
        )
    if samples.count[0] < source.count:
        rows = origin.centred(source.sample(source.count, problem.seed))
        params = model.minimise(rows.y, rows.weight, alpha, problem.fixed) or params
    params = model.translate(problem.fixed | params, *origin)
    theta = placed(problem, samples, np.zeros((1, problem.space.size)), params)[0]
    setting = Setting(problem.fixed, np.float64(alpha), np.float64(0))
    means = pass_sums(source, objective, 1, theta, setting, origin).mean()
    return Candidate(theta, setting, float(means.value), 0, 0, 1, 1, source.count, 0 * theta)
