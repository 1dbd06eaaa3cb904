"""Link functions, and what a family tells `Regression` about the parameter that is linked."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import log_ndtr, logit, ndtr, ndtri

from l2ejax.models.base import Family, Params

LOG_LARGEST = 340.0
"""exp of this can be squared, so a row with wild predictors has finite derivatives."""


class Link(NamedTuple):
    """A link η = g(μ), with the logarithms that μ itself would lose in the tails."""

    forward: Callable[[Array], Array]
    inverse: Callable[[Array], Array]
    log: Callable[[Array], Array]
    """η → log μ."""
    log_complement: Callable[[Array], Array]
    """η → log(1 − μ)."""

    def values(self, name: str, eta: Array, low: float, high: float) -> Params:
        """The linked parameter at η, held inside (low, high), with its logarithms beside it."""
        if low != 0:
            return {name: self.inverse(eta)}
        if high != 1:
            log = jnp.clip(self.log(eta), -LOG_LARGEST, LOG_LARGEST)
            return {name: jnp.exp(log), f"log {name}": log}
        log = jnp.minimum(self.log(eta), -1e-300)
        return {name: jnp.exp(log), f"log {name}": log, f"log1m {name}": self.log_complement(eta)}


def log_of(params: Params, name: str) -> Array:
    """The logarithm of a parameter, straight from the link where there is one."""
    key = f"log {name}"
    return params[key] if key in params else jnp.log(params[name])


def log_complement_of(params: Params, name: str) -> Array:
    """log(1 − parameter), straight from the link where there is one."""
    key = f"log1m {name}"
    return params[key] if key in params else jnp.log1p(-params[name])


def _same(eta: Array) -> Array:
    return eta


def _floored_log(value: Array) -> Array:
    return jnp.log(jnp.maximum(value, 1e-140))


def _log_cloglog_inverse(eta: Array) -> Array:
    inner = jnp.log(-jnp.expm1(-jnp.exp(jnp.clip(eta, -40.0, 40.0))))
    return jnp.where(eta < -40, eta, inner)


def _log_probit_inverse(eta: Array) -> Array:
    return log_ndtr(jnp.clip(eta, -1e3, 1e3), series_order=6)


LINKS = {
    "identity": Link(_same, _same, _floored_log, lambda eta: _floored_log(1 - eta)),
    "log": Link(jnp.log, jnp.exp, _same, lambda eta: _floored_log(-jnp.expm1(jnp.minimum(eta, 0)))),
    "logit": Link(logit, jax.nn.sigmoid, jax.nn.log_sigmoid, lambda eta: jax.nn.log_sigmoid(-eta)),
    "probit": Link(ndtri, ndtr, _log_probit_inverse, lambda eta: _log_probit_inverse(-eta)),
    "cloglog": Link(
        lambda mean: jnp.log(-jnp.log1p(-mean)),
        lambda eta: jnp.exp(_log_cloglog_inverse(eta)),
        _log_cloglog_inverse,
        lambda eta: -jnp.exp(jnp.minimum(eta, LOG_LARGEST)),
    ),
}


@dataclass(frozen=True)
class Linkable(Family):
    """A family that says how it enters a regression, which can then start by reweighting.

    `guess` and `working` take all the rows at once, like `start`.
    """

    linked: ClassVar[str]
    """The parameter of `regressed()` that follows the predictors."""
    least_squares: ClassVar[bool] = False
    """Whether least squares on `guess` is the maximum likelihood under the identity link."""

    def guess(self, y: Array, known: Params) -> Array:
        """The value of the linked parameter that each row suggests; NaN outside the support."""
        return y

    def working(self, params: Params, y: Array) -> tuple[Array, Array]:
        """Each row's residual r and deviation s, in the units of the linked parameter.

        The score is proportional to r/s², and the information to 1/s².
        """
        raise NotImplementedError


def inside(condition: Any, log_density: Array) -> Array:
    """The log density where the row is in the support, and −inf elsewhere."""
    return jnp.where(condition, log_density, -jnp.inf)
