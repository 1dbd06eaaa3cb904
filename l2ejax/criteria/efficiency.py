"""The asymptotic covariance of the DPD estimator when the model is true.

With s the score, J = ∫s sᵀ f^(1+α), ξ = ∫s f^(1+α) and K = ∫s sᵀ f^(1+2α) − ξξᵀ, it is J⁻¹KJ⁻¹/n
(Basu et al. 1998; Scott's Proposition 4.1 is the case α = 1). The normalised loss divides f^α
by (∫f^(1+α))^(α/(1+α)) and centres s, so that its ξ is 0.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from l2ejax.criteria.objective import Objective
from l2ejax.models import numeric
from l2ejax.models.base import Params
from l2ejax.models.layers import log_stretch


class Moments(NamedTuple):
    """In θ, and with f measured against exp(level), which J⁻¹KJ⁻¹ does not depend on."""

    j: Any
    k: Any
    xi: Any
    centre: Any
    """What is taken from s."""
    divisor: Any
    """The logarithm of what f^α is divided by."""


def moments(
    objective: Objective, theta: Array, known: Params, alpha: Array, level: Array, normalised: Array
) -> Moments:
    """J, K and ξ for one row, whose x and fixed values are in `known`."""
    space = objective.space
    y, log_weight = numeric.nodes(space.model, known | space.constrain(theta))

    def log_f(theta: Array) -> tuple[Array, Array]:
        params = known | space.constrain(theta)
        values = jax.vmap(lambda y: space.model.log_density(params, y))(y)
        return values, values

    scores, values = jax.jacfwd(log_f, has_aux=True)(theta)
    usable = jnp.isfinite(values + log_weight) & jnp.isfinite(scores).all(1)
    log_mass = jax.nn.log_softmax(jnp.where(usable, values + log_weight, -jnp.inf))
    stretch = log_stretch(space.model, y) if objective.stretched else 0
    tilt = jnp.where(usable, alpha * (values + stretch - level), 0)
    scores = jnp.where(usable[:, None], scores, 0)
    centre = normalised * jax.nn.softmax(log_mass + tilt) @ scores
    divisor = normalised * alpha / (1 + alpha) * jax.nn.logsumexp(log_mass + tilt)
    scores, tilt = scores - centre, tilt - divisor
    once, twice = (scores * jnp.exp(log_mass + n * tilt)[:, None] for n in (1, 2))
    xi = once.sum(0)
    return Moments(once.T @ scores, twice.T @ scores - jnp.outer(xi, xi), xi, centre, divisor)
