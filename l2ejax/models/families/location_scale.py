"""What the symmetric location-scale families share."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array
from numpyro.distributions import constraints

from l2ejax.execution.arrays import Arr, library, repeated
from l2ejax.models import weighted
from l2ejax.models.array_code import array_code
from l2ejax.models.base import Params
from l2ejax.models.links import Linkable


@dataclass(frozen=True)
class LocationScale(Linkable):
    """f(y) = g(z)/scale with z = (y − loc)/scale, where g peaks at 0."""

    parameters: ClassVar[dict[str, Any]] = {"loc": constraints.real, "scale": constraints.positive}
    shapes: ClassVar[Params] = {}
    """Starting values for the other parameters."""
    breaks: ClassVar[tuple[float, ...]] = ()
    """For light tails: values of z that enclose the mass, and cut g into near polynomials."""
    location = "loc"
    spread = "scale"
    linked = "loc"
    symmetric = True

    @abstractmethod
    def log_height(self, params: Params) -> Any:
        """log g(0)."""

    @abstractmethod
    def fall(self, params: Params, z: Array) -> Array:
        """log g(0) − log g(z)."""

    @abstractmethod
    def log_shrinkage(self, params: Params, alpha: Array) -> Array:
        """log ∫g^(1+α) − α log g(0)."""

    def pull(self, params: Params, z: Arr) -> Arr:
        """The derivative of `fall` over z: a row's weight in reweighted least squares."""
        return library(z).ones_like(z)

    def standardise(self, params: Params, y: Arr) -> Arr:
        return (y - params["loc"]) * (1 / params["scale"])

    def log_density(self, params: Params, y: Array) -> Array:
        return self.log_peak(params) - self.fall(params, self.standardise(params, y))

    def log_peak(self, params: Params) -> Array:
        return self.log_height(params) - jnp.log(params["scale"])

    def log_integral(self, params: Params, alpha: Array) -> Array:
        return alpha * self.log_peak(params) + self.log_shrinkage(params, alpha)

    def mean(self, params: Params) -> Array:
        return params["loc"]

    def working(self, params: Params, y: Arr) -> tuple[Arr, Arr]:
        z = self.standardise(params, y).clip(-1e100, 1e100)
        return y - params["loc"], params["scale"] / library(z).sqrt(self.pull(params, z))

    @array_code
    def start(self, y: Arr, weight: Arr, known: Params) -> Params:
        loc = known["loc"] if "loc" in known else self.start_loc(y, weight, known)[..., None]
        scale = self.start_scale({**self.shapes, **known}, y - loc, weight)
        return {**self.shapes, "loc": loc[..., 0], "scale": weighted.positive(scale)}

    def start_loc(self, y: Arr, weight: Arr, known: Params) -> Arr:
        return weighted.median(y, weight / known.get("scale", 1.0))

    def start_scale(self, params: Params, residual: Arr, weight: Arr) -> Arr:
        """Reweighting from the geometric mean of the residuals, which a wild row hardly moves."""
        xp, size = library(residual, weight), abs(residual)
        typical = xp.exp(
            weighted.average(xp.log(xp.where(size > 0, size, 1.0)), weight * (size > 0))
        )

        def step(scale: Arr) -> Arr:
            z = xp.minimum(size / scale[..., None], 1e100)
            ratio = weighted.average(self.pull(params, z) * z**2, weight)
            return weighted.positive(scale * xp.sqrt(ratio))

        return repeated(step, weighted.positive(typical), 6)
