"""A ridge's covariance."""

import numpy as np
from scipy.linalg import block_diag

from l2ejax.inference.covariance import Errors, divergence_errors, inverted
from l2ejax.models.space import Space
from l2ejax.search.penalised.descent import PenalisedDescent, Standing
from l2ejax.search.problem import HESSIAN_LIMIT

_SPAN = 1e-4
"""Of the residuals' standard deviation, for the central differences of a smooth slope."""


def ridge_errors(
    space: Space, descent: PenalisedDescent, point: Standing, strength: float, freedom: float
) -> Errors:
    """H⁻¹KH⁻¹ with K from the held-out rows, which is `sandwich`, plus the mean squared bias.

    The bias is −H⁻¹Sb, where S is the penalty's part of H. Its mean is over coefficients b of
    covariance τ²S⁻¹, as in Wahba's intervals; but τ² is estimated, so that any strength will do.
    """
    if space.size > HESSIAN_LIMIT:
        reason = f"as they need a Hessian, which is formed up to {HESSIAN_LIMIT:,} parameters"
        return Errors.unavailable(space, reason)
    design, losses, weight = descent.design, descent.losses, descent.weight[0]
    frequency = losses.remainder.rows.weight
    slope = losses.as_fitted(design.unit).slope[0]
    squares = slope * slope[:, None] * weight**2 / frequency
    curvature = _curvature(descent, point) * weight

    def summed(terms: np.ndarray) -> np.ndarray:
        return np.block([[design.x * term @ design.x.T for term in row] for row in terms])

    ridge, fitted = np.tile(strength * design.ridge, len(slope)), summed(curvature)
    bread = inverted(fitted + np.diag(ridge), np.zeros(len(ridge), bool))
    if np.isnan(bread).any():
        return Errors.unavailable(space, "as the rows and the penalty leave the Hessian singular")
    kept = (bread @ fitted)[np.ix_(ridge > 0, ridge > 0)]  # of b, in the estimate
    variance = ridge @ point.coef.ravel() ** 2 / max((kept * kept.T).sum(), 1e-300)
    sandwich = bread @ summed(squares) @ bread
    middle = sandwich + variance * bread * ridge @ bread
    back, others = _natural(space, descent)
    middle, sandwich = (block_diag(each, np.nan_to_num(others)) for each in (middle, sandwich))
    known = np.ones(len(back))
    known[len(back) - len(others) :][np.isnan(np.diag(others))] = np.nan
    total = frequency @ (weight > 0)
    dof = max(total - freedom, total / 2)  # held-out residuals keep theirs, however close the fit
    method = "sandwich of held-out rows, widened for the penalty's bias"
    return Errors.of(back * known[:, None], middle, sandwich, dof, method)


def _curvature(descent: PenalisedDescent, point: Standing) -> np.ndarray:
    """Each row's true curvature, or across a kink a secant over n^(−1/3) standard deviations."""
    losses, unit, used = descent.losses, descent.design.unit, descent.weight[0] > 0
    deviation = np.mean(losses.likelihood.as_fitted(unit).slope[..., used] ** 2) ** -0.5
    span = deviation * (_SPAN if losses.solution.smooth else used.sum() ** (-1 / 3))
    moves = span * np.eye(len(unit))[..., None]
    ends = np.array(
        [[losses(point.eta + side * by, unit).slope[0] for by in moves] for side in (1, -1)]
    )
    found = (ends[0] - ends[1]) / (2 * span)
    return (found + found.swapaxes(0, 1)) / 2


def _natural(space: Space, descent: PenalisedDescent) -> tuple[np.ndarray, np.ndarray]:
    """The map from the coefficients and the other parameters to all natural values, and the
    covariance of those others. The intercept follows them as it does when it is fitted with them.
    """
    design, losses = descent.design, descent.losses
    size, outputs = len(design.unit) * len(design.x), len(design.unit)
    intercept, coef = design.natural(np.eye(size).reshape(size, outputs, -1))
    first = outputs * design.intercept
    back = np.hstack([intercept[:, :first], coef.reshape(size, -1)]).T
    if not losses.remainder.others:
        return back, np.zeros((0, 0))
    covariance = divergence_errors(losses.estimate).only().covariance
    others = covariance[first:, first:]
    back = block_diag(back, np.eye(len(others)))
    following = covariance[:first, first:] @ inverted(others, ~(np.diag(others) > 0))
    back[:first, size:] = np.nan_to_num(following)
    return back, others
