"""numpyro's maps onto constraints, with the usual ones also in NumPy, where they compile nothing.

The forward maps are analytic, so that a complex step gives their derivatives.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpyro.distributions import constraints
from numpyro.distributions.transforms import Transform, biject_to

from l2ejax.execution.arrays import Arr, library
from l2ejax.models.array_code import with_slopes
from l2ejax.models.matrices import cholesky
from l2ejax.models.support import frozen

_FLOAT = np.finfo(float)


def is_angle(constraint: constraints.Constraint) -> bool:
    """Whether a parameter is on the circle. It is fitted on the line, so that it can pass ±π."""
    return getattr(constraint, "base_constraint", constraint) is constraints.circular


class Bijection:
    """From unconstrained values onto a constraint, and back. This is array code."""

    def __init__(self, constraint: constraints.Constraint):
        constraint = constraints.real if is_angle(constraint) else constraint
        self.transform = biject_to(constraint)
        self._forward, self._inverse = _in_numpy(constraint)

    def forward(self, x: Arr) -> Arr:
        return self._forward(x) if library(x) is np else self.transform(x)

    def inverse(self, y: Arr) -> Arr:
        return self._inverse(y) if library(y) is np else self.transform.inv(y)


def _in_numpy(constraint: Any) -> tuple[Callable[[Arr], Arr], Callable[[Arr], Arr]]:
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    kind = type(constraint)
    low, high = (np.asarray(getattr(constraint, f"{end}_bound", 0)) for end in ("lower", "upper"))
    if constraint is constraints.real:
        return np.asarray, np.asarray
    if constraint is constraints.positive or constraint is constraints.nonnegative:
        return np.exp, np.log
    if kind in (constraints.greater_than, constraints.greater_than_eq):
        return lambda x: low + np.exp(x), lambda y: np.log(y - low)
    if kind in (constraints.less_than, constraints.less_than_eq):
        return lambda x: high - np.exp(x), lambda y: np.log(high - y)
    if isinstance(constraint, constraints.interval):
        width = high - low
        return lambda x: low + width * _expit(x), lambda y: _logit((y - low) / width)
    if constraint is constraints.simplex:
        return _broken_stick, _stick_breaks
    if constraint is constraints.positive_definite:
        return _from_factor, _to_factor
    onto = biject_to(constraint)
    return _Compiled((frozen(constraint), 1), onto), _Compiled((frozen(constraint), -1), onto.inv)


@dataclass(frozen=True)
class _Compiled:
    """A transform as a kernel, which those with the same `key` share."""

    key: Any
    transform: Transform = field(compare=False)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        leading = x.shape[: x.ndim - self.transform.domain.event_dim]
        return with_slopes(_transformed, self, x, len(leading))


def _transformed(compiled: _Compiled, x: Arr) -> Arr:
    return compiled.transform(x)


def _expit(x: np.ndarray) -> np.ndarray:
    share = 1 / (1 + np.exp(np.minimum(-x, 709.0)))
    return np.minimum(np.maximum(share, _FLOAT.tiny), 1 - _FLOAT.eps)


def _logit(share: np.ndarray) -> np.ndarray:
    return np.log(share / (1 - share))


def _broken_stick(x: np.ndarray) -> np.ndarray:
    share = _expit(x - np.log(np.arange(x.shape[-1], 0, -1)))
    whole = np.ones((*x.shape[:-1], 1))
    left = np.concatenate([whole, np.cumprod(1 - share, -1)], -1)
    return np.concatenate([share, whole], -1) * left


def _stick_breaks(y: np.ndarray) -> np.ndarray:
    pieces = y[..., :-1]
    left = np.maximum(1 - np.cumsum(pieces, -1), _FLOAT.tiny)
    return np.log(pieces / left) + np.log(np.arange(pieces.shape[-1], 0, -1))


def _from_factor(x: np.ndarray) -> np.ndarray:
    """From a Cholesky factor's entries below the diagonal, then the logarithms of those on it."""
    size = math.isqrt(2 * x.shape[-1])
    factor = np.zeros((*x.shape[:-1], size, size), x.dtype)
    (row, column), diagonal = np.tril_indices(size, -1), np.arange(size)
    factor[..., row, column] = x[..., :-size]
    factor[..., diagonal, diagonal] = np.exp(x[..., -size:])
    return factor @ factor.mT


def _to_factor(y: np.ndarray) -> np.ndarray:
    factor = cholesky(y)
    row, column = np.tril_indices(y.shape[-1], -1)
    return np.concatenate([factor[..., row, column], np.log(np.linalg.diagonal(factor))], -1)
