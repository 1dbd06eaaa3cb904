"""Weibull family."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import constraints

from l2ejax.execution.arrays import Arr, library
from l2ejax.models import weighted
from l2ejax.models.array_code import array_code
from l2ejax.models.base import Params
from l2ejax.models.families.gumbel import Gumbel
from l2ejax.models.families.incomplete import log_ends, log_extreme_between
from l2ejax.models.links import Linkable, inside, log_of
from l2ejax.models.numeric import STRETCHED
from l2ejax.models.special import extreme_value_tail, log_gamma


@dataclass(frozen=True)
class Weibull(Linkable):
    """The Weibull distribution, with survival function exp(−(y/scale)^shape).

    ∫f^(1+α) is infinite when `shape` ≤ α/(1+α). A regression links `scale`.
    """

    parameters: ClassVar = {"shape": constraints.positive, "scale": constraints.positive}
    linked = "scale"
    scaling_link = "log"
    stretchable = "log"

    def bounds(self, params: Params) -> tuple[float, float]:
        return 0.0, math.inf

    def _log_hazard(self, params: Params, y: Arr) -> Arr:
        """log (y/scale)^shape, or 0 outside the support."""
        xp = library(params, y)
        log_ratio = xp.log(xp.where(y > 0, y, 1.0)) - log_of(params, "scale")
        return params["shape"] * xp.where(y > 0, log_ratio, 0.0)

    def _log_density(self, params: Params, log_hazard: Array) -> Array:
        shape = params["shape"]
        kernel = (1 - 1 / shape) * log_hazard - jnp.exp(log_hazard)
        return kernel + jnp.log(shape) - log_of(params, "scale")

    def log_density(self, params: Params, y: Array) -> Array:
        return inside(y > 0, self._log_density(params, self._log_hazard(params, y)))

    def log_peak(self, params: Params) -> Array:
        """Below shape 1 the density has no peak, and a point in its body stands in."""
        hazard = jnp.abs(params["shape"] - 1) / jnp.maximum(params["shape"], 1.0)
        return self._log_density(params, jnp.log(jnp.maximum(hazard, 1e-16)))

    def log_integral(self, params: Params, alpha: Array) -> Array:
        own_scale = 1 - params.get(STRETCHED, 0)
        order = 1 + alpha * (1 - own_scale / params["shape"])
        safe = jnp.where(order > 0, order, 1.0)
        height = jnp.log(params["shape"]) - own_scale * log_of(params, "scale")
        value = alpha * height + log_gamma(safe) - safe * jnp.log1p(alpha)
        return jnp.where(order > 0, value, jnp.inf)

    def log_within(self, params: Params, low: Any, high: Any, alpha: Any) -> tuple[Any, Any]:
        standard = log_ends(low, high), log_of(params, "scale"), 1 / params["shape"]
        share, power = log_extreme_between(*standard, alpha)
        return share, self.log_integral(params, alpha) + power if STRETCHED in params else None

    def tail_probability(self, params: Params, y: Array) -> Array:
        peaked, log_hazard = params["shape"] > 1, self._log_hazard(params, y)
        mode = jnp.where(peaked, 1 - 1 / params["shape"], 1.0)
        both = extreme_value_tail(log_hazard - jnp.log(mode), mode)
        return jnp.where(y > 0, jnp.where(peaked, both, jnp.exp(-jnp.exp(log_hazard))), 0.0)

    def mean(self, params: Params) -> Array:
        return params["scale"] * jnp.exp(log_gamma(1 + 1 / params["shape"]))

    def quantile(self, params: Params, probability: Array) -> Array:
        return params["scale"] * (-jnp.log1p(-probability)) ** (1 / params["shape"])

    def sample(self, params: Params, key: Array) -> Array:
        return params["scale"] * jax.random.exponential(key) ** (1 / params["shape"])

    def working(self, params: Params, y: Arr) -> tuple[Arr, Arr]:
        xp, deviation = library(params, y), params["scale"] / params["shape"]
        return deviation * xp.expm1(xp.minimum(self._log_hazard(params, y), 3.0)), deviation

    @array_code
    def start(self, y: Arr, weight: Arr, known: Params) -> Params:
        # −log y has a Gumbel distribution, with scale 1/shape.
        xp = library(y, weight, known)
        weight, log_y = weight * (y > 0), xp.log(xp.where(y > 0, y, 1.0))
        given = {"loc": -log_of(known, "scale")} if "scale" in known else {}
        shape = xp.minimum(1 / Gumbel().start(-log_y, weight, given)["scale"], 1e6)
        if "scale" in known:
            return {"shape": shape, "scale": known["scale"][..., 0]}
        power = weighted.positive(weighted.average(known.get("shape", shape[..., None]), weight))
        top = weighted.largest(log_y, weight, -745.0)
        moment = weighted.average(xp.exp(power[..., None] * (log_y - top[..., None])), weight)
        return {"shape": shape, "scale": weighted.positive(xp.exp(top) * moment ** (1 / power))}

    def exact_start(self, fixed: Collection[str]) -> bool:
        return "shape" in fixed
