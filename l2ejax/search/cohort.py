"""Members that are searched together. A single fit is a cohort of one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import jax
import numpy as np

from l2ejax.data.memory import MemorySource
from l2ejax.data.rows import PREDICTORS, Rows, bucket
from l2ejax.data.source import Labels, Source
from l2ejax.models.space import Origin
from l2ejax.search.problem import Problem
from l2ejax.search.samples import Samples, prepare, rows_to_search, taken, within

POOL = 4096
"""So many rows rank the minima of a small sample, and settle the default's α."""


@dataclass(frozen=True)
class Cohort:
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

    @classmethod
    def of(cls, problem: Problem, source: Source, size: int | None = None) -> Self:
        """One member, of which `size` rows are searched, or as many as its model needs."""
        return cls.sampled(problem, [source], [rows_to_search(problem, source, size)])

    @classmethod
    def sampled(cls, problem: Problem, sources: Sequence[Source], rows: Sequence[Rows]) -> Self:
        """Members with these `rows_to_search`, which are of one length."""
        count, total = np.array([(each.count, each.total) for each in sources]).T
        samples, numbers = prepare(problem.space, _stacked(rows)), np.arange(len(rows))
        return cls(problem, samples, count.astype(int), total, numbers, sources.__getitem__)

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
        samples, count, total, numbers = taken(
            (self.samples, self.count, self.total, self.numbers), members
        )
        part = replace(self, samples=samples, count=count, total=total, numbers=numbers)
        if "pool" in vars(self) and self.pool is not self.samples:
            vars(part)["pool"] = self.pool.take(members)
        return part

    @cached_property
    def whole(self) -> bool:
        """Whether `samples` has all of the rows."""
        return bool((self.samples.count == self.count).all())

    @property
    def pooled_whole(self) -> bool:
        """Whether `pool` has."""
        return bool((self.pool_count == self.count).all())

    @property
    def pool_count(self) -> np.ndarray:
        return np.minimum(self.count, self._pool_size)

    @cached_property
    def pool(self) -> Samples:
        """More rows, in no order, about the origin of `samples`."""
        samples = self.samples
        if (samples.count == self.pool_count).all():
            return samples
        length = bucket(int(self.pool_count.max()))
        rows = _stacked([each.padded(length) for each in self._drawn])
        rows = Origin(*(each[:, None] for each in samples.origin)).centred(rows)
        x = rows.known.get(PREDICTORS, np.zeros((*rows.weight.shape, 0)))
        ordinary = within(x, samples.middle[:, None], samples.reach[:, None])
        return samples._replace(rows=rows, ordinary=ordinary, order=None)

    @cached_property
    def sources(self) -> list[Source]:
        return [self.opened(number) for number in self.numbers.tolist()]

    @property
    def source(self) -> Source:
        """That of a cohort of one."""
        (source,) = self.sources
        return source

    @cached_property
    def pool_source(self) -> Source:
        """The rows of its `pool`, for passes."""
        if self.pooled_whole:
            return self.source
        return MemorySource(self._drawn[0], self.source.layout, Labels())

    @cached_property
    def _drawn(self) -> list[Rows]:
        return [source.sample(self._pool_size, self.problem.seed) for source in self.sources]

    @property
    def _pool_size(self) -> int:
        return max(POOL, self.samples.length)


def _stacked(rows: Sequence[Rows]) -> Rows:
    return jax.tree.map(lambda *columns: np.stack(columns), *rows)
