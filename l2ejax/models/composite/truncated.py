"""A family of which only the rows inside a range were recorded."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array
from numpyro.distributions import constraints

from l2ejax.errors import InputError
from l2ejax.execution.arrays import Arr
from l2ejax.inputs.rows import Layout
from l2ejax.models.array_code import array_code
from l2ejax.models.base import Parameter, Params
from l2ejax.models.composite.modified import Modified
from l2ejax.models.layers import gives, is_dear, is_recordable
from l2ejax.models.links import inside
from l2ejax.models.quick_fits import quick_fit
from l2ejax.models.within import log_within

RECORDED = "log share recorded"
_REMOTE = -1e5
"""Under this log share, a mean loses its digits, and f is as good as an exponential."""


@dataclass(frozen=True, repr=False)
class Truncated(Modified):
    """`family`, given that `low` ≤ y ≤ `high`: rows outside that range were never recorded.

    The parameters are those of the whole family. Means, quantiles and draws are those of the
    recorded rows. Ends that differ between rows, such as the ages at entry to a study, go in
    `fixed={"low": ...}`.

    Examples:
        >>> nights = np.repeat([1, 2, 3, 4], [9, 6, 3, 2])
        >>> fit = l2.fit(l2.Truncated(l2.Poisson(), low=1), nights, criterion=l2.MLE())
        >>> print(fit.params["rate"].round(2))
        1.46
    """

    low: float | None = None
    high: float | None = None
    added: ClassVar = {
        "low": Parameter(constraints.real, default=-math.inf),
        "high": Parameter(constraints.real, default=math.inf),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, end in self._given.items():
            if not isinstance(end, Real):
                raise TypeError(
                    f"`{name}` must be a number or None. For one end a row, fit "
                    f"Truncated(family) with fixed={{{name!r}: ...}}."
                )
            object.__setattr__(self, name, float(end))
        if not self._given.get("low", -math.inf) < self._given.get("high", math.inf):
            raise InputError(
                f"`low` must be below `high`, but they are {self.low} and {self.high}."
            )

    def __repr__(self) -> str:
        ends = "".join(f", {name}={end:.12g}" for name, end in self._given.items())
        return f"Truncated({self.family!r}{ends})"

    @property
    def _given(self) -> dict[str, float]:
        return {name: end for name in self.added if (end := getattr(self, name)) is not None}

    @property
    def spread(self) -> str | None:
        return self.family.spread

    def declare(self, layout: Layout) -> dict[str, Parameter]:
        ends = {name: Parameter(constraints.real, default=end) for name, end in self._given.items()}
        return super().declare(layout) | ends

    def recordable(self, known: Params, low: Any, high: Any) -> Any:
        inside = (known["low"] <= high) & (low <= known["high"])
        return inside & is_recordable(self.family, known, low, high)

    def derived(self, params: Params) -> Params:
        own, ends = super().derived(params), (params["low"], params["high"])
        if RECORDED in params:
            return own | {RECORDED: params[RECORDED]}
        return own | {RECORDED: log_within(self.family, params | own, *ends)[0]}

    def log_density(self, params: Params, y: Array) -> Array:
        recorded = self.derived(params)[RECORDED]
        possible = (params["low"] <= y) & (y <= params["high"]) & (recorded > -jnp.inf)
        return inside(possible, self.family.log_density(params, y) - recorded)

    def bounds(self, params: Params) -> tuple[Any, Any]:
        low, high = self._narrowed(params, *self.family.bounds(params))
        return (jnp.ceil(low), jnp.floor(high)) if self.discrete else (low, high)

    def _narrowed(self, params: Params, low: Any, high: Any) -> tuple[Array, Array]:
        return jnp.maximum(low, params["low"]), jnp.minimum(high, params["high"])

    def log_integral(self, params: Params, alpha: Array) -> Array:
        recorded, power = log_within(self.family, params, params["low"], params["high"], alpha)
        return power - (1 + alpha) * recorded

    def log_within(self, params: Params, low: Any, high: Any, alpha: Any) -> tuple[Any, Any]:
        recorded = self.derived(params)[RECORDED]
        share, power = log_within(self.family, params, *self._narrowed(params, low, high), alpha)
        return share - recorded, power - (1 + alpha) * recorded

    @property
    def left_out(self) -> list[str]:
        """The methods below, where the family lacks what they rest on."""
        closed, family = gives(self.family, "log_within"), self.family
        mean = closed and hasattr(family, "stein_kernel")
        peak = closed and getattr(family, "symmetric", False)
        return ["mean"] * (not mean) + ["log_peak", "tail_probability"] * (not peak)

    def mean(self, params: Params) -> Array:
        if "mean" in self.left_out:
            return super().mean(params)
        family: Any = self.family
        (low, high), whole = self.bounds(params), family.mean(params)
        recorded, nearest = self.derived(params)[RECORDED], jnp.clip(whole, low, high)
        remote = recorded < _REMOTE

        def excess(end: Array) -> Array:
            y = jnp.where(jnp.isinf(end), whole, end)
            log_f = jnp.where(jnp.isinf(end), -jnp.inf, family.log_density(params, y))
            density = jnp.exp(jnp.where(remote, 0.0, log_f - recorded))
            return family.stein_kernel(params, y) * density

        found = whole + excess(low) - excess(high + self.discrete)
        decay = family.stein_kernel(params, nearest) / jnp.where(remote, nearest - whole, 1.0)
        return jnp.clip(jnp.where(remote, nearest + decay * (not self.discrete), found), low, high)

    def log_peak(self, params: Params) -> Array:
        if "log_peak" in self.left_out:
            return super().log_peak(params)
        return self.log_density(params, jnp.clip(self.family.mean(params), *self.bounds(params)))

    def tail_probability(self, params: Params, y: Array) -> Array:
        if "tail_probability" in self.left_out:
            return super().tail_probability(params, y)
        (low, high), mirrored = self.bounds(params), 2 * self.family.mean(params) - y
        sides = (low, jnp.minimum(y, mirrored)), (jnp.maximum(y, mirrored), high)
        shares = [
            jnp.where(a < b, self.log_within(params, a, b, 0.0)[0], -jnp.inf) for a, b in sides
        ]
        return jnp.minimum(jnp.exp(shares[0]) + jnp.exp(shares[1]), 1.0)

    def is_dear(self, layout: Layout) -> bool:
        varying = layout.censored or layout.columns is not None
        return is_dear(self.family, layout._replace(censored=varying))

    @array_code
    def start(
        self, y: Arr, weight: Arr, known: Params, last: Params | None = None
    ) -> Params | None:
        return quick_fit(self.family, y, weight, known, last)
