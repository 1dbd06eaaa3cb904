"""Von Mises family."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import i0e
from numpyro.distributions import constraints

from l2ejax.execution.arrays import Arr, library
from l2ejax.models import weighted
from l2ejax.models.array_code import array_code, special
from l2ejax.models.base import Params
from l2ejax.models.links import Linkable
from l2ejax.models.support import wrapped

_ASYMPTOTIC = 1e3
"""From this concentration a series is exact to 1e-13, and the Bessel function's slopes cancel."""
_DEPTH = 40.0
"""Nats. A tail's mass is all within this fall from where it begins."""
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(32)
_CONCENTRATIONS = 1e-2, 1e12
"""The range of a start, which opposite or tied rows would put at 0 or infinity."""


@dataclass(frozen=True)
class VonMises(Linkable):
    """Angles in radians, with a density proportional to exp(`concentration`·cos(y − `loc`)).

    They may lie in any interval of length 2π. `loc` is reported in [−π, π).

    Examples:
        >>> fit = l2.fit(l2.VonMises(), np.radians([350, 0, 10, 20, 30]), criterion=l2.MLE())
        >>> round(np.degrees(fit.params["loc"]))
        10
    """

    parameters: ClassVar = {"loc": constraints.circular, "concentration": constraints.positive}
    location = "loc"
    linked = "loc"
    circular = True
    symmetric = True

    def bounds(self, params: Params) -> tuple[Any, Any]:
        return params["loc"] - math.pi, params["loc"] + math.pi

    def log_density(self, params: Params, y: Array) -> Array:
        return self.log_peak(params) - params["concentration"] * _versine(y - params["loc"])

    def log_peak(self, params: Params) -> Array:
        return -_log_width(params["concentration"])

    def log_integral(self, params: Params, alpha: Array) -> Array:
        power = 1 + alpha
        return _log_width(power * params["concentration"]) + power * self.log_peak(params)

    def tail_probability(self, params: Params, y: Array) -> Array:
        near = abs(wrapped(y - params["loc"]))
        fall = jnp.minimum(_versine(near) + _DEPTH / params["concentration"], 2)
        span = 2 * jnp.arcsin(jnp.sqrt(fall / 2)) - near
        angles = params["loc"] + near + span * (1 + _NODES) / 2
        return jnp.clip(span * (_WEIGHTS @ jnp.exp(self.log_density(params, angles))), 0, 1)

    def mean(self, params: Params) -> Array:
        return params["loc"]

    def sample(self, params: Params, key: Array) -> Array:
        """Rows that differ only in `loc` share one table."""
        return wrapped(params["loc"] + super().sample(params | {"loc": 0.0}, key))

    def guess(self, y: Arr, known: Params) -> Arr:
        return wrapped(y, _direction(y, 1.0) - math.pi)

    def working(self, params: Params, y: Arr) -> tuple[Arr, Arr]:
        concentration = params["concentration"]
        functions = special(concentration)
        length = functions.i1e(concentration) / functions.i0e(concentration)
        return library(params, y).sin(y - params["loc"]) / length, (concentration * length) ** -0.5

    @array_code
    def start(self, y: Arr, weight: Arr, known: Params) -> Params:
        """The mean direction, and a close rational approximation to the concentration."""
        loc = known["loc"] if "loc" in known else _direction(y, weight)
        short = weighted.average(_versine(y - loc), weight)
        length = (1 - short).clip(min=0)
        concentration = length * (2 - length**2) / (short * (1 + length))
        return {"loc": loc[..., 0], "concentration": concentration.clip(*_CONCENTRATIONS)}


def _versine(angle: Arr) -> Arr:
    """1 − cos, which keeps its digits near 0."""
    return 2 * library(angle).sin(angle / 2) ** 2


def _direction(y: Arr, weight: Arr) -> Arr:
    """The mean direction, with a row axis of length 1."""
    xp = library(y, weight)
    return xp.arctan2(*((weight * part(y)).sum(-1, keepdims=True) for part in (xp.sin, xp.cos)))


def _log_width(concentration: Array) -> Array:
    """log ∫exp(κ(cos y − 1)) over one turn."""
    t = 1 / jnp.maximum(concentration, _ASYMPTOTIC / 2)
    series = jnp.log(2 * math.pi * t) / 2 + t * (1 / 8 + t * (1 / 16 + t * 25 / 384))
    exact = jnp.log(2 * math.pi * i0e(jnp.minimum(concentration, 2 * _ASYMPTOTIC)))
    return jnp.where(concentration > _ASYMPTOTIC, series, exact)
