"""Lognormal family."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array
from jax.scipy.special import erfc

from l2ejax.execution.arrays import Arr, library
from l2ejax.models.array_code import array_code
from l2ejax.models.base import Params
from l2ejax.models.families.incomplete import log_between, log_ends, normal_tail
from l2ejax.models.families.normal import Normal
from l2ejax.models.links import Linkable, inside
from l2ejax.models.numeric import STRETCHED

_NORMAL = Normal()


@dataclass(frozen=True)
class LogNormal(Linkable):
    """The distribution of y when log y is normal with mean `loc` and standard deviation `scale`."""

    parameters: ClassVar = Normal.parameters
    spread = "scale"
    linked = "loc"
    scaling_link = "identity"
    least_squares = True
    stretchable = "log"

    def bounds(self, params: Params) -> tuple[float, float]:
        return 0.0, math.inf

    def log_density(self, params: Params, y: Array) -> Array:
        log_y = jnp.log(jnp.where(y > 0, y, 1.0))
        return inside(y > 0, _NORMAL.log_density(params, log_y) - log_y)

    def log_peak(self, params: Params) -> Array:
        return _NORMAL.log_peak(params) - params["loc"] + params["scale"] ** 2 / 2

    def log_integral(self, params: Params, alpha: Array) -> Array:
        tilt = (alpha * params["scale"]) ** 2 / (2 + 2 * alpha) - alpha * params["loc"]
        return _NORMAL.log_integral(params, alpha) + (1 - params.get(STRETCHED, 0)) * tilt

    def log_within(self, params: Params, low: Any, high: Any, alpha: Any) -> tuple[Any, Any]:
        between = partial(log_between, normal_tail, log_ends(low, high))
        loc, narrower = params["loc"], params["scale"] / jnp.sqrt(1 + alpha)
        tilted = between(loc - (STRETCHED not in params) * alpha * narrower**2, narrower)
        return between(loc, params["scale"]), self.log_integral(params, alpha) + tilted

    def tail_probability(self, params: Params, y: Array) -> Array:
        scale = params["scale"]
        from_mode = jnp.abs(_NORMAL.standardise(params, jnp.log(jnp.maximum(y, 0.0))) + scale)
        return erfc(jnp.stack([from_mode + scale, from_mode - scale]) / math.sqrt(2)).mean(0)

    def mean(self, params: Params) -> Array:
        return jnp.exp(params["loc"] + params["scale"] ** 2 / 2)

    def centre(self, params: Params) -> Array:
        return jnp.exp(params["loc"])

    def quantile(self, params: Params, probability: Array) -> Array:
        return jnp.exp(_NORMAL.quantile(params, probability))

    def sample(self, params: Params, key: Array) -> Array:
        return jnp.exp(_NORMAL.sample(params, key))

    def guess(self, y: Arr, known: Params) -> Arr:
        xp = library(y)
        return xp.log(xp.where(y > 0, y, math.nan))

    def working(self, params: Params, y: Arr) -> tuple[Arr, Arr]:
        return _NORMAL.working(params, self.guess(y, params))

    @array_code
    def start(self, y: Arr, weight: Arr, known: Params) -> Params:
        xp = library(y)
        return _NORMAL.start(xp.log(xp.where(y > 0, y, 1.0)), weight * (y > 0), known)

    def exact_start(self, fixed: Collection[str]) -> bool:
        return True
