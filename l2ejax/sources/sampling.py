"""Samples that depend on the seed and the rows' positions alone, or also on their weights.

For a uniform one, rows are grouped in runs of 2^level, and a knockout of hashed coin tosses picks
one row of each run. A sample is a random subset of the winners. A winner also won every shorter run
it lies in, so a stream of unknown length can keep the rows that an array of that length would give.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from l2ejax.inputs.rows import Rows
from l2ejax.sources.pages import joined, owned

RESERVOIR = 2**15
"""The largest sample that a stream can give without another pass."""


class Picked(NamedTuple):
    """Some NumPy rows of a source, and where they lie in it."""

    position: np.ndarray
    rows: Rows

    def take(self, index: np.ndarray) -> "Picked":
        return Picked(self.position[index], self.rows.take(index))


def scrambled(values: np.ndarray) -> np.ndarray:
    """A random-looking uint64 for each integer: the SplitMix64 generator at that step."""
    mixed = (values.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    return mixed


def positions(count: int, size: int, seed: int) -> np.ndarray:
    """Every position in order if there are at most `size`, or else that many in random order."""
    if count <= size:
        return np.arange(count)
    level = _level(count, size)
    runs = count >> level
    runs += int(_winners(np.array([runs]), level)[0] < count)  # the last run may be cut short
    return _winners(np.random.default_rng(seed).choice(runs, size, replace=False), level)


def _level(count: int, size: int) -> int:
    return max((count // max(size, RESERVOIR)).bit_length() - 1, 0)


def _winners(runs: np.ndarray, level: int, down_to: int = 0) -> np.ndarray:
    for at in range(level, down_to, -1):
        runs = 2 * runs + (scrambled(64 * runs + at).view(np.int64) < 0)
    return runs


class Pool:
    """The winners among the rows of a stream so far: between `RESERVOIR` and twice as many."""

    def __init__(self) -> None:
        self._level = 0
        self._parts: list[Picked] = []

    def add(self, rows: Rows, start: int) -> None:
        """Consider the next rows, of which the first is at `start`."""
        stop = start + len(rows.weight)
        level = _level(stop, RESERVOIR)
        if level > self._level and self._parts:
            kept = joined(self._parts)  # row i is the winner of run i
            index = _winners(np.arange((start >> level) + 1), level, self._level)
            self._parts = [kept.take(index[index < len(kept.position)])]
        self._level = level
        found = _winners(np.arange(start >> level, (stop >> level) + 1), level)
        found = found[(start <= found) & (found < stop)]
        self._parts.append(Picked(found, rows.take(found - start)))

    def find(self, position: np.ndarray) -> Rows | None:
        """The rows at these positions, or None if some were not kept."""
        if len(self._parts) > 1:
            self._parts = [joined(self._parts)]
        kept = self._parts[0]
        index = np.minimum(position >> self._level, len(kept.position) - 1)
        return kept.rows.take(index) if np.array_equal(kept.position[index], position) else None


def heaviest(parts: Iterable[Rows], size: int) -> Picked:
    """`size` of all the rows, as `by_weight` would draw them, in one pass and with no seed."""
    kept: list[Picked] = []
    start, least = 0, 0.0
    for rows in parts:
        position = start + np.arange(len(rows.weight))
        at = np.flatnonzero(rows.weight / _luck(position) > least)
        kept.append(Picked(position[at], owned(rows.take(at))))
        start += len(position)
        if sum(len(each.position) for each in kept) > 2 * size:
            found = joined(kept)
            priority = found.rows.weight / _luck(found.position)
            best = np.argpartition(-priority, size)[: size + 1]
            kept, least = [found.take(best)], priority[best].min()
    found = joined(kept)
    return by_weight(found, size, _luck(found.position))


def by_weight(picked: Picked, size: int, luck: np.ndarray) -> Picked:
    """A priority sample (Duffield, Lund and Thorup 2007), from a uniform number for each row.

    A heavy row is sure to be in it. The light ones that are stand for those that are not, so its
    weighted sums are unbiased. The surest come first.
    """
    priority = picked.rows.weight / luck
    order = np.argsort(-priority)
    position, rows = picked.take(order[:size])
    threshold = priority[order[size:]].max(initial=0)
    return Picked(position, rows._replace(weight=np.maximum(rows.weight, threshold)))


def _luck(position: np.ndarray) -> np.ndarray:
    return (scrambled(position) + 1.0) / 2.0**64
