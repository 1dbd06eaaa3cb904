"""The search for the minimum of a divergence at one α."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from l2ejax.criteria.dpd import DPD
from l2ejax.criteria.objective import Objective, Setting
from l2ejax.data.source import Source
from l2ejax.errors import InputError
from l2ejax.models.space import Space
from l2ejax.search.checks import refinement
from l2ejax.search.diagnosis import (
    failure,
    refuse_impossible,
    refuse_undefined,
    refuse_undefined_slope,
)
from l2ejax.search.edges import slid
from l2ejax.search.exact import contradicts, exact_fit
from l2ejax.search.given import placed
from l2ejax.search.kinks import stuck_at_kink, with_secant_hessian
from l2ejax.search.levels import recentred, retried
from l2ejax.search.limits import at_limits, short_of_limits
from l2ejax.search.minima import distinct, explore, valid
from l2ejax.search.passes import Candidate, Descent, block_sums
from l2ejax.search.problem import Problem, Solution
from l2ejax.search.samples import Samples, search_sample, search_size
from l2ejax.search.solutions import candidate, exact_solution, solution_of
from l2ejax.search.spikes import refuse_spike
from l2ejax.search.stages import refined
from l2ejax.search.starts import Starts, starts
from l2ejax.search.training import trained
from l2ejax.solvers.minibatch import Minibatch
from l2ejax.solvers.status import Status

SUSPICIOUS_GAIN = 8.0
"""Half of the rows fitted this many nats better than by the minimum suggest an exact fit."""
_MOST_GATHERED = 20_000_000


class Minima(NamedTuple):
    """What a search found, best first, with the problem and the rows that it ended on."""

    problem: Problem
    samples: Samples
    found: list[Candidate]
    starts: int


def objective_for(space: Space, alpha: Any) -> Objective:
    return Objective(space) if np.any(alpha) else Objective.likelihood(space)


def minimise_at(problem: Problem, source: Source, criterion: DPD) -> Solution:
    """Solve at the criterion's own α."""
    samples = search_sample(problem, source)
    solution = integrated(problem, samples, partial(_minimise, source, samples, criterion))
    refuse_spike(problem, samples, solution)
    return solution


def integrated(
    problem: Problem, samples: Samples, solve: Callable[[Problem], Solution]
) -> Solution:
    """Solve, with a numerical integral refined until it holds at the solution."""
    solution = solve(problem)
    finer = refinement(problem, samples, solution, solution.setting.alpha)
    return solution if finer is None else integrated(finer, samples, solve)


def _minimise(source: Source, samples: Samples, criterion: DPD, problem: Problem) -> Solution:
    alpha = float(criterion.alpha or 0)
    if alpha == 0 and (mass := problem.space.model.mass_name) in problem.space.slots:
        raise InputError(
            f"The likelihood of a Partial model grows with `{mass}` without limit. "
            "Use DPD(alpha) with alpha > 0, or fit the model inside it."
        )
    objective = objective_for(problem.space, alpha)
    if (direct := _direct(problem, objective, source, samples, alpha)) is not None:
        minima: Minima | Solution = Minima(replace(problem, smooth=False), samples, [direct], 1)
    elif isinstance(problem.solver, Minibatch):
        minima = Minima(problem, samples, [trained(problem, objective, source, samples, alpha)], 1)
    else:
        minima = minima_at(problem, objective, source, samples, criterion, source)
    if not isinstance(minima, Minima):
        return minima
    return solution_of(minima.problem, objective, criterion, *minima[1:])


def minima_at(
    problem: Problem,
    objective: Objective,
    source: Source,
    samples: Samples,
    criterion: DPD,
    pool: Source,
    begun: Starts | None = None,
) -> Minima | Solution:
    """Search the samples, and refine the minima on the `pool`. An exact fit is a whole solution."""
    alpha, ranking = float(criterion.alpha or 0), str(criterion.ranking)
    count, begun = int(samples.count[0]), begun or starts(problem, samples, ranking)
    lanes = explore(problem, objective, samples, alpha, begun, count / source.count)
    if problem.newton and stuck_at_kink(problem, samples, lanes)[0]:
        problem = replace(problem, smooth=False)
        return minima_at(problem, objective, source, samples, criterion, pool)
    among, part = valid(problem, lanes), count < source.count
    if part:  # what separates a sample may not separate all the rows
        among |= (lanes.status == Status.DRIFTED) & np.isfinite(lanes.score)
    setting = Setting(problem.fixed, np.float64(alpha), 0.0)
    rough = [
        candidate(problem, lane, int(twins.sum()), setting, count)
        for lane, twins in distinct(problem, lanes, samples, among)
    ]
    if rough and problem.limited and alpha > 0:  # lost levels would keep Newton's method out
        theta = recentred(problem, pool, samples, rough[0].theta)
        rough[0] = rough[0] if theta is None else replace(rough[0], theta=theta)
    found = finished(problem, objective, pool, samples, rough, ranking)
    if not found and pool is not source:
        found = finished(problem, objective, source, samples, rough, ranking)

    if not found or (alpha > 0 and begun.tightest[0] + found[0].score > SUSPICIOUS_GAIN):
        exact = exact_fit(problem, source, samples)
        if exact and (not found or contradicts(problem, samples, exact, found[0].theta)):
            return exact_solution(problem, criterion, source, samples, exact, lanes.status.size)
    theta = found[0].theta if found else lanes.theta[0, 0]
    if lanes.undefined.all() or (found and lanes.undefined[valid(problem, lanes)].any()):
        refuse_undefined(problem, source, samples, theta)
    if found:
        return Minima(problem, samples, found, lanes.status.size)
    if alpha == 0 and np.isfinite(theta).all():
        refuse_impossible(problem, source, samples, theta, lanes)
    if rough or (lanes.status == Status.INVALID).any():
        refuse_undefined_slope(problem, source, samples, rough[0].theta if rough else theta)
    if count < min(source.count, 8 * search_size(problem)):
        # Rare events may be missing from a small sample.
        larger = search_sample(problem, source, 8 * search_size(problem))
        return minima_at(problem, objective, source, larger, criterion, pool)
    raise failure(problem, samples, lanes, alpha)


def finished(
    problem: Problem,
    objective: Objective,
    source: Source,
    samples: Samples,
    found: list[Candidate],
    ranking: str,
) -> list[Candidate]:
    """The minima of some rows, with the best first and checked on all of them; none if it fails."""
    origin, found = samples.take(0).origin, list(found)
    part = any(each.rows < source.count for each in found)
    if part and not problem.smooth:
        found = [short_of_limits(objective, samples, each) for each in found]
    if found and (part or problem.limited or not found[0].checked):
        found = refined(problem, objective, source, samples, found, ranking)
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
    rows = samples.rows.take((0, slice(samples.count[0])))
    params = model.minimise(rows.y, rows.weight, alpha, problem.fixed)
    if params is None or problem.space.layout.censored:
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
    means = source.sum(block_sums, (objective, 1), theta, setting, origin).mean()
    return Candidate(theta, setting, float(means.value), 0, 0, 1, 1, source.count, 0 * theta)
