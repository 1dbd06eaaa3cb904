"""Minimum Hellinger distance to a kernel density estimate (Beran 1977)."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np

from l2ejax.criteria.base import Criterion
from l2ejax.criteria.objective import Objective
from l2ejax.errors import InputError
from l2ejax.models.space import Space


@dataclass(frozen=True)
class Hellinger(Criterion):
    """Minimise ∫(√f − √ĝ)², where ĝ is a Gaussian kernel estimate of the density of y.

    It suits a continuous, univariate model without predictors. The fit describes the smoothed
    data, so a normal's `scale` tends to √(σ² + `bandwidth`²).

    Args:
        bandwidth: The kernel's standard deviation, in the units of y. None takes a robust standard
            deviation times n^(−1/3), which is narrow enough to leave little of that bias.

    Examples:
        >>> time = l2.datasets.load("newcomb")["time"]
        >>> round(l2.fit(l2.Normal(), time, criterion=l2.Hellinger()).params["loc"])
        28
    """

    bandwidth: float | None = None

    def __post_init__(self) -> None:
        if self.bandwidth is None:
            return
        bandwidth = np.asarray(self.bandwidth)
        if bandwidth.ndim or not isinstance(bandwidth.item(), Real):
            raise TypeError(f"`bandwidth` must be a number or None, not {self.bandwidth!r}.")
        if not 0 < bandwidth < math.inf:
            raise InputError(f"`bandwidth` must be positive and finite, not {bandwidth}.")
        object.__setattr__(self, "bandwidth", float(bandwidth))

    @property
    def power(self) -> float:
        return 0.5

    def objective(self, space: Space) -> Objective:
        return Objective(space, affinity=True)

    def describe(self) -> str:
        shown = "" if self.bandwidth is None else f", bandwidth = {self.bandwidth:.3g}"
        return f"minimum Hellinger distance{shown}"
