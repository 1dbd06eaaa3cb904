"""Normal family, with mean `loc` and standard deviation `scale`."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import erfc, ndtri
from scipy import special

from l2ejax.execution.arrays import Arr
from l2ejax.integrals.laws import Law
from l2ejax.models import weighted
from l2ejax.models.base import Params
from l2ejax.models.families.incomplete import log_between, normal_tail
from l2ejax.models.families.location_scale import LocationScale
from l2ejax.models.special import HALF_LOG_2PI


@dataclass(frozen=True)
class Normal(LocationScale):
    """The normal distribution, with mean `loc` and standard deviation `scale`."""

    least_squares = True
    breaks = -6.6, -4.4, -2.8, -1.4, 0.0, 1.4, 2.8, 4.4, 6.6

    def log_height(self, params: Params) -> float:
        return -HALF_LOG_2PI

    def fall(self, params: Params, z: Array) -> Array:
        return 0.5 * z**2

    def log_shrinkage(self, params: Params, alpha: Array) -> Array:
        return -0.5 * jnp.log1p(alpha)

    def log_overlap(self, first: Params, second: Params) -> Array:
        """log ∫f₁f₂, which gives a mixture its closed form at α = 1."""
        joint = {"loc": first["loc"], "scale": jnp.hypot(first["scale"], second["scale"])}
        return self.log_density(joint, second["loc"])

    def log_within(self, params: Params, low: Any, high: Any, alpha: Any) -> tuple[Any, Any]:
        between = partial(log_between, normal_tail, (low, high), params["loc"])
        power = self.log_integral(params, alpha) + between(params["scale"] / jnp.sqrt(1 + alpha))
        return between(params["scale"]), power

    def tail_probability(self, params: Params, y: Array) -> Array:
        return erfc(jnp.abs(self.standardise(params, y)) / math.sqrt(2))

    def law(self, params: Params) -> Law:
        loc, scale = params["loc"], params["scale"]
        return Law(
            lambda y: special.ndtr((y - loc) / scale),
            lambda probability: loc + scale * special.ndtri(probability),
        )

    def quantile(self, params: Params, probability: Array) -> Array:
        return params["loc"] + params["scale"] * ndtri(probability)

    def stein_kernel(self, params: Params, y: Array) -> Array:
        return params["scale"] ** 2

    def sample(self, params: Params, key: Array) -> Array:
        return params["loc"] + params["scale"] * jax.random.normal(key)

    def start_loc(self, y: Arr, weight: Arr, known: Params) -> Arr:
        if "scale" in known:
            weight = weighted.precision(known["scale"], weight)
        return weighted.average(y, weight)

    def start_scale(self, params: Params, residual: Arr, weight: Arr) -> Arr:
        return weighted.root_mean_square(residual, weight)

    def exact_start(self, fixed: Collection[str]) -> bool:
        return True
