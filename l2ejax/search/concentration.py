"""The one concentration step: refit each start to the rows that it fits best.

It screens the starts of a divergence, and is the search of a trimmed likelihood. With flat ranks
and a quick fit it is array code.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from l2ejax.criteria.objective import distributions
from l2ejax.criteria.trimmed import EQUAL, Ranks
from l2ejax.execution.arrays import Arr, library, picked, repeated, some
from l2ejax.models.array_code import is_array_code
from l2ejax.models.composite.components import Parts
from l2ejax.models.composite.wrapper import innermost
from l2ejax.models.layers import core_share, mixture_of
from l2ejax.models.quick_fits import has_exact_start
from l2ejax.search.problem import Problem
from l2ejax.search.quantiles import weighted_quantile
from l2ejax.search.samples import Samples
from l2ejax.search.weighted import finite_log_densities, weighted_fits
from l2ejax.solvers.status import Status

_SAME = 1e-8


@dataclass(frozen=True)
class TrimmedRows:
    """The rows of a batch, and how they are trimmed."""

    problem: Problem
    samples: Samples
    keep: np.ndarray
    """Per member, the weight to keep."""
    ranks: Ranks = EQUAL
    scale_ratio: float = np.inf
    all_ties: bool = False
    """Whether every row that ties with the last kept one stays, or else the first few."""
    tied: bool = True
    """Whether any member may be one that `has_ties`."""

    @classmethod
    def cores(cls, problem: Problem, samples: Samples) -> "TrimmedRows":
        """Keeping the fewest rows on which a start can be judged."""
        return cls(problem, samples, core_size(problem, samples.rows.weight.sum(1)), all_ties=True)

    def take(self, members: np.ndarray) -> "TrimmedRows":
        if len(members) == len(self.keep):
            return self
        return replace(self, samples=self.samples.take(members), keep=self.keep[members])

    def where(self, wanted: Any, work: Callable[["TrimmedRows", Any], Any], state: Any) -> Any:
        """`work(task, state)` for the `wanted` members. The others keep their state."""

        def part(inputs: tuple[Any, ...]) -> Any:
            return work(replace(self, samples=inputs[0], keep=inputs[1]), inputs[2])

        return some(wanted, part, (self.samples, self.keep, state), state)

    @property
    def length(self) -> int:
        return self.samples.rows.weight.shape[1]

    @cached_property
    def closed_form(self) -> bool:
        """Whether the model's quick weighted fit is the weighted maximum likelihood."""
        space = self.problem.space
        sees_all_rows = is_array_code(innermost(space.model).start)  # a user's gets a sample
        return has_exact_start(space.model, space.fixed) and sees_all_rows

    def kept(self, loss: Arr) -> Arr:
        """How much of each row is among the `keep` of least loss."""
        weight, keep = self.samples.rows.weight[:, None], self.keep[:, None]
        cut = weighted_quantile(loss, weight, keep)[..., None]
        kept = weight * (loss <= cut)
        if self.all_ties:
            return kept
        excess = (kept.sum(-1) - keep)[..., None]
        if library(kept) is not np:  # a loop of one turn, or of none if nothing ties
            whole = kept, loss, cut, excess
            return repeated(lambda _: _without_ties(whole), kept, 1, lambda _: excess > 0)
        lines = [each.reshape(-1, each.shape[-1]) for each in (kept, loss, cut, excess)]
        return some(excess.ravel() > 0, _without_ties, lines, lines[0]).reshape(kept.shape)

    def judged(self, theta: Arr, log_f: Arr) -> "TrimmedCandidates":
        """The candidates at θ, where the rows have these log densities."""
        xp, loss = library(log_f), -log_f
        weight = kept = self.kept(loss)
        counted, total = xp.clip(loss, -1e290, 1e290), kept.sum(-1)
        if self.ranks.last:
            value = np.where(kept > 0, counted, -np.inf).max(-1)
        else:
            weight = kept if self.ranks.flat else self.ranks.shares(loss, kept) * total[..., None]
            value = (weight * counted).sum(-1) / total
        value, hits = xp.where(value < 1e270, value, np.inf), xp.ones(value.shape, int)
        weight, status = kept if self.ranks.rising else weight, hits * Status.CONVERGED.value
        return TrimmedCandidates(theta, loss, weight, value, status, hits, xp.zeros_like(theta))

    def at(self, theta: np.ndarray) -> "TrimmedCandidates":
        return self.judged(theta, finite_log_densities(self.problem, self.samples, theta))

    def fitted(
        self, weight: np.ndarray, theta: np.ndarray, *, first: bool = False
    ) -> "TrimmedCandidates":
        """Quick fits to these weights."""
        return self.judged(*weighted_fits(self.problem, self.samples, weight, theta, first=first))

    def begun(self, weight: Arr, begin: Arr) -> "TrimmedCandidates":
        """Fits to subsets with these weights, from the θ in `begin` in turn."""
        theta = begin[:, np.arange(weight.shape[1]) % begin.shape[1]]
        return self.fitted(weight, theta, first=True)

    def stepped(self, candidates: "TrimmedCandidates") -> "TrimmedCandidates":
        return self.fitted(candidates.weight, candidates.theta)._replace(hits=candidates.hits)


