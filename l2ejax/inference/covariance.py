"""The covariance of the estimates: the sandwich, and in small samples the one-step jackknife."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from l2ejax.criteria.evaluation import row_derivatives, row_terms
from l2ejax.criteria.objective import Objective, Sums
from l2ejax.execution.arrays import taken
from l2ejax.execution.stages import directly
from l2ejax.inference.leverage import SMALL_SAMPLE, blend, representatives
from l2ejax.inference.refits import refitted
from l2ejax.inputs.rows import OPEN, Rows, bucket
from l2ejax.models.base import Params
from l2ejax.models.matrices import whitener
from l2ejax.models.space import Space
from l2ejax.search.answers import obstacle
from l2ejax.search.descent import sample_means
from l2ejax.search.members import Estimate, Point
from l2ejax.search.passes import pass_sums

JACKKNIFE_ROWS = SMALL_SAMPLE
_JACKKNIFE_WORK = 2**27  # rows × q³
LEAST_PIVOT = 0.1
_MOST_EXCESS = 0.25  # in a logarithm or a logit
_SINGULAR = "none, as the rows that the fit believes leave its Hessian singular"
_MOST_INFLATION = 1e13  # of the variances, summed
_NO_PULL = 1e-8  # of the mean f^α
_MOSTLY_KNOWN = 0.25
"""Where less than this share of the variance is estimated, the degrees of freedom grow."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Errors:
    """Covariances of the flattened natural parameters. A batch adds a leading axis."""

    covariance: np.ndarray
    """The one behind standard errors, intervals and tests."""
    sandwich: np.ndarray
    """H⁻¹KH⁻¹/n."""
    dof: Any
    """Of the t quantiles."""
    method: str = field(metadata={"static": True})
    """For the summary: how they were found, or why they are NaN."""
    outside: Any = 0.0
    """The weight of the rows where the fitted density is 0."""
    bread: np.ndarray | None = None
    """Maps a row's gradient in θ to minus its influence on the natural parameters."""
    factors: tuple[np.ndarray, np.ndarray] | None = None
    """(B, M) with `covariance` = BMBᵀ. Apart, they keep the digits that a far origin cancels."""
    clusters: np.ndarray | None = None
    """For cluster-robust errors, the number of each source row's cluster."""
    alone: np.ndarray | None = None
    """A root of the covariance that the model gives to what a single row decides."""
    model: np.ndarray | None = None
    """H⁻¹/n, under maximum likelihood."""
    unclustered: np.ndarray | None = None
    """B as it was before any clusters."""
    shares: tuple[np.ndarray, np.ndarray] | None = None
    """With random effects: the model's M and the part of it that each grouping gives, and the
    degrees of freedom of the rows and of each grouping."""

    def freedom(self, slopes: np.ndarray) -> np.ndarray:
        """The degrees of freedom of values with these derivatives, by Satterthwaite's rule."""
        if self.shares is None:
            return np.full(len(slopes), self.dof, float)
        left, (parts, freedoms) = slopes @ self.back, self.shares
        variances = ((left @ parts) * left).sum(-1)
        shares = np.clip(variances[1:] / np.maximum(variances[0], 1e-300), 0, 1)
        shares = np.vstack([np.maximum(1 - shares.sum(0), 0), shares])
        return np.maximum(1 / (1 / freedoms @ shares**2), 1)

    @property
    def back(self) -> Any:
        """That B, which maps a row's own terms to the natural parameters."""
        return self.factors and self.factors[0] if self.unclustered is None else self.unclustered

    def propagated(self, slopes: np.ndarray, *, diagonal: bool = False) -> np.ndarray:
        """The covariance of values with these derivatives in the natural parameters."""
        left, middle = slopes, self.covariance
        if self.factors is not None:
            left, middle = slopes @ self.factors[0], self.factors[1]
        used = (left != 0).any(0)  # an unknown error spoils only what depends on it
        left, middle = left[:, used], middle[np.ix_(used, used)]
        return (left @ middle * left).sum(1) if diagonal else left @ middle @ left.T

    @classmethod
    def of(cls, back: Any, middle: Any, meat: Any, dof: Any, method: str, **rest: Any) -> "Errors":
        """From the covariance of some coordinates, with and without corrections, and their map."""
        with np.errstate(all="ignore"):
            covariance, sandwich = (back @ matrix @ back.mT for matrix in (middle, meat))
        return cls(covariance, sandwich, dof, method, factors=(back, middle), **rest)

    @classmethod
    def unavailable(cls, space: Space, reason: str) -> "Errors":
        size = max(slot.flat.stop for slot in space.slots.values())
        unknown = np.broadcast_to(np.nan, (size, size))
        return cls(unknown, unknown, math.inf, f"none, {reason}")

    def only(self) -> "Errors":
        """Those of a batch of one, without its axis."""
        return taken(self, 0) if self.covariance.ndim > 2 else self

    @property
    def available(self) -> bool:
        return not np.isnan(np.diagonal(self.covariance, 0, -2, -1)).all()


