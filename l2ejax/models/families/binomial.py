"""Binomial family."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints

from l2ejax.execution.arrays import Arr, library
from l2ejax.integrals import laws
from l2ejax.models import weighted
from l2ejax.models.array_code import array_code
from l2ejax.models.base import Parameter, Params
from l2ejax.models.families import counts
from l2ejax.models.families.count import Count
from l2ejax.models.links import inside, log_complement_of, log_of
from l2ejax.models.special import HALF_LOG_2PI, log_beta, whole_stirling_error


@dataclass(frozen=True)
class Binomial(Count):
    """Successes in `trials` trials: 1, unless `fixed` gives a number for all rows or for each."""

    parameters: ClassVar = {
        "prob": constraints.unit_interval,
        "trials": Parameter(constraints.nonnegative_integer, default=1.0),
    }
    linked = "prob"

    def bounds(self, params: Params) -> tuple[float, Any]:
        return 0.0, params["trials"]

    def log_density(self, params: Params, y: Array) -> Array:
        trials = jnp.asarray(params["trials"], float)
        k = jnp.clip(y, 0.0, trials)
        ways = _by_trials(params, lambda: _log_choose(trials, k), lambda: jnp.zeros_like(k))
        kernel = k * log_of(params, "prob") + (trials - k) * log_complement_of(params, "prob")
        return inside(k == y, ways + kernel)

    def log_peak(self, params: Params) -> Array:
        trials = params["trials"]
        return self.log_density(
            params, jnp.minimum(jnp.floor((trials + 1) * params["prob"]), trials)
        )

    def log_integral(self, params: Params, alpha: Array) -> Array:
        trials = jnp.asarray(params["trials"], float)
        success, failure = log_of(params, "prob"), log_complement_of(params, "prob")
        # The sum is symmetric, so count whichever outcome is rarer.
        rare = jnp.where(success < failure, success, failure)
        common = jnp.where(success < failure, failure, success)

        def single() -> Array:
            return trials * jnp.logaddexp((1 + alpha) * rare, (1 + alpha) * common)

        def grouped() -> Array:
            mean = jax.lax.stop_gradient(trials * jnp.exp(rare))
            k, step = counts.lattice(mean, jnp.sqrt(mean * (1 - mean / jnp.maximum(trials, 1))))
            ways = -_log_factorial(k) - _log_factorial(jnp.maximum(trials - k, 0.0))
            terms = (ways - ways[0]) + (k - k[0]) * (rare - common)
            terms = jnp.where(k <= trials, terms, -jnp.inf)
            terms -= jax.lax.stop_gradient(terms.max())
            total, powered = (jnp.log(jnp.exp(p * terms).sum()) for p in (1, 1 + alpha))
            return powered - (1 + alpha) * total - alpha * jnp.log(step)

        return _by_trials(params, grouped, single)

    def law(self, params: Params) -> laws.Law:
        trials, odds = params["trials"], params["prob"] / np.exp(log_complement_of(params, "prob"))
        mode = np.minimum((trials + 1) * params["prob"], trials)
        return laws.of_trials(lambda k: trials - k, odds, mode)

    def mean(self, params: Params) -> Array:
        return params["trials"] * params["prob"]

    def sample(self, params: Params, key: Array) -> Array:
        return jax.random.binomial(key, params["trials"], params["prob"])

    def guess(self, y: Arr, known: Params) -> Arr:
        return (y + 0.5) / (known.get("trials", 1.0) + 1)

    def working(self, params: Params, y: Arr) -> tuple[Arr, Arr]:
        xp, prob, trials = library(params, y), params["prob"], params["trials"]
        variance = prob * xp.exp(log_complement_of(params, "prob")) / trials
        return y / trials - prob, xp.sqrt(variance)

    @array_code
    def start(self, y: Arr, weight: Arr, known: Params) -> Params:
        trials = known.get("trials", 1.0)
        weight = weight * ((y >= 0) & (y <= trials))
        successes, failures = (weighted.mean_count(k, weight) for k in (y, trials - y))
        return {"prob": (successes / (successes + failures)).clip(max=1 - 1e-15)}

    def exact_start(self, fixed: Collection[str]) -> bool:
        return True


def _by_trials(params: Params, grouped: Callable[[], Array], single: Callable[[], Array]) -> Array:
    """A single trial needs far less work; and, if that is known when tracing, less compiling."""
    if isinstance(trials := params["trials"], float):
        return grouped() if trials > 1 else single()
    return jax.lax.cond(trials > 1, grouped, single)


def _log_choose(n: Array, k: Array) -> Array:
    return -log_beta(k + 1, n - k + 1) - jnp.log(n + 1)


def _log_factorial(k: Array) -> Array:
    """For whole k, at the cost of one logarithm."""
    x = k + 1
    return (x - 0.5) * jnp.log(x) - x + HALF_LOG_2PI + whole_stirling_error(x)
