"""The minima of a divergence at one α, and the care that a member with unusual ones needs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from l2ejax.criteria.dpd import DPD
from l2ejax.criteria.objective import Objective, Setting, Sums, widened
from l2ejax.errors import InputError
from l2ejax.execution.arrays import taken
from l2ejax.models.layers import (
    curve_of,
    has_closed_form,
    has_other_predictors,
    has_own_search,
    offered,
    refined,
)
from l2ejax.search import remote
from l2ejax.search.candidates import Candidates, merged, stacked, valid
from l2ejax.search.descent import sample_means
from l2ejax.search.guards.diagnosis import (
    failure,
    refuse_impossible,
    refuse_undefined,
    refuse_undefined_slope,
)
from l2ejax.search.guards.exact import ExactFit, contradicts, exact_fit
from l2ejax.search.guards.kinks import secant_hessians, stuck_at_kink
from l2ejax.search.guards.levels import has_lost_levels, recentred
from l2ejax.search.guards.limits import running_off
from l2ejax.search.members import Members
from l2ejax.search.minima import explore
from l2ejax.search.passes import Descent, Refined
from l2ejax.search.problem import Problem
from l2ejax.search.refining import on_all_rows, on_subsample
from l2ejax.search.samples import Samples, search_size
from l2ejax.search.starts.drawing import Starts, starts
from l2ejax.search.training import trained
from l2ejax.solvers.minibatch import Minibatch
from l2ejax.solvers.status import Status

_SUSPICIOUS_GAIN = 8.0
"""Half of the rows fitted this many nats better than by the minimum suggest an exact fit."""
_MOST_GATHERED = 20_000_000


class Search(NamedTuple):
    """Where the starts ended. Every array has a leading member axis."""

    begun: Starts
    ends: Candidates
    minima: Candidates
    """The distinct ones, best first."""


class Minima(NamedTuple):
    """Checked minima, best first, with the problem and the rows that they were found on."""

    members: Members
    found: Candidates
    means: Sums | None
    """Over the rows, at the best, if the checks have found them."""
    starts: np.ndarray
    exact: ExactFit | None = None
    """If there is one, it takes their place."""


def has_starts(problem: Problem) -> bool:
    """False for a model with its own search, and for an optimiser on minibatches."""
    direct = has_own_search(problem.space.model) and not problem.space.layout.censored
    return not (direct or isinstance(problem.solver, Minibatch))


def search_at(members: Members, criterion: DPD, alpha: np.ndarray, begun: Starts) -> Search:
    """Descend on the samples, and then on the larger subsample if that is needed or whole.

    If a spread or a shape has predictors, the default leaves out a few rows that are remote in X,
    unless the others have no fit. One such row could hold the slopes at 0, or be a spike.
    """
    problem, search = members.problem, partial(_search_at, members, criterion, alpha, begun)
    if not (criterion.adapts and has_other_predictors(problem.space.model)):
        return search(lambda samples: samples)
    inner = partial(_inner, problem)
    found, fenced = search(inner), (inner(members.samples).count < members.samples.count).any()
    again = fenced and members.alone and not valid(problem, found.ends).any()
    return search(lambda samples: samples) if again else found


def _inner(problem: Problem, samples: Samples) -> Samples:
    rows = samples.rows
    inner = remote.inside(rows, remote.fences_of_x(rows, problem.bases, remote.STRAYS))
    return samples._replace(rows=rows._replace(weight=rows.weight * inner))


def _search_at(
    members: Members,
    criterion: DPD,
    alpha: np.ndarray,
    begun: Starts,
    chosen: Callable[[Samples], Samples],
) -> Search:
    problem, samples, count = members.problem, chosen(members.samples), members.samples.count
    objective, coverage = criterion.objective(problem.space), count / members.count
    ends = explore(problem, objective, samples, alpha, begun, coverage, final=not criterion.adapts)
    ends = ends.standing_for(count)
    among = valid(problem, ends)
    if not members.whole:  # what separates a sample may not separate all the rows
        among |= (ends.status == Status.DRIFTED) & np.isfinite(ends.score)
    minima = merged(problem, ends, samples, among)
    needed = problem.newton and (criterion.adapts or members.subsample_is_whole)
    if needed and members.subsample is not members.samples and among.any():
        subsample = chosen(members.subsample)
        minima = on_subsample(members, subsample, objective, minima, alpha, criterion.ranking)
    return Search(begun, ends, minima)


def checked_minima(
    members: Members, criterion: DPD, alpha: np.ndarray, search: Search | None
) -> Minima:
    """On the subsample for the default, or else on all rows. A batch loses its unusual members."""
    problem = members.problem
    if search is None:
        return _without_starts(members, criterion, alpha[0])
    best, ends = taken(search.minima, np.s_[:, 0]), search.ends
    kinked = problem.newton & stuck_at_kink(problem, members.samples, ends)
    doubtful = kinked | (ends.undefined & valid(problem, ends)).any(1)
    doubtful |= _blocked(problem, ends, best.score).any(1)
    doubtful |= (alpha > 0) & (search.begun.tightest + best.score > _SUSPICIOUS_GAIN)
    setting = Setting(problem.fixed, alpha, best.level, 0 * alpha)
    usual, means = are_settled(
        members, criterion.objective(problem.space), best, setting, ~doubtful
    )
    if usual.all() or not members.alone:
        at = np.flatnonzero(usual)
        return Minima(members.take(at), *taken((search.minima, means, ends.hits.sum(1)), at))
    if kinked[0]:
        return _again(members.with_problem(smooth=False), criterion, alpha)
    return _mended(members, criterion, alpha, search)


def _blocked(problem: Problem, ends: Candidates, best: np.ndarray) -> np.ndarray:
    """The starts of a curve that beat each member's `best` score, and could take no step."""
    better = np.isfinite(ends.score) & (ends.score < best[:, None])
    return better & (ends.status == Status.INVALID) & bool(curve_of(problem.space.model))


