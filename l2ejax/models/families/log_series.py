"""Logarithmic series family."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import constraints

from l2ejax.execution.arrays import Arr, library, repeated
from l2ejax.models import weighted
from l2ejax.models.array_code import array_code
from l2ejax.models.base import Params
from l2ejax.models.families import counts
from l2ejax.models.families.count import Count
from l2ejax.models.links import inside, log_complement_of, log_of


@dataclass(frozen=True)
class LogSeries(Count):
    """Fisher's distribution on 1, 2, …, with probabilities proportional to `prob`ᵏ/k."""

    parameters: ClassVar = {"prob": constraints.unit_interval}
    linked = "prob"

    def bounds(self, params: Params) -> tuple[float, float]:
        return 1.0, math.inf

    def _normaliser(self, params: Params) -> Arr:
        return library(params).maximum(-log_complement_of(params, "prob"), 1e-100)

    def _log_term(self, params: Params, k: Any) -> Array:
        return self.log_peak(params) + (k - 1) * log_of(params, "prob") - jnp.log(k)

    def log_density(self, params: Params, y: Array) -> Array:
        return inside(y >= 1, self._log_term(params, jnp.maximum(y, 1.0)))

    def log_peak(self, params: Params) -> Array:
        total = self._normaliser(params)
        return jnp.log(-jnp.expm1(-total)) - jnp.log(total)

    def terms(self, params: Params, alpha: Array) -> tuple[Array, Array]:
        return counts.long_tailed_terms(1, 1.0, 26 / -jnp.minimum(log_of(params, "prob"), -1e-100))

    def log_integral(self, params: Params, alpha: Array) -> Array:
        terms = self.terms(params, alpha)
        return counts.long_tailed_sum(lambda k, _: self._log_term(params, k), terms, alpha)

    def mean(self, params: Params) -> Arr:
        total = self._normaliser(params)
        return library(total).expm1(total) / total

    def sample(self, params: Params, key: Array) -> Array:
        # A geometric variable whose probability of success is (1 − prob)^U.
        first, second = jax.random.split(key)
        failure = jnp.log1p(-jnp.exp(-self._normaliser(params) * jax.random.uniform(first)))
        return 1 + jnp.floor(jax.random.exponential(second) / -failure)

    def guess(self, y: Arr, known: Params) -> Arr:
        return library(y).where(y >= 1, _prob(y.clip(min=1.0) - 0.5), math.nan)

    def working(self, params: Params, y: Arr) -> tuple[Arr, Arr]:
        xp, prob, mean = library(params, y), params["prob"], self.mean(params)
        variance = mean * xp.maximum(xp.exp(self._normaliser(params)) - mean, prob / 2)
        return (y - mean) * prob / variance, prob / xp.sqrt(variance)

    @array_code
    def start(self, y: Arr, weight: Arr, known: Params) -> Params:
        return {"prob": _prob(weighted.mean_count(y - 1, weight))}

    def exact_start(self, fixed: Collection[str]) -> bool:
        return True


def _prob(excess: Arr) -> Arr:
    """The `prob` whose mean is 1 + `excess`, by Newton's method in −log(1 − prob)."""
    xp = library(excess)
    target = xp.log1p(excess.clip(1e-7, 1e13))

    def newton(total: Arr) -> Arr:
        slope = -1 / xp.expm1(-total) - 1 / total
        return total - (xp.log(xp.expm1(total) / total) - target) / slope

    return -xp.expm1(-repeated(newton, 2 * target, 5))
