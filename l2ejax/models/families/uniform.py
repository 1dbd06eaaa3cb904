"""Uniform family, fitted by an exact search of the order statistics."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints

from l2ejax.errors import FitError, InputError
from l2ejax.execution.arrays import Arr
from l2ejax.models import weighted
from l2ejax.models.array_code import array_code
from l2ejax.models.base import Family, Params
from l2ejax.models.links import inside

Gain = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Uniform(Family):
    """The uniform distribution from `low` to `high`. It has no Wald errors."""

    parameters: ClassVar = {"low": constraints.real, "high": constraints.real}
    smooth = False

    def bounds(self, params: Params) -> tuple[Any, Any]:
        return params["low"], params["high"]

    def log_density(self, params: Params, y: Array) -> Array:
        return inside((params["low"] <= y) & (y <= params["high"]), self.log_peak(params))

    def log_peak(self, params: Params) -> Array:
        return -jnp.log(params["high"] - params["low"])

    def log_integral(self, params: Params, alpha: Array) -> Array:
        return alpha * self.log_peak(params)

    def log_within(self, params: Params, low: Any, high: Any, alpha: Any) -> tuple[Any, Any]:
        length = jnp.minimum(high, params["high"]) - jnp.maximum(low, params["low"])
        share = inside(
            length > 0, jnp.log(jnp.where(length > 0, length, 1.0)) + self.log_peak(params)
        )
        return share, share + self.log_integral(params, alpha)

    def tail_probability(self, params: Params, y: Array) -> Array:
        return jnp.where((params["low"] <= y) & (y <= params["high"]), 1.0, 0.0)

    def mean(self, params: Params) -> Array:
        return (params["low"] + params["high"]) / 2

    def quantile(self, params: Params, probability: Array) -> Array:
        return params["low"] + probability * (params["high"] - params["low"])

    def sample(self, params: Params, key: Array) -> Array:
        return self.quantile(params, jax.random.uniform(key))

    @array_code
    def start(self, y: Arr, weight: Arr, known: Params) -> Params:
        low = -weighted.largest(-known["low"] if "low" in known else -y, weight)
        high = weighted.largest(known.get("high", y), weight)
        return {"low": low, "high": high.clip(min=low + 1e-15 * abs(low) + 1e-140)}

    def exact_start(self, fixed: Collection[str]) -> bool:
        return True

    def minimise(self, y: np.ndarray, weight: np.ndarray, alpha: float, fixed: Params) -> Params:
        """The best interval among those that hold at least half of the weight.

        With share W inside an interval of length L, the objective is (1 − (1 + 1/α)·W)/L^α. Any
        close pair of rows is a spike of it, which the floor on W rules out.
        """
        cost = fixed.get("mass", 1.0) * alpha / (1 + alpha)
        return self._search(y, weight, alpha, fixed, lambda share: share - cost)

    def minimise_partial(
        self, y: np.ndarray, weight: np.ndarray, alpha: float, fixed: Params
    ) -> Params:
        """The same for `Partial`, where the best mass is W and the objective −W^(1+α)/(α·L^α)."""
        ends = self._search(y, weight, alpha, fixed, lambda share: share ** (1 + alpha))
        return {
            **ends,
            "mass": np.average((ends["low"] <= y) & (y <= ends["high"]), weights=weight),
        }

    def _search(
        self, y: np.ndarray, weight: np.ndarray, alpha: float, fixed: Params, gain: Gain
    ) -> Params:
        if any(np.ndim(end) for end in fixed.values()):
            raise InputError("`fixed` must give one `low` or `high` for all the rows of a Uniform.")
        low, high = float(fixed.get("low", -np.inf)), float(fixed.get("high", np.inf))
        usable = (weight > 0) & (low <= y) & (y <= high)
        values, index = np.unique(y[usable], return_inverse=True)
        through = np.cumsum(np.bincount(index, weight[usable])) / weight.sum()
        before = np.append(0.0, through[:-1])
        lows = (np.array([low]), np.zeros(1)) if "low" in fixed else (values, before)
        highs = (np.array([high]), through[-1:]) if "high" in fixed else (values, through)
        if not len(values):
            ends = None
        elif alpha == 0:
            ends = lows[0][0], highs[0][-1]
        else:
            ends = _best_interval(lows[0], lows[1], highs[0], highs[1], alpha, gain)
        if ends is None or ends[0] >= ends[1]:
            raise FitError(
                "Uniform found no interval of positive length that holds most of the rows. "
                "The values of `y` are all equal, or most lie beyond an end given in `fixed`."
            )
        return {"low": np.float64(ends[0]), "high": np.float64(ends[1])}


def _best_interval(
    lows: np.ndarray,
    before: np.ndarray,
    highs: np.ndarray,
    through: np.ndarray,
    alpha: float,
    gain: Gain,
) -> tuple[float, float] | None:
    """Maximise gain(W)/L^α by branch and bound, over ever smaller blocks of pairs of ends."""

    def score(share: np.ndarray, length: np.ndarray) -> np.ndarray:
        worth = np.where(share >= 0.5 - 1e-12, gain(np.maximum(share, 0.0)), 0.0)
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(
                worth > 0, np.log(worth) - alpha * np.log(np.maximum(length, 0)), -np.inf
            )

    side = 1 << (max(len(lows), len(highs)) - 1).bit_length()
    i = j = np.zeros(1, int)
    best, ends = -np.inf, None
    while len(i):
        last_i, last_j = np.minimum(i + side, len(lows)) - 1, np.minimum(j + side, len(highs)) - 1
        share, widest = through[last_j] - before[i], highs[last_j] - lows[i]
        reached = np.where(widest > 0, score(share, widest), -np.inf)
        top = reached.argmax()
        if reached[top] > best:
            best, ends = reached[top], (lows[i[top]], highs[last_j[top]])
        open_ = (score(share, highs[j] - lows[last_i]) > best) & (side > 1)
        side //= 2
        i = (i[open_, None] + side * np.array([0, 0, 1, 1])).ravel()
        j = (j[open_, None] + side * np.array([0, 1, 0, 1])).ravel()
        real = (i < len(lows)) & (j < len(highs))
        i, j = i[real], j[real]
    return ends