class Spread(NamedTuple):
    """How the rows move the estimates, as they themselves show it. A batch adds a leading axis."""

    jacobian: Any
    """From θ to the natural parameters."""
    to_theta: Any
    """From the coordinates of the next two."""
    middle: Any
    meat: Any
    """`middle` with no correction for a small sample."""
    outside: Any
    inverse: Any = None
    """Of the mean Hessian in θ, if the objective is a sum over rows."""
    pulling: Any = True
    """False for rows that are known to have no say in the fit."""
    exact: Any = None
    """Whether the rows with the most say were left out and refitted."""


def errors_of(point: Point, rows: Rows, spread: Spread, method: str) -> Errors:
    """The errors of a batch: empirical, except in the directions that few rows decide.

    Args:
        rows: Centred, and all of them or their `representatives`.
    """
    space, free = point.objective.space, ~point.held[:, None]
    jacobian, middle = spread.jacobian * free, spread.middle
    back, alone = jacobian @ spread.to_theta, None
    telling, count = _events(point, rows) if space.layout.censored else (rows, rows.weight.sum(1))
    dof = degrees_of_freedom(space, count.round(6))
    with np.errstate(all="ignore"):
        to_theta = np.where(free & free.mT, spread.to_theta, np.eye(space.size))
        model = blend(point, telling, spread.pulling, middle, to_theta, bool(spread.exact))
        if np.any(model.changed):
            middle, alone = model.middle, jacobian @ model.alone
            dof /= np.minimum(model.estimated / _MOSTLY_KNOWN, 1) ** 2
            method += ", with the model's variance where few rows decide"
    errors = Errors.of(back, middle, spread.meat, dof, method, outside=spread.outside, alone=alone)
    if not np.any(~np.isnan(errors.covariance)):
        errors = replace(errors, method=_SINGULAR)
    if spread.inverse is None:
        return errors
    bread, total = jacobian @ spread.inverse, rows.weight.sum(1)[:, None, None]
    likelihood = np.any(point.tuning[0] == 0)
    return replace(errors, bread=bread, model=bread @ jacobian.mT / total if likelihood else None)


def _events(point: Point, rows: Rows) -> tuple[Rows, np.ndarray]:
    """The censored rows that pull on the fit, and the weight of those not open on the usual side.

    As in any survival study, it is the events that the errors rest on.
    """
    mass = row_terms(point.objective, point.theta[:, None], rows, point.setting, 0).mass[:, 0]
    weight = rows.weight * _pulls(mass, rows.weight)
    usual = np.maximum(*(np.vecdot(weight, abs(end) > OPEN / 2) for end in rows.ends))
    return rows._replace(weight=weight), np.minimum(weight.sum(1) - usual + 1, weight.sum(1))


