"""A family with a point mass at zero."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints

from l2ejax.errors import InputError
from l2ejax.execution.arrays import Arr
from l2ejax.inputs.rows import PREDICTORS, Layout
from l2ejax.integrals import laws
from l2ejax.models import weighted
from l2ejax.models.array_code import array_code
from l2ejax.models.base import Model, Parameter, Params
from l2ejax.models.composite.modified import Modified
from l2ejax.models.layers import is_recordable
from l2ejax.models.numeric import STRETCHED
from l2ejax.models.quick_fits import quick_fit
from l2ejax.models.space import Space
from l2ejax.models.within import log_sum, log_within

_FIRST_SHARES = 0.1, 0.9
"""The range of a start for `zero_prob`. The rows behind a start are often chosen by their y."""


@dataclass(frozen=True, repr=False)
class ZeroInflated(Modified):
    """0 with probability `zero_prob`, and otherwise a draw from `family`.

    A family of counts has zeros of its own besides. For a positive continuous one, these are the
    only zeros. In a regression the predictors drive the family, and `zero_prob` is the same in
    every row unless it has predictors of its own.

    Examples:
        >>> rain = [0, 0, 0, 1.5, 0.5, 4, 2, 7, 1, 3]
        >>> fit = l2.fit(l2.ZeroInflated(l2.Exponential()), rain, criterion=l2.MLE())
        >>> print(fit.params["zero_prob"].round(2))
        0.3
    """

    added: ClassVar = {"zero_prob": Parameter(constraints.unit_interval)}

    def __repr__(self) -> str:
        return f"ZeroInflated({self.family!r})"

    @property
    def atoms(self) -> tuple[float, ...]:
        return tuple(sorted({0.0, *self.family.atoms}))

    @property
    def rest(self) -> Model:
        return super().rest if self.family.atoms else self.family

    @property
    def stretchable(self) -> Literal["log", "logit", "atoms"] | None:
        return None if self.discrete else self.family.stretchable or "log"

    def declare(self, layout: Layout) -> dict[str, Parameter]:
        declared = super().declare(layout)
        if _can_be_negative(Space(self.family, layout)):
            raise InputError(
                f"ZeroInflated takes counts or a positive family, and {self.family!r} can be "
                "negative. Use Truncated(family, low=0) inside it, or Density(..., atoms=[0])."
            )
        return declared

    def recordable(self, known: Params, low: Any, high: Any) -> Any:
        return is_recordable(self.family, known, low, high) | ((low <= 0) & (high >= 0))

    def _zeros(self, params: Params) -> tuple[Array, Array]:
        """The log probability of a zero from the family, and of any zero."""
        extra, own = jnp.log(params["zero_prob"]), jnp.asarray(-jnp.inf)
        if self.discrete or 0 in self.family.atoms:
            own = jnp.log1p(-params["zero_prob"]) + self.family.log_density(params, jnp.zeros(()))
        return own, log_sum(jnp.stack([extra, own]))

    def log_density(self, params: Params, y: Array) -> Array:
        safe = y if self.discrete else jnp.where(y == 0, -1.0, y)  # a pole at 0 has NaN slopes
        drawn = jnp.log1p(-params["zero_prob"]) + self.family.log_density(params, safe)
        return jnp.where(y == 0, self._zeros(params)[1], drawn)

    def bounds(self, params: Params) -> tuple[Any, Any]:
        return 0.0, self.family.bounds(params)[1]

    def _inflated(self, params: Params, integral: Array, alpha: Any, with_zero: Any) -> Array:
        """log ∫f^(1+α) over a set, from the family's."""
        own, every = ((1 + alpha) * each for each in self._zeros(params))
        gain = every + jnp.log(-jnp.expm1(jnp.clip(own - every, -700.0, -1e-300)))
        drawn = (1 + alpha) * jnp.log1p(-params["zero_prob"]) + integral
        return log_sum(jnp.stack([drawn, jnp.where(with_zero, gain, -jnp.inf)]))

    def log_integral(self, params: Params, alpha: Array) -> Array:
        if STRETCHED in params and not self.family.stretchable:
            own = log_within(self.family, params, 0.0, jnp.inf, alpha)[1]
        else:
            own = self.family.log_integral(params, alpha)
        return self._inflated(params, own, alpha, True)

    def log_within(self, params: Params, low: Any, high: Any, alpha: Any) -> tuple[Any, Any]:
        share, power = log_within(self.family, params, low, high, alpha)
        zero = (low <= 0) & (high >= 0)
        return self._inflated(params, share, 0.0, zero), self._inflated(params, power, alpha, zero)

    def log_peak(self, params: Params) -> Array:
        drawn = jnp.log1p(-params["zero_prob"]) + self.family.log_peak(params)
        return jnp.maximum(drawn, self._zeros(params)[1]) if self.discrete else drawn

    def mean(self, params: Params) -> Array:
        return (1 - params["zero_prob"]) * self.family.mean(params)

    def quantile(self, params: Params, probability: Array) -> Array:
        share = (probability - params["zero_prob"]) / (1 - params["zero_prob"])
        return jnp.where(share > 0, self.family.quantile(params, jnp.maximum(share, 0.0)), 0.0)

    def law(self, params: Params) -> laws.Law:
        return laws.with_zeros(self.family.law(params), params["zero_prob"])  # type: ignore[attr-defined]

    def sample(self, params: Params, key: Array) -> Array:
        first, second = jax.random.split(key)
        zero = jax.random.bernoulli(first, params["zero_prob"])
        return jnp.where(zero, 0.0, self.family.sample(params, second))

    @array_code
    def start(
        self, y: Arr, weight: Arr, known: Params, last: Params | None = None
    ) -> Params | None:
        found = quick_fit(self.family, y, weight * (y != 0), known, last)
        if found is None:
            return None
        return found | {"zero_prob": weighted.average(y == 0, weight).clip(*_FIRST_SHARES)}

    def suggest(self, y: np.ndarray, x: np.ndarray | None) -> Params:
        drawn = (y != 0) | (not y.any())
        own = self.family.suggest(y[drawn], None if x is None else x[drawn])
        return own | {"zero_prob": np.clip(np.mean(y == 0), *_FIRST_SHARES)}


@lru_cache(maxsize=256)
def _can_be_negative(space: Space) -> bool:
    """Whether the support reaches below 0 at an arbitrary value of the parameters."""
    declared, columns = space.model.declare(space.layout), space.layout.columns
    known: Params = {k: each.default for k, each in declared.items() if each.default is not None}
    known |= {} if columns is None else {PREDICTORS: np.zeros(columns)}
    with jax.ensure_compile_time_eval():
        return bool(space.model.bounds(known | space.constrain(np.zeros(space.size)))[0] < 0)
