"""The model protocol. Built-in and user-written models follow the same one.

Methods describe a single row, and the engine maps them over rows. Their `params` hold all that the
row's distribution depends on: free parameters, fixed ones, and its x under `PREDICTORS`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from jax import Array
from numpyro.distributions import constraints, transforms

from l2ejax.errors import InputError
from l2ejax.inputs.rows import Layout
from l2ejax.integrals.gauss_hermite import GaussHermite
from l2ejax.models import numeric
from l2ejax.models.layers import has_closed_form, numerical
from l2ejax.models.numeric import Params as Params

Nesting = dict[str, Any]
"""A user's dicts, lists and tuples of parameters, with the flat names as leaves."""


class Parameter(NamedTuple):
    """One named parameter."""

    constraint: constraints.Constraint
    shape: tuple[int, ...] = ()
    default: float | None = None
    """If set, the parameter is never estimated: it has this value unless `fixed` gives another."""


class Predictor(NamedTuple):
    """The names in one predictor: `intercept` + x @ `coef` + `offset`. Any may be absent."""

    intercept: str
    coef: str
    offset: str = ""
    columns: tuple[int, ...] | None = None
    """Those of X that it reads, or None for all."""
    axis: int = -1
    """The axis of `coef` that runs over the columns."""
    curve: Any = None
    """A regression whose `function` takes the place of `intercept` + x @ `coef`."""


class Predicted(NamedTuple):
    """A model whose rows depend on their x through a few predictors alone."""

    model: "Model"
    """The same for an X with no columns, where each predictor is its intercept."""
    predictors: tuple[Predictor, ...]
    guess: Callable[[Any, Params], Any]
    """Array code: (y, known values) → the first predictor that each row suggests."""


@dataclass(frozen=True)
class Model(ABC):
    """A parametric density. Equal instances share compiled code, so a model is a frozen dataclass.

    Only `declare` and `log_density` are required. The other methods have numerical defaults, which
    a closed form overrides. A class attribute may stand in for a property.
    """

    resolution: int = field(default=0, kw_only=True, repr=False)
    """How many times the nodes of a numerical integral have been doubled."""

    # What kind of model this is

    @property
    def discrete(self) -> bool:
        """Whether y is a count."""
        return False

    @property
    def multivariate(self) -> bool | None:
        """Whether y is a vector, or None if the data decide."""
        return False

    @property
    def circular(self) -> bool:
        """Whether y is an angle. f then has period 2π, and `bounds` are a turn around its mass."""
        return False

    @property
    def smooth(self) -> bool:
        """False if log f has a kink in the parameters, where autodiff misses the curvature."""
        return True

    @property
    def location(self) -> str | None:
        """The parameter that a shift of y moves by as much, all else unchanged."""
        return None

    @property
    def spread(self) -> str | None:
        """The parameter that is 0 when the rows equal `centre` exactly."""
        return None

    @property
    def atoms(self) -> tuple[float, ...]:
        """Values of y with a probability of their own, of which `log_density` gives the log."""
        return ()

    @property
    def stretchable(self) -> Literal["log", "logit", "atoms"] | None:
        """The map of a support (0, ∞) or (0, 1) onto the line, on which the default measures f.

        There f has no pole and no units. A closed-form `log_integral` must then honour `STRETCHED`.
        With "atoms", it is the logarithm of the distance from them.
        """
        return None

    @abstractmethod
    def declare(self, layout: Layout) -> dict[str, Parameter]:
        """The parameters, for rows of this layout. Raises ValueError if it does not suit."""

    @property
    def nesting(self) -> Nesting:
        """How the user nested any of the parameters."""
        return {}

    def fullness(self, layout: Layout) -> int | None:
        """Vandev's d, the fewest rows that determine a fit, if it is known."""
        return None

    # The distribution of one row

    @abstractmethod
    def log_density(self, params: Params, y: Array) -> Array:
        """log f(y), which is −inf outside the support."""

    def bounds(self, params: Params) -> tuple[Any, Any]:
        """The ends of the support. An infinite end is a Python float."""
        return -np.inf, np.inf

    @numerical
    def log_integral(self, params: Params, alpha: Array) -> Array:
        """log ∫f^(1+α), or +inf where it diverges."""
        return numeric.log_integral(self, params, alpha)

    @numerical
    def log_within(self, params: Params, low: Any, high: Any, alpha: Any) -> tuple[Any, Any]:
        """log P(low ≤ Y ≤ high) and log ∫f^(1+α) over it, each None without a closed form."""
        return None, None

    @numerical
    def log_peak(self, params: Params) -> Array:
        """The largest log f, against which a row's weight is measured. Finite for any density."""
        return numeric.log_peak(self, params)

    @numerical
    def tail_probability(self, params: Params, y: Array) -> Array:
        """P(f(Y) ≤ f(y)): below 1 − level, y is outside that highest-density region."""
        return numeric.tail_probability(self, params, y)

    @numerical
    def mean(self, params: Params) -> Array:
        """What `predict` returns: the mean of y, or its centre where no mean exists."""
        return numeric.mean(self, params)

    @numerical
    def quantile(self, params: Params, probability: Array) -> Array:
        """The inverse distribution function of a univariate model."""
        return numeric.quantile(self, params, probability)

    @numerical
    def sample(self, params: Params, key: Array) -> Array:
        """One draw of y, as floats."""
        return numeric.sample(self, params, key)

    # What guides the numerical defaults

    def landmarks(self, params: Params) -> list[Array]:
        """Values of y at which f may have a mode or a kink. A wrong guess costs only time."""
        return [params[self.location]] if self.location in params else []

    def derived(self, params: Params) -> Params:
        """Dear values that no y changes. `log_density` uses any that it finds in its `params`."""
        return {}

    @property
    def dimension(self) -> int | None:
        """The length of a vector y, for a model that leaves its integral to the defaults."""
        return None

    @property
    def constant(self) -> Literal["exact", "declared", "numerical"]:
        """What makes f integrate to 1. A fit checks one that is not exact."""
        return "exact" if has_closed_form(self) else "declared"

    # Aids to the search

    def start(self, y: Array, weight: Array, known: Params) -> Params | None:
        """A quick fit to weighted rows, near their maximum likelihood, or None.

        Every array has a leading row axis, the fixed values in `known` too. Most weights may be 0,
        and such rows may hold any finite value. The result is finite and inside the constraints
        even when the rows are tied.
        """
        return None

    def suggest(self, y: np.ndarray, x: np.ndarray | None) -> Params:
        """Values for any of the parameters, from NumPy rows, when there is no `start`."""
        return {}

    @property
    def predicted(self) -> Predicted | None:
        """Its predictors, if x reaches a row only through some."""
        return None

    def movable(self, fixed: Collection[str], layout: Layout | None = None) -> tuple[bool, bool]:
        """Whether y, and X, may be centred for the fit when these parameters are fixed."""
        return self.location is not None and self.location not in fixed, False

    def translate(self, params: Params, y_shift: Any, x_shift: Any) -> Params:
        """The same fit for rows y + y_shift and x + x_shift. What is not `movable` shifts by 0."""
        if self.location not in params:
            return params
        return {**params, self.location: params[self.location] + y_shift}