def are_settled(
    members: Members, objective: Objective, best: Candidates, setting: Setting, among: np.ndarray
) -> tuple[np.ndarray, Sums | None]:
    """Whose candidate is a regular minimum on all of its rows; and at a kink, the means there."""
    problem, means = members.problem, None
    settled = among & (best.status == Status.CONVERGED) & valid(problem, best)
    settled &= (best.rows == members.count) & (members.subsample_is_whole and not problem.limited)
    if settled.any() and not problem.smooth:
        rows, theta = members.subsample.rows, best.theta[:, None]
        at = partial(sample_means, objective, *setting.applied(rows))
        far = running_off(problem.space, theta, lambda theta: at(theta, 1).value)
        means, curved, _ = secant_hessians(at, best.theta, rows.weight.sum(1))
        settled &= curved & ~far.any((1, 2))
    if (robust := settled & (setting.alpha > 0)).any():
        samples = members.subsample._replace(rows=widened(members.subsample.rows, setting.widths))
        settled &= ~(robust & has_lost_levels(problem, samples, best.theta[:, None]))
    return settled, means


def descent_of(members: Members, criterion: DPD, setting: Setting) -> Descent:
    """By passes over all the rows of a member that is alone."""
    problem = members.problem
    objective = criterion.objective(problem.space)
    return Descent(problem, objective, setting, members.source, members.samples.take(0))


def _again(members: Members, criterion: DPD, alpha: np.ndarray) -> Minima:
    begun = starts(members.problem, members.samples, criterion)
    return checked_minima(members, criterion, alpha, search_at(members, criterion, alpha, begun))


def _minima(members: Members, found: list[Refined], starts: int) -> Minima:
    singles = [each.found for each in found]
    return Minima(members, stacked(singles), taken(found[0].means, None), np.array([starts]))


