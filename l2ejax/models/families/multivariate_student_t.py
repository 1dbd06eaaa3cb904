"""Multivariate t family."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints
from scipy.special import log_ndtr

from l2ejax.execution.arrays import Arr, library, repeated
from l2ejax.models.array_code import array_code
from l2ejax.models.base import Params
from l2ejax.models.families import elliptical_t
from l2ejax.models.families.elliptical import Elliptical, normal_points
from l2ejax.models.matrices import times, whitener
from l2ejax.models.quick_fits import by_row

_START_DF = 5.0


@dataclass(frozen=True)
class MultivariateStudentT(Elliptical):
    """The t distribution of a vector. Its covariance is `scale_matrix`·df/(df − 2)."""

    parameters: ClassVar = {"df": constraints.positive}
    matrix = "scale_matrix"

    def log_height(self, params: Params, dimension: int) -> Array:
        return elliptical_t.log_height(params["df"], dimension)

    def fall(self, params: Params, dimension: int, distance: Array) -> Array:
        return (params["df"] + dimension) / 2 * jnp.log1p(distance / params["df"])

    def log_shrinkage(self, params: Params, dimension: int, alpha: Array) -> Array:
        return elliptical_t.log_shrinkage(params["df"], dimension, alpha)

    def tilted_points(self, params: Params, alpha: Array, count: int) -> tuple[Array, Array]:
        # A t vector is a normal one over the root of a gamma variable, whose logarithm is sampled
        # by importance from a logistic distribution of like width.
        factor, df = self.factor(params), params["df"]
        shape = (df + alpha * (df + len(factor))) / 2
        points = normal_points(count, len(factor) + 1)
        below, above = log_ndtr(points[:, 0]), log_ndtr(-points[:, 0])
        log_gamma = 0.7 * jnp.sqrt(1 / shape + 1 / shape**2) * (below - above)
        log_weight = -shape * (jnp.expm1(jnp.minimum(log_gamma, 50.0)) - log_gamma) - below - above
        stretch = jnp.sqrt(df / (2 * shape)) * jnp.exp(-jnp.maximum(log_gamma, -200.0) / 2)
        y = params["loc"] + stretch[:, None] * (points[:, 1:] @ factor.T)
        return y, jax.nn.log_softmax(log_weight)

    def tail_probability(self, params: Params, y: Array) -> Array:
        return elliptical_t.tail_probability(params["df"], len(y), self.distance(params, y))

    def sample(self, params: Params, key: Array) -> Array:
        first, second = jax.random.split(key)
        factor, half = self.factor(params), params["df"] / 2
        normal = jax.random.normal(first, (len(factor),)) @ factor.T
        return params["loc"] + normal * jnp.sqrt(half / jax.random.gamma(second, half))

    def working(self, params: Params, y: Arr) -> tuple[Arr, Arr]:
        xp, residual = library(params, y), y - params["loc"]
        standard = times(residual.clip(-1e150, 1e150), whitener(params[self.matrix]).mT)
        variance = (params["df"] + xp.vecdot(standard, standard)) / (params["df"] + y.shape[-1])
        return residual, xp.sqrt(variance)

    @array_code
    def start(self, y: Arr, weight: Arr, known: Params) -> Params:
        xp, shape = library(y, weight, known), {"df": np.float64(_START_DF)}

        def step(params: Params) -> Params:
            deviation = self.working(shape | by_row(params, weight.ndim - 1) | known, y)[1]
            pull = xp.where(weight > 0, weight / xp.minimum(deviation, 1e100) ** 2, 0.0)
            return self.moments(y, pull, known)

        return repeated(step, self.moments(y, weight, known), 4) | shape
