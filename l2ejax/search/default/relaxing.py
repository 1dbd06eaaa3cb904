"""From the majority's fit at a cautious α to the default's answer, for a batch of samples."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from l2ejax.criteria.adaptive import normaliser
from l2ejax.criteria.objective import Setting, Widths, widened
from l2ejax.execution.arrays import either, picked, some, taken
from l2ejax.search import remote
from l2ejax.search.candidates import Candidates, merged, same, side_by_side, stacked, valid
from l2ejax.search.default.cautious import first_alpha
from l2ejax.search.default.majority import REJECTED, CautiousSamples, Majority, only
from l2ejax.search.default.steps import (
    FROM_MAJORITY,
    STEPS,
    WALKED,
    keeping_total,
    last_still,
    nearest,
    spent,
)
from l2ejax.search.default.views import View, predicts
from l2ejax.search.default.widths import QUIET, unequal_widths
from l2ejax.search.descent import FIRST_LEG, descend
from l2ejax.search.guards.spikes import without_spikes
from l2ejax.search.problem import Problem
from l2ejax.search.quantiles import weighted_quantile
from l2ejax.search.samples import Samples
from l2ejax.search.weighted import weighted_fits

_STILL = 0.15, 0.6, 1.5
"""A bound max(a·q + b, c) on Σ(Δ log f)² for a step, like that under which remote rows return."""
_SHARPEST = 0.95
"""Rows narrower than this quantile count alike in that sum, so no wild one silences the rest."""
_MOST_PULL = 0.5
"""Standard errors, by which the rows that stand apart may bias a fit."""
_FARTHER = 1.25
"""Admitting rows may multiply the absolute error of the others by this. A very long tail can cover
them at little cost in log f, while they carry off its mean."""
_MANY = 0.25
"""So large a share of the rows, among nothing but zeros, is the data and not their outliers."""
_WEIGHTLESS = 8.0
"""α times a surprise, at which a row's weight is too small to draw a fit towards it."""


class Relaxed(NamedTuple):
    """Every array has a leading member axis."""

    best: Candidates
    found: Any
    """Whether `best` is a minimum."""
    alpha: Any
    fences: Any
    """As in `Setting`. They are infinite for a member that sets no row aside."""
    step: Any
    forced: Any
    """Whether no earlier step had a fit to most of the rows."""
    nearer: Any
    """Whether α fell further than the cautious fit agreed to, as that fit was far from its rows."""
    lost: Any
    """For y and each column of X, whether rows that are remote in that column were given up."""
    widths: Widths | None

    def setting(self, problem: Problem, total: Any) -> Setting:
        """That of the objective which `best` minimises, for rows of this total weight."""
        power = normaliser(self.alpha, spent(problem.space, total))
        return Setting(problem.fixed, self.alpha, self.best.level, power, self.fences, self.widths)