def _mended(members: Members, criterion: DPD, alpha: np.ndarray, search: Search) -> Minima:
    """One member's minima by passes, or its exact fit, or the reason why it has neither."""
    problem, source, samples, ends = members.problem, members.source, members.samples, search.ends
    whole = descent = descent_of(members, criterion, Setting(problem.fixed, alpha[0], 0.0))
    if criterion.adapts and not members.subsample_is_whole:
        descent = replace(whole, source=members.subsample_source, final=False)
    rough, count = [Refined(each) for each in search.minima.each()], ends.hits.sum(1)
    if rough and problem.limited and alpha[0] > 0:  # lost levels would keep Newton's method out
        theta = recentred(problem, descent.source, samples, rough[0].theta)
        rough[0] = rough[0] if theta is None else rough[0].changed(theta=theta)
    found = on_all_rows(descent, rough, criterion.ranking)
    if not found and descent is not whole:
        found = on_all_rows(whole, rough, criterion.ranking)

    gain = search.begun.tightest[0] + found[0].found.score if found else np.inf
    if not found or (alpha[0] > 0 and gain > _SUSPICIOUS_GAIN):
        exact = exact_fit(problem, source, samples)
        if exact and (not found or contradicts(problem, samples, exact, found[0].theta)):
            point = stacked([Candidates.at(exact.theta, -np.inf, source.count)])
            return Minima(members, point, None, count, exact)
    theta = found[0].theta if found else ends.theta[0, 0]
    if ends.undefined.all() or (found and ends.undefined[valid(problem, ends)].any()):
        refuse_undefined(problem, source, samples, theta)
    for better in ends.theta[_blocked(problem, ends, search.minima.score[:, 0])]:
        refuse_undefined_slope(problem, source, samples, better)
    if found:
        return _minima(members, found, count[0])

    if alpha[0] == 0 and np.isfinite(theta).all():
        refuse_impossible(problem, source, samples, theta, ends)
    if rough or (ends.status == Status.INVALID).any():
        refuse_undefined_slope(problem, source, samples, rough[0].theta if rough else theta)
    model = problem.space.model
    coarse = alpha[0] > 0 and not (has_closed_form(model) or model.resolution)
    if coarse and (ends.status == Status.STALLED).mean() > 0.5:
        # A rule that misses a narrow mode is too rough for Newton's method to end.
        finer = replace(problem.space, model=refined(model))
        return _again(members.with_problem(space=finer), criterion, alpha)
    if samples.count[0] < min(source.count, 8 * search_size(problem)):
        # Rare events may be missing from a small sample.
        return _again(Members.of(problem, source, 8 * search_size(problem)), criterion, alpha)
    raise failure(problem, samples, ends, alpha[0])


def _without_starts(members: Members, criterion: DPD, alpha: float) -> Minima:
    """The minimum of the user's optimiser, or of the model's own search."""
    problem, source, model = members.problem, members.source, members.problem.space.model
    descent = descent_of(members, criterion, Setting(problem.fixed, alpha, 0.0))
    if not has_own_search(model) or problem.space.layout.censored:
        return _minima(members, [trained(descent)], 1)
    if source.count > _MOST_GATHERED:
        raise InputError(
            f"{model!r} is fitted by a search of all the rows at once, of which there may be "
            f"{_MOST_GATHERED:,}, not {source.count:,}. Fit a random sample of them."
        )
    origin = descent.sample.origin
    rows = origin.centred(source.sample(source.count, problem.seed))
    params = offered(model, "minimise")(rows.y, rows.weight, alpha, problem.fixed)
    if params is None:
        return _again(members, criterion, np.array([alpha]))
    found = Candidates.at(problem.space.unconstrain(problem.fixed | params), 0.0, source.count)
    found = found._replace(value=descent.sums(found, found.theta, 1).mean().value)
    return _minima(members.with_problem(smooth=False), [Refined(found)], 1)
