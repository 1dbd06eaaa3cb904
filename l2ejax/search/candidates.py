"""Where starts ended: which are minima, which are the same one, and which is best."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from l2ejax.execution.arrays import Arr, Tree, picked, taken
from l2ejax.search.problem import Problem
from l2ejax.search.samples import Samples
from l2ejax.solvers.status import Status

SOUND_SHARE = 0.45
"""A minimum that explains this share of the rows is a fit to the majority."""
_ROUNDING = 1e-13


class Candidates(NamedTuple):
    """Arrays with the leading axes (member, start). A single candidate has neither."""

    theta: Arr
    status: Arr
    drift: Arr
    """The sign in which each coordinate is running to a limit of its range, or 0."""
    level: Arr
    value: Arr
    """The mean loss, at this level."""
    nats: Arr
    """The same, free of the level: see `in_nats`."""
    score: Arr
    """What minima are ranked by, in nats."""
    handicap: Arr
    """The part of the score that comes from leaving out the best-fitted rows."""
    share: Arr
    """mean f^α / ∫f^(1+α), about the share of the rows that the fit explains."""
    signature: Arr
    """A few projections of the rows' log densities. Equal fits have equal signatures."""
    undefined: Arr
    """Whether some row's log density is NaN."""
    hits: Arr
    """How many starts it stands for. One with none is padding."""
    rows: Arr
    """On how many rows it was found."""

    @classmethod
    def at(cls, theta: np.ndarray, value: float, rows: Arr) -> "Candidates":
        """A single minimum that no descent found."""
        zero, status = np.float64(0), np.float64(Status.CONVERGED)
        found = theta, status, 0 * theta, zero, np.float64(value), zero, zero, zero, zero + 1
        return cls(*found, np.zeros(0), np.False_, np.int64(1), np.int64(rows))

    @property
    def checked(self) -> Arr:
        """Whether it has been shown to be a minimum, inside the parameter space or at a limit."""
        at_limit = (self.status == Status.DRIFTED) & self.drift.any(-1)
        return (self.status == Status.CONVERGED) | at_limit

    def standing_for(self, count: np.ndarray) -> "Candidates":
        """As found on so many rows of each member, which include any that were fenced off."""
        return self._replace(rows=np.ones_like(self.rows) * count[:, None])

    def each(self) -> list["Candidates"]:
        """The first member's, one by one and without the padding."""
        return [taken(self, (0, at)) for at in np.flatnonzero(self.hits[0])]


def stacked(singles: Sequence[Candidates]) -> Candidates:
    """The candidates of one member."""
    return Candidates._make(np.array([field]) for field in zip(*singles, strict=True))


def side_by_side(*parts: Tree) -> Tree:
    """More starts for the same members."""
    return jax.tree.map(lambda *arrays: np.concatenate(arrays, 1), *parts)


def valid(problem: Problem, found: Candidates) -> np.ndarray:
    """Which are minima. A network never quite stops, and is judged where it has got to."""
    ended = found.checked | (problem.limited & (found.status == Status.RUNNING))
    return ended & np.isfinite(found.score) & (found.hits > 0)


def same(problem: Problem, found: Candidates, start: np.ndarray, samples: Samples) -> np.ndarray:
    """Which starts of each member ended at the same minimum as its `start`."""
    tolerance = np.full(len(start), 1e-4 if problem.newton else 1e-3)
    if not problem.smooth:
        tolerance = np.sqrt(problem.space.size / samples.rows.weight.sum(-1))
    marks = np.dstack([found.signature, found.nats])
    return np.abs(marks - picked(marks, start[:, None])).max(-1) < tolerance[:, None]


def best_of(problem: Problem, found: Candidates, samples: Samples, among: np.ndarray) -> np.ndarray:
    """Each member's start with the best score or, among its twins, the lowest objective.

    Twins may label their components differently. Rounding must not choose, so the first wins a tie.
    """
    best = np.where(among, found.score, np.inf).argmin(1)
    twins = among & same(problem, found, best, samples)
    least = found.nats.min(1, where=twins, initial=np.inf, keepdims=True)
    tied = twins & (found.nats <= least + _ROUNDING * (1 + np.abs(least)))
    return np.where(tied.any(1), tied.argmax(1), best)


def merged(problem: Problem, found: Candidates, samples: Samples, among: np.ndarray) -> Candidates:
    """The distinct minima `among` them, best first, each with the hits of all its twins."""
    columns: list[tuple[np.ndarray, ...]] = []
    while among.any() or not columns:
        best = best_of(problem, found, samples, among)
        twins = same(problem, found, best, samples) | (np.arange(among.shape[1]) == best[:, None])
        twins, among = among & twins, among & ~twins
        if columns:
            best = np.where(twins.any(1), best, columns[0][0])
        columns.append(
            (best, np.vecdot(twins, found.hits), found.share.max(1, where=twins, initial=0))
        )
    order, hits, share = (np.stack(each, 1) for each in zip(*columns, strict=True))
    return picked(found, order)._replace(hits=hits, share=share)