class Optional(Protocol):
    """Members that few models need. The engine uses any that a model has."""

    hermite: GaussHermite | None
    """The rule to use in place of adaptive panels."""
    left_out: Collection[str]
    """The methods that it overrides, and yet leaves to their numerical defaults."""
    mass_name: str
    """The parameter that is ∫f, in a model for only a share of the rows."""
    symmetric: bool
    """Whether f falls alike on both sides of its `location`."""

    def centre(self, params: Params) -> Array:
        """The value that y takes when `spread` is 0, if that is not the location or the mean."""

    def nodes(self, params: Params) -> tuple[Array, Array]:
        """Points y and log weights w that follow the density: ∫g ≈ Σ exp(w)·g(y) for g like f."""

    def terms(self, params: Params, alpha: Array) -> tuple[Array, Array]:
        """Values of y, and weights, for which Σ weight·f(y)^(1+α) is its `log_integral`."""

    def stein_kernel(self, params: Params, y: Array) -> Array:
        """E[(Y − mean)·1(Y ≥ y)]/f(y), from which a truncated family has its mean."""

    def embedding(self, params: Params) -> transforms.Transform:
        """The map from all of space onto the support of a vector y."""

    def unshifted(self, params: Params) -> Params:
        """`params` without the row's x, if that only moves the density."""

    def log_stretch(self, y: Array) -> Array:
        """log dy/dt, where t is y on a scale of its own."""

    def recordable(self, known: Params, low: Any, high: Any) -> Any:
        """Whether rows with y in these intervals could have been recorded."""

    def is_dear(self, layout: Layout) -> bool:
        """Whether every row needs its own adaptive rule or solver."""

    def exact_start(self, fixed: Collection[str]) -> bool:
        """Whether `start` is the weighted maximum likelihood when these parameters are fixed."""

    def minimise(
        self, y: np.ndarray, weight: np.ndarray, alpha: float, fixed: Params
    ) -> Params | None:
        """The exact minimiser at α, for a model whose objective no gradient method can follow."""


@dataclass(frozen=True)
class Family(Model):
    """A model without predictors, whose parameters do not depend on the data's shape."""

    @property
    @abstractmethod
    def parameters(self) -> Mapping[str, constraints.Constraint | Parameter]:
        """Each parameter's constraint."""

    def declare(self, layout: Layout) -> dict[str, Parameter]:
        if layout.columns is not None:
            name = type(self).__name__
            raise InputError(f"{name} takes no `X`. To use predictors, fit Regression({name}()).")
        return {
            name: entry if isinstance(entry, Parameter) else Parameter(entry)
            for name, entry in self.parameters.items()
        }

    def fullness(self, layout: Layout) -> int | None:
        return sum(entry.default is None for entry in self.declare(Layout()).values())
