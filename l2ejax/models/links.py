"""Link functions, and what a family tells `Regression` about the parameter that is linked."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import log_ndtr

from l2ejax.execution.arrays import Arr, library
from l2ejax.models.array_code import special
from l2ejax.models.base import Family, Model, Params

LOG_LARGEST = 340.0
"""exp of this can be squared, so a row with wild predictors has finite derivatives."""
_LONGEST, _NEARLY_ONE = 320.0, 35.0
"""The most that a scale's logarithm may be, and a logit whose share is still below 1."""


class Link(NamedTuple):
    """A link η = g(μ), with the logarithms that μ itself would lose in the tails. Array code."""

    forward: Callable[[Arr], Arr]
    inverse: Callable[[Arr], Arr]
    slope: Callable[[Arr], Arr]
    """η → dμ/dη."""
    log: Callable[[Arr], Arr]
    """η → log μ."""
    log_complement: Callable[[Arr], Arr]
    """η → log(1 − μ)."""

    def values(self, name: str, eta: Arr, low: float, high: float) -> Params:
        """The linked parameter at η, held inside (low, high), with its logarithms beside it."""
        if low != 0:
            return {name: self.inverse(eta)}
        xp = library(eta)
        if high != 1:
            log = xp.clip(self.log(eta), -LOG_LARGEST, LOG_LARGEST)
            return {name: xp.exp(log), f"log {name}": log}
        log = xp.minimum(self.log(eta), -1e-300)
        return {name: xp.exp(log), f"log {name}": log, f"log1m {name}": self.log_complement(eta)}


class RangeLink(NamedTuple):
    """The link that a parameter's range implies: none, a logarithm or a logit. Array code."""

    low: float
    high: float

    def forward(self, value: Arr) -> Arr:
        xp, (floored, capped) = library(value), map(math.isfinite, self)
        if not (floored or capped):
            return value
        above = xp.log(value - self.low) if floored else 0
        return above - (xp.log(self.high - value) if capped else 0)

    def inverse(self, eta: Arr) -> Arr:
        xp, (floored, capped) = library(eta), map(math.isfinite, self)
        if floored and capped:
            share = special(eta).expit(xp.clip(eta, -_LONGEST, _NEARLY_ONE))
            return self.low + (self.high - self.low) * share
        size = xp.exp(xp.clip(eta if floored else -eta, -_LONGEST, _LONGEST))
        return self.low + size if floored else self.high - size if capped else eta

    def overflows(self, eta: Arr) -> Any:
        return math.isfinite(self.low) != math.isfinite(self.high) and abs(eta) > _LONGEST


def log_of(params: Params, name: str) -> Arr:
    """The logarithm of a parameter, straight from the link where there is one."""
    key = f"log {name}"
    return params[key] if key in params else library(params).log(params[name])


def log_complement_of(params: Params, name: str) -> Arr:
    """log(1 − parameter), straight from the link where there is one."""
    key = f"log1m {name}"
    return params[key] if key in params else library(params).log1p(-params[name])


def _same(eta: Arr) -> Arr:
    return eta


def _exp(eta: Arr) -> Arr:
    return library(eta).exp(eta)


def _floored_log(value: Arr) -> Arr:
    xp = library(value)
    return xp.log(xp.maximum(value, 1e-140))


def _log_complement_of_exp(eta: Arr) -> Arr:
    xp = library(eta)
    return _floored_log(-xp.expm1(xp.minimum(eta, 0)))


def _logit_slope(eta: Arr) -> Arr:
    mean = special(eta).expit(eta)
    return mean * (1 - mean)


def _log_logit_inverse(eta: Arr) -> Arr:
    if library(eta) is np:
        return np.minimum(eta, 0) - np.log1p(np.exp(-abs(eta)))
    return jax.nn.log_sigmoid(eta)


def _log_probit_inverse(eta: Arr) -> Arr:
    if library(eta) is np:
        return special(eta).log_ndtr(np.clip(eta, -1e3, 1e3))
    return log_ndtr(jnp.clip(eta, -1e3, 1e3), series_order=6)


def _cloglog(mean: Arr) -> Arr:
    xp = library(mean)
    return xp.log(-xp.log1p(-mean))


def _cloglog_slope(eta: Arr) -> Arr:
    xp = library(eta)
    hazard = xp.exp(xp.minimum(eta, 40.0))
    return hazard * (1 + xp.expm1(-hazard))


def _log_cloglog_inverse(eta: Arr) -> Arr:
    xp = library(eta)
    inner = xp.log(-xp.expm1(-xp.exp(xp.clip(eta, -40.0, 40.0))))
    return xp.where(eta < -40, eta, inner)


LINKS = {
    "identity": Link(_same, _same, lambda _: 1.0, _floored_log, lambda eta: _floored_log(1 - eta)),
    "log": Link(lambda mean: library(mean).log(mean), _exp, _exp, _same, _log_complement_of_exp),
    "logit": Link(
        lambda mean: special(mean).logit(mean),
        lambda eta: special(eta).expit(eta),
        _logit_slope,
        _log_logit_inverse,
        lambda eta: _log_logit_inverse(-eta),
    ),
    "probit": Link(
        lambda mean: special(mean).ndtri(mean),
        lambda eta: special(eta).ndtr(eta),
        lambda eta: _exp(-(eta**2) / 2) / math.sqrt(2 * math.pi),
        _log_probit_inverse,
        lambda eta: _log_probit_inverse(-eta),
    ),
    "cloglog": Link(
        _cloglog,
        lambda eta: _exp(_log_cloglog_inverse(eta)),
        _cloglog_slope,
        _log_cloglog_inverse,
        lambda eta: -_exp(library(eta).minimum(eta, LOG_LARGEST)),
    ),
}


@dataclass(frozen=True)
class Linkable(Family):
    """A family that says how it enters a regression, which can then start by reweighting.

    `guess` and `working` are array code for all the rows at once, like `start`. Every value that
    they are given has a row axis, which may have length 1.
    """

    linked: ClassVar[str]
    """The parameter of `regressed()` that follows the predictors."""
    least_squares: ClassVar[bool] = False
    """Whether least squares on `guess` is the maximum likelihood under the identity link."""
    scaling_link: ClassVar[str | None] = None
    """The link under which a change in the predictor adds to log y, and does nothing else."""

    def regressed(self) -> Model:
        """The same family, in the parameters that a regression uses."""
        return self

    def guess(self, y: Arr, known: Params) -> Arr:
        """The value of the linked parameter that each row suggests; NaN outside the support."""
        return y

    def working(self, params: Params, y: Arr) -> tuple[Arr, Arr]:
        """Each row's residual r and deviation s, in the units of the linked parameter.

        The score is proportional to r/s², and the information to 1/s².
        """
        raise NotImplementedError


def inside(condition: Any, log_density: Array) -> Array:
    """The log density where the row is in the support, and −inf elsewhere."""
    return jnp.where(condition, log_density, -jnp.inf)
