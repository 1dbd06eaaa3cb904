"""Starts that move a component of a mixture from where it is least needed to where another is.

Among many components, nearly every start has one cluster twice and two others as one. No descent
mends that, but giving up one component and splitting another does (Ueda and others 2000).
"""

from functools import partial
from typing import Any

import numpy as np

from l2ejax.criteria.objective import distributions
from l2ejax.execution.arrays import picked
from l2ejax.execution.stages import directly
from l2ejax.models.composite.components import Parts
from l2ejax.models.composite.mixture_start import EM, shares_of, standardised
from l2ejax.models.layers import log_stretch, mixture_of
from l2ejax.models.quick_fits import has_quick_fit
from l2ejax.search.candidates import side_by_side
from l2ejax.search.problem import Problem
from l2ejax.search.quantiles import weighted_quantile
from l2ejax.search.samples import Samples
from l2ejax.search.weighted import known_values, weighted_fits

_DEPTH = 8.0
"""Nats under the median row. Lower rows are outliers: no component is fitted to them."""
_MOST_SPARE, _MOST_STARTS = 4, 6


def may_split(problem: Problem) -> bool:
    """Whether this is a search of a mixture of four or more, whose integral is not dear."""
    model: Any = problem.space.model
    plain = problem.restarts != 0 and not problem.dear
    return plain and mixture_of(model) is model and model.components > 3 and has_quick_fit(model)


def resplit(problem: Problem, samples: Samples, theta: np.ndarray) -> np.ndarray:
    """The likeliest such variants of each member's θ, with the axes (member, start, q)."""
    model: Any = problem.space.model
    cells = samples.rows.weight.shape[1] * model.components
    return directly(partial(_likeliest, problem), samples, theta, cells=cells)


def _likeliest(problem: Problem, samples: Samples, theta: np.ndarray) -> np.ndarray:
    rows, weight = samples.rows, samples.rows.weight
    at = distributions(problem.space, theta[:, None], problem.fixed, rows)
    terms = np.nan_to_num(Parts.of(at).terms(rows.y[:, None])[:, 0], nan=-np.inf)
    stretch = log_stretch(at.model, rows.y) if at.model.stretchable else 0.0
    typical = weighted_quantile(terms.max(1) + stretch, weight, weight.sum(1) / 2)
    floor = typical[:, None] - _DEPTH - stretch
    spares = _spares(shares_of(terms, 1) * np.sqrt(weight[:, None]))
    fits = [_without(problem, samples, terms, spare, floor) for spare in spares.T]
    trials, log_f = side_by_side(*fits)
    fitted = np.vecdot(np.maximum(log_f, floor[:, None]), weight[:, None])
    order = np.argsort(-fitted, stable=True)
    return picked(trials, order[:, : min((terms.shape[1] + 1) // 2, _MOST_STARTS)])


def _spares(shares: np.ndarray) -> np.ndarray:
    """Each member's smallest component, and those that the others overlap most."""
    overlaps = shares @ shares.mT
    sizes = overlaps.sum(-1)
    distinct = overlaps.diagonal(0, 1, 2) / (sizes + 1e-300)
    distinct[sizes == sizes.min(1, keepdims=True)] = 0
    return np.argsort(distinct, stable=True)[:, :_MOST_SPARE]


def _without(
    problem: Problem, samples: Samples, terms: np.ndarray, spare: np.ndarray, floor: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`weighted_fits` in which the `spare` component has half of each other's rows in turn.

    Args:
        terms: log wₖfₖ, by member, component and row.
    """
    space, rows, each = problem.space, samples.rows, np.eye(terms.shape[1])
    y, known = rows.y[:, None], known_values(problem.fixed, rows)
    others = (spare[:, None] + np.arange(1, len(each))) % len(each)
    terms = np.where(each[spare, :, None] == 0, terms, -np.inf)
    shares, weight = shares_of(terms, 1), (rows.weight * (terms.max(1) > floor))[:, None]
    own = picked(shares, others)
    halves = own * _on_one_side(standardised(space.model, y, own * weight, known), own * weight)
    moves = each[spare, None] - each[others]
    shares = shares[:, None] + moves[..., None] * halves[:, :, None]
    weight = np.broadcast_to(weight, own.shape)
    first: Any = EM(space.model, y, weight, known).maximised(shares)
    return weighted_fits(problem, samples, weight, space.unconstrain(first), first=False)


def _on_one_side(points: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """For each weighting, the centred points that lie one way along its longest axis."""
    axes = np.linalg.eigh(np.nan_to_num(points * weight[..., None, :] @ points.mT))[1]
    return (axes[..., None, :, -1] @ points)[..., 0, :] > 0
