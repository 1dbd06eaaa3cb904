"""From the folds' likelihood fits to the criterion's own minimum on all their rows."""

import numpy as np

from l2ejax.search.penalised.descent import Descent, Point
from l2ejax.search.penalised.folds import Folds, Stand
from l2ejax.search.penalised.remainder import Losses

_TOLERANCE, MOST_STEPS = 1e-20, 500
"""About ten digits, which a robust loss gains at a steady rate and a likelihood in a few steps."""


def loss_factor(losses: Losses, unit: np.ndarray, used: np.ndarray) -> float:
    """What makes the mean loss of the `used` rows as curved as half of a squared error.

    A family's own scale then cancels. One that has none keeps its plain −log f, as in glmnet.
    """
    weight = losses.remainder.rows.weight * used
    found = losses.as_fitted(unit).information[0] @ weight if losses.remainder.others else 0
    return float(weight.sum() / found) if found > 0 else 1.0


def finished(
    folds: Folds, stand: Stand, losses: Losses, used: np.ndarray
) -> tuple[Descent, Point, bool]:
    """The last descent, where it ended, and whether that is a minimum.

    The criterion's loss is scaled to be as curved as the likelihood, on which the strength was
    chosen, and descends from the likelihood's fit to the trusted rows.
    """
    design, frequency = folds.design, losses.remainder.rows.weight
    share = folds.weight / folds.weight.sum()
    weight = share * loss_factor(losses.likelihood, design.unit, folds.kept)
    descent = Descent(design, losses.likelihood, weight[None])
    start = descent.at(stand.point.coef[:1])
    start, converged = descent(start, stand.strength, _TOLERANCE, MOST_STEPS)
    if not losses.solution.setting.alpha:
        return descent, start, converged

    point = start._replace(terms=losses(start.eta, design.unit))
    factor = loss_factor(losses, design.unit, used) / (frequency @ used)
    if not losses.remainder.others:
        plain, weighted = (each.terms.information[0] @ share for each in (start, point))
        factor = (plain / weighted if weighted > 0 else 1) / folds.weight.sum()
    descent = Descent(design, losses, (factor * frequency * used)[None])
    return descent, *descent(point, stand.strength, _TOLERANCE, MOST_STEPS)
