"""One round of Fisher scoring for a weighted likelihood with effects.

The effects are integrated out by Laplace's method, which adds −½ log det M to the log likelihood at
their modes. That is exact for a normal. Absorbed effects have a flat prior, so that the scales
allow for them.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from l2ejax.designs.groups import Equations, Grouping, log_determinants, scattered
from l2ejax.search.grouped.family import Conditional, Expectations, Observed
from l2ejax.search.grouped.shared import shared_step, summed
from l2ejax.search.grouped.smoothing import updated_precisions
from l2ejax.search.grouped.system import Move, System
from l2ejax.search.grouped.variances import Levels, Update, updated
from l2ejax.search.grouped.weights import Taper

_LONGEST = 3.0
"""Under a link, a longer step in a row's predictor is damped."""
_HALVINGS = 30
FLOOR = 1e-6
"""The most weight that a rejected row or level keeps."""


class Estimates(NamedTuple):
    """The estimates. Each list has an entry for each grouping."""

    coef: np.ndarray
    effects: list[np.ndarray]
    phi: np.ndarray
    covariances: list[np.ndarray]
    """Those of absorbed effects are not used."""
    eta: np.ndarray
    precisions: list[np.ndarray]
    """For `coef` and for φ. They are 0 but for the coefficients of smooth curves."""


class Beliefs(NamedTuple):
    """The weights of the rows and of the levels. None is quite 0, so each effect is defined."""

    rows: np.ndarray
    levels: list[np.ndarray]
    taper: Taper = Taper()
    bounded: bool = False
    """Whether they are Huber's, as for a start."""


class Round(NamedTuple):
    """Where a round ended, and what it learnt on the way."""

    point: Estimates
    system: System
    expected: Expectations
    observed: Observed
    """At the new predictors, before φ moved."""
    skew: list[np.ndarray]
    """How far each effect's mean is from its mode."""
    updates: list[Any]
    """For each grouping, the `Update` of its covariance, or None if it is absorbed."""
    stride: np.ndarray
    """The coefficients' step, undamped."""
    moved: float
    """The square of the predictors' step, in standard errors."""
    change: np.ndarray
    """The steps of φ and then of the covariances, in theirs."""
    running: np.ndarray
    """The sign in which each of φ took the longest step allowed, or 0."""


