"""The default for one source: search a sample, relax on a larger one, and finish on all rows."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np

from l2ejax.criteria.adaptive import Adaptive, normaliser
from l2ejax.criteria.dpd import DPD
from l2ejax.criteria.objective import Setting
from l2ejax.data.memory import MemorySource
from l2ejax.data.rows import PREDICTORS, bucket
from l2ejax.data.source import Labels, Source
from l2ejax.errors import FitError, InputError
from l2ejax.search.default.account import account
from l2ejax.search.default.caution import Caution, caution, first_alpha, narrowest, objective_of
from l2ejax.search.default.relaxing import STEPS, Relaxation, spent
from l2ejax.search.descent import Lanes
from l2ejax.search.divergence import Minima, finished, integrated, minima_at, minimise_at
from l2ejax.search.minima import distinct, valid
from l2ejax.search.passes import Candidate
from l2ejax.search.problem import Problem, Solution
from l2ejax.search.samples import Samples, search_sample, within
from l2ejax.search.solutions import candidate, solution_of
from l2ejax.search.stages import STAGES
from l2ejax.search.starts import Starts, starts
from l2ejax.solvers.minibatch import Minibatch

_HALVINGS = 4


def minimise_by_default(problem: Problem, source: Source, criterion: DPD) -> Solution:
    """Halve the cautious α until the majority has a fit. The last resort is the likelihood."""
    samples, total = search_sample(problem, source), np.array([source.total])
    if problem.space.model.normalisable and not isinstance(problem.solver, Minibatch):
        begun = starts(problem, samples, str(criterion.ranking))
        first = caution(problem, samples, begun.theta, total)

        def solve(now: Caution) -> Solution:
            relax = partial(_relax, source, samples, begun, now, criterion)
            return integrated(problem, samples, relax)
    else:
        alpha = criterion.alpha or first_alpha(problem.space, total)
        first, solve = (
            Caution(alpha * np.ones(1), 1, 1),
            partial(_plain, problem, source, criterion),
        )

    errors = []
    for halvings in range(_HALVINGS + 1):
        now = first._replace(alpha=first.alpha / 2**halvings)
        try:
            solution = solve(now)
        except FitError as error:
            errors.append(error)
            continue
        note = f"Most rows had no fit at alpha = {first.alpha[0]:.3g}, so the search was at "
        return _noted(solution, f"{note}{now.alpha[0]:.3g}.") if halvings else solution
    try:
        solution = minimise_at(problem, source, DPD(0.0, criterion.ranking))
    except (FitError, InputError):
        raise errors[0] from None
    return _noted(
        solution, "No robust fit exists: this is maximum likelihood, which outliers move."
    )


def _noted(solution: Solution, note: str) -> Solution:
    return replace(solution, notes=(*solution.notes, note))


def _plain(problem: Problem, source: Source, criterion: DPD, now: Caution) -> Solution:
    """The plain divergence. An optimiser that ends at a regular minimum hands over to the rule."""
    solution = minimise_at(problem, source, DPD(now.alpha[0], criterion.ranking))
    regular = solution.status == "converged" and not solution.obstacle
    if not (regular and problem.space.model.normalisable):
        return solution
    problem = replace(problem, start=solution.minima[0].params, restarts=0, solver=None)
    return minimise_by_default(problem, source, criterion)


def _relax(
    source: Source, samples: Samples, begun: Starts, now: Caution, criterion: DPD, problem: Problem
) -> Solution:
    alpha, ranking = float(now.alpha[0]), criterion.ranking
    pool, objective = _pool(problem, source, samples), objective_of(problem.space)
    minima = minima_at(problem, objective, source, samples, DPD(alpha, ranking), pool, begun)
    if not isinstance(minima, Minima):
        return minima
    problem, samples, cautious, count = minima
    sound = [each for each in cautious if now.sound(each.share)]
    if not sound:
        raise FitError(f"No minimum at alpha={alpha:.3g} explains half of the rows.")
    nats, share = np.array([(each.nats, each.share) for each in sound]).T
    pair = np.stack([sound[0].theta, sound[narrowest(nats, share, alpha)].theta])[None]
    # Where an end of the support moves, every descent stops at the same cliff and shows nothing.
    cliff = not (problem.smooth or problem.limited) and cautious[0].sums is None
    pinned = criterion.alpha or (alpha if cliff else None)

    rule = Relaxation(problem, _rows_of(pool, samples, problem), now, np.array([source.total]))
    for fenced in (True, False):  # the rows inside the fences may not determine a fit
        relaxed = jax.tree.map(lambda array: array[0], rule(pair, pinned, fenced=fenced))
        power = normaliser(relaxed.alpha, spent(problem.space, source.total))
        setting = Setting(
            problem.fixed, relaxed.alpha, sound[0].setting.level, power, relaxed.fences
        )
        if relaxed.found:
            found = _survivors(rule, relaxed.lane, setting, cautious)
        elif fenced or pool is source:
            continue
        else:  # a rare event may be missing from the pool
            found = [replace(sound[0], setting=setting, sums=None, checked=False)]
        if best := finished(problem, objective, source, samples, found[:1], str(ranking)):
            chosen = Adaptive(float(relaxed.alpha), ranking)
            solution = solution_of(problem, objective, chosen, samples, best + found[1:], count)
            return replace(solution, notes=account(rule, relaxed, solution, source, pinned))
    raise FitError(f"The fit at alpha={alpha:.3g} collapses at every lower alpha.")


def _pool(problem: Problem, source: Source, samples: Samples) -> Source:
    """The rows on which α is settled."""
    size = max(STAGES[0], samples.length)
    if source.count <= size:
        return source
    return MemorySource(source.sample(size, problem.seed), source.layout, Labels())


def _rows_of(pool: Source, samples: Samples, problem: Problem) -> Samples:
    """The pool, about the origin of the search's samples."""
    if samples.count[0] >= pool.count:
        return samples
    rows = pool.sample(pool.count, problem.seed).padded(max(STAGES[0], bucket(pool.count)))
    rows = samples.take(0).origin.centred(rows).take(None)
    x = rows.known.get(PREDICTORS, np.zeros((*rows.weight.shape, 0)))
    return samples._replace(rows=rows, ordinary=within(x, samples.middle, samples.reach))


def _survivors(
    rule: Relaxation, lane: Lanes, setting: Setting, cautious: list[Candidate]
) -> list[Candidate]:
    """The relaxed fit, and then the search's other minima that outlast the fall of α."""
    problem, rows, cautious = rule.problem, int(rule.samples.count[0]), cautious[: len(STEPS)]
    best = replace(candidate(problem, lane, cautious[0].hits, setting, rows), share=1.0)
    if len(cautious) == 1:
        return [best]
    theta = np.stack([each.theta for each in cautious])[None]
    alpha = np.full(theta.shape[:2], setting.alpha)
    lanes = rule.descend(theta, alpha, setting.admits(rule.samples.rows))
    lanes = jax.tree.map(lambda own, rest: np.hstack([[[own]], rest]), lane, lanes)
    hits, shares = np.array([(0, 1.0)] + [(each.hits, each.share) for each in cautious]).T
    others = []
    for end, twins in distinct(problem, lanes, rule.samples, valid(problem, lanes)):
        if twins[0]:
            best = replace(best, hits=max(int(hits @ twins), 1))
        else:
            other = candidate(problem, end, int(hits @ twins), setting, rows)
            others.append(replace(other, share=shares[twins].max()))
    return [best, *others]
