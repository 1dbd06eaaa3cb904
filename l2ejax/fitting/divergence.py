"""The procedure for a density power divergence, and for the default."""

import numpy as np

from l2ejax.criteria.adaptive import normaliser
from l2ejax.criteria.dpd import DPD
from l2ejax.criteria.objective import Objective, Setting, equation_nine
from l2ejax.data.rows import Rows
from l2ejax.data.source import Source
from l2ejax.errors import FitError
from l2ejax.fitting.procedures import Estimates
from l2ejax.inference.covariance import divergence_errors, jackknife_errors, suits_jackknife
from l2ejax.models.base import Params
from l2ejax.results.fit import Fit
from l2ejax.search.checks import accurate
from l2ejax.search.default.caution import caution, first_alpha, narrowest, objective_of
from l2ejax.search.default.relaxing import Relaxation, spent
from l2ejax.search.default.single import minimise_by_default
from l2ejax.search.descent import Lanes
from l2ejax.search.divergence import SUSPICIOUS_GAIN, minimise_at, objective_for
from l2ejax.search.kinks import stuck_at_kink
from l2ejax.search.levels import has_lost_levels
from l2ejax.search.minima import chosen, explore, valid
from l2ejax.search.problem import Problem
from l2ejax.search.samples import Samples, prepare
from l2ejax.search.spikes import explains_few
from l2ejax.search.starts import Starts, starts
from l2ejax.solvers.status import Status


def fit_by(problem: Problem, source: Source, criterion: DPD, given: Params) -> Fit:
    minimise = minimise_by_default if criterion.adapts else minimise_at
    solution = minimise(problem, source, criterion)
    return Fit(problem, solution, divergence_errors(solution, source), source, source.labels, given)


def fit_batch(problem: Problem, rows: Rows, criterion: DPD) -> Estimates | None:
    """The members whose best minimum is smooth, interior and free of any doubt."""
    space, model, total = problem.space, problem.space.model, rows.weight.sum(1)
    alpha = first_alpha(space, total)
    if criterion.alpha is not None:
        alpha = np.full(len(total), criterion.alpha)
    if not problem.newton or _has_own_search(problem, rows, alpha[0]):
        return None
    samples = prepare(space, rows)
    begun = starts(problem, samples, str(criterion.ranking))
    if criterion.adapts and model.normalisable:
        objective = objective_of(space)
        best, setting, settled = _relax(problem, samples, begun, criterion.alpha)
    else:
        objective = objective_for(space, alpha)
        _, best, settled = _search(problem, objective, samples, begun, alpha)
        setting = Setting(problem.fixed, alpha, best.level, 0 * alpha)
        settled &= ~explains_few(problem, samples, best.theta, alpha)
    settled &= accurate(problem, objective, samples, best.theta, setting.alpha)
    jackknifed = np.array([suits_jackknife(space, count) for count in range(len(rows.y[0]) + 1)])
    settled &= jackknifed[samples.count]

    rows, setting = setting.applied(samples.rows)
    at = best.theta, setting[1:], np.zeros(best.theta.shape, bool)
    errors = jackknife_errors(objective, problem.fixed, rows, samples.origin, *at)
    value = equation_nine(best.value, setting.alpha, setting.base)
    return Estimates(settled, best.natural, errors.covariance, errors.dof, value)


def _has_own_search(problem: Problem, rows: Rows, alpha: float) -> bool:
    y, _, weight = rows.take(0)
    try:
        return problem.space.model.minimise(y, weight, alpha, problem.fixed) is not None
    except FitError:
        return True


def _search(
    problem: Problem, objective: Objective, samples: Samples, begun: Starts, alpha: np.ndarray
) -> tuple[Lanes, Lanes, np.ndarray]:
    """All lanes, each member's chosen one, and whether a single fit would take it as it is."""
    lanes = explore(problem, objective, samples, alpha, begun)
    best = lanes.at(chosen(problem, lanes, samples))
    ordinary = _is_ordinary(problem, samples, best, alpha) & ~stuck_at_kink(problem, samples, lanes)
    ordinary &= ~(lanes.undefined & valid(problem, lanes)).any(1)
    with np.errstate(invalid="ignore"):
        ordinary &= ~((alpha > 0) & (begun.tightest + best.score > SUSPICIOUS_GAIN))
    return lanes, best, ordinary


def _is_ordinary(problem: Problem, samples: Samples, best: Lanes, alpha: np.ndarray) -> np.ndarray:
    converged = (best.status == Status.CONVERGED) & np.isfinite(best.score)
    return converged & ~((alpha > 0) & has_lost_levels(problem, samples, best.theta))


def _relax(
    problem: Problem, samples: Samples, begun: Starts, pinned: float | None
) -> tuple[Lanes, Setting, np.ndarray]:
    space, total = problem.space, samples.rows.weight.sum(1)
    first = caution(problem, samples, begun.theta, total)
    lanes, best, settled = _search(problem, objective_of(space), samples, begun, first.alpha)
    share = np.where(valid(problem, lanes), lanes.share, 0)
    narrow = lanes.at(narrowest(lanes.signature[..., -1], share, first.alpha[:, None]))
    other = np.where((share > 0.5).any(1, keepdims=True), narrow.theta, best.theta)
    relaxed = Relaxation(problem, samples, first, total)(np.stack([best.theta, other], 1), pinned)
    lane, alpha = relaxed.lane, relaxed.alpha
    settled &= first.sound(best.share) & _is_ordinary(problem, samples, lane, alpha)
    power = normaliser(alpha, spent(space, total))
    return lane, Setting(problem.fixed, alpha, lane.level, power, relaxed.fences), settled
