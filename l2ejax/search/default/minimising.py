"""The default: search a sample at a cautious α, relax on a larger one, and finish on all rows."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from l2ejax.criteria.adaptive import Adaptive
from l2ejax.criteria.dpd import DPD
from l2ejax.criteria.objective import Setting
from l2ejax.errors import FitError, InputError
from l2ejax.execution.arrays import taken
from l2ejax.search.cohort import Cohort
from l2ejax.search.default.account import account
from l2ejax.search.default.caution import Caution, caution, first_alpha, rivals
from l2ejax.search.default.relaxing import STEPS, Relaxation, Relaxed
from l2ejax.search.descent import Lanes
from l2ejax.search.divergence import Minima, finished, integrated, minima_at, minimise_at
from l2ejax.search.endings import Endings, ended, has_starts
from l2ejax.search.minima import merged, same, valid
from l2ejax.search.passes import Candidate
from l2ejax.search.problem import Answer, Problem
from l2ejax.search.solutions import candidates, solution_of
from l2ejax.search.starts import Starts, starts

_HALVINGS = 4


class Searched(NamedTuple):
    """How far a cohort has got under any divergence. Every array has a leading member axis."""

    endings: Endings
    caution: Caution | None = None
    begun: Starts | None = None
    relaxed: Relaxed | None = None
    """These three are the default's, for a model that is `normalisable`."""

    def brief(self) -> "Searched":
        """Without the lanes that add nothing to the minima."""
        return self._replace(endings=self.endings._replace(lanes=None), begun=None)


def searched(problem: Problem, cohort: Cohort, criterion: DPD) -> Searched | None:
    """Descend from the starts, at the criterion's α or the cautious one. None if there are none."""
    if criterion.alpha == 0 and (mass := problem.space.model.mass_name) in problem.space.slots:
        raise InputError(
            f"The likelihood of a Partial model grows with `{mass}` without limit. "
            "Use DPD(alpha) with alpha > 0, or fit the model inside it."
        )
    if not has_starts(problem):
        return None
    if not (criterion.adapts and problem.space.model.normalisable):
        plain = DPD(1.0, criterion.ranking) if criterion.adapts else criterion  # any α above 0
        alpha = _plain_alpha(problem, cohort, criterion)
        begun = starts(problem, cohort.samples, plain)
        return Searched(ended(problem, cohort, plain, alpha, begun))
    begun = starts(problem, cohort.samples, criterion)
    first = caution(problem, cohort.samples, begun.theta, cohort.total)
    return Searched(ended(problem, cohort, criterion, first.alpha, begun), first, begun)


def minimised(
    problem: Problem, cohort: Cohort, criterion: DPD, found: Searched | None = None
) -> Answer:
    """One member's solution. The default halves α until the majority has a fit, or α is 0."""
    found = found or searched(problem, cohort, criterion)
    if not criterion.adapts:
        return minimise_at(problem, cohort, criterion, found and found.endings)
    first = found.endings.alpha if found else _plain_alpha(problem, cohort, criterion)
    errors = []
    for halvings in range(_HALVINGS + 1):
        alpha, already = first / 2**halvings, None if halvings else found
        try:
            if found and found.caution:
                now = found.caution._replace(alpha=alpha)
                relax = partial(_relax, cohort, criterion, now, found.begun)
                solution = integrated(problem, cohort.samples, relax, already)
            else:
                solution = _plain(problem, cohort, criterion, alpha[0], already)
        except FitError as error:
            errors.append(error)
            continue
        note = f"Most rows had no fit at alpha = {first[0]:.3g}, so the search was at "
        return solution.noted(f"{note}{alpha[0]:.3g}." if halvings else "")
    try:
        solution = minimise_at(problem, cohort, DPD(0.0, criterion.ranking))
    except (FitError, InputError):
        raise errors[0] from None
    return solution.noted("No robust fit exists: this is maximum likelihood, which outliers move.")


def relaxed_together(
    problem: Problem, cohort: Cohort, criterion: DPD, found: Searched
) -> tuple[Relaxed, np.ndarray]:
    """Apply the rule to ordinary members, and say which had a minimum to apply it to."""
    first, minima = found.caution, found.endings.minima
    assert first is not None
    share = minima.share * (minima.hits > 0)
    pair, sound = rivals(first, minima.theta, minima.signature[..., -1], share)
    return Relaxation(problem, cohort.pool, first, cohort.total)(pair, criterion.alpha), sound


