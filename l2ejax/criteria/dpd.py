"""Density power divergence (Basu, Harris, Hjort and Jones 1998), from likelihood to L2E."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.criteria.base import Criterion


@dataclass(frozen=True)
class DPD(Criterion):
    """Minimise ∫f^(1+α) − (1 + 1/α)·mean f(yᵢ)^α, equation 9 of Scott (2001).

    Args:
        alpha: 0 is maximum likelihood, and larger values trade efficiency for robustness.
            None is the default criterion, `Adaptive()`.
        ranking: Which rows decide between minima. `"all"`, or `"ordinary"` for the rows whose
            predictors are not extreme, so that a cluster of leverage points cannot win.
            The default is `"all"` for a given α and `"ordinary"` for a chosen one.
    """

    alpha: float | None = None
    ranking: Literal["all", "ordinary"] | None = None
    method: ClassVar[str] = "divergence"
    compares_rows: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.alpha is not None:
            alpha = np.asarray(self.alpha)
            if alpha.ndim or not isinstance(alpha.item(), Real):
                raise TypeError(f"`alpha` must be a number or None, not {self.alpha!r}.")
            if not 0 <= alpha < math.inf:
                raise ValueError(
                    f"`alpha` must be finite and at least 0, not {alpha}. "
                    "0 is maximum likelihood and 1 is L2E."
                )
            object.__setattr__(self, "alpha", float(alpha))
        if self.ranking is None:
            object.__setattr__(self, "ranking", "ordinary" if self.alpha is None else "all")
        if self.ranking not in ("all", "ordinary"):
            raise ValueError(f"`ranking` must be 'all' or 'ordinary', not {self.ranking!r}.")

    @property
    def adapts(self) -> bool:
        """Whether the default's rule applies."""
        return self.alpha is None

    def describe(self) -> str:
        if self.alpha is None:
            return "the default"
        name = {0: "maximum likelihood", 1: "L2E"}.get(self.alpha, "density power divergence")  # type: ignore[call-overload]
        return f"{name}, alpha = {self.alpha:.3g}"


def L2E() -> DPD:
    """Minimum integrated square error, ∫f² − 2·mean f(yᵢ): Scott's (2001) estimator, `DPD(1)`."""
    return DPD(1.0)


def MLE() -> DPD:
    """Maximum likelihood, the limit `DPD(0)`."""
    return DPD(0.0)


@jax.custom_jvp
def box_cox(log_ratio: Array, alpha: Array) -> Array:
    """(exp(α·r) − 1)/α, which is r at α = 0. It is not differentiated with respect to α."""
    x = alpha * log_ratio
    series = 1 + x * (1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720 + x / 5040)))))
    inverse = 1 / jnp.maximum(alpha, 1e-300)
    return jnp.where(jnp.abs(x) < 0.03, log_ratio * series, (jnp.exp(x) - 1) * inverse)


@box_cox.defjvp
def _box_cox_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    log_ratio, alpha = primals
    return box_cox(log_ratio, alpha), jnp.exp(alpha * log_ratio) * tangents[0]


def equation_nine(mean_loss: Any, alpha: Any, level: Any) -> Any:
    """Turn the mean of the shifted losses back into Scott's objective, or the mean of −log f."""
    with np.errstate(all="ignore"):
        shifted = np.exp(alpha * level) * (mean_loss - 1 / np.asarray(alpha))
        return np.where(alpha > 0, shifted, mean_loss - level)
