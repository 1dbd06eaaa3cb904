"""Exponential power family, in the form of Vandev and Neykov."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import constraints

from l2ejax.execution.arrays import Arr, library
from l2ejax.models import weighted
from l2ejax.models.base import Params
from l2ejax.models.families.location_scale import LocationScale
from l2ejax.models.special import log_gamma, upper_gamma


@dataclass(frozen=True)
class ExponentialPower(LocationScale):
    """exp(−|z|^power/2) / (2^(1 + 1/power)·Γ(1 + 1/power)·scale), with z = (y − loc)/scale.

    Power 2 is the normal distribution, and power 1 is Laplace's with twice the scale.
    """

    parameters: ClassVar = {**LocationScale.parameters, "power": constraints.positive}
    shapes: ClassVar = {"power": 2.0}
    smooth = False

    def log_height(self, params: Params) -> Array:
        order = 1 + 1 / params["power"]
        return -order * math.log(2) - log_gamma(order)

    def fall(self, params: Params, z: Array) -> Array:
        log_size = jnp.log(jnp.where(z == 0, 1.0, jnp.abs(z)))
        return jnp.where(z == 0, 0.0, 0.5 * jnp.exp(params["power"] * log_size))

    def log_shrinkage(self, params: Params, alpha: Array) -> Array:
        return -jnp.log1p(alpha) / params["power"]

    def working(self, params: Params, y: Arr) -> tuple[Arr, Arr]:
        xp = library(params, y)
        size = abs(self.standardise(params, y)).clip(1e-4, 1e20)
        # Past power 2 plain reweighting overshoots, and this factor makes it Newton's method.
        residual = (y - params["loc"]) / xp.maximum(params["power"] - 1, 1.0)
        return residual, params["scale"] * size ** (1 - xp.minimum(params["power"], 10.0) / 2)

    def tail_probability(self, params: Params, y: Array) -> Array:
        fall = self.fall(params, self.standardise(params, y))
        return upper_gamma(1 / params["power"], fall)

    def sample(self, params: Params, key: Array) -> Array:
        first, second = jax.random.split(key)
        reach = (2 * jax.random.gamma(first, 1 + 1 / params["power"])) ** (1 / params["power"])
        return params["loc"] + params["scale"] * reach * jax.random.uniform(second, minval=-1.0)

    def start_scale(self, params: Params, residual: Arr, weight: Arr) -> Arr:
        power = weighted.average(params["power"], weight)
        largest = weighted.positive(weighted.largest(abs(residual), weight, 0.0))
        relative = (abs(residual) / largest[..., None]).clip(max=1.0)
        moment = weighted.average(relative ** power[..., None], weight)
        return largest * (power / 2 * moment) ** (1 / power)

    def exact_start(self, fixed: Collection[str]) -> bool:
        return "loc" in fixed and "power" in fixed
