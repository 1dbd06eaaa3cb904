"""Points at which a user's formula is no density: it has too much mass, or is rounding noise.

Far from the data's own parameters a textbook formula cancels or overflows, and what is left can
score better than the truth. Too little mass is no such advantage, so it is judged at the solution.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp

from l2ejax.criteria.objective import distributions, log_densities
from l2ejax.execution.stages import directly
from l2ejax.inputs.rows import Rows, without_ends
from l2ejax.integrals.gauss_hermite import MOST_DIMENSIONS
from l2ejax.models.base import Params
from l2ejax.models.distributions import Distributions
from l2ejax.models.space import Space
from l2ejax.models.support import wrapped
from l2ejax.search.problem import Problem
from l2ejax.search.samples import TYPICAL_ROWS, Samples

MOST_EXCESS = 0.05
"""In the log of the mass. No rule overshoots by so much, even before it has been refined."""
PROBES = np.array([1, 3, 5]) * TYPICAL_ROWS // 6
"""Which of the typical rows lend their x to a measurement of the mass."""
_NUDGE = 16
"""Floats by which θ moves. That rounds everything anew, and leaves no curvature to see."""
_MOST_NOISE = 1e-3
"""In a row's log f. Less cannot decide between minima that the data tell apart."""


class Measures(NamedTuple):
    """Arrays with leading member and start axes."""

    log_mass: Any
    """log ∫f at each of the `PROBES`, or once without x. For a numerical constant, a floor."""
    noisy: Any

    @property
    def excess(self) -> np.ndarray:
        """By how many nats a row's log f flatters each θ. It is infinite for noise."""
        return np.where(self.noisy, np.inf, self.log_mass.max(-1, initial=0))


def measured(problem: Problem, samples: Samples, theta: np.ndarray) -> Measures:
    """The model at θ, of shape (members, starts, q), on each member's `typical` rows."""
    if problem.space.model.constant == "exact":
        return Measures(np.zeros((*theta.shape[:2], 1)), np.zeros(theta.shape[:2], bool))
    measure = partial(_measures, problem.space, problem.fixed)
    return directly(measure, samples.typical, theta, cells=theta.shape[1] * TYPICAL_ROWS**2)


def is_spurious(problem: Problem, samples: Samples, theta: np.ndarray) -> np.ndarray:
    """Which θ cannot be a minimum, whatever their score."""
    return measured(problem, samples, theta).excess > MOST_EXCESS


def _measures(space: Space, fixed: Params, rows: Rows, theta: np.ndarray) -> Measures:
    rows = rows._replace(known=without_ends(rows.known))
    step = _NUDGE * np.finfo(float).eps * (abs(theta) + space.unitless)
    nudged = np.hstack([theta - step, theta, theta + step])
    below, here, above = np.split(log_densities(space, nudged, fixed, rows), 3, 1)
    jitter = abs((above - here) - (here - below)) / (1 + abs(here))
    noisy = np.where(np.isfinite(jitter), jitter, 0).mean(-1) > _MOST_NOISE

    at = distributions(space, theta, fixed, rows.take(np.s_[:, PROBES]))
    if space.model.constant == "numerical":
        log_mass = _least_mass(at, rows.y[:, None, None])
    elif space.dimension > MOST_DIMENSIONS:
        return Measures(np.zeros((*noisy.shape, 1)), noisy)
    else:
        y, log_weight = at.nodes()
        log_f = _finite(at.log_density_at(y))
        log_mass = logsumexp(np.where(log_f > -np.inf, log_f + log_weight, -np.inf), -1)
    return Measures(log_mass - at.log_mass(), noisy)


def _least_mass(at: Distributions, y: np.ndarray) -> np.ndarray:
    """The log of the mass among the rows alone. It passes 0 if a constant's rule missed them."""
    model = at.model
    if not model.dimension:
        y = np.sort(wrapped(y) if model.circular else y)
    first, last = y[:, :, :, :-1], y[:, :, :, 1:]
    points = [last] if model.discrete else [last, first, (first + last) / 2]
    log_f = _finite(at.log_density_at(np.concatenate(points, 3)))
    log_f, widths = np.min(np.split(log_f, len(points), 3), 0), abs(last - first)
    if model.dimension:  # the boxes between rows may overlap, so only their mean is a floor
        widths = widths.prod(-1) / y.shape[3]
    return logsumexp(log_f + np.log(np.minimum(widths, 1) if model.discrete else widths), -1)


def _finite(log_f: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(log_f), log_f, -np.inf)
