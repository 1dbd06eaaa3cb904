"""Cauchy family."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from l2ejax.execution.arrays import Arr
from l2ejax.models.base import Params
from l2ejax.models.families.location_scale import LocationScale
from l2ejax.models.special import log1p_square, log_gamma


@dataclass(frozen=True)
class Cauchy(LocationScale):
    """The Cauchy distribution, with median `loc` and quartiles `loc` ± `scale`."""

    def log_height(self, params: Params) -> float:
        return -math.log(math.pi)

    def fall(self, params: Params, z: Array) -> Array:
        return log1p_square(z)

    def log_shrinkage(self, params: Params, alpha: Array) -> Array:
        return log_gamma(alpha + 0.5) - log_gamma(alpha + 1) - math.lgamma(0.5)

    def pull(self, params: Params, z: Arr) -> Arr:
        return 2 / (1 + z**2)

    def tail_probability(self, params: Params, y: Array) -> Array:
        return jnp.arctan2(1.0, jnp.abs(self.standardise(params, y))) * (2 / math.pi)

    def quantile(self, params: Params, probability: Array) -> Array:
        return params["loc"] - params["scale"] / jnp.tan(math.pi * probability)

    def sample(self, params: Params, key: Array) -> Array:
        return params["loc"] + params["scale"] * jax.random.cauchy(key)
