"""Gumbel family."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.execution.arrays import Arr, library
from l2ejax.models import weighted
from l2ejax.models.base import Params
from l2ejax.models.families.incomplete import log_extreme_between
from l2ejax.models.families.location_scale import LocationScale
from l2ejax.models.special import extreme_value_tail, log_gamma


@dataclass(frozen=True)
class Gumbel(LocationScale):
    """The distribution of maxima, exp(−z − e⁻ᶻ)/scale with z = (y − loc)/scale."""

    symmetric = False
    breaks = -3.2, -2.2, -1.2, 0.0, 1.5, 3.5, 7.0, 13.0, 23.0

    def log_height(self, params: Params) -> float:
        return -1.0

    def fall(self, params: Params, z: Array) -> Array:
        return z + jnp.expm1(-z)

    def log_shrinkage(self, params: Params, alpha: Array) -> Array:
        return log_gamma(1 + alpha) - (1 + alpha) * jnp.log1p(alpha) + alpha

    def log_within(self, params: Params, low: Any, high: Any, alpha: Any) -> tuple[Any, Any]:
        share, power = log_extreme_between((-high, -low), -params["loc"], params["scale"], alpha)
        return share, self.log_integral(params, alpha) + power

    def tail_probability(self, params: Params, y: Array) -> Array:
        return extreme_value_tail(-self.standardise(params, y), 1.0)

    def mean(self, params: Params) -> Array:
        return params["loc"] + np.euler_gamma * params["scale"]

    def quantile(self, params: Params, probability: Array) -> Array:
        return params["loc"] - params["scale"] * jnp.log(-jnp.log(probability))

    def sample(self, params: Params, key: Array) -> Array:
        return params["loc"] + params["scale"] * jax.random.gumbel(key)

    def working(self, params: Params, y: Arr) -> tuple[Arr, Arr]:
        z = self.standardise(params, y).clip(min=-3.0)
        return -params["scale"] * library(z).expm1(-z), params["scale"]

    def start_loc(self, y: Arr, weight: Arr, known: Params) -> Arr:
        mean = weighted.average(y, weight)
        if "scale" in known:
            return mean - np.euler_gamma * weighted.average(known["scale"], weight)
        scale = weighted.root_mean_square(y - mean[..., None], weight) * math.sqrt(6) / math.pi
        return mean - np.euler_gamma * scale

    def start_scale(self, params: Params, residual: Arr, weight: Arr) -> Arr:
        second_moment = math.pi**2 / 6 + np.euler_gamma**2
        return weighted.root_mean_square(residual, weight) / math.sqrt(second_moment)
