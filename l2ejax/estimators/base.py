"""The way from rows to a `Fit`, which every criterion follows: search, finish, errors, report.

Each step takes any number of members, and one fit is a batch of one. A finish leaves out the
members of a batch that meet a rare case. These are then finished `alone`, where it is mended.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from l2ejax.criteria.base import Criterion
from l2ejax.execution.stages import compiles_stages
from l2ejax.inference.covariance import Errors
from l2ejax.models.base import Params
from l2ejax.results.fit import Fit
from l2ejax.search.members import Estimate, Members
from l2ejax.search.problem import Problem
from l2ejax.sources.source import Source

ALONE = -1
"""The kind of a member that shares its search with no other."""

_Criterion = TypeVar("_Criterion", bound=Criterion)
_Found = TypeVar("_Found")


@dataclass(frozen=True)
class Estimator(ABC, Generic[_Criterion, _Found]):
    """How one kind of criterion is minimised. What it finds is a tree of arrays by member."""

    problem: Problem
    criterion: _Criterion

    def numbers(self, length: int) -> int:
        """About the size of the largest array in the search of a member of this padded length."""
        size = min(self.problem.subset_size, 12)
        most = 40 if compiles_stages() else 500  # a compiled stage returns only the best
        starts = self.problem.restarts or (12 if size <= 2 else min(10 + 5 / 0.6**size, most))
        return int(length * (starts + 2 * self.problem.space.size))

    def size(self, source: Source) -> int | None:
        """How many of a source's rows to search, or None for as many as the model needs."""
        return None

    @abstractmethod
    def kinds(self, members: Members) -> np.ndarray:
        """A number for each member. Those with the same one can share a search."""

    @abstractmethod
    def search(self, members: Members) -> _Found:
        """Start and descend, for members of one kind. It raises only for a fault they share."""

    @abstractmethod
    def finish(self, members: Members, found: _Found) -> Estimate | None:
        """Choose among the minima, and end on all rows. A member alone has an end, or raises."""

    @abstractmethod
    def errors(self, estimate: Estimate) -> Errors:
        """With a member axis, unless they are unavailable to all."""

    @abstractmethod
    def report(self, estimate: Estimate, given: Params) -> Fit:
        """The `Fit` of one member."""

    def fit(self, members: Members, given: Params, found: _Found | None = None) -> Fit:
        """That of a member that is alone, which may have been searched already."""
        estimate = self.finish(members, found or self.search(members))
        assert estimate is not None
        return self.report(estimate, given)
