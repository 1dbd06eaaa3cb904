"""Geometric family."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import constraints

from l2ejax.execution.arrays import Arr, library
from l2ejax.models import weighted
from l2ejax.models.array_code import array_code
from l2ejax.models.base import Model, Params
from l2ejax.models.families.count import Count
from l2ejax.models.links import inside, log_of


@dataclass(frozen=True)
class Geometric(Count):
    """The number of failures before the first success. A regression links the mean."""

    parameters: ClassVar = {"prob": constraints.unit_interval}
    linked = "mean"

    def logs(self, params: Params) -> tuple[Array, Array]:
        """The log probabilities of success and of failure."""
        return jnp.log(params["prob"]), jnp.log1p(-params["prob"])

    def log_density(self, params: Params, y: Array) -> Array:
        success, failure = self.logs(params)
        return inside(y >= 0, success + jnp.maximum(y, 0.0) * failure)

    def log_peak(self, params: Params) -> Array:
        return self.logs(params)[0]

    def log_integral(self, params: Params, alpha: Array) -> Array:
        success, failure = self.logs(params)
        return (1 + alpha) * success - jnp.log(-jnp.expm1((1 + alpha) * failure))

    def tail_probability(self, params: Params, y: Array) -> Array:
        return jnp.exp(self.log_density(params, y) - self.log_peak(params))

    def mean(self, params: Params) -> Array:
        success, failure = self.logs(params)
        return jnp.exp(failure - success)

    def quantile(self, params: Params, probability: Array) -> Array:
        return jnp.maximum(jnp.ceil(jnp.log1p(-probability) / self.logs(params)[1]) - 1, 0.0)

    def sample(self, params: Params, key: Array) -> Array:
        return jnp.floor(jax.random.exponential(key) / -self.logs(params)[1])

    def regressed(self) -> Model:
        return GeometricByMean(resolution=self.resolution)

    @array_code
    def start(self, y: Arr, weight: Arr, known: Params) -> Params:
        return {"prob": 1 / (1 + weighted.mean_count(y, weight).clip(1e-15, 1e140))}

    def exact_start(self, fixed: Collection[str]) -> bool:
        return True


@dataclass(frozen=True)
class GeometricByMean(Geometric):
    """The geometric distribution by its `mean`."""

    parameters: ClassVar = {"mean": constraints.positive}

    def logs(self, params: Params) -> tuple[Array, Array]:
        log_mean = log_of(params, "mean")
        return jax.nn.log_sigmoid(-log_mean), jax.nn.log_sigmoid(log_mean)

    def working(self, params: Params, y: Arr) -> tuple[Arr, Arr]:
        return y - params["mean"], library(params).sqrt(params["mean"] * (1 + params["mean"]))

    @array_code
    def start(self, y: Arr, weight: Arr, known: Params) -> Params:
        return {"mean": weighted.mean_count(y, weight)}
