"""The estimator for a density power divergence, and for the default."""

import numpy as np

from l2ejax.criteria.dpd import DPD
from l2ejax.estimators.base import ALONE, Estimator
from l2ejax.inference.covariance import Errors, divergence_errors
from l2ejax.models.base import Params
from l2ejax.results.fit import Fit
from l2ejax.search.choosing import has_starts
from l2ejax.search.divergence import Searched, answer_of, finished, searched
from l2ejax.search.members import Estimate, Members


class DivergenceEstimator(Estimator[DPD, Searched]):
    def kinds(self, members: Members) -> np.ndarray:
        together = has_starts(self.problem) and not self.problem.limited
        return np.full(len(members.count), 0 if together else ALONE)

    def search(self, members: Members) -> Searched:
        return searched(members, self.criterion)

    def finish(self, members: Members, found: Searched) -> Estimate | None:
        return finished(members, self.criterion, found)

    def errors(self, estimate: Estimate) -> Errors:
        return divergence_errors(estimate)

    def report(self, estimate: Estimate, given: Params) -> Fit:
        answer, source = answer_of(estimate, self.criterion), estimate.members.source
        return Fit(self.problem, answer, self.errors(estimate).only(), source, source.labels, given)
