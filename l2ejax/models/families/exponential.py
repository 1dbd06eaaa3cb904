"""Exponential family of waiting times."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import constraints

from l2ejax.execution.arrays import Arr
from l2ejax.models import weighted
from l2ejax.models.array_code import array_code
from l2ejax.models.base import Params
from l2ejax.models.families.incomplete import exponential_tail, log_between, log_ends
from l2ejax.models.links import Linkable, inside, log_of


@dataclass(frozen=True)
class Exponential(Linkable):
    """The exponential distribution with mean `scale`."""

    parameters: ClassVar = {"scale": constraints.positive}
    linked = "scale"
    scaling_link = "log"

    def bounds(self, params: Params) -> tuple[float, float]:
        return 0.0, math.inf

    def log_density(self, params: Params, y: Array) -> Array:
        peak = self.log_peak(params)
        return inside(y >= 0, peak - jnp.maximum(y, 0.0) * jnp.exp(peak))

    def log_peak(self, params: Params) -> Array:
        return -log_of(params, "scale")

    def log_integral(self, params: Params, alpha: Array) -> Array:
        return alpha * self.log_peak(params) - jnp.log1p(alpha)

    def log_within(self, params: Params, low: Any, high: Any, alpha: Any) -> tuple[Any, Any]:
        between = partial(log_between, exponential_tail, log_ends(low, high), scale=1.0)
        tilted = between(log_of(params, "scale") - jnp.log1p(alpha))
        return between(log_of(params, "scale")), self.log_integral(params, alpha) + tilted

    def tail_probability(self, params: Params, y: Array) -> Array:
        return jnp.exp(self.log_density(params, y) - self.log_peak(params))

    def mean(self, params: Params) -> Array:
        return params["scale"]

    def quantile(self, params: Params, probability: Array) -> Array:
        return -params["scale"] * jnp.log1p(-probability)

    def stein_kernel(self, params: Params, y: Array) -> Array:
        return y * params["scale"]

    def sample(self, params: Params, key: Array) -> Array:
        return params["scale"] * jax.random.exponential(key)

    def working(self, params: Params, y: Arr) -> tuple[Arr, Arr]:
        return y - params["scale"], params["scale"]

    @array_code
    def start(self, y: Arr, weight: Arr, known: Params) -> Params:
        return {"scale": weighted.positive(weighted.average(y, weight * (y >= 0)))}

    def exact_start(self, fixed: Collection[str]) -> bool:
        return True
