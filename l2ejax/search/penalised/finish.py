"""From the folds' likelihood fits to the criterion's own minimum on all their rows."""

import numpy as np

from l2ejax.search.penalised.descent import PenalisedDescent, Standing
from l2ejax.search.penalised.folds import Folds, Stand
from l2ejax.search.penalised.remainder import Losses

_TOLERANCE, MOST_STEPS = 1e-20, 500
"""About ten digits, which a robust loss gains at a steady rate and a likelihood in a few steps."""


def loss_factor(losses: Losses, unit: np.ndarray, used: np.ndarray) -> float:
    """What makes the mean −log f of the `used` rows as curved as half of a squared error.

    A family's own scale then cancels. One that has none keeps its plain −log f, as in glmnet.
    """
    weight = losses.remainder.rows.weight * used
    if not losses.remainder.others:
        return 1.0
    found = (losses.likelihood.as_fitted(unit).slope[0] ** 2).mean(0) @ weight
    return float(weight.sum() / found) if found > 0 else 1.0


def finished(
    folds: Folds, stand: Stand, losses: Losses, used: np.ndarray
) -> tuple[PenalisedDescent, Standing, bool]:
    """The last descent, where it ended, and whether that is a minimum.

    The criterion descends from the likelihood's fit to the trusted rows. Its loss is scaled so that
    they pull as hard there as they did, since the strength was chosen for their likelihood.
    """
    design, robust = folds.design, losses.solution.setting.alpha > 0
    plain = folds.losses if robust else losses
    weight = folds.weight * loss_factor(plain, design.unit, folds.kept) / folds.weight.sum()
    descent = PenalisedDescent(design, plain.likelihood, weight[None])
    start = descent.at(stand.point.coef[:1])
    start, converged = descent(start, stand.strength, _TOLERANCE, MOST_STEPS)
    if not robust:
        return descent, start, converged

    point = start._replace(terms=losses(start.eta, design.unit))
    score, slope = (np.linalg.norm(each.terms.slope[0], axis=0) for each in (start, point))
    wanted, found = weight @ score**2, folds.weight @ (score * slope)
    factor = wanted / found if found > 0 else 1 / folds.weight.sum()
    descent = PenalisedDescent(design, losses, (factor * losses.remainder.rows.weight * used)[None])
    return descent, *descent(point, stand.strength, _TOLERANCE, MOST_STEPS)