@dataclass(frozen=True, eq=False)
class Scoring:
    """The rows of a grouped regression."""

    family: Conditional
    x: np.ndarray
    groupings: list[Grouping]
    frequency: np.ndarray
    restricted: bool
    """Whether the variances allow for the coefficients too, as under REML."""
    curves: tuple[list[np.ndarray], ...] = [], []
    """In `coef` and in φ, the positions of each smooth curve's penalised coefficients."""
    curvature: Any = None
    """μ″/μ′ as a function of η, to rid the slopes of the bias that absorbed effects give them."""

    @cached_property
    def random(self) -> bool:
        return any(each.random for each in self.groupings)

    def system(self, weight: np.ndarray, point: Estimates, beliefs: Beliefs) -> System:
        parts = zip(self.groupings, point.covariances, beliefs.levels, strict=True)
        precisions = [b[:, None, None] * each.random * np.linalg.inv(c) for each, c, b in parts]
        return System(Equations(self.groupings, weight, precisions), self.x, point.precisions[0])

    def __call__(self, point: Estimates, beliefs: Beliefs, pace: float = 1.0) -> Round:
        """`pace` multiplies the steps of φ and of the covariances."""
        trusted = beliefs.rows * (self.frequency > 0) > 0.01 * beliefs.rows.max()
        expected = self.family.expected(point.eta, point.phi, beliefs.taper, trusted)
        before = self.family.observed(point.eta, point.phi)
        weight = self.frequency * beliefs.rows * (before.log_f > -np.inf)
        information = np.maximum(weight * expected.information, 1e-280)
        if self.family.linked:  # the search along a step cannot see a level that has only these
            damped = np.maximum(information, np.abs(weight * before.scores[0]) / _LONGEST)
            information = np.where(trusted, information, damped)
        system, scores = (
            self.system(information, point, beliefs),
            before.scores[0] - expected.bias[0],
        )

        lean = None if beliefs.bounded else self._lean(system, expected, point.eta)
        pull = (0 if lean is None else lean @ system.within) - point.precisions[0] * point.coef
        # The step leaves out the curvature of Laplace's term, which is great in uniform groups.
        laplace = lean is not None and self.random
        damping = min(pace, 1) if laplace else 1
        step = system.step(weight * scores, point.effects, pull, damping)
        along, natural = self._predictors(step), system.information @ (point.coef + step.coef)
        if far := self.family.linked and np.abs(along[trusted]).max() > _LONGEST:
            if laplace:
                damping /= max(np.median(np.abs(self.x @ step.coef)) / _LONGEST, 1)
            cautious = self.system(damped, point, beliefs)
            step = cautious.step(weight * scores, point.effects, pull, damping)
            along = self._predictors(step)
        tilt = pull @ step.coef - (weight * expected.bias[0]) @ along
        moved, after = self._searched(point, system, weight, before, step, along, tilt)
        distance = information @ (moved.eta - point.eta) ** 2

        skew = [np.zeros_like(each) for each in point.effects]
        if lean is not None and self.random:
            sides = [each.gathered(lean[:, None]) for each in self.groupings]
            skew = [each[..., 0] for each in system.equations.solve(sides)]
        moved, change, running = self._shared(system, expected, after, beliefs, skew, moved, pace)
        stride = step.coef / damping
        if laplace:
            change = np.append(change, stride * np.sqrt(system.information.diagonal()))
        if not beliefs.bounded and self.curves[0]:
            own, more = updated_precisions(
                system.unpenalised, point.precisions[0], natural, self.curves[0]
            )
            moved, change = (
                moved._replace(precisions=[own, moved.precisions[1]]),
                np.append(change, more),
            )
        found = Round(moved, system, expected, after, skew, [], stride, distance, change, running)
        return found._replace(moved=np.inf) if far else found

    def levels(self, last: Round) -> list[Levels | None]:
        """For each grouping that is random."""
        system, effects, skew = last.system, last.point.effects, last.skew
        found: list[Levels | None] = []
        for at, grouping in enumerate(self.groupings):
            if not grouping.random:
                found.append(None)
                continue
            variance, following = system.equations.variances[1][at], system.following[at]
            if self.restricted:
                variance = variance + np.tensordot(following, system.inverse, 1) @ following.mT
            found.append(
                Levels.of(effects[at], skew[at], variance, system.equations.precisions[at])
            )
        return found

    def with_covariances(self, last: Round, weights: list[np.ndarray], pace: float = 1.0) -> Round:
        """The rest of a round, which may have weighed the levels anew."""
        parts: Any = zip(
            self.groupings, self.levels(last), last.point.covariances, weights, strict=True
        )
        information = last.system.equations.weight.sum() / self.frequency.sum()
        updates: list[Update | None] = [
            levels and updated(levels, covariance, weight, grouping.covaries, pace, information)
            for grouping, levels, covariance, weight in parts
        ]
        pairs = zip(updates, last.point.covariances, strict=True)
        point = last.point._replace(covariances=[u.covariance if u else old for u, old in pairs])
        change = np.concatenate([last.change, *(each.change for each in updates if each)])
        return last._replace(point=point, updates=updates, change=change)

    def integrated(self, last: Round, beliefs: Beliefs) -> float:
        """What integrating the random effects out adds to the log likelihood at their modes."""
        equations, found = last.system.equations, 0.0
        random = [at for at, each in enumerate(self.groupings) if each.random]
        for at in random:
            prior, effects = equations.precisions[at], last.point.effects[at]
            # A wild level costs as much as a parameter does in BIC.
            belief = np.maximum(beliefs.levels[at], 1 / self.frequency.sum()) / beliefs.levels[at]
            found += log_determinants(prior * belief[:, None, None]).sum()
            found -= np.vdot(effects, prior @ effects[..., None])
        if 0 < len(random) < len(self.groupings):
            precisions = [equations.precisions[at] for at in random]
            equations = Equations(
                [self.groupings[at] for at in random], equations.weight, precisions
            )
        return (found - equations.log_determinant) / 2 if random else 0.0

    def leverages(self, system: System) -> np.ndarray:
        """Of all of a row's copies together."""
        variances = system.equations.variances[0] + (system.variances if self.restricted else 0)
        return variances * system.equations.weight

    def _predictors(self, step: Move) -> np.ndarray:
        return self.x @ step.coef + scattered(self.groupings, step.effects)

    def _lean(self, system: System, expected: Expectations, eta: np.ndarray) -> np.ndarray | None:
        """The derivative of Laplace's term in each predictor, or the correction of the slopes."""
        if self.family.level or not (self.random or self.curvature):
            return None
        slope = -expected.growth[0] if self.random else self.curvature(eta)
        return system.equations.variances[0] * system.equations.weight * slope / 2

    def _searched(
        self,
        point: Estimates,
        system: System,
        weight: np.ndarray,
        before: Observed,
        step: Move,
        along: np.ndarray,
        tilt: float,
    ) -> tuple[Estimates, Observed]:
        """The longest of the step and its halves that gains. Linear terms gain `tilt` by it all."""
        parts = list(zip(system.equations.precisions, point.effects, step.effects, strict=True))
        used = weight > 0
        slack = 1e-13 * weight @ np.abs(before.log_f, where=used, out=np.zeros(len(used)))
        for length in 0.5 ** np.arange(_HALVINGS):
            eta = point.eta + length * along
            after = self.family.observed(eta, point.phi)
            rise = np.subtract(after.log_f, before.log_f, where=used, out=np.zeros(len(used)))
            cost = sum(np.vdot(d, p @ (b + length * d / 2)[..., None]) for p, b, d in parts)
            cost += length * point.precisions[0] @ step.coef**2 / 2
            if weight @ rise + length * (tilt - cost) >= -slack:
                effects = [b + length * d for _, b, d in parts]
                coef = point.coef + length * step.coef
                return point._replace(coef=coef, effects=effects, eta=eta), after
        return point, before

    def _shared(
        self,
        system: System,
        expected: Expectations,
        seen: Observed,
        beliefs: Beliefs,
        skew: list[np.ndarray],
        point: Estimates,
        pace: float,
    ) -> tuple[Estimates, np.ndarray, np.ndarray]:
        """After a step of φ; that step in standard errors; and where φ is `running`."""
        family, phi, precisions = self.family, point.phi, point.precisions[1]
        if not len(phi):
            return point, phi, phi
        weight = self.frequency * beliefs.rows * (seen.log_f > -np.inf)
        if beliefs.bounded:  # Huber's second proposal, with no allowance for the effects
            weight, leverages = weight * beliefs.rows, np.zeros(1)
        else:  # the scale at a rejected row may be any, and its score then outgrows a least weight
            counts = beliefs.rows > 2 * FLOOR
            weight, leverages = weight * counts, self.leverages(system) * beliefs.rows * counts
        left = np.maximum(weight - leverages, 0)
        scores = (
            seen.scores[1:] * weight
            - expected.growth[1:] * leverages / 2
            - expected.bias[1:] * left
        )
        if seen.cross is not None and self.random:
            scores += seen.cross * (weight * scattered(self.groupings, skew))
        score = np.concatenate(list(map(np.matmul, scores, family.features)))
        information = summed(family, expected.shared * left)
        natural = score + information @ phi
        precisions, more = updated_precisions(information, precisions, natural, self.curves[1])
        penalised = score - precisions * phi, information + np.diag(precisions)
        step = shared_step(family, *penalised, weight > 0.01 * weight.max())
        phi = phi + pace * step.step
        point = point._replace(phi=phi, precisions=[point.precisions[0], precisions])
        return point, np.append(step.gain, more), step.running
