"""Points at which a user's formula is no density: it has too much mass, or is rounding noise.

Far from the data's own parameters a textbook formula cancels or overflows, and what is left can
score better than the truth. Too little mass is no such advantage, so it is judged at the solution.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.execution.fusing import xp
from l2ejax.inputs.rows import Rows
from l2ejax.integrals.gauss_hermite import MOST_DIMENSIONS
from l2ejax.integrals.locate import finite
from l2ejax.models.base import Model, Params
from l2ejax.models.space import Space
from l2ejax.models.support import wrapped
from l2ejax.search.problem import Problem
from l2ejax.search.samples import TYPICAL_ROWS, Samples
from l2ejax.search.tiles import tiled

MOST_EXCESS = 0.05
"""In the log of the mass. No rule overshoots by so much, even before it has been refined."""
PROBES = np.array([1, 3, 5]) * TYPICAL_ROWS // 6
"""Which of the typical rows lend their x to a measurement of the mass."""
_NUDGE = 16
"""Floats by which θ moves. That rounds everything anew, and leaves no curvature to see."""
_MOST_NOISE = 1e-3
"""In a row's log f. Less cannot decide between minima that the data tell apart."""


class Measures(NamedTuple):
    """Arrays with leading member and lane axes."""

    log_mass: Any
    """log ∫f at each of the `PROBES`, or once without x. For a numerical constant, a floor."""
    noisy: Any

    @property
    def excess(self) -> np.ndarray:
        """By how many nats a row's log f flatters each θ. It is infinite for noise."""
        return xp.where(self.noisy, np.inf, self.log_mass.max(-1, initial=0))


def measured(problem: Problem, samples: Samples, theta: np.ndarray) -> Measures:
    """The model at θ, of shape (members, lanes, q), on each member's `typical` rows."""
    if problem.space.model.constant == "exact":
        return Measures(np.zeros((*theta.shape[:2], 1)), np.zeros(theta.shape[:2], bool))
    return tiled(_measures, problem.space, problem.fixed, samples.typical, theta, rows=512, width=4)


def is_spurious(problem: Problem, samples: Samples, theta: np.ndarray) -> np.ndarray:
    """Which θ cannot be a minimum, whatever their score."""
    return measured(problem, samples, theta).excess > MOST_EXCESS


def _measures(space: Space, fixed: Params, rows: Rows, thetas: Array) -> Measures:
    model = space.model

    def log_mass(params: Params) -> Array:
        if model.constant == "numerical":
            return _least_mass(model, params, rows.y) - model.log_mass(params)
        if space.dimension > MOST_DIMENSIONS:
            return jnp.zeros(())
        params = model.unshifted(params)
        y, log_weight = model.nodes(params)
        log_f = finite(jax.vmap(model.log_density, (None, 0))(params, y))
        terms = jnp.where(
            (log_f > -jnp.inf) & (log_weight > -jnp.inf), log_f + log_weight, -jnp.inf
        )
        return jax.nn.logsumexp(terms) - model.log_mass(params)

    def one(theta: Array) -> Measures:
        params, known = fixed | space.constrain(theta), rows.take(PROBES).known
        count = len(PROBES) if known else 1
        masses = jax.vmap(lambda row: log_mass(params | row), axis_size=count)(known)
        step = _NUDGE * jnp.finfo(float).eps * (abs(theta) + space.unitless)
        nudged = theta + np.array([[-1], [0], [1]]) * step
        below, here, above = jax.vmap(space.log_densities, (0, None, None))(nudged, fixed, rows)
        jitter = abs((above - here) - (here - below)) / (1 + abs(here))
        return Measures(masses, jnp.where(jnp.isfinite(jitter), jitter, 0).mean() > _MOST_NOISE)

    return jax.vmap(one)(thetas)


def _least_mass(model: Model, params: Params, y: Array) -> Array:
    """The log of the mass among the rows alone. It passes 0 if a constant's rule missed them."""
    if model.dimension:  # the boxes between rows may overlap, so only their mean is a floor
        points = jnp.stack([y[1:], y[:-1], (y[1:] + y[:-1]) / 2])
        log_f = jnp.vectorize(partial(model.log_density, params), signature="(d)->()")(points)
        log_volumes = jnp.log(abs(jnp.diff(y, axis=0))).sum(1)
        return jax.nn.logsumexp(finite(log_f).min(0) + log_volumes) - np.log(len(y))
    y = jnp.sort(wrapped(y) if model.circular else y)
    points = jnp.stack([y[1:]] if model.discrete else [y[1:], y[:-1], (y[1:] + y[:-1]) / 2])
    log_f = finite(jnp.vectorize(partial(model.log_density, params))(points)).min(0)
    widths = jnp.minimum(jnp.diff(y), 1) if model.discrete else jnp.diff(y)
    return jax.nn.logsumexp(log_f + jnp.log(widths))
