"""The choice among the roots of an estimating equation, which has no objective to rank them by."""

import numpy as np

from l2ejax.criteria.objective import Objective
from l2ejax.search.default.views import viewed
from l2ejax.search.problem import Problem
from l2ejax.search.samples import Samples

_CONVINCING = 1.5
"""Nats. At the paper's 4, a wide fit that covers a tenth of far outliers wins. Under 1, a narrow
one beyond all censoring times could gain more from those rows than it loses on the events."""


def best_roots(
    problem: Problem,
    objective: Objective,
    samples: Samples,
    theta: np.ndarray,
    alpha: np.ndarray,
    valid: np.ndarray,
    ranked: np.ndarray,
) -> np.ndarray:
    """Each member's candidate whose worst defeat by another is least (Baraud, Birgé and Sart 2017).

    Each row votes between two fits with the tanh of their log likelihood ratio. A vote is bounded,
    so outliers have a limited say; and it has no units, so exact and censored rows add up.
    """
    log_f = viewed(problem, objective, samples, theta, alpha).log_f
    weight = (samples.rows.weight * ranked)[:, None]
    defeat = np.zeros(valid.shape)
    for rival in (candidate for candidate in range(valid.shape[1]) if np.any(valid[:, candidate])):
        votes = np.vecdot(weight, np.tanh((log_f[:, rival, None] - log_f) / _CONVINCING))
        defeat = np.maximum(defeat, votes * valid[:, rival, None])
    return np.where(valid, defeat, np.inf).argmin(1)