def _plain_alpha(problem: Problem, cohort: Cohort, criterion: DPD) -> np.ndarray:
    if criterion.alpha is None:
        return first_alpha(problem.space, cohort.total)
    return np.full(len(cohort.total), criterion.alpha)


def _plain(
    problem: Problem, cohort: Cohort, criterion: DPD, alpha: float, found: Searched | None
) -> Answer:
    """The plain divergence. An optimiser that ends at a regular minimum hands over to the rule."""
    solution = minimise_at(problem, cohort, DPD(alpha, criterion.ranking), found and found.endings)
    regular = solution.status == "converged" and not solution.obstacle
    if not (regular and problem.space.model.normalisable):
        return solution
    problem = replace(problem, start=solution.minima[0].params, restarts=0, solver=None)
    return minimised(problem, cohort, criterion)


def _relax(
    cohort: Cohort,
    criterion: DPD,
    now: Caution,
    begun: Starts | None,
    problem: Problem,
    found: Searched | None,
) -> Answer:
    alpha, ranking = float(now.alpha[0]), criterion.ranking
    endings = found.endings if found else ended(problem, cohort, criterion, now.alpha, begun)
    minima = minima_at(problem, cohort, criterion, endings)
    if not isinstance(minima, Minima):
        return minima
    problem, cohort, cautious, count = minima
    fields = zip(*((each.theta, each.nats, each.share) for each in cautious), strict=True)
    pair, sound = rivals(now, *(np.array([each]) for each in fields))
    if not sound[0]:
        raise FitError(f"No minimum at alpha={alpha:.3g} explains half of the rows.")
    # Where an end of the support moves, every descent stops at the same cliff and shows nothing.
    cliff = not (problem.smooth or problem.limited) and cautious[0].sums is None
    pinned = criterion.alpha or (alpha if cliff else None)

    objective, source, samples = criterion.objective(problem.space), cohort.source, cohort.samples
    rule = Relaxation(problem, cohort.pool, now, cohort.total)
    for fenced in (True, False):  # the rows inside the fences may not determine a fit
        already = found.relaxed if found and fenced else None
        relaxed = taken(already or rule(pair, pinned, fenced=fenced), 0)
        setting = relaxed.setting(problem, source.total)
        if relaxed.found:
            ends = _survivors(rule, relaxed.lane, setting, cautious)
        elif fenced or cohort.pooled_whole:
            continue
        else:  # a rare event may be missing from the pool
            first = next(each for each in cautious if now.sound(each.share))
            setting = setting._replace(level=first.setting.level)
            ends = [replace(first, setting=setting, sums=None, checked=False)]
        if best := finished(problem, objective, source, samples, ends[:1], str(ranking)):
            chosen = Adaptive(float(relaxed.alpha), ranking)
            solution = solution_of(problem, objective, chosen, samples, best + ends[1:], count)
            return solution.noted(*account(rule, relaxed, solution, source, pinned))
    raise FitError(f"The fit at alpha={alpha:.3g} collapses at every lower alpha.")


def _survivors(
    rule: Relaxation, lane: Lanes, setting: Setting, cautious: list[Candidate]
) -> list[Candidate]:
    """The relaxed fit, and then the search's other minima that outlast the fall of α."""
    problem, samples, cautious = rule.problem, rule.samples, cautious[: len(STEPS)]
    own = taken(lane._replace(share=np.float64(1), hits=np.array(cautious[0].hits)), (None, None))
    if len(cautious) == 1:
        return candidates(problem, own, setting, samples.count[0])
    fields = zip(*((each.theta, each.hits, each.share) for each in cautious), strict=True)
    theta, hits, share = (np.array([each]) for each in fields)
    rest = rule.descend(theta, np.full(hits.shape, setting.alpha), setting.admits(samples.rows))
    rest = rest._replace(hits=hits, share=share)
    lanes = jax.tree.map(lambda *both: np.hstack(both), own, rest)
    twins = (valid(problem, lanes) & same(problem, lanes, np.zeros(1, int), samples))[:, 1:]
    own = own._replace(hits=np.maximum(hits @ twins.T, 1))
    rest = merged(problem, rest, samples, valid(problem, rest) & ~twins)
    return [
        each
        for part in (own, rest)
        for each in candidates(problem, part, setting, samples.count[0])
    ]
