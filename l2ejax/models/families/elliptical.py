"""What the multivariate normal and t share."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints

from l2ejax.errors import InputError
from l2ejax.execution.arrays import Arr, library
from l2ejax.inputs.rows import Layout
from l2ejax.models import weighted
from l2ejax.models.base import Parameter, Params
from l2ejax.models.links import Linkable
from l2ejax.models.special import cholesky_pair


@dataclass(frozen=True)
class Elliptical(Linkable):
    """A density that depends on y through its Mahalanobis distance from `loc`."""

    parameters: ClassVar[dict[str, Any]] = {}
    """The parameters other than the centre and the matrix."""
    matrix: ClassVar[str]
    multivariate = True
    location = "loc"
    linked = "loc"
    symmetric = True

    @property
    def spread(self) -> str:
        return self.matrix

    def declare(self, layout: Layout) -> dict[str, Parameter]:
        others = super().declare(layout)
        if len(layout.event) != 1:
            raise InputError(f"{type(self).__name__} needs `y` with shape (rows, dimensions).")
        return {
            "loc": Parameter(constraints.real_vector, layout.event),
            self.matrix: Parameter(constraints.positive_definite, layout.event * 2),
            **others,
        }

    def fullness(self, layout: Layout) -> int:
        return layout.event[0] + 1

    @abstractmethod
    def log_height(self, params: Params, dimension: int) -> Any:
        """The log density at the centre when the matrix is the identity."""

    @abstractmethod
    def fall(self, params: Params, dimension: int, distance: Array) -> Array:
        """How far log f is below its peak at this squared distance."""

    @abstractmethod
    def log_shrinkage(self, params: Params, dimension: int, alpha: Array) -> Array:
        """log ∫f^(1+α) − α·`log_peak`."""

    @abstractmethod
    def tilted_points(self, params: Params, alpha: Any, count: int) -> tuple[Array, Array]:
        """Quasi-random points and log weights for expectations under f^(1+α), normalised."""

    def nodes(self, params: Params) -> tuple[Array, Array]:
        y, log_weight = self.tilted_points(params, 0.0, 4096 << self.resolution)
        return y, log_weight - jax.vmap(self.log_density, (None, 0))(params, y)

    def factor(self, params: Params) -> Array:
        return cholesky_pair(params[self.matrix])[0]

    def whitener(self, params: Params) -> Array:
        return cholesky_pair(params[self.matrix])[1]

    def distance(self, params: Params, y: Array) -> Array:
        """The squared Mahalanobis distance."""
        return _distance(self.whitener(params), y - params["loc"])

    def log_density(self, params: Params, y: Array) -> Array:
        whitener = self.whitener(params)
        peak = self.log_height(params, len(y)) + jnp.log(jnp.diag(whitener)).sum()
        return peak - self.fall(params, len(y), _distance(whitener, y - params["loc"]))

    def log_peak(self, params: Params) -> Array:
        diagonal = jnp.diag(self.factor(params))
        return self.log_height(params, len(diagonal)) - jnp.log(diagonal).sum()

    def log_integral(self, params: Params, alpha: Array) -> Array:
        shrinkage = self.log_shrinkage(params, len(params[self.matrix]), alpha)
        return alpha * self.log_peak(params) + shrinkage

    def mean(self, params: Params) -> Array:
        return params["loc"]

    def moments(self, y: Arr, weight: Arr, known: Params) -> Params:
        """The weighted mean and covariance, which is positive definite even on tied rows."""
        xp, y, weight = library(y, weight, known), y.mT.copy(), weight[..., None, :]
        loc = known["loc"].mT if "loc" in known else weighted.average(y, weight)[..., None]
        residual = xp.where(weight > 0, (y - loc).clip(-1e140, 1e140), 0.0)
        cov = (residual * weighted.shares(weight)) @ residual.mT
        cov = (cov + cov.mT) / 2
        return {"loc": loc[..., 0], self.matrix: cov + np.eye(y.shape[-2]) * (1e-13 * cov + 1e-280)}


def _distance(whitener: Array, residual: Array) -> Array:
    # With the factors the other way round, JAX 0.10 miscompiles this under `vmap` on CPUs.
    return jnp.sum((jnp.clip(residual, -1e150, 1e150) @ whitener.T) ** 2)


@cache
def normal_points(count: int, dimension: int) -> np.ndarray:
    """Antithetic Sobol points whose mean and covariance are exactly the standard normal's."""
    from scipy.special import ndtri
    from scipy.stats import qmc

    half = ndtri(qmc.Sobol(dimension, seed=0).random(count // 2))
    values, vectors = np.linalg.eigh(half.T @ half / len(half))
    half = half @ (vectors / np.sqrt(values)) @ vectors.T
    return np.concatenate([half, -half])
