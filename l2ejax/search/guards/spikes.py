"""Minima that owe their value to a few rows: of one component of a mixture, or of a whole model."""

from typing import Any

import jax
import numpy as np

from l2ejax.criteria.objective import distributions
from l2ejax.errors import FitError
from l2ejax.execution.arrays import Arr, picked, some, taken
from l2ejax.inputs.rows import Rows
from l2ejax.models.base import Params
from l2ejax.models.composite.components import Parts
from l2ejax.models.composite.mixture_start import shares_of
from l2ejax.models.layers import mass_name, mixture_of
from l2ejax.models.space import Space
from l2ejax.search.candidates import Candidates
from l2ejax.search.members import Members, Point
from l2ejax.search.problem import Problem
from l2ejax.search.samples import Samples
from l2ejax.search.weighted import finite_log_densities
from l2ejax.solvers.status import Status

_NARROW = 10.0
"""A component this many times narrower than the others must rest on enough rows."""
_SPARE_ROWS = 4
"""Enough is twice those that determine it, and these. Chance clusters of fewer are common."""
_COLLAPSED = 1e6
"""A lesser one this much narrower, in any direction, has closed in on rows that it fits exactly."""
_FEWEST_EXPLAINED = 0.2
"""Under the smallest share that a single cluster must hold to be a minimum of L2E, about 0.35."""
_OUTSIDE = 1e-3
"""The tail probability under which a row is not explained."""


def without_spikes(
    problem: Problem, samples: Samples, candidates: Candidates, coverage: np.ndarray
) -> Candidates:
    """The candidates, with those marked unbounded in which a mixture's component is a spike."""
    space, rows = problem.space, samples.rows
    mixture = mixture_of(space.model)
    if mixture is None or space.model.discrete or mixture.family.spread in space.fixed:
        return candidates
    narrowness, shares = _components(space, problem.fixed, rows, candidates.theta)
    sizes = np.einsum("mn,mlnk->mlk", rows.weight, shares)
    collapsed = (narrowness > _COLLAPSED) & (sizes < sizes.max(-1, keepdims=True))
    spike = collapsed.any(-1) & (mixture.family.spread is not None)
    fullness = -(-problem.fullness // mixture.components)
    narrow = (narrowness > _NARROW) & ~spike[..., None]

    def rests_on_few(where: tuple[Any, ...]) -> Any:
        own = taken(rows, where[0])
        held = _by_value(own, own.weight * shares[where[0], where[1], :, where[2]])
        # Ties determine no more than one row does, so they are left out together.
        rest = np.sort(held)[:, :-fullness].sum(1)
        return rest < (fullness + _SPARE_ROWS) * coverage[where[0]]

    every = tuple(np.indices(narrow.shape).reshape(3, -1))
    few = some(narrow.ravel(), rests_on_few, every, np.zeros(narrow.size, bool))
    spike |= few.reshape(narrow.shape).any(-1)
    return candidates._replace(status=np.where(spike, Status.UNBOUNDED, candidates.status))


def _by_value(rows: Rows, weight: Any) -> Any:
    """For each member, the total weight of each distinct row, among zeros."""
    columns = [each.reshape(*weight.shape, -1) for each in jax.tree.leaves((rows.y, rows.known))]
    values = np.concatenate(columns, -1)
    values, weight = picked((values, weight), np.lexsort(np.moveaxis(values, -1, 0)))
    last = (np.diff(values, axis=1, append=np.inf) != 0).any(-1)
    return np.diff(np.maximum.accumulate(weight.cumsum(1) * last, 1), prepend=0.0)


def _components(space: Space, fixed: Params, rows: Rows, theta: np.ndarray) -> tuple[Arr, Arr]:
    """How narrow each component is at a typical row, and its share of every row."""
    typical = rows.take(np.s_[:, [rows.y.shape[1] // 4]])
    narrowness = Parts.of(distributions(space, theta, fixed, typical)).narrowness()
    terms = Parts.of(distributions(space, theta, fixed, rows)).terms(rows.y[:, None])
    return narrowness, shares_of(terms, -2).mT


def explains_few(members: Members, point: Point) -> np.ndarray:
    """Per member, whether a divergence's minimum leaves nearly all rows far in its tails.

    A partial model may do that on purpose, and so may one with a fixed spread, which seeks a mode.
    """
    problem = members.problem
    samples = members.samples
    theta = point.theta
    alpha = point.setting.alpha
    space, few = problem.space, np.zeros(len(theta), bool)
    if not np.any(alpha) or mass_name(space.model) or space.model.spread in space.fixed:
        return few
    weight = samples.rows.weight / samples.rows.weight.sum(1, keepdims=True)
    log_f = finite_log_densities(problem, samples, theta[:, None])[:, 0]
    power = np.exp(np.reshape(alpha, (-1, 1)) * (log_f - log_f.max(1, initial=-1e300)[:, None]))
    # Tail probabilities can be dear, and the effective share of the rows clears most fits.
    doubtful = np.vecdot(weight, power) ** 2 < 2 * _FEWEST_EXPLAINED * np.vecdot(weight, power**2)
    if len(at := np.flatnonzero(doubtful & (alpha > 0))):
        rows, candidates = samples.rows.take(at), theta[at, None]
        tails = distributions(space, candidates, problem.fixed, rows).tail_probability(
            rows.y[:, None]
        )
        explained = (tails[:, 0] > _OUTSIDE) & np.isfinite(log_f[at])
        few[at] = np.vecdot(weight[at], explained) < _FEWEST_EXPLAINED
    return few


def refuse_spike(members: Members, point: Point) -> None:
    """Raise if one member's minimum `explains_few` rows."""
    problem, alpha = members.problem, point.setting.alpha[0]
    if explains_few(members, point)[0]:
        raise FitError(
            f"The best minimum of the {type(problem.space.model).__name__} fit at "
            f"alpha={alpha:.3g} is a spike, which explains under {_FEWEST_EXPLAINED:.0%} of the "
            "rows. Try a smaller alpha, the default criterion, or a family with more spread. To "
            "fit a small part of the rows on purpose, use Partial(...)."
        )