def _pulls(mass: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """False for rows that have no say in the fit."""
    return ~(mass * weight.sum(1, keepdims=True) < _NO_PULL * np.vecdot(mass, weight)[:, None])


def scatter(moves: Any, weight: Any) -> Any:
    """Σ w(d − d̄)(d − d̄)ᵀ over the columns d of `moves`."""
    weight = weight[..., None, :]
    moves = moves - (moves * weight).sum(-1, keepdims=True) / weight.sum(-1, keepdims=True)
    return (moves * weight) @ moves.mT


def divergence_errors(estimate: Estimate) -> Errors:
    """The errors of objectives that are sums over rows: a jackknife, or else a sandwich."""
    members, point, _, details = estimate
    problem, space, means = members.problem, point.objective.space, details.means
    if reason := "as the scale is 0" if details.exact else obstacle(problem, means):
        return Errors.unavailable(space, reason)
    rows, plain = point.setting.applied(representatives(members))
    point = point._replace(tuning=plain[1:])
    if problem.smooth and suits_jackknife(space, int(members.count.max())):
        cells, jackknife = (
            rows.weight.shape[1] * space.size,
            partial(_jackknife, *point[:2]),
        )
        spread = directly(jackknife, point[2:], rows, cells=cells)._replace(exact=True)
        used, method = rows.weight.sum(1), "one-step jackknife"
    else:
        means = means or _means(estimate, rows)
        spread, used = _sandwich(point, means), means.weight
        method = "sandwich" if problem.smooth else "sandwich with a secant Hessian"
    # As if the rows beyond the fences added zeros.
    spread = spread._replace(inverse=spread.inverse * (members.total / used)[:, None, None])
    return errors_of(point, rows, spread, method)


def _means(estimate: Estimate, rows: Rows) -> Sums:
    members, point = estimate[:2]
    if members.subsample_is_whole:
        return taken(
            sample_means(point.objective, rows, point.setting, point.theta[:, None], 3), np.s_[:, 0]
        )
    one = point.take(0)
    return taken(
        pass_sums(members.source, one.objective, 3, one.theta, one.setting, one.origin).mean(), None
    )


def _sandwich(point: Point, means: Sums) -> Spread:
    space, held, used = point.objective.space, point.held, means.weight
    idle = held[:, None] | held[..., None]
    skew, meat = (
        np.where(idle, 0, each) for each in (means.hessian - means.hessian.mT, means.meat)
    )
    inverse = inverted(means.hessian - skew / 2, held)
    if space.layout.censored:  # the Hessian is then a Jacobian, and not symmetric
        unit = (np.sqrt(np.diagonal(inverse, axis1=1, axis2=2)) + held)[..., None]
        turn = np.eye(space.size) + inverse @ skew / 2 / unit * unit.mT
        inverse = unit * np.linalg.solve(turn, inverse / unit)
    middle, meat = (meat / n[:, None, None] for n in (degrees_of_freedom(space, used), used))
    return Spread(jacobians(point), inverse, middle, meat, means.outside, inverse)


def jacobians(point: Point) -> np.ndarray:
    """From each member's θ to its natural parameters."""
    return point.objective.space.natural_jacobian(point.theta, point.fixed, point.origin)


def suits_jackknife(space: Space, count: int) -> bool:
    """Beyond these sizes the jackknife is dear, and the sandwich is as good."""
    return count <= JACKKNIFE_ROWS and bucket(count) * space.size**3 <= _JACKKNIFE_WORK


def degrees_of_freedom(space: Space, total: Any) -> Any:
    return np.maximum(total - math.ceil(space.size / space.dimension), 1)


def inverted(matrix: np.ndarray, held: np.ndarray) -> np.ndarray:
    """The inverse of each information matrix on the coordinates that are not held; NaN if none."""
    free = ~held[..., None] & ~held[..., None, :]
    matrix = np.where(free, matrix, np.eye(held.shape[-1]))
    with np.errstate(all="ignore"):
        scale = np.diagonal(matrix, axis1=-2, axis2=-1)[..., None] ** -0.5
        scale = scale * scale.swapaxes(-1, -2)
        root = whitener(matrix * scale)
        inverse = root.mT @ root
        regular = np.linalg.trace(inverse)[..., None, None] < _MOST_INFLATION
        return np.where(regular, free * scale * inverse, np.nan)


def _jackknife(objective: Objective, fixed: Params, members: Any, rows: Rows) -> Spread:
    """Leaving out row i moves θ by about dᵢ = (H − Hᵢ)⁻¹gᵢ, and V = (n−1)/n·Σ(dᵢ − d̄)(dᵢ − d̄)ᵀ."""
    point, space, weight = Point(objective, fixed, *members), objective.space, rows.weight
    free, identity = ~point.held, np.eye(space.size)
    each = row_derivatives(objective, point.theta[:, None], rows, point.setting, 2)
    each = taken(each, np.s_[:, 0])
    gradients = np.where(free[:, None], each.slopes, 0).mT
    hessians = np.ascontiguousarray(np.moveaxis(each.curves, 1, -1))  # the rows are the last axis
    hessians = np.where((free[:, None] & free[..., None])[..., None], hessians, 0)
    whole = np.vecdot(hessians, weight[:, None, None]) + identity * point.held[:, None]

    # In coordinates where H is the identity, 1 − Hᵢ shows how far row i alone fixes a direction.
    left = whiten = whitener((whole + whole.mT) / 2)
    if space.layout.censored:  # H is then a Jacobian, and only its symmetric part is whitened
        left = np.linalg.solve(whiten @ whole @ whiten.mT, whiten)
    gradients = left @ gradients
    hessians = whiten[:, None] @ hessians
    hessians = (left @ hessians.reshape(*gradients.shape[:2], -1)).reshape(hessians.shape)
    moves = _solve_each(
        identity[..., None] - hessians * np.minimum(weight, 1)[:, None, None], gradients
    )
    moves = tempered(space, moves, gradients, whiten.mT)
    moves = refitted(point, rows, None, moves, gradients, whiten)
    total = weight.sum(1)[:, None, None]
    return Spread(
        jacobians(point),
        whiten.mT,
        scatter(moves, weight) * (total - 1) / total,
        (gradients * weight[:, None]) @ gradients.mT,
        np.vecdot(each.outside, weight),
        whiten.mT @ left * total,
        _pulls(each.mass, weight),
    )


def tempered(space: Space, moves: Any, gradients: Any, to_theta: Any) -> Any:
    """One-step moves, a column each, with their excess over the gradients kept within belief.

    Where H − Hᵢ is nearly singular the step overshoots a true refit many times over, since the
    curvature changes on the way: at once, if a scale moves. Both are in coordinates where H = I.
    """
    excess = moves - gradients
    growth = np.sqrt((excess**2).sum(-2) / ((gradients**2).sum(-2) + 1e-300))
    in_logarithms = np.abs((to_theta * space.unitless[:, None]) @ excess).max(-2)
    overshoot = np.maximum(growth / (1 / LEAST_PIVOT - 1), in_logarithms / _MOST_EXCESS)
    return gradients + excess / np.maximum(overshoot, 1)[..., None, :]


def _solve_each(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Elimination along the last axis. A floor on the pivots keeps every solution finite."""
    system, size = np.concatenate([matrices, vectors[:, :, None]], 2), vectors.shape[1]
    for k in range(size):
        system[:, k, k + 1 :] /= np.maximum(system[:, k, k, None], LEAST_PIVOT)
        system[:, k + 1 :, k + 1 :] -= system[:, k + 1 :, k, None] * system[:, None, k, k + 1 :]
    for k in reversed(range(size)):
        system[:, :k, -1] -= system[:, :k, k] * system[:, None, k, -1]
    return system[:, :, -1]
