"""Poisson family."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints
from scipy import special

from l2ejax.execution.arrays import Arr, library
from l2ejax.integrals import laws
from l2ejax.models import weighted
from l2ejax.models.array_code import array_code
from l2ejax.models.base import Params
from l2ejax.models.families import counts
from l2ejax.models.families.count import Count
from l2ejax.models.links import inside, log_of
from l2ejax.models.special import HALF_LOG_2PI, log_gamma_kernel, whole_stirling_error

# Between these log rates the sum is a piecewise polynomial, and beyond them a series.
_LOW, _HIGH, _PANELS, _DEGREE = -5.5, 5.5, 20, 9


@dataclass(frozen=True)
class Poisson(Count):
    """The Poisson distribution with mean `rate`."""

    parameters: ClassVar = {"rate": constraints.positive}
    linked = "rate"

    def log_density(self, params: Params, y: Array) -> Array:
        log_rate, shape = log_of(params, "rate"), jnp.maximum(y, 0.0) + 1
        kernel = log_gamma_kernel(shape, log_rate - jnp.log(shape), whole_stirling_error)
        return inside(y >= 0, kernel - log_rate)

    def log_peak(self, params: Params) -> Array:
        return self.log_density(params, jnp.floor(params["rate"]))

    def log_integral(self, params: Params, alpha: Array) -> Array:
        """To about 1e-10. The costly part depends on α alone, so rows share it."""
        t = log_of(params, "rate")
        position = (jnp.clip(t, _LOW - 1, _HIGH + 1) - _LOW) * (_PANELS / (_HIGH - _LOW))
        panel = jnp.clip(jnp.floor(position), 0, _PANELS - 1)
        table = _coefficients(alpha).at[:, panel.astype(int)].get(mode="promise_in_bounds")
        x, middle = 2 * (position - panel) - 1, table[0]
        for degree in range(1, _DEGREE + 1):
            middle = middle * x + table[degree]
        small = _at_small_rate(jnp.minimum(t, 0.0), 1 + alpha)
        large = _at_large_rate(jnp.maximum(t, 0.0), 1 + alpha)
        return jnp.where(t < _LOW, small, jnp.where(t > _HIGH, large, middle))

    def log_within(self, params: Params, low: Any, high: Any, alpha: Any) -> tuple[Any, Any]:
        log_term = partial(self.log_density, params)
        return counts.sums_within(log_term, log_of(params, "rate"), 0.0, (low, high), alpha)

    def law(self, params: Params) -> laws.Law:
        rate = params["rate"]
        return laws.of_counts(
            lambda k: special.pdtr(k, rate), lambda k: special.pdtrc(k, rate), rate
        )

    def mean(self, params: Params) -> Array:
        return params["rate"]

    def stein_kernel(self, params: Params, y: Array) -> Array:
        return y

    def sample(self, params: Params, key: Array) -> Array:
        return counts.poisson_draw(key, params["rate"])

    def working(self, params: Params, y: Arr) -> tuple[Arr, Arr]:
        return y - params["rate"], library(params).sqrt(params["rate"])

    @array_code
    def start(self, y: Arr, weight: Arr, known: Params) -> Params:
        return {"rate": weighted.mean_count(y, weight)}

    def exact_start(self, fixed: Collection[str]) -> bool:
        return True


def _at_small_rate(log_rate: Array, power: Array) -> Array:
    z = jnp.exp(power * log_rate)
    second, third = 2**-power, 6**-power
    series = z * (1 + z * (second - 1 / 2 + z * (third - second + 1 / 3)))
    return series - power * jnp.exp(log_rate)


def _at_large_rate(log_rate: Array, power: Array) -> Array:
    """The expansion of the Conway–Maxwell–Poisson normalising constant, in logarithms."""
    u, square = jnp.exp(-log_rate) / power, power**2
    series = (square - 1) * u * (1 / 24 + u * (1 / 48 + u * (161 - 9 * square) / 5760))
    return series - (power - 1) * (HALF_LOG_2PI + log_rate / 2) - jnp.log(power) / 2


def _coefficients(alpha: Array) -> Array:
    """Each panel's polynomial, highest degree first: shape (degree + 1, panels)."""
    log_terms, top, log_step, fit = _grid()
    sums = jnp.exp((1 + alpha) * log_terms).sum(0)
    return jax.lax.optimization_barrier(fit @ (jnp.log(sums) + (1 + alpha) * top + log_step))


@cache
def _grid() -> tuple[np.ndarray, ...]:
    x = np.cos(np.pi * np.arange(_DEGREE + 1) / _DEGREE)
    log_rate = _LOW + (np.arange(_PANELS) + (x[:, None] + 1) / 2) * (_HIGH - _LOW) / _PANELS
    rate = np.exp(log_rate)[..., None]
    k, step = counts.lattice(rate, np.sqrt(rate), np)
    log_f = k * log_rate[..., None] - special.gammaln(k + 1)
    log_f -= special.logsumexp(log_f, axis=-1, b=step, keepdims=True)
    top = log_f.max(-1)
    relative = np.moveaxis(log_f, -1, 0) - top
    return relative.copy(), top, np.log(step[..., 0]), np.linalg.inv(np.vander(x))
