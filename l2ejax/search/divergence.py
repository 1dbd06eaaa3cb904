"""Minimise a density power divergence, for one member or many.

The default searches a sample at a cautious α, relaxes on a larger one, and ends on all rows.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from l2ejax.criteria.adaptive import Adaptive
from l2ejax.criteria.dpd import DPD
from l2ejax.criteria.objective import Setting, Sums, equation_nine
from l2ejax.errors import FitError, InputError
from l2ejax.execution.arrays import picked, taken
from l2ejax.models.layers import is_normalisable, mass_name
from l2ejax.search.answers import answer_at, exact_answer, obstacle
from l2ejax.search.candidates import Candidates
from l2ejax.search.choosing import (
    Search,
    are_settled,
    checked_minima,
    descent_of,
    has_starts,
    search_at,
)
from l2ejax.search.default.account import account
from l2ejax.search.default.cautious import CautiousAlpha, cautious_alpha, first_alpha, rivals
from l2ejax.search.default.relaxing import Relaxation, Relaxed
from l2ejax.search.given import natural_values
from l2ejax.search.guards.checks import accurate, refinement
from l2ejax.search.guards.exact import ExactFit
from l2ejax.search.guards.spikes import explains_few, refuse_spike
from l2ejax.search.members import Estimate, Members, Point
from l2ejax.search.passes import Refined
from l2ejax.search.problem import Answer, Problem
from l2ejax.search.refining import on_all_rows
from l2ejax.search.starts.drawing import starts

_HALVINGS = 4


class Searched(NamedTuple):
    """Every array has a leading member axis."""

    alpha: np.ndarray
    search: Search | None
    """None for a model or a solver that takes no starts."""
    cautious: CautiousAlpha | None = None
    """The default's, for a model that is `normalisable`."""


class Details(NamedTuple):
    """Those of a divergence's `Estimate`."""

    best: Candidates
    means: Sums | None
    minima: Candidates
    """The search's, which under the default are at the cautious α."""
    starts: np.ndarray
    cautious: CautiousAlpha | None = None
    relaxed: Relaxed | None = None
    exact: ExactFit | None = None
    note: str = ""


def searched(members: Members, criterion: DPD) -> Searched:
    """Descend from the starts, at the criterion's α or the cautious one."""
    problem, samples = members.problem, members.samples
    if criterion.alpha == 0 and (mass := mass_name(problem.space.model)) in problem.space.slots:
        raise InputError(
            f"The likelihood of a Partial model grows with `{mass}` without limit. "
            "Use DPD(alpha) with alpha > 0, or fit the model inside it."
        )
    alpha = first_alpha(problem.space, members.total)
    if criterion.alpha is not None and not _relaxes(problem, criterion):
        alpha = np.full_like(alpha, criterion.alpha)
    if not has_starts(problem):
        return Searched(alpha, None)
    begun, first = starts(problem, samples, _searching(problem, criterion)), None
    if _relaxes(problem, criterion):
        first = cautious_alpha(problem, samples, begun.theta, members.total)
        alpha = first.alpha
    return Searched(alpha, search_at(members, _searching(problem, criterion), alpha, begun), first)


def finished(members: Members, criterion: DPD, found: Searched) -> Estimate | None:
    """Alone, the default halves α until the majority has a fit.

    Failing that it takes the search's own fit of the majority, and then the likelihood's.
    """
    if not (members.alone and criterion.adapts):
        return _checked(members, criterion, found)
    errors, first, cautious = [], found.alpha[0], found
    for halvings in range(_HALVINGS + 1):
        found = _at(members, criterion, found, found.alpha / 2) if halvings else found
        try:
            estimate: Any = _checked(members, criterion, found)
        except FitError as error:
            errors.append(error)
            continue
        note = f"Most rows had no fit at alpha = {first:.3g}, so the search was at "
        return _noted(estimate, f"{note}{found.alpha[0]:.3g}.") if halvings else estimate
    if (
        cautious.cautious
        and cautious.search
        and rivals(cautious.cautious, cautious.search.minima)[1]
    ):
        with suppress(FitError):
            estimate = _checked(
                members, DPD(first, criterion.ranking), cautious._replace(cautious=None)
            )
            return _noted(
                estimate, "The default's own loss has no minimum, so this is the search's."
            )
    try:
        estimate = minimised(members, DPD(0.0, criterion.ranking))
    except (FitError, InputError):
        raise errors[0] from None
    return _noted(
        estimate, "No robust fit exists: this is maximum likelihood, which outliers move."
    )


def minimised(members: Members, criterion: DPD) -> Estimate:
    """The estimate of a member that is alone."""
    estimate = finished(members, criterion, searched(members, criterion))
    assert estimate is not None
    return estimate


def answer_of(estimate: Estimate, criterion: DPD) -> Answer:
    """The record of one member's estimate."""
    members, point, details = estimate.members, estimate.point.take(0), estimate.details
    problem, samples, starts = members.problem, members.samples, int(details.starts[0])
    setting, best = point.setting.simplified(), taken(details.best, 0)
    chosen = (Adaptive if details.relaxed else DPD)(float(setting.alpha), criterion.ranking)
    if details.exact:
        found = exact_answer(problem, chosen, members.source, samples, details.exact, starts)
        return found.noted(details.note)
    notes: tuple[str, ...]
    if details.relaxed is None:
        others, notes = details.minima.each()[1:], ()
    else:
        rule = Relaxation(problem, members.subsample, details.cautious, members.total)
        rule = rule.widened(details.relaxed.widths)
        hits, others = rule.survivors(details.relaxed, details.minima)
        best = best._replace(hits=hits, share=np.float64(1))
        pinned = criterion.alpha or _is_at_cliff(problem, details.means)
        means = taken(details.means, 0)
        notes = account(
            rule, taken(details.relaxed, 0), setting, means, members.source, pinned=bool(pinned)
        )
    found = answer_at(problem, point._replace(tuning=setting[1:]), chosen, [best, *others], starts)
    return found.noted(*notes, details.note)


