"""The way from rows to a `Fit`, which every criterion follows: search, then finish.

A search takes a cohort of any size. One fit is a cohort of one, and is then finished. A batch first
asks for the `estimates` of its ordinary members, and finishes only the others, or one that the
user asks for. Either way, a member is searched by the same code.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from l2ejax.criteria.base import Criterion
from l2ejax.execution.arrays import taken
from l2ejax.inference.covariance import Errors
from l2ejax.inference.expected import Point
from l2ejax.models.base import Params
from l2ejax.results.fit import Fit
from l2ejax.search.cohort import Cohort
from l2ejax.search.problem import Problem
from l2ejax.sources.source import Source

ALONE = -1
"""The kind of a member that shares its search with no other."""

_Criterion = TypeVar("_Criterion", bound=Criterion)
_Found = TypeVar("_Found")


class Estimates(NamedTuple):
    """What a batch knows of its ordinary members. Arrays have a leading axis of those."""

    members: np.ndarray
    """Their positions in the cohort."""
    found: Any
    """All that `finish` needs of their search, and nothing as long as their rows."""
    settled: Any
    """Whether `finish` would give the rest of these fields, with the status "converged"."""
    natural: Any = None
    """`Fit.params`, flattened as by `Space.natural`."""
    objective: Any = None
    errors: Errors | None = None
    """None where there are no Wald errors."""
    point: Point | None = None

    def take(self, at: np.ndarray) -> "Estimates":
        return Estimates._make([*taken(self[:-1], at), self.point and self.point.take(at)])


@dataclass(frozen=True)
class Estimator(ABC, Generic[_Criterion, _Found]):
    """How one kind of criterion is minimised. What it finds is a tree of arrays by member."""

    problem: Problem
    criterion: _Criterion

    def numbers(self, length: int) -> int:
        """About the size of the largest array in the search of a member of this padded length."""
        size = min(self.problem.subset_size, 12)
        starts = self.problem.restarts or (12 if size <= 2 else min(10 + 5 / 0.6**size, 500))
        return int(length * (starts + 2 * self.problem.space.size))

    def size(self, source: Source) -> int | None:
        """How many of a source's rows to search, or None for as many as the model needs."""
        return None

    def kinds(self, cohort: Cohort) -> np.ndarray:
        """A number for each member. Those with the same one can share a search."""
        return np.zeros(len(cohort.count), int)

    @abstractmethod
    def search(self, cohort: Cohort) -> _Found:
        """Start and descend, for members of one kind. It raises only for a fault they share."""

    @abstractmethod
    def estimates(self, cohort: Cohort, found: _Found) -> Estimates | None:
        """Carry the members that need no care of their own as far as they can go together."""

    @abstractmethod
    def are_sound(self, cohort: Cohort, estimates: Estimates) -> np.ndarray:
        """Which of a cohort's estimates pass the last checks, of factors and of integrals."""

    @abstractmethod
    def finish(self, cohort: Cohort, found: _Found, given: Params) -> Fit:
        """The fit of a cohort of one, on all of its rows."""

    def fit(self, cohort: Cohort, given: Params) -> Fit:
        return self.finish(cohort, self.search(cohort), given)
