"""Members that are searched together. A single fit is a cohort of one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Self

import jax
import numpy as np

from l2ejax.execution.arrays import taken
from l2ejax.inputs.labels import Labels
from l2ejax.inputs.rows import Rows
from l2ejax.models.space import Origin
from l2ejax.search.problem import Problem
from l2ejax.search.samples import Samples, padded_length, prepare, rows_to_search, within
from l2ejax.sources.memory import MemorySource
from l2ejax.sources.source import Source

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
    whole: bool = True
    """Whether `samples` has all of the rows."""
    pooled_whole: bool = True
    """Whether `pool` has."""
    drawn: Callable[[int], Rows] | None = None
    """The rows for a member's pool, as its source gives them."""

    @classmethod
    def of(cls, problem: Problem, source: Source, size: int | None = None) -> Self:
        """One member, of which `size` rows are searched, or as many as its model needs."""
        return cls.sampled(problem, [source], [rows_to_search(problem, source, size)])

    @classmethod
    def sampled(cls, problem: Problem, sources: Sequence[Source], rows: Sequence[Rows]) -> Self:
        """Members with these `rows_to_search`."""
        count, total = np.array([(each.count, each.total) for each in sources]).T
        samples, numbers = prepare(problem.space, _stacked(rows)), np.arange(len(rows))
        size = max(POOL, samples.length)

        @cache
        def drawn(number: int) -> Rows:
            if size <= samples.length:
                return rows[number]
            return sources[number].sample(size, problem.seed)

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

    @property
    def pool_count(self) -> np.ndarray:
        return np.minimum(self.count, max(POOL, self.samples.length))

    @cached_property
    def pool(self) -> Samples:
        """More rows, in no order, about the origin of `samples`."""
        samples = self.samples
        if self.whole or samples.length >= POOL:
            return samples
        assert self.drawn is not None
        length = padded_length(int(self.pool_count.max()))
        rows = _stacked([self.drawn(number).padded(length) for number in self.numbers.tolist()])
        rows = Origin(*(each[:, None] for each in samples.origin)).centred(rows)
        ordinary = within(rows.x, samples.middle[:, None], samples.reach[:, None])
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
        assert self.drawn is not None
        return MemorySource(self.drawn(self.numbers.item()), self.source.layout, Labels())


def _stacked(rows: Sequence[Rows]) -> Rows:
    length = max(len(each.weight) for each in rows)
    return jax.tree.map(lambda *columns: np.stack(columns), *(each.padded(length) for each in rows))