class TrimmedCandidates(NamedTuple):
    """Every array has leading member and start axes."""

    theta: Any
    loss: Any
    """Each row's −log f."""
    weight: Any
    """Each row's weight in the next step."""
    value: Any
    """The objective."""
    status: Any
    """How the last exact step ended."""
    hits: Any
    """How many starts the candidate stands for."""
    drift: Any


def _without_ties(lines: Any) -> Any:
    kept, loss, cut, excess = lines
    tied = kept * (loss == cut)
    later = tied.sum(-1, keepdims=True) - tied.cumsum(-1)
    return kept - (excess - later).clip(0, tied)


def best(task: TrimmedRows, candidates: TrimmedCandidates, number: int) -> TrimmedCandidates:
    """The candidates of lowest objective. Repeats come last, and give their hits to the first."""
    space, xp = task.problem.space, library(candidates)
    if mixture_of(space.model) and task.scale_ratio < np.inf:
        # A mixture's likelihood grows without limit along a spike.
        first = task.samples.rows.take(np.s_[:, :1])
        ratio = Parts.of(
            distributions(space, candidates.theta, task.problem.fixed, first)
        ).scale_ratio()
        candidates = candidates._replace(
            value=xp.where(ratio <= task.scale_ratio, candidates.value, np.inf)
        )
    unchecked = candidates.status != Status.CONVERGED.value  # a checked repeat goes before it
    order = xp.argsort(candidates.value + _SAME * unchecked, 1, stable=True)
    value, hits = picked((candidates.value, candidates.hits), order)
    repeat, total = xp.diff(value, prepend=-np.inf) < _SAME, hits.sum(1, keepdims=True)
    chosen = xp.argsort(repeat, 1, stable=True)
    before = picked(xp.where(repeat, total, hits.cumsum(1) - hits), chosen)
    found = picked(candidates, picked(order, chosen[:, :number]))
    return found._replace(hits=xp.diff(before, append=total)[:, :number])


def screened(
    task: TrimmedRows, candidates: TrimmedCandidates, number: int, *, one_in: int
) -> TrimmedCandidates:
    """The `best` after two steps, of which only `one_in` so many candidates take the second."""
    for survivors in (max(number, candidates.value.shape[1] // one_in), number):
        candidates = best(task, task.stepped(candidates), survivors)
    return candidates


def core_size(problem: Problem, total: Arr) -> Arr:
    """The weight that is kept for the highest breakdown point, of rows that have this `total`."""
    share = core_share(problem.space.model)
    return library(total).minimum(share * total + (1 - share) * problem.fullness, total)
