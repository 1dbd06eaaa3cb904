"""The part of a distribution that lies in an interval: for censoring, truncation and the cdf."""

from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from l2ejax.execution.arrays import Arr, library
from l2ejax.inputs.rows import ENDS, OPEN
from l2ejax.models import numeric
from l2ejax.models.base import Model, Params
from l2ejax.models.layers import is_mixed, log_stretch
from l2ejax.models.numeric import FROM, MASS_RULE, STRETCHED, TO
from l2ejax.models.support import wrapped


def off_atoms(model: Model, y: Arr) -> Arr:
    """y, or the float above it where it is an atom of a continuous model. This is array code."""
    for atom in model.atoms if is_mixed(model) else ():
        y = library(y).where(y == atom, atom + max(4e-16 * abs(atom), 1e-300), y)
    return y


@dataclass(frozen=True)
class Part(Model):
    """`model` between two ends, if its `params` give any, and without its atoms. Its mass is less.

    It is what the numerical rules integrate.
    """

    model: Model

    @classmethod
    def of(cls, model: Model) -> Self:
        return cls(model, resolution=model.resolution)

    @property
    def discrete(self) -> bool:
        return self.model.discrete

    @property
    def circular(self) -> bool:
        return self.model.circular

    def declare(self, layout: Any) -> Any:
        return self.model.declare(layout)

    def log_density(self, params: Params, y: Array) -> Array:
        return self.model.log_density(params, off_atoms(self.model, y))

    def log_stretch(self, y: Array) -> Array:
        return log_stretch(self.model, off_atoms(self.model, y))

    def bounds(self, params: Params) -> tuple[Any, Any]:
        return (params[FROM], params[TO]) if FROM in params else self.model.bounds(params)

    def landmarks(self, params: Params) -> list[Array]:
        return [*map(jnp.asarray, self.model.atoms), *self.model.landmarks(params)]

    def derived(self, params: Params) -> Params:
        return self.model.derived(params)


def log_within(
    model: Model, params: Params, low: Any, high: Any, alpha: Any = 0.0
) -> tuple[Array, Array]:
    """log P(low ≤ Y ≤ high), and log ∫f^(1+α) over that interval. One left unused is free."""
    probability, power = model.log_within(params, low, high, alpha)
    if isinstance(alpha, float) and alpha == 0:
        power = probability
    elif STRETCHED in params and not model.stretchable:
        power = None
    if probability is not None and power is not None:
        return probability, power
    summed = _summed(model, params, low, high, alpha)
    return summed[0] if probability is None else probability, summed[1]


def _summed(model: Model, params: Params, low: Any, high: Any, alpha: Any) -> tuple[Array, Array]:
    """One rule, placed for f, serves both integrals."""
    least, most = model.bounds(params)
    start, end = jnp.maximum(low, least), jnp.minimum(high, most)
    if model.circular:  # an arc may lie on any turn, and an open end stops where that turn does
        start = jnp.where(low > -jnp.inf, low, wrapped(least, jnp.minimum(high, OPEN) - 2 * np.pi))
        start = jnp.where((low > -jnp.inf) | (high < jnp.inf), start, least)
        end = jnp.where(high < jnp.inf, high, -wrapped(-least, -start - 2 * np.pi))
        end = jnp.minimum(end, start + 2 * np.pi)
    if model.discrete:
        start, end = jnp.ceil(start), jnp.floor(end)
    some = start <= end if model.discrete else start < end
    part = params | {FROM: jnp.where(some, start, least), TO: jnp.where(some, end, most)}
    truncation = low is params.get("low") and high is params.get("high")
    ready = params.get(MASS_RULE) if truncation and model.constant != "numerical" else None
    totals = numeric.log_mass_and_integral(Part.of(model), part, alpha, ready)
    totals = jnp.where(some & (totals < jnp.inf), totals, -jnp.inf)
    if is_mixed(model):
        inside = (low <= np.array(model.atoms)) & (np.array(model.atoms) <= high)
        masses = jnp.where(inside, log_atoms(model, params), -jnp.inf)
        totals = log_sum(jnp.vstack([totals, masses[:, None] * jnp.array([1, 1 + alpha])]))
    return totals[0], totals[1]


def log_atoms(model: Model, params: Params) -> Array:
    """The log probability of each of the model's `atoms`."""
    return jax.vmap(model.log_density, (None, 0))(params, jnp.array(model.atoms))


def log_sum(terms: Array) -> Array:
    """log Σ exp along the first axis. A term of −inf adds nothing, not even to the derivatives."""
    present = terms != -jnp.inf
    total = logsumexp(jnp.where(present, terms, -1e300), axis=0)
    return jnp.where(present.any(0), total, -jnp.inf)


# A row that may be censored


def interval(params: Params) -> tuple[Arr, Arr]:
    """The ends of censored rows. This is array code."""
    low, high = (params[name] for name in ENDS)
    where = library(low, high).where
    return where(low > -OPEN / 2, low, -np.inf), where(high < OPEN / 2, high, np.inf)


def log_likelihood(model: Model, params: Params, y: Array) -> Array:
    """log f(y) or, for a censored row, the log probability of its interval."""
    log_f = model.log_density(params, y)
    if ENDS[0] not in params:
        return log_f
    low, high = interval(params)
    return jnp.where(low < high, log_within(model, params, low, high)[0], log_f)
