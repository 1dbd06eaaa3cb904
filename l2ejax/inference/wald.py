"""Functions of the estimates: their errors by the delta method, and Wald tests."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import chdtrc, fdtrc

from l2ejax.compiling import program
from l2ejax.errors import InputError
from l2ejax.execution.place import working
from l2ejax.inference import intervals

_RANK = 1e-11
"""The least eigenvalue of the restrictions' correlations, below which one repeats the others."""


@dataclass(frozen=True, repr=False)
class Derived:
    """A function of the parameters at the estimate. `Fit.delta` makes one."""

    estimate: Any
    covariance: np.ndarray
    """Of the flattened estimate."""
    dof: float
    """Of the t quantiles."""
    period: Any = 0.0
    """How far each flattened value moves with a whole turn of an angle, or 0. Tests ignore that."""
    names: list[str] | None = None
    """Of the values, for the margins of a category."""

    @property
    def stderr(self) -> Any:
        """Standard errors, in the shape of `estimate`."""
        return np.sqrt(np.abs(np.diag(self.covariance))).reshape(np.shape(self.estimate))[()]

    @property
    def pvalue(self) -> Any:
        """Two-sided, for each value being 0."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return intervals.p_value(self._beyond(0.0) / self.stderr, self.dof)

    def conf_int(self, level: float = 0.95) -> np.ndarray:
        """Symmetric confidence intervals, with a last axis (low, high)."""
        margin = intervals.critical_value(level, self.dof) * self.stderr
        return np.stack([self.estimate - margin, self.estimate + margin], -1)

    def _beyond(self, value: Any) -> Any:
        """The estimate less `value`, the short way round."""
        shape = np.shape(self.estimate)
        gap = np.ravel(self.estimate - np.broadcast_to(value, shape))
        with np.errstate(all="ignore"):
            turns = np.where(self.period > 0, np.round(gap / self.period) * self.period, 0)
        return (gap - turns).reshape(shape)[()]

    def __repr__(self) -> str:
        estimate, error = (np.array2string(a, precision=5) for a in (self.estimate, self.stderr))
        return f"<Derived: estimate {estimate}, standard error {error}>"


@dataclass(frozen=True, repr=False)
class WaldTest:
    """The result of `Fit.wald_test`."""

    statistic: float
    """Wald's statistic, which in large samples is χ² with `df` degrees of freedom."""
    df: int
    """The number of independent restrictions."""
    dof: float
    """The denominator's degrees of freedom for `fvalue`."""

    @property
    def fvalue(self) -> float:
        """`statistic` over `df`."""
        return self.statistic / self.df

    @property
    def pvalue(self) -> float:
        """From the F distribution, so that one restriction gives the p-value of its t test."""
        if np.isinf(self.dof):
            return float(chdtrc(self.df, self.statistic))
        return float(fdtrc(self.df, self.dof, self.fvalue))

    def __repr__(self) -> str:
        return (
            f"<Wald test: F({self.df}, {self.dof:,.0f}) = {self.fvalue:.4g}, p = {self.pvalue:.3g}>"
        )


def linearised(function: Callable[[Any], Any], *, compiled: bool = False) -> Callable[[Any], Any]:
    """From flat parameters to the function's value, and the derivatives of the flattened value."""

    def twice(flat: Any) -> tuple[Any, Any]:
        value = function(flat)
        if isinstance(value, dict):
            raise TypeError("The function must return a number, an array or a list, not a dict.")
        return (jnp.asarray(value, float),) * 2

    both = jax.jacfwd(twice, has_aux=True)
    both = program(both) if compiled else both

    def at(flat: np.ndarray) -> tuple[Any, np.ndarray]:
        with in_jax():
            slopes, value = both(flat if compiled else jnp.asarray(flat))
        return np.array(value)[()], np.array(slopes).reshape(-1, len(flat))

    return at


@contextmanager
def in_jax() -> Iterator[None]:
    """The context in which to transform a user's function of the parameters."""
    try:
        with working():
            yield
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            "JAX cannot differentiate the function. Write it with `jax.numpy`, not `numpy` or "
            "`math`, and with `jnp.where` in place of `if`."
        ) from error


def periods(slopes: np.ndarray) -> np.ndarray:
    """Of linear functions with these slopes in the angles: 0 unless whole turns have one."""
    least = np.abs(slopes).min(1, where=slopes != 0, initial=np.inf, keepdims=True)
    whole = np.isclose(slopes / least, np.round(slopes / least)).all(1) & slopes.any(1)
    return np.where(whole, 2 * np.pi * least[:, 0], 0)


def tested(derived: Derived, value: Any) -> WaldTest:
    """Test that a function of the parameters equals `value`."""
    try:
        gap = np.ravel(derived._beyond(value))
    except ValueError:
        shapes = np.shape(value), np.shape(derived.estimate)
        raise InputError("`value` has shape {}, but the hypothesis {}.".format(*shapes)) from None
    error = np.ravel(derived.stderr)
    if not np.isfinite(gap).all() or not (error > 0).all() or not len(gap):
        raise InputError(
            "Every restriction must be finite and have a standard error. One here does not depend "
            "on the free parameters, or depends on one that is at its limit."
        )
    values, vectors = np.linalg.eigh(derived.covariance / error / error[:, None])
    along, independent = (gap / error) @ vectors, values > _RANK
    if np.abs(along[~independent]).max(initial=0) > 1e-4 * np.linalg.norm(along):
        raise InputError(
            "The restrictions cannot be tested together: they contradict one another or the "
            "model, or there are more of them than clusters."
        )
    statistic = float(np.sum(along[independent] ** 2 / values[independent]))
    return WaldTest(statistic, int(independent.sum()), derived.dof)
