"""The estimator for a density power divergence, and for the default."""

import numpy as np

from l2ejax.criteria.dpd import DPD
from l2ejax.criteria.objective import Setting, equation_nine
from l2ejax.execution.arrays import taken
from l2ejax.fitting.estimator import ALONE, Estimates, Estimator
from l2ejax.inference.covariance import divergence_errors, suits_jackknife, summed_errors
from l2ejax.inference.expected import Point
from l2ejax.models.base import Params
from l2ejax.results.fit import Fit
from l2ejax.search.cohort import Cohort
from l2ejax.search.default.minimising import Searched, minimised, relaxed_together, searched
from l2ejax.search.descent import sample_means
from l2ejax.search.endings import are_ordinary, are_regular, has_starts
from l2ejax.search.given import natural_values
from l2ejax.search.guards.checks import accurate
from l2ejax.search.guards.levels import has_lost_levels
from l2ejax.search.guards.spikes import explains_few


class DivergenceEstimator(Estimator[DPD, Searched | None]):
    def kinds(self, cohort: Cohort) -> np.ndarray:
        together = has_starts(self.problem) and not self.problem.limited
        return np.full(len(cohort.count), 0 if together else ALONE)

    def search(self, cohort: Cohort) -> Searched | None:
        return searched(self.problem, cohort, self.criterion)

    def finish(self, cohort: Cohort, found: Searched | None, given: Params) -> Fit:
        solution, source = minimised(self.problem, cohort, self.criterion, found), cohort.source
        errors = divergence_errors(solution, source)
        return Fit(self.problem, solution, errors, source, source.labels, given)

    def estimates(self, cohort: Cohort, found: Searched | None) -> Estimates | None:
        assert found is not None
        problem, objective = self.problem, self.criterion.objective(self.problem.space)
        ordinary, means = are_ordinary(problem, objective, cohort, found.endings)
        if not len(members := np.flatnonzero(ordinary)):
            return None
        cohort, (found, means) = cohort.take(members), taken((found.brief(), means), members)
        lane, alpha = taken(found.endings.minima, np.s_[:, 0]), found.endings.alpha
        setting = Setting(problem.fixed, alpha, lane.level, 0 * alpha)
        if self.criterion.adapts and problem.space.model.normalisable:
            relaxed, sound = relaxed_together(problem, cohort, self.criterion, found)
            found = found._replace(relaxed=relaxed)
            lane, setting = relaxed.lane, relaxed.setting(problem, cohort.total)
            settled, means = are_regular(problem, objective, cohort.pool, lane, setting)
            settled &= sound
        else:
            settled = ~explains_few(problem, cohort.samples, lane.theta, alpha)
        if not cohort.pooled_whole:  # the passes over all rows are each member's own
            return Estimates(members, found, np.zeros(len(members), bool))

        rows, plain = setting.applied(cohort.pool.rows)
        at = lane.theta, cohort.samples.origin, np.zeros(lane.theta.shape, bool)
        point = Point(objective, problem.fixed, plain[1:], *at)
        if means is None and not suits_jackknife(problem.space, cohort.pool.length):
            means = taken(sample_means(objective, rows, plain, lane.theta[:, None], 3), np.s_[:, 0])
        errors = summed_errors(point, rows, cohort.total, means, smooth=problem.smooth)
        value = equation_nine(lane.value, setting.alpha, setting.base)
        point = point._replace(tuning=setting[1:])
        natural = natural_values(problem, cohort.samples.origin, lane.theta)
        return Estimates(members, found, settled, natural, value, errors, point)

    def are_sound(self, cohort: Cohort, estimates: Estimates) -> np.ndarray:
        problem, endings, point = self.problem, estimates.found.endings, estimates.point
        thetas = [endings.minima.theta[:, 0]]
        if point and estimates.found.relaxed:
            thetas.append(point.theta)
        sound = (endings.alpha == 0) | ~has_lost_levels(problem, cohort.pool, np.stack(thetas, 1))
        if point:
            sound &= accurate(
                problem, point.objective, cohort.samples, point.theta, point.tuning[0]
            )
        return sound