def _relaxes(problem: Problem, criterion: DPD) -> bool:
    return criterion.adapts and is_normalisable(problem.space.model) and has_starts(problem)


def _searching(problem: Problem, criterion: DPD) -> DPD:
    """Where the default cannot relax it is the plain divergence, whose α is given apart."""
    plain = criterion.adapts and not _relaxes(problem, criterion)
    return DPD(1.0, criterion.ranking) if plain else criterion


def _at(members: Members, criterion: DPD, found: Searched, alpha: np.ndarray) -> Searched:
    """The search from the same starts, at another α or for another problem."""
    own = _searching(members.problem, criterion)
    search = found.search and search_at(members, own, alpha, found.search.begun)
    return Searched(alpha, search, found.cautious and found.cautious._replace(alpha=alpha))


def _noted(estimate: Estimate, note: str) -> Estimate:
    return estimate._replace(details=estimate.details._replace(note=note))


def _checked(members: Members, criterion: DPD, found: Searched) -> Estimate | None:
    """The estimate, if its numerical integrals hold and it is no spike."""
    estimate = _estimate(members, criterion, found)
    if estimate is None or estimate.details.exact:
        return estimate
    own, point, details = estimate.members, estimate.point, estimate.details
    if not members.alone:
        sound = accurate(own, point)
        if details.relaxed is None:
            sound &= ~explains_few(own, point)
        return estimate.take(np.flatnonzero(sound))
    if finer := refinement(own, point):
        members = members.with_problem(space=finer)
        return _checked(members, criterion, _at(members, criterion, found, found.alpha))
    if details.relaxed is None:
        refuse_spike(own, point)
    best, problem = taken(details.best, 0), members.problem
    regular = best.checked and not best.drift.any() and not obstacle(problem, details.means)
    if (
        found.search is None
        and criterion.adapts
        and is_normalisable(problem.space.model)
        and regular
    ):
        # An optimiser that ends at a regular minimum hands over to the default's rule.
        start = problem.space.unflatten(natural_values(problem, point.origin, point.theta)[0])
        return minimised(members.with_problem(start=start, restarts=0, solver=None), criterion)
    return estimate


def _estimate(members: Members, criterion: DPD, found: Searched) -> Estimate | None:
    searching = _searching(members.problem, criterion)
    own, minima, means, starts, exact = checked_minima(
        members, searching, found.alpha, found.search
    )
    if not len(own.numbers):
        return None
    alpha, first = taken(
        (found.alpha, found.cautious), np.isin(members.numbers, own.numbers) | members.alone
    )
    details = Details(taken(minima, np.s_[:, 0]), means, minima, starts, first, exact=exact)
    if first is None or exact:
        setting = Setting(own.problem.fixed, alpha, details.best.level, 0 * alpha)
        return _estimate_at(own, searching, setting, details)
    return _relaxed(own, criterion, first, details)


def _relaxed(members: Members, criterion: DPD, first: CautiousAlpha, details: Details) -> Estimate:
    """From the cautious minima to the default's."""
    problem, minima = members.problem, details.minima
    pair, sound = rivals(first, minima)
    if members.alone and not sound[0]:
        raise FitError(f"No minimum at alpha={first.alpha[0]:.3g} explains half of the rows.")
    pinned = criterion.alpha or (first.alpha[0] if _is_at_cliff(problem, details.means) else None)
    rule = Relaxation(problem, members.subsample, first, members.total)
    for fenced in (True, False):  # the rows inside the fences may not determine a fit
        relaxed = rule(pair, pinned, fenced=fenced)
        best, setting = relaxed.best, relaxed.setting(problem, members.total)
        settled, means = are_settled(
            members, criterion.objective(problem.space), best, setting, sound & relaxed.found
        )
        details = details._replace(best=best, means=means, relaxed=relaxed)
        if settled.all() or not members.alone:
            return _estimate_at(members, criterion, setting, details).take(np.flatnonzero(settled))
        if not relaxed.found[0]:
            if fenced or members.subsample_is_whole:
                continue
            # A rare event may be missing from the subsample.
            best = picked(minima, first.sound(minima.share).argmax(1))._replace(status=np.zeros(1))
        own = Setting(problem.fixed, *taken(setting[1:], 0))
        if ends := on_all_rows(
            descent_of(members, criterion, own), [Refined(taken(best, 0))], criterion.ranking
        ):
            best, means = taken(ends[0], None)
            details = details._replace(best=best, means=means)
            return _estimate_at(members, criterion, setting._replace(level=best.level), details)
    raise FitError(f"The fit at alpha={first.alpha[0]:.3g} collapses at every lower alpha.")


def _is_at_cliff(problem: Problem, means: Sums | None) -> bool:
    """Where an end of the support moves, every descent stops at one cliff and shows nothing."""
    return not (problem.smooth or problem.limited) and means is None


def _estimate_at(members: Members, criterion: DPD, setting: Setting, details: Details) -> Estimate:
    objective, best = criterion.objective(members.problem.space), details.best
    point = Point(
        objective, setting.fixed, setting[1:], best.theta, members.samples.origin, best.drift
    )
    return Estimate(members, point, equation_nine(best.value, setting.alpha, setting.base), details)
