"""Gamma family."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints
from scipy.special import gammainc, gammaincinv

from l2ejax.execution.arrays import Arr, library, repeated
from l2ejax.integrals.laws import Law
from l2ejax.models import weighted
from l2ejax.models.array_code import array_code, special
from l2ejax.models.base import Model, Params
from l2ejax.models.links import Linkable, inside, log_of
from l2ejax.models.numeric import STRETCHED
from l2ejax.models.special import level_pair, log_gamma_kernel, upper_gamma


@dataclass(frozen=True)
class Gamma(Linkable):
    """The gamma distribution, with mean `shape`·`scale`.

    ∫f^(1+α) is infinite when `shape` ≤ α/(1+α). A regression links the mean and keeps `shape`.
    """

    parameters: ClassVar = {"shape": constraints.positive, "scale": constraints.positive}
    linked = "mean"
    scaling_link = "log"
    stretchable = "log"

    def log_mean(self, params: Params) -> Arr:
        return log_of(params, "shape") + log_of(params, "scale")

    def bounds(self, params: Params) -> tuple[float, float]:
        return 0.0, math.inf

    def log_density(self, params: Params, y: Array) -> Array:
        log_mean = self.log_mean(params)
        log_y = jnp.where(y > 0, jnp.log(jnp.where(y > 0, y, 1.0)), log_mean)
        return inside(y > 0, log_gamma_kernel(params["shape"], log_y - log_mean) - log_y)

    def log_peak(self, params: Params) -> Array:
        """Below shape 1 the density has no peak, and a point in its body stands in."""
        shape = params["shape"]
        ratio = jnp.abs(shape - 1) / jnp.maximum(shape, 1.0)
        log_ratio = jnp.log(jnp.maximum(ratio, 1e-16))
        return log_gamma_kernel(shape, log_ratio) - log_ratio - self.log_mean(params)

    def log_integral(self, params: Params, alpha: Array) -> Array:
        # f^(1+α) is a multiple of another gamma density: compare the two at the latter's mean.
        shape, own_scale = params["shape"], 1 - params.get(STRETCHED, 0)
        tilted = shape + alpha * (shape - own_scale)
        finite, tilted = tilted > 0, jnp.where(tilted > 0, tilted, 1.0)
        log_ratio = own_scale * jnp.log(tilted / ((1 + alpha) * shape))
        own, other = log_gamma_kernel(jnp.stack([shape, tilted]), jnp.stack([log_ratio, 0.0]))
        value = (1 + alpha) * own - other - alpha * own_scale * (log_ratio + self.log_mean(params))
        return jnp.where(finite, value, jnp.inf)

    @array_code  # JAX's incomplete gamma functions take a second to compile
    def tail_probability(self, params: Params, y: Arr) -> Arr:
        xp, shape = library(params, y), params["shape"]
        log_x = xp.log(xp.maximum(y, 1e-300)) + xp.log(shape) - self.log_mean(params)
        mode = xp.where(shape > 1, shape - 1, 1.0)
        low, high = level_pair(log_x - xp.log(mode))
        left = xp.where(shape > 1, special(low).gammainc(shape, mode * xp.exp(low)), 0.0)
        right = upper_gamma(shape, xp.where(shape > 1, mode * xp.exp(high), xp.exp(log_x)))
        return xp.where(y > 0, left + right, 0.0)

    def law(self, params: Params) -> Law:
        shape, scale = params["shape"], np.exp(self.log_mean(params)) / params["shape"]
        return Law(
            lambda y: gammainc(shape, y.clip(min=0) / scale),
            lambda probability: scale * gammaincinv(shape, probability),
        )

    def mean(self, params: Params) -> Array:
        return jnp.exp(self.log_mean(params))

    def sample(self, params: Params, key: Array) -> Array:
        return self.mean(params) / params["shape"] * jax.random.gamma(key, params["shape"])

    def regressed(self) -> Model:
        return GammaByMean(resolution=self.resolution)

    @array_code
    def start(self, y: Arr, weight: Arr, known: Params) -> Params:
        xp, weight = library(y, weight, known), weight * (y > 0)
        if "scale" in known:  # an approximate inverse of the digamma function
            level = weighted.average(xp.log(y) - xp.log(known["scale"]), weight)
            shape = xp.where(level > -2.22, xp.exp(level) + 0.5, -1 / (level + np.euler_gamma))
            return {"shape": weighted.positive(shape), "scale": known["scale"][..., 0]}
        mean = weighted.positive(weighted.average(y, weight))
        if "shape" in known:
            shape = weighted.average(known["shape"], weight)
        else:
            shape = _shape(y, weight, mean[..., None])
        return {"shape": shape, "scale": mean / weighted.positive(shape)}

    def exact_start(self, fixed: Collection[str]) -> bool:
        return "scale" not in fixed


@dataclass(frozen=True)
class GammaByMean(Gamma):
    """The gamma distribution by its `mean` and `shape`."""

    parameters: ClassVar = {"mean": constraints.positive, "shape": constraints.positive}

    def log_mean(self, params: Params) -> Array:
        return log_of(params, "mean")

    def working(self, params: Params, y: Arr) -> tuple[Arr, Arr]:
        return y - params["mean"], params["mean"] / library(params).sqrt(params["shape"])

    @array_code
    def start(self, y: Arr, weight: Arr, known: Params) -> Params:
        weight = weight * (y > 0)
        if (mean := known.get("mean")) is None:
            mean = weighted.positive(weighted.average(y, weight))[..., None]
        return {"mean": mean[..., 0], "shape": _shape(y, weight, mean)}


def _shape(y: Arr, weight: Arr, mean: Arr) -> Arr:
    """Solve log k − ψ(k) = gap. The left side is nearly proportional to 1/k."""
    xp = library(y, weight, mean)
    log_ratio = xp.minimum(xp.log(y) - xp.log(mean), 300.0)
    gap = weighted.average(xp.expm1(log_ratio) - log_ratio, weight).clip(1e-12, 1e6)

    def step(k: Arr) -> Arr:
        return xp.where(k > 1e3, 0.5 + 1 / (12 * k), k * (xp.log(k) - special(k).digamma(k))) / gap

    return repeated(step, 0.6 / gap, 12)
