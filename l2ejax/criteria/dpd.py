"""Density power divergence (Basu, Harris, Hjort and Jones 1998), from likelihood to L2E."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import ClassVar, Literal

import numpy as np

from l2ejax.criteria.base import Criterion
from l2ejax.criteria.objective import Objective
from l2ejax.errors import InputError
from l2ejax.models.layers import is_normalisable
from l2ejax.models.space import Space


@dataclass(frozen=True)
class DPD(Criterion):
    """Minimise ∫f^(1+α) − (1 + 1/α)·mean f(yᵢ)^α, equation 9 of Scott (2001).

    Args:
        alpha: 0 is maximum likelihood, and larger values trade efficiency for robustness.
            None is the default criterion, `Adaptive()`.
        ranking: Which rows decide between minima. `"all"`, or `"ordinary"` for the rows whose
            predictors are not extreme, so that a cluster of leverage points cannot win.
            The default is `"all"` for a given α and `"ordinary"` for a chosen one.

    Examples:
        >>> time = l2.datasets.load("newcomb")["time"]
        >>> fit = l2.fit(l2.Normal(), time, criterion=l2.DPD(0.5))
        >>> print("{loc:.1f} {scale:.1f}".format(**fit.params))
        27.5 4.9
    """

    alpha: float | None = None
    ranking: Literal["all", "ordinary"] | None = None
    tuning: ClassVar[str] = "alpha"
    compares_rows: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if self.alpha is not None:
            alpha = np.asarray(self.alpha)
            if alpha.ndim or not isinstance(alpha.item(), Real):
                raise TypeError(f"`alpha` must be a number or None, not {self.alpha!r}.")
            if not 0 <= alpha < math.inf:
                raise InputError(
                    f"`alpha` must be finite and at least 0, not {alpha}. "
                    "0 is maximum likelihood and 1 is L2E."
                )
            object.__setattr__(self, "alpha", float(alpha))
        if self.ranking is None:
            object.__setattr__(self, "ranking", "ordinary" if self.alpha is None else "all")
        if self.ranking not in ("all", "ordinary"):
            raise InputError(f"`ranking` must be 'all' or 'ordinary', not {self.ranking!r}.")

    @property
    def adapts(self) -> bool:
        """Whether the default's rule applies."""
        return self.alpha is None

    @property
    def power(self) -> float:
        return self.alpha or 0.0

    def objective(self, space: Space) -> Objective:
        if self.adapts:
            model = space.model
            return Objective(space, stretched=is_normalisable(model) and bool(model.stretchable))
        return Objective(space) if self.alpha else super().objective(space)

    def describe(self) -> str:
        if self.alpha is None:
            return "the default"
        name = {0: "maximum likelihood", 1: "L2E"}.get(self.alpha, "density power divergence")  # type: ignore[call-overload]
        return f"{name}, alpha = {self.alpha:.3g}"


def L2E() -> DPD:
    """Minimum integrated square error, ∫f² − 2·mean f(yᵢ): Scott's (2001) estimator, `DPD(1)`.

    Examples:
        >>> time = l2.datasets.load("newcomb")["time"]
        >>> fit = l2.fit(l2.Normal(), time, criterion=l2.L2E())
        >>> print("{loc:.1f} {scale:.1f}".format(**fit.params))
        27.3 4.7
    """
    return DPD(1.0)


def MLE() -> DPD:
    """Maximum likelihood, the limit `DPD(0)`.

    Examples:
        >>> time = l2.datasets.load("newcomb")["time"]
        >>> fit = l2.fit(l2.Normal(), time, criterion=l2.MLE())
        >>> print("{loc:.1f} {scale:.1f}".format(**fit.params))
        26.2 10.7
    """
    return DPD(0.0)
