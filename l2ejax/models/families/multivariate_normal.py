"""Multivariate normal family."""

from collections.abc import Collection
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.execution.arrays import Arr
from l2ejax.models.array_code import array_code
from l2ejax.models.base import Params
from l2ejax.models.families.elliptical import Elliptical, normal_points
from l2ejax.models.special import HALF_LOG_2PI, upper_gamma


@dataclass(frozen=True)
class MultivariateNormal(Elliptical):
    """The normal distribution of a vector, with mean `loc` and covariance `cov`."""

    matrix = "cov"
    rigid = True
    least_squares = True
    normal = True

    def log_height(self, params: Params, dimension: int) -> float:
        return -dimension * HALF_LOG_2PI

    def fall(self, params: Params, dimension: int, distance: Array) -> Array:
        return distance / 2

    def log_shrinkage(self, params: Params, dimension: int, alpha: Array) -> Array:
        return -dimension / 2 * jnp.log1p(alpha)

    def log_overlap(self, first: Params, second: Params) -> Array:
        """log ∫f₁f₂, which gives a mixture its closed form at α = 1."""
        joint = {"loc": first["loc"], "cov": first["cov"] + second["cov"]}
        return self.log_density(joint, second["loc"])

    def tilted_points(self, params: Params, alpha: Array, count: int) -> tuple[Array, Array]:
        factor = self.factor(params)
        points = normal_points(count, len(factor)) @ factor.T / jnp.sqrt(1 + alpha)
        return params["loc"] + points, jnp.full(count, -np.log(count))

    def tail_probability(self, params: Params, y: Array) -> Array:
        return upper_gamma(len(y) / 2, self.distance(params, y) / 2)

    def sample(self, params: Params, key: Array) -> Array:
        factor = self.factor(params)
        return params["loc"] + jax.random.normal(key, (len(factor),)) @ factor.T

    def working(self, params: Params, y: Arr) -> tuple[Arr, Arr]:
        return y - params["loc"], np.ones(())

    @array_code
    def start(self, y: Arr, weight: Arr, known: Params) -> Params:
        return self.moments(y, weight, known)

    def exact_start(self, fixed: Collection[str]) -> bool:
        return True
