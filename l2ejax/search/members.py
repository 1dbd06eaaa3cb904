"""Members that are searched together. A single fit is one that is `alone`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from l2ejax.criteria.objective import Objective, Setting
from l2ejax.execution.arrays import Arr, taken
from l2ejax.inputs.labels import Labels
from l2ejax.inputs.rows import Rows
from l2ejax.models.base import Params
from l2ejax.models.space import Origin
from l2ejax.search.problem import Problem
from l2ejax.search.samples import Samples, padded_length, prepare, rows_to_search, sampled, within
from l2ejax.sources.memory import MemorySource
from l2ejax.sources.source import Source

SUBSAMPLE = 4096
"""So many rows rank the minima of a small sample, and settle the default's α."""


@dataclass(frozen=True)
class Members:
    """Every array has a leading member axis."""

    problem: Problem
    samples: Samples
    """The rows on which the starts descend."""
    count: np.ndarray
    total: np.ndarray
    """The number and the weight of all of a member's rows."""
    numbers: np.ndarray
    opened: Callable[[int], Source]
    """The source of the member with one of these `numbers`."""
    whole: bool = True
    """Whether `samples` has all of the rows."""
    subsample_is_whole: bool = True
    """Whether `subsample` has."""
    drawn: Callable[[int], Rows] | None = None
    """The rows for a member's subsample, as its source gives them."""
    alone: bool = False
    """Whether this is one member, whose rare cases are mended where a batch would leave it out."""

    @classmethod
    def of(cls, problem: Problem, source: Source, size: int | None = None) -> Self:
        """One member, of which `size` rows are searched, or as many as its model needs."""
        return cls.sampled(problem, [source], [rows_to_search(problem, source, size)]).one(0)

    @classmethod
    def sampled(cls, problem: Problem, sources: Sequence[Source], rows: Sequence[Rows]) -> Self:
        """Members with these `rows_to_search`."""
        count, total = np.array([(each.count, each.total) for each in sources]).T
        samples, numbers = prepare(problem.space, _stacked(rows)), np.arange(len(rows))
        size = max(SUBSAMPLE, samples.length)

        @cache
        def drawn(number: int) -> Rows:
            if size <= samples.length:
                return rows[number]
            return sampled(problem, sources[number], size)

        members = samples, count.astype(int), total, numbers, sources.__getitem__
        whole = bool((samples.count == count).all())
        return cls(problem, *members, whole, bool(count.max() <= size), drawn)

    @classmethod
    def short(
        cls, problem: Problem, rows: Rows, numbers: np.ndarray, opened: Callable[[int], Source]
    ) -> Self:
        """Members that are searched whole, from their checked and padded rows."""
        samples = prepare(problem.space, rows)
        return cls(problem, samples, samples.count, rows.weight.sum(1), numbers, opened)

    def take(self, members: np.ndarray) -> Self:
        """Some of the members, by their positions in order."""
        if len(members) == len(self.numbers):
            return self
        names = "samples", "count", "total", "numbers"
        return replace(self, **taken({name: getattr(self, name) for name in names}, members))

    def one(self, member: int) -> Self:
        """One of the members, `alone`."""
        return replace(self.take(np.array([member])), alone=True)

    def with_problem(self, **changes: Any) -> Self:
        return replace(self, problem=replace(self.problem, **changes))

    @property
    def subsample_count(self) -> np.ndarray:
        return np.minimum(self.count, max(SUBSAMPLE, self.samples.length))

    @cached_property
    def subsample(self) -> Samples:
        """More rows, in no order, about the origin of `samples`."""
        samples = self.samples
        if self.whole or samples.length >= SUBSAMPLE:
            return samples
        assert self.drawn is not None
        length = padded_length(int(self.subsample_count.max()))
        rows = _stacked([self.drawn(number).padded(length) for number in self.numbers.tolist()])
        rows = Origin(*(each[:, None] for each in samples.origin)).centred(rows)
        ordinary = within(rows.x, samples.middle[:, None], samples.reach[:, None])
        return samples._replace(rows=rows, ordinary=ordinary, order=None)

    @cached_property
    def sources(self) -> list[Source]:
        return [self.opened(number) for number in self.numbers.tolist()]

    @property
    def source(self) -> Source:
        """That of a member that is `alone`."""
        (source,) = self.sources
        return source

    @cached_property
    def subsample_source(self) -> Source:
        """The rows of its `subsample`, for passes."""
        if self.subsample_is_whole:
            return self.source
        assert self.drawn is not None
        return MemorySource(self.drawn(self.numbers.item()), self.source.layout, Labels())


def _stacked(rows: Sequence[Rows]) -> Rows:
    length = max(len(each.weight) for each in rows)
    return jax.tree.map(lambda *columns: np.stack(columns), *(each.padded(length) for each in rows))


class Point(NamedTuple):
    """Fitted models. All but the first two fields have a leading member axis."""

    objective: Objective
    fixed: Params
    tuning: Any
    """The rest of the `Setting`."""
    theta: Arr
    origin: Origin
    drift: Arr
    """The sign in which each coordinate has run to its limit, or 0."""
    cut: Arr = None
    """Where the weights of a trimmed fit begin to fall."""

    @property
    def setting(self) -> Setting:
        return Setting(self.fixed, *self.tuning)

    @property
    def held(self) -> np.ndarray:
        """Which coordinates are at a limit, and have no error."""
        return self.drift != 0

    def take(self, members: Any) -> "Point":
        return Point(*self[:2], *taken(self[2:], members))


class Estimate(NamedTuple):
    """Where some members ended. Every array has a leading axis of those."""

    members: Members
    point: Point
    objective: np.ndarray
    details: Any
    """What else the estimator needs for their errors and their `Fit`, and nothing by row."""

    def take(self, at: np.ndarray) -> "Estimate":
        return Estimate(self.members.take(at), self.point.take(at), *taken(self[2:], at))
