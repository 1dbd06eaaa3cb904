"""Beta family."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import betainc
from numpyro.distributions import constraints
from scipy import special

from l2ejax.execution.arrays import Arr, library
from l2ejax.integrals.laws import Law
from l2ejax.models import weighted
from l2ejax.models.array_code import array_code
from l2ejax.models.base import Model, Params
from l2ejax.models.links import Linkable, inside, log_complement_of
from l2ejax.models.numeric import STRETCHED
from l2ejax.models.special import log_beta


@dataclass(frozen=True)
class Beta(Linkable):
    """The beta distribution on (0, 1), with mean a/(a + b).

    ∫f^(1+α) is infinite when `a` or `b` is at most α/(1+α). A regression links the mean and keeps
    `precision`, which is a + b.
    """

    parameters: ClassVar = {"a": constraints.positive, "b": constraints.positive}
    linked = "mean"
    stretchable = "logit"

    def shapes(self, params: Params) -> tuple[Any, Any]:
        return params["a"], params["b"]

    def bounds(self, params: Params) -> tuple[float, float]:
        return 0.0, 1.0

    def log_density(self, params: Params, y: Array) -> Array:
        a, b = self.shapes(params)
        interior = (y > 0) & (y < 1)
        y = jnp.where(interior, y, 0.5)
        return inside(interior, (a - 1) * jnp.log(y) + (b - 1) * jnp.log1p(-y) - log_beta(a, b))

    def log_peak(self, params: Params) -> Array:
        """With a shape below 1 the density has no peak, and a point in its body stands in."""
        a, b = self.shapes(params)
        left, right = (jnp.abs(k - 1) * jnp.minimum(k, 1.0) + 1e-16 for k in (a, b))
        kernel = (a - 1) * jnp.log(left / (left + right)) + (b - 1) * jnp.log(
            right / (left + right)
        )
        return kernel - log_beta(a, b)

    def log_integral(self, params: Params, alpha: Array) -> Array:
        shapes = self.shapes(params)
        a, b = (each + alpha * (each - 1 + params.get(STRETCHED, 0)) for each in shapes)
        finite = (a > 0) & (b > 0)
        tilted = log_beta(jnp.where(finite, a, 1.0), jnp.where(finite, b, 1.0))
        return jnp.where(finite, tilted - (1 + alpha) * log_beta(*shapes), jnp.inf)

    def tail_probability(self, params: Params, y: Array) -> Array:
        a, b = self.shapes(params)
        interior = (y > 0) & (y < 1)
        y = jnp.where(interior, y, 0.5)
        turns = (a - 1) * (b - 1) > 0  # one peak or one trough, rather than monotone
        turn = jnp.log(jnp.where(turns, (a - 1) / jnp.where(turns, b - 1, 1.0), 1.0))

        def kernel(t: Array) -> Array:
            return (a - 1) * jax.nn.log_sigmoid(t) + (b - 1) * jax.nn.log_sigmoid(-t)

        own = jnp.log(y) - jnp.log1p(-y)

        def halve(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (ends[0] + ends[1]) / 2
            short = (kernel(middle) > kernel(own)) == (a > 1)
            return jnp.where(short, middle, ends[0]), jnp.where(short, ends[1], middle)

        other, _ = jax.lax.fori_loop(0, 50, halve, (turn, jnp.where(own < turn, 700.0, -700.0)))
        low = jnp.where(turns, jnp.minimum(own, other), jnp.where(a > b, own, -jnp.inf))
        high = jnp.where(turns, jnp.maximum(own, other), jnp.where(a > b, jnp.inf, own))
        ends = jax.nn.sigmoid(jnp.stack([low, -high]))
        outer = betainc(jnp.stack([a, b]), jnp.stack([b, a]), ends).sum()
        tail = jnp.where(turns & (a < 1), 1 - outer, jnp.where((a == 1) & (b == 1), 1.0, outer))
        return jnp.where(interior, tail, 0.0)

    def law(self, params: Params) -> Law:
        shapes = self.shapes(params)
        return Law(
            lambda y: special.betainc(*shapes, y.clip(0, 1)), partial(special.betaincinv, *shapes)
        )

    def mean(self, params: Params) -> Array:
        a, b = self.shapes(params)
        return a / (a + b)

    def sample(self, params: Params, key: Array) -> Array:
        return jax.random.beta(key, *self.shapes(params))

    def regressed(self) -> Model:
        return BetaByMean(resolution=self.resolution)

    @array_code
    def start(self, y: Arr, weight: Arr, known: Params) -> Params:
        mean, precision = _moments(y, weight, None)
        a, b = mean * precision, (1 - mean) * precision
        if "a" in known:
            b = weighted.positive(weighted.average(known["a"], weight) * (1 - mean) / mean)
        if "b" in known:
            a = weighted.positive(weighted.average(known["b"], weight) * mean / (1 - mean))
        return {"a": a, "b": b}


@dataclass(frozen=True)
class BetaByMean(Beta):
    """The beta distribution by its `mean` and `precision`."""

    parameters: ClassVar = {"mean": constraints.unit_interval, "precision": constraints.positive}

    def shapes(self, params: Params) -> tuple[Any, Any]:
        xp = library(params)
        shares = params["mean"], xp.exp(log_complement_of(params, "mean"))
        a, b = (params["precision"] * xp.maximum(share, 1e-60) for share in shares)
        return a, b

    def working(self, params: Params, y: Arr) -> tuple[Arr, Arr]:
        mean = params["mean"]
        return y - mean, library(mean).sqrt(mean * (1 - mean) / (1 + params["precision"]))

    @array_code
    def start(self, y: Arr, weight: Arr, known: Params) -> Params:
        mean, precision = _moments(y, weight, known.get("mean"))
        return {"mean": mean, "precision": precision}


def _moments(y: Arr, weight: Arr, mean: Arr | None) -> tuple[Arr, Arr]:
    weight = weight * ((y > 0) & (y < 1))
    if mean is None:
        mean = weighted.average(y, weight).clip(1e-100, 1 - 1e-15)[..., None]
    variance = weighted.root_mean_square(y - mean, weight) ** 2
    precision = weighted.average(mean * (1 - mean), weight) / variance - 1
    return mean[..., 0], precision.clip(0.1, 1e12)
