"""A model that hands each question about a row on to another model."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, Literal

from jax import Array
from numpyro.distributions import transforms

from l2ejax.inputs.rows import Layout
from l2ejax.models.base import Components, Model, Nesting, Params


@dataclass(frozen=True)
class Wrapper(Model):
    """Each row follows `inner`, with the parameters that `conditional` gives it."""

    @property
    @abstractmethod
    def inner(self) -> Model:
        """The model that answers."""

    def conditional(self, params: Params) -> Params:
        """The parameters of `inner` for this row."""
        return params

    @property
    def discrete(self) -> bool:
        return self.inner.discrete

    @property
    def circular(self) -> bool:
        return self.inner.circular

    @property
    def constant(self) -> Literal["exact", "declared", "numerical"]:
        return self.inner.constant

    @property
    def multivariate(self) -> bool | None:
        return self.inner.multivariate

    @property
    def dimension(self) -> int | None:
        return self.inner.dimension

    @property
    def samples(self) -> bool:
        return self.inner.samples

    @property
    def nesting(self) -> Nesting:
        return self.inner.nesting

    @property
    def smooth(self) -> bool:
        return self.inner.smooth

    @property
    def may_hide_kink(self) -> bool:
        return self.inner.may_hide_kink

    @property
    def mixture(self) -> Components | None:
        return self.inner.mixture

    @property
    def normal(self) -> bool:
        return self.inner.normal

    @property
    def rigid(self) -> bool:
        return self.inner.rigid

    @property
    def stretchable(self) -> Literal["log", "logit", "atoms"] | None:
        return self.inner.stretchable

    @property
    def atoms(self) -> tuple[float, ...]:
        return self.inner.atoms

    @property
    def shared(self) -> frozenset[str]:
        return self.inner.shared

    @property
    def spread(self) -> str | None:
        return self.inner.spread

    @property
    def closed_form(self) -> bool:
        return self.inner.closed_form

    @property
    def integral_tolerance(self) -> float:
        return self.inner.integral_tolerance

    @property
    def core_share(self) -> float:
        return self.inner.core_share

    def log_density(self, params: Params, y: Array) -> Array:
        return self.inner.log_density(self.conditional(params), y)

    def log_stretch(self, y: Array) -> Array:
        return self.inner.log_stretch(y)

    def log_mass(self, params: Params) -> Any:
        return self.inner.log_mass(params)

    def bounds(self, params: Params) -> tuple[Any, Any]:
        return self.inner.bounds(self.conditional(params))

    def landmarks(self, params: Params) -> list[Array]:
        return self.inner.landmarks(self.conditional(params))

    def derived(self, params: Params) -> Params:
        return self.inner.derived(self.conditional(params))

    def embedding(self, params: Params) -> transforms.Transform:
        return self.inner.embedding(self.conditional(params))

    def nodes(self, params: Params) -> tuple[Array, Array]:
        return self.inner.nodes(self.conditional(params))

    def log_integral(self, params: Params, alpha: Array) -> Array:
        return self.inner.log_integral(self.conditional(params), alpha)

    def recordable(self, known: Params, low: Any, high: Any) -> Any:
        return self.inner.recordable(known, low, high)

    def integrates_each_row(self, layout: Layout) -> bool:
        return self.inner.integrates_each_row(layout)

    def integral_error(self, params: Params, alpha: Array) -> tuple[Array, Array]:
        return self.inner.integral_error(self.conditional(params), alpha)

    def log_peak(self, params: Params) -> Array:
        return self.inner.log_peak(self.conditional(params))

    def tail_probability(self, params: Params, y: Array) -> Array:
        return self.inner.tail_probability(self.conditional(params), y)

    def mean(self, params: Params) -> Array:
        return self.inner.mean(self.conditional(params))

    def centre(self, params: Params) -> Array:
        return self.inner.centre(self.conditional(params))

    def spread_of(self, params: Params) -> Array:
        return self.inner.spread_of(self.conditional(params))

    def quantile(self, params: Params, probability: Array) -> Array:
        return self.inner.quantile(self.conditional(params), probability)

    def sample(self, params: Params, key: Array) -> Array:
        return self.inner.sample(self.conditional(params), key)


def check_wrapped(model: Any, argument: str) -> None:
    """Raise unless `model` is an instance of a model."""
    if not isinstance(model, Model):
        hint = f" Write {model.__name__}()." if isinstance(model, type) else ""
        raise TypeError(f"`{argument}` must be a model such as Normal(), not {model!r}.{hint}")