@dataclass(frozen=True)
class Relaxation(CautiousSamples):
    """The rule."""

    def __call__(self, pair: np.ndarray, pinned: float | None, *, fenced: bool = True) -> Relaxed:
        """Relax from each member's best and narrowest minima, of shape (members, 2, q).

        Args:
            pinned: The α at which to end, whatever the rule prefers.
            fenced: Whether rows beyond a gap in y or X may be set aside.
        """
        majority = self._majority(pair)
        fences, rows = self._fences(majority, fenced), self.samples.rows
        inner = remote.inside(rows, fences and only(self._of_x, fences))
        near = rows._replace(weight=rows.weight * inner * self.samples.ordinary)
        if (widths := unequal_widths(self.problem, near, majority.theta)) is None:
            return self._relaxed(majority, fences, pinned, None)
        rule, unequal = self.widened(widths), widths.limits.any(1)
        majority = rule._for(unequal, Relaxation._again, (majority.theta, inner), majority)
        return rule._relaxed(majority, rule._fences(majority, fenced), pinned, widths)

    def widened(self, widths: Widths | None) -> "Relaxation":
        return replace(self, samples=self.samples._replace(rows=widened(self.samples.rows, widths)))

    def _again(self, theta: np.ndarray, inner: np.ndarray) -> Majority:
        """The cautious fit, now that each row has its width. The quiet rows keep their scale."""
        space, theta = self.problem.space, theta.copy()
        weight = self._weight * inner
        quiet = weighted_quantile(self.samples.rows.width, weight, QUIET * weight.sum(1))
        theta[:, space.slots[str(space.model.spread)].theta] -= np.log(quiet)[:, None]
        found = self._settled(theta, self.cautious.alpha, inner)
        theta = either(valid(self.problem, found), found.theta, theta)
        return self._majority(np.stack([theta, theta], 1))

    def _relaxed(
        self, majority: Majority, fences: Any, pinned: float | None, widths: Widths | None
    ) -> Relaxed:
        theta, z, seen, apart = majority
        inner = remote.inside(self.samples.rows, fences)
        judged = self._judged_weight(z, inner)

        ladder = self._top(seen, apart)[:, None] * STEPS
        starts = np.repeat(theta[:, None], len(STEPS), 1)
        if predicts(self.problem.space):
            whole = judged[:, None], theta[:, None]
            likeliest = weighted_fits(*self._where, *whole, first=True)[0]
            starts = np.where(np.arange(len(STEPS))[:, None] < FROM_MAJORITY, starts, likeliest)
        hopeless = partial(self._strayed, inner, judged) if pinned is None else None
        # With no predictions to be nearer, a last resort is needed only if every other step fails.
        needed = predicts(self.problem.space) | (np.arange(len(STEPS)) < WALKED)
        rungs = self.descend(starts, ladder, inner, hopeless=hopeless, first_leg=FIRST_LEG * needed)
        view = self._view(rungs.theta)
        ended = valid(self.problem, rungs)
        usable = ended & self._founded(view, inner)
        usable = either(usable.any(1), usable, ended)

        unbiased = (self._pulls(view.surprise, ladder, apart) * inner[:, None]).sum(-1) < _MOST_PULL
        if self.problem.space.layout.censored:
            # No absolute error shows whether a last resort is nearer to its rows, or to outliers.
            usable &= unbiased | usable[:, :WALKED].any(1, keepdims=True)
        first = picked(view, usable.argmax(1))
        believed = self._believed(first, inner)
        most = max(_STILL[0] * self.problem.space.size + _STILL[1], _STILL[2])
        still = np.vecdot(believed[:, None], (view.log_f - first.log_f[:, None]) ** 2) < most
        walked = last_still(usable, still & unbiased)
        allowed = usable & (np.arange(len(STEPS)) >= walked[:, None])
        allowed = keeping_total(
            self.problem.space, self.samples.rows, view, judged, majority, allowed
        )
        share = spent(self.problem.space, self.total)[:, None]
        step = nearest(share, self.samples.rows, view, judged, apart, allowed)
        alpha, candidate = picked((ladder, rungs), step)
        if pinned is not None:
            closest = np.where(usable, np.abs(np.log(ladder / pinned)), np.inf).argmin(1)
            step, alpha = np.where(alpha == pinned, step, closest), np.full_like(alpha, pinned)
            candidate, moved = picked(rungs, step), alpha != picked(ladder, step)
            candidate = self._for(
                moved, Relaxation._settled, (candidate.theta, alpha, inner), candidate
            )

        lost = np.zeros((len(theta), 1 + self.samples.rows.x.shape[-1]), bool)
        if fences is not None:
            before = alpha, believed, judged, apart, picked(view, step)
            candidate, fences, lost = self._readmitted(candidate, fences, before)
        found = valid(self.problem, candidate) & (usable.any(1) | (pinned is not None))
        reasons = (step > 0) & (step == usable.argmax(1)), step > walked
        return Relaxed(candidate, found, alpha, fences, step, *reasons, lost, widths)

    def descend(self, theta: np.ndarray, alpha: np.ndarray, inner: Any, **legs: Any) -> Candidates:
        """Minimise the normalised loss of the `inner` rows, with an α for each candidate."""
        problem, samples = self._where
        rows = samples.rows._replace(weight=samples.rows.weight * inner)
        samples = samples._replace(rows=rows)
        power = normaliser(alpha, spent(problem.space, self.total)[:, None])
        rough = bool((self._weight.sum(1) < self.total / 2).all())
        options: Any = {"normaliser": power, "ranked": samples.ordinary, "rough": rough}
        candidates = descend(problem, self._objective, samples, theta, alpha, **options, **legs)
        candidates = candidates.standing_for(self.samples.count)
        return without_spikes(problem, samples, candidates, self._weight.sum(1) / self.total)

    def _believed(self, seen: View, inner: np.ndarray) -> np.ndarray:
        """The rows' weights in the cautious fit, which knows little where its density is wide."""
        alpha = self.cautious.alpha[:, None]
        weight = self._weight * inner * np.exp(-alpha * seen.surprise)
        top = weighted_quantile(seen.log_integral, weight, _SHARPEST * weight.sum(1))
        say = np.exp(np.fmin(seen.log_integral - top[:, None], 0) / (1 + alpha))
        usual = np.vecdot(weight, say**2) / np.vecdot(weight, say)
        return weight * say / (usual * self.cautious.dispersion**2)[:, None]

    def _strayed(self, inner: np.ndarray, judged: np.ndarray, rungs: Candidates) -> np.ndarray:
        """The last resorts that could not be chosen, since an earlier step fits the rows better."""
        space, view = self.problem.space, self._view(rungs.theta)
        rungs = without_spikes(*self._where, rungs, self._weight.sum(1) / self.total)
        usable = valid(self.problem, rungs) & self._founded(view, inner)
        strayed = usable[:, :WALKED].any(1, keepdims=True) & (np.arange(len(STEPS)) >= WALKED)
        if not predicts(space):
            return strayed
        error = np.vecdot(judged[:, None], view.error)
        least = error.min(1, where=usable, initial=np.inf, keepdims=True)
        # Counts are also judged by the total that the last step gives them.
        return strayed & (error > _FARTHER * least) & (not space.model.discrete)

    def survivors(self, relaxed: Relaxed, cautious: Candidates) -> tuple[Any, list[Candidates]]:
        """For one member: the starts that led to its fit, and the minima that outlast α's fall."""
        problem, samples = self._where
        cautious = stacked(cautious.each()[: len(STEPS)])
        if cautious.hits.size == 1 or not relaxed.found[0]:
            return cautious.hits[0, 0], []
        alpha = np.full(cautious.hits.shape, relaxed.alpha)
        rest = self.descend(cautious.theta, alpha, remote.inside(self.samples.rows, relaxed.fences))
        rest = rest._replace(hits=cautious.hits, share=cautious.share)
        both = side_by_side(taken(relaxed.best, None), rest)
        twins = (valid(problem, both) & same(problem, both, np.zeros(1, int), samples))[:, 1:]
        others = merged(problem, rest, samples, valid(problem, rest) & ~twins)
        return np.maximum(rest.hits[twins].sum(), 1), others.each()

    def _for(self, wanted: Any, method: Callable, inputs: tuple[Any, ...], others: Any) -> Any:
        """A method's results for the `wanted` members, and `others` for the rest."""

        def work(part: tuple[Any, ...]) -> Any:
            return method(Relaxation(self.problem, *part[:3]), *part[3:])

        return some(wanted, work, (self.samples, self.cautious, self.total, *inputs), others)

    def _settled(self, theta: Any, alpha: Any, inner: Any) -> Candidates:
        return taken(self.descend(theta[:, None], alpha[:, None], inner), np.s_[:, 0])

    def _readmitted(self, candidate: Candidates, fences: Any, before: Any) -> tuple[Any, ...]:
        """The fit once the rows that may return have, its fences, and the `Relaxed.lost` columns.

        Rows that are remote in X are tried first, from a fit through them: the others' line is too
        uncertain out there to say whether they lie on it.
        """
        rows, of_y, none = self.samples.rows, ~self._of_x, np.zeros(len(self.total), bool)
        in_x = (self._weight > 0) & ~remote.inside(rows, only(~of_y, fences))
        # Far out in X, a row on the line is far out in y too.
        clear = ~(in_x & ~remote.inside(rows, only(of_y, fences))).any(1, keepdims=True)
        wider = only(of_y & clear, fences)
        inputs = candidate, in_x, remote.inside(rows, wider), remote.inside(rows, fences), *before
        candidate, back = self._for(in_x.any(1), Relaxation._through, inputs, (candidate, none))
        fences = either(back, wider, fences)
        lost = np.isfinite(fences[0]) & ~of_y
        # The rest need no fence if they change nothing that matters.
        alpha, *_, apart, old = before
        outer = (self._weight > 0) & ~remote.inside(rows, fences)
        harmless = np.vecdot(self._pulls(old.surprise, alpha, apart), outer) < _MOST_PULL
        inputs = candidate, candidate.theta, self._weight > 0, *before[:3]
        candidate, back = self._for(
            outer.any(1) & harmless, Relaxation._admitted, inputs, (candidate, none)
        )
        kept = outer.any(1) & ~back
        return candidate, only(kept[:, None], fences) if kept.any() else None, lost

    def _through(
        self, candidate: Candidates, in_x: Any, rows: Any, inner: Any, *before: Any
    ) -> Any:
        """The fit to these `rows` if it explains most of those `in_x`, and the others agree."""
        alpha, believed, judged, apart, _ = before
        weight = np.where(in_x, self._weight, judged * ~apart)[:, None]
        first = weighted_fits(*self._where, weight, candidate.theta[:, None], first=True)[0][:, 0]
        every, agree = self._admitted(candidate, first, rows, alpha, believed, judged)
        surprise = self._view(every.theta[:, None]).surprise[:, 0]
        far = rows & ~inner & (2 * surprise > REJECTED**2 * self.cautious.excess[:, None])
        agree &= 2 * np.vecdot(self._weight, far & in_x) < np.vecdot(self._weight, in_x)
        agree &= self._pulls(surprise, alpha, far).sum(1) < _MOST_PULL
        return either(agree, every, candidate), agree

    def _admitted(
        self, candidate: Candidates, first: Any, rows: Any, alpha: Any, believed: Any, judged: Any
    ) -> tuple[Candidates, Any]:
        """The fit to these `rows` from the θ `first`, where it agrees with `candidate`."""
        every = self._settled(first, alpha, rows)
        view = self._view(np.stack([candidate.theta, every.theta], 1))
        agree = remote.may_return(
            believed, np.diff(view.log_f, axis=1)[:, 0], self.problem.space.size
        )
        old, new = np.vecdot(judged[:, None], view.error).T
        agree &= valid(self.problem, every) & (new <= _FARTHER * old)
        return either(agree, every, candidate), agree

    @property
    def _where(self) -> tuple[Problem, Samples]:
        return self.problem, self.samples

    def _top(self, seen: View, apart: np.ndarray) -> np.ndarray:
        """The first α. Few rows keep the search's low, perhaps too low for those that are apart."""
        closest = seen.surprise.min(1, where=apart & (self._weight > 0), initial=np.inf)
        highest = first_alpha(self.problem.space, np.inf) / self.cautious.excess
        return np.clip(_WEIGHTLESS / closest, self.cautious.alpha, highest)

    def _founded(self, view: View, inner: np.ndarray) -> np.ndarray:
        """False for steps that have closed in on a dense minority, as in skewed data they may."""
        if self.problem.space.model.discrete:
            return self._passes_zeros(view, inner)
        weight = self._weight[:, None]
        return self.cautious.sound(np.vecdot(weight, view.explained) / weight.sum(-1))

    def _passes_zeros(self, view: View, inner: np.ndarray) -> np.ndarray:
        """False for a fit to the zeros alone, which passes through a few of many other counts."""
        informative = self._informative * inner
        near = 2 * view.surprise < REJECTED**2 * self.cautious.excess[:, None, None]
        few = informative.sum(1, keepdims=True) < _MANY * self._weight.sum(1, keepdims=True)
        few &= not self.problem.space.model.atoms  # the model expects its extra zeros
        return few | (np.vecdot(informative[:, None], near) >= self.problem.fullness)

    def _pulls(self, surprise: np.ndarray, alpha: np.ndarray, apart: np.ndarray) -> np.ndarray:
        """How far each row that stands apart moves a fit's log scale, in standard errors.

        `surprise` has the axes of `alpha`, which may have one of starts, and then that of the rows.
        """
        unit = np.sqrt(2 * self.total) / self._weight.sum(1) / self.cautious.dispersion
        weight = np.expand_dims(self._weight * apart * unit[:, None], tuple(range(1, alpha.ndim)))
        return np.exp(-alpha[..., None] * surprise) * surprise * weight
