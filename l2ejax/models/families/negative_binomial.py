"""Negative binomial family."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import constraints

from l2ejax.execution.arrays import Arr, library
from l2ejax.integrals import laws
from l2ejax.models import weighted
from l2ejax.models.array_code import array_code
from l2ejax.models.base import Params
from l2ejax.models.families import counts
from l2ejax.models.families.count import Count
from l2ejax.models.links import inside, log_of
from l2ejax.models.special import HALF_LOG_2PI, stirling_error, stirling_series

_DEPTH = 24.0  # the sum leaves out tails of mass exp(−_DEPTH)
_POISSON = 1e-30
"""A dispersion that stands for 0."""


@dataclass(frozen=True)
class NegativeBinomial(Count):
    """Counts with variance `mean` + `dispersion`·`mean`². Dispersion 0 is the Poisson limit."""

    parameters: ClassVar = {"mean": constraints.positive, "dispersion": constraints.positive}
    linked = "mean"

    def _log_term(self, params: Params, k: Any, large: bool) -> Array:
        dispersion, error = params["dispersion"], stirling_series if large else stirling_error
        mean, size = params["mean"], 1 / dispersion
        growth, log_next = jnp.log1p(k * dispersion), jnp.log(k + 1)
        spread = jnp.log1p(mean * dispersion)
        # A large k multiplies the log of a ratio near 1, which needs the digits of its excess.
        change = jnp.exp(-spread) * ((1 - dispersion) * mean * (1 / (k + 1)) - 1)
        near = abs(change) < 0.5
        log_ratio = growth - spread + log_of(params, "mean") - log_next
        log_ratio = jnp.where(near, jnp.log1p(jnp.where(near, change, 0.0)), log_ratio)
        main = size * (growth - spread) + k * log_ratio
        constant = 1 - HALF_LOG_2PI - stirling_error(size)
        return main - (growth + log_next) / 2 + error(size + k) - error(k + 1) + constant

    def log_density(self, params: Params, y: Array) -> Array:
        return inside(y >= 0, self._log_term(params, jnp.maximum(y, 0.0), False))

    def log_peak(self, params: Params) -> Array:
        mode = jnp.floor(params["mean"] * jnp.maximum(1 - params["dispersion"], 0.0))
        return self.log_density(params, mode)

    def terms(self, params: Params, alpha: Array) -> tuple[Array, Array]:
        depth = _DEPTH / (1 + 0.75 * alpha)
        ends = counts.enclosure(params["mean"], params["dispersion"], depth)
        return counts.long_tailed_terms(0, *ends)

    def log_integral(self, params: Params, alpha: Array) -> Array:
        log_term = partial(self._log_term, params)
        return counts.long_tailed_sum(log_term, self.terms(params, alpha), alpha)

    def log_within(self, params: Params, low: Any, high: Any, alpha: Any) -> tuple[Any, Any]:
        shape = log_of(params, "mean"), params["dispersion"]
        return counts.sums_within(partial(self.log_density, params), *shape, (low, high), alpha)

    def law(self, params: Params) -> laws.Law:
        mean, dispersion = params["mean"], params["dispersion"].clip(min=_POISSON)
        mode = mean * (1 - dispersion).clip(min=0)
        return laws.of_trials(lambda _: 1 / dispersion, mean * dispersion, mode)

    def mean(self, params: Params) -> Array:
        return params["mean"]

    def stein_kernel(self, params: Params, y: Array) -> Array:
        return y * (1 + params["mean"] * params["dispersion"])

    def sample(self, params: Params, key: Array) -> Array:
        first, second = jax.random.split(key)
        factor = params["dispersion"] * jax.random.gamma(first, 1 / params["dispersion"])
        return counts.poisson_draw(second, params["mean"] * factor)

    def working(self, params: Params, y: Arr) -> tuple[Arr, Arr]:
        mean = params["mean"]
        return y - mean, library(mean).sqrt(mean * (1 + params["dispersion"] * mean))

    @array_code
    def start(self, y: Arr, weight: Arr, known: Params) -> Params:
        weight = weight * (y >= 0)
        if (mean := known.get("mean")) is None:
            mean = weighted.positive(weighted.mean_count(y, weight))[..., None]
        level = weighted.positive(weighted.average(mean, weight))
        excess = weighted.average((y - mean) ** 2 / mean, weight) - 1
        return {"mean": mean[..., 0], "dispersion": (excess / level).clip(0.1 / (1 + level), 100.0)}
