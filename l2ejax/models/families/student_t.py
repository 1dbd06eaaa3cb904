"""Student's t family."""

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import constraints
from scipy.special import stdtr, stdtrit

from l2ejax.execution.arrays import Arr
from l2ejax.integrals.laws import Law
from l2ejax.models.base import Params
from l2ejax.models.families import elliptical_t
from l2ejax.models.families.location_scale import LocationScale
from l2ejax.models.special import log1p_square


@dataclass(frozen=True)
class StudentT(LocationScale):
    """Student's t distribution with `df` degrees of freedom, shifted and scaled."""

    parameters: ClassVar = {**LocationScale.parameters, "df": constraints.positive}
    shapes: ClassVar = {"df": 5.0}

    def log_height(self, params: Params) -> Array:
        return elliptical_t.log_height(params["df"], 1)

    def fall(self, params: Params, z: Array) -> Array:
        return (params["df"] + 1) / 2 * log1p_square(z * (1 / jnp.sqrt(params["df"])))

    def log_shrinkage(self, params: Params, alpha: Array) -> Array:
        return elliptical_t.log_shrinkage(params["df"], 1, alpha)

    def pull(self, params: Params, z: Arr) -> Arr:
        return (params["df"] + 1) / (params["df"] + z**2)

    def tail_probability(self, params: Params, y: Array) -> Array:
        return elliptical_t.tail_probability(params["df"], 1, self.standardise(params, y) ** 2)

    def law(self, params: Params) -> Law:
        loc, scale, df = params["loc"], params["scale"], params["df"]
        return Law(
            lambda y: stdtr(df, (y - loc) / scale),
            lambda probability: loc + scale * stdtrit(df, probability),
        )

    def sample(self, params: Params, key: Array) -> Array:
        return params["loc"] + params["scale"] * jax.random.t(key, params["df"])
