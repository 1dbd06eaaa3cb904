"""Logistic family."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import logit

from l2ejax.execution.arrays import Arr, library
from l2ejax.models.base import Params
from l2ejax.models.families.incomplete import Tail, log_between, logistic_tail
from l2ejax.models.families.location_scale import LocationScale
from l2ejax.models.special import log_gamma


@dataclass(frozen=True)
class Logistic(LocationScale):
    """The logistic distribution, with mean `loc` and standard deviation `scale`·π/√3."""

    breaks = -23.0, -12.0, -6.0, -2.5, 0.0, 2.5, 6.0, 12.0, 23.0

    def log_height(self, params: Params) -> float:
        return -math.log(4)

    def fall(self, params: Params, z: Array) -> Array:
        size = jnp.where(z < 0, -z, z)
        return size + 2 * jnp.log1p(jnp.exp(-size)) - math.log(4)

    def log_shrinkage(self, params: Params, alpha: Array) -> Array:
        return 2 * log_gamma(1 + alpha) - log_gamma(2 + 2 * alpha) + alpha * math.log(4)

    def pull(self, params: Params, z: Arr) -> Arr:
        size = abs(z).clip(min=1e-8)
        return library(z).tanh(size / 2) / size

    def log_within(self, params: Params, low: Any, high: Any, alpha: Any) -> tuple[Any, Any]:
        def between(tail: Tail) -> Array:
            return log_between(tail, (low, high), params["loc"], params["scale"])

        power = self.log_integral(params, alpha) + between(partial(logistic_tail, alpha))
        return between(lambda z: (-jax.nn.softplus(jnp.where(z < 0, -z, z)), z < 0)), power

    def tail_probability(self, params: Params, y: Array) -> Array:
        return 2 * jax.nn.sigmoid(-jnp.abs(self.standardise(params, y)))

    def quantile(self, params: Params, probability: Array) -> Array:
        return params["loc"] + params["scale"] * logit(probability)

    def sample(self, params: Params, key: Array) -> Array:
        return params["loc"] + params["scale"] * jax.random.logistic(key)
