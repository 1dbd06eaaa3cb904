"""Laplace family."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from l2ejax.execution.arrays import Arr
from l2ejax.models import weighted
from l2ejax.models.base import Params
from l2ejax.models.families.incomplete import laplace_tail, log_between
from l2ejax.models.families.location_scale import LocationScale


@dataclass(frozen=True)
class Laplace(LocationScale):
    """The double exponential distribution, exp(−|y − loc|/scale)/(2·scale)."""

    smooth = False
    breaks = -23.0, -11.0, -5.0, -2.0, 0.0, 2.0, 5.0, 11.0, 23.0

    def log_height(self, params: Params) -> float:
        return -math.log(2)

    def fall(self, params: Params, z: Array) -> Array:
        return z * jnp.sign(z)  # slope 0 at the kink, where abs has slope 1

    def log_shrinkage(self, params: Params, alpha: Array) -> Array:
        return -jnp.log1p(alpha)

    def pull(self, params: Params, z: Arr) -> Arr:
        return 1 / abs(z).clip(min=1e-4)

    def log_within(self, params: Params, low: Any, high: Any, alpha: Any) -> tuple[Any, Any]:
        between = partial(log_between, laplace_tail, (low, high), params["loc"])
        power = self.log_integral(params, alpha) + between(params["scale"] / (1 + alpha))
        return between(params["scale"]), power

    def tail_probability(self, params: Params, y: Array) -> Array:
        return jnp.exp(-jnp.abs(self.standardise(params, y)))

    def quantile(self, params: Params, probability: Array) -> Array:
        size = -jnp.log(2 * jnp.minimum(probability, 1 - probability))
        return params["loc"] + params["scale"] * jnp.where(probability < 0.5, -size, size)

    def sample(self, params: Params, key: Array) -> Array:
        return params["loc"] + params["scale"] * jax.random.laplace(key)

    def start_scale(self, params: Params, residual: Arr, weight: Arr) -> Arr:
        return weighted.average(abs(residual), weight)

    def exact_start(self, fixed: Collection[str]) -> bool:
        return True
