"""The model protocol. Built-in and user-written models follow the same one.

Methods describe a single row, and the engine maps them over rows. Their `params` hold all that the
row's distribution depends on: free parameters, fixed ones, and its x under `PREDICTORS`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol, Self

import numpy as np
from jax import Array
from numpyro.distributions import constraints, transforms

from l2ejax.errors import InputError
from l2ejax.inputs.rows import Layout
from l2ejax.integrals.gauss_hermite import GaussHermite
from l2ejax.models import numeric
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
    """The names in one linear predictor: `intercept` + x @ `coef` + `offset`. Any may be absent."""

    intercept: str
    coef: str
    offset: str = ""
    columns: tuple[int, ...] | None = None
    """Those of X that it reads, or None for all."""
    axis: int = -1
    """The axis of `coef` that runs over the columns."""


class Predicted(NamedTuple):
    """A model whose rows depend on their x through linear predictors alone."""

    model: "Model"
    """The same for an X with no columns, where each predictor is its intercept."""
    predictors: tuple[Predictor, ...]
    guess: Callable[[Any, Params], Any]
    """Array code: (y, known values) → the first predictor that each row suggests."""


class Unpenalised(NamedTuple):
    """A model apart from the term x @ `coef`, which can be passed to it in `offset`."""

    model: "Model"
    """It has an `intercept`, and a `coef` that is to be held at 0."""
    columns: np.ndarray
    """The columns of X that it still reads."""
    has_units: bool
    """Whether the linear predictor has those of y."""


class Components(Protocol):
    """What a search asks of a mixture, to tell a component from a spike."""

    @property
    def family(self) -> "Model": ...

    @property
    def components(self) -> int: ...

    def shares(self, params: Params, y: Array) -> Array: ...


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
    def loose_mean(self) -> bool:
        """Whether it has one hump, and a tail that can carry off the mean while the bulk fits."""
        return False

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
    def may_hide_kink(self) -> bool:
        """Whether a branch in log f may be a kink that `smooth` does not declare."""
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
    def mass_name(self) -> str | None:
        """The parameter that is ∫f, in a model for only a share of the rows."""
        return None

    @property
    def coefficients(self) -> tuple[str | None, str | None]:
        """The parameters a and b, where a row depends on its x through a + x @ b."""
        return None, None

    @property
    def mixture(self) -> Components | None:
        """The mixture that this model is, or is built on."""
        return None

    @property
    def normal(self) -> bool:
        """Whether each row is normal, about `centre` and with `spread_of` as its spread."""
        return False

    @property
    def rigid(self) -> bool:
        """True if every member of the family is an affine image of one standard density."""
        return False

    @property
    def atoms(self) -> tuple[float, ...]:
        """Values of y with a probability of their own, of which `log_density` gives the log."""
        return ()

    @property
    def mixed(self) -> bool:
        """Whether it has both probabilities and a density."""
        return bool(self.atoms) and not self.discrete

    @property
    def shared(self) -> frozenset[str]:
        """The free parameters of which the components of a mixture have one between them."""
        return frozenset()

    @property
    def plain(self) -> "Model":
        """The family itself, where this model truncates it or adds zeros."""
        return self

    @property
    def stretchable(self) -> Literal["log", "logit", "atoms"] | None:
        """The map of a support (0, ∞) or (0, 1) onto the line, on which the default measures f.

        There f has no pole and no units. A closed-form `log_integral` must then honour `STRETCHED`.
        With "atoms", it is the logarithm of the distance from them.
        """
        return None

    def log_stretch(self, y: Array) -> Array:
        """log dy/dt, where t is y on that line. It is 0 outside the support, and at an atom."""
        return numeric.log_stretch(self, y)

    @property
    def normalisable(self) -> bool:
        """Whether the default's normalised loss determines every parameter by gradient steps."""
        return not (self.own_search or self.mass_name)

    @property
    def own_search(self) -> bool:
        """Whether it has its own `minimise`, because no gradient method can fit it."""
        return type(self).minimise is not Model.minimise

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

    def log_mass(self, params: Params) -> Any:
        """log ∫f. It is 0 unless the model describes only a part of the rows."""
        return 0.0

    def bounds(self, params: Params) -> tuple[Any, Any]:
        """The ends of the support. An infinite end is a Python float."""
        return -np.inf, np.inf

    def nodes(self, params: Params) -> tuple[Array, Array]:
        """Points y and log weights w that follow the density: ∫g ≈ Σ exp(w)·g(y) for g like f."""
        return numeric.nodes(self, params)

    def log_integral(self, params: Params, alpha: Array) -> Array:
        """log ∫f^(1+α), or +inf where it diverges."""
        return numeric.log_integral(self, params, alpha)

    def log_within(self, params: Params, low: Any, high: Any, alpha: Any) -> tuple[Any, Any]:
        """log P(low ≤ Y ≤ high) and log ∫f^(1+α) over it, each None without a closed form."""
        return None, None

    def recordable(self, known: Params, low: Any, high: Any) -> Any:
        """Whether rows with y in these intervals could have been recorded. Any arrays will do."""
        return True

    def log_peak(self, params: Params) -> Array:
        """The largest log f, against which a row's weight is measured. Finite for any density."""
        return numeric.log_peak(self, params)

    def tail_probability(self, params: Params, y: Array) -> Array:
        """P(f(Y) ≤ f(y)): below 1 − level, y is outside that highest-density region."""
        return numeric.tail_probability(self, params, y)

    def mean(self, params: Params) -> Array:
        """What `predict` returns: the mean of y, or its centre where no mean exists."""
        return numeric.mean(self, params)

    def centre(self, params: Params) -> Array:
        """The value that y takes when `spread` is 0."""
        return params[self.location] if self.location else self.mean(params)

    def spread_of(self, params: Params) -> Array:
        """This row's value of the family's `spread`."""
        return params[str(self.spread)]

    def quantile(self, params: Params, probability: Array) -> Array:
        """The inverse distribution function of a univariate model."""
        return numeric.quantile(self, params, probability)

    def sample(self, params: Params, key: Array) -> Array:
        """One draw of y, as floats."""
        return numeric.sample(self, params, key)

    @property
    def samples(self) -> bool:
        """Whether `sample` can draw. Inversion needs a scalar y."""
        return not self.dimension or type(self).sample is not Model.sample

    # What guides the numerical defaults

    def landmarks(self, params: Params) -> list[Array]:
        """Values of y at which f may have a mode or a kink. A wrong guess costs only time."""
        return [params[self.location]] if self.location in params else []

    def unshifted(self, params: Params) -> Params:
        """`params` without the row's x, if that only moves the density. Rows then share work."""
        return params

    def derived(self, params: Params) -> Params:
        """Dear values that no y changes. `log_density` uses any that it finds in its `params`."""
        return {}

    @property
    def dimension(self) -> int | None:
        """The length of a vector y, for a model that leaves its integral to the defaults."""
        return None

    def embedding(self, params: Params) -> transforms.Transform:
        """The map from all of space onto the support of a vector y."""
        return transforms.IdentityTransform()

    @property
    def hermite(self) -> GaussHermite | None:
        """The rule to use in place of adaptive panels."""
        return None

    # Numerical integrals check themselves

    @property
    def closed_form(self) -> bool:
        """Whether `log_integral` is exact, and so needs no check."""
        return type(self).log_integral is not Model.log_integral

    @property
    def constant(self) -> Literal["exact", "declared", "numerical"]:
        """What makes f integrate to 1. A fit checks one that is not exact."""
        return "exact" if self.closed_form else "declared"

    @property
    def own_nodes(self) -> bool:
        """Whether the model places its `nodes` itself, so that `log_integral` sums over them."""
        return type(self).nodes is not Model.nodes

    @property
    def integral_tolerance(self) -> float:
        """The largest `integral_error` that a fit accepts."""
        return 1e-4 if self.dimension else 1e-7

    def integrates_each_row(self, layout: Layout) -> bool:
        """Whether every row needs its own adaptive rule or solver, which makes a search dear."""
        return layout.censored and type(self).log_within is Model.log_within

    def integral_error(self, params: Params, alpha: Array) -> tuple[Array, Array]:
        """The log of the rule's total mass, and the change in `log_integral` on refinement."""
        return numeric.integral_error(self, params, alpha)

    def refined(self) -> Self:
        """The same model with twice the nodes."""
        return replace(self, resolution=self.resolution + 1)

    # Aids to the search

    def start(self, y: Array, weight: Array, known: Params) -> Params | None:
        """A quick fit to weighted rows, near their maximum likelihood, or None.

        Every array has a leading row axis, the fixed values in `known` too. Most weights may be 0,
        and such rows may hold any finite value. The result is finite and inside the constraints
        even when the rows are tied.
        """
        return None

    def exact_start(self, fixed: Collection[str]) -> bool:
        """Whether `start` is the weighted maximum likelihood when these parameters are fixed."""
        return False

    def suggest(self, y: np.ndarray, x: np.ndarray | None) -> Params:
        """Values for any of the parameters, from NumPy rows, when there is no `start`."""
        return {}

    def subset_size(self, layout: Layout) -> int | None:
        """How many random rows a restart is fitted to."""
        return self.fullness(layout)

    @property
    def core_share(self) -> float:
        """The smallest share of the rows on which a start can be judged."""
        return 0.5

    @property
    def linear(self) -> Predicted | None:
        """Its linear predictors, if x reaches a row only through some."""
        return None

    def unpenalised(self, layout: Layout) -> Unpenalised:
        """The rest of a model whose `coef` can take a penalty. Any other raises ValueError."""
        raise InputError(
            f"{self!r} has no coefficients for a `penalty` to shrink. It applies to the `coef` of "
            "a linear Regression(family), whose family may be your own `Density`."
        )

    def minimise(
        self, y: np.ndarray, weight: np.ndarray, alpha: float, fixed: Params
    ) -> Params | None:
        """The exact minimiser at α, for a model whose objective no gradient method can follow."""
        return None

    def movable(self, fixed: Collection[str], layout: Layout | None = None) -> tuple[bool, bool]:
        """Whether y, and X, may be centred for the fit when these parameters are fixed."""
        return self.location is not None and self.location not in fixed, False

    def translate(self, params: Params, y_shift: Any, x_shift: Any) -> Params:
        """The same fit for rows y + y_shift and x + x_shift. What is not `movable` shifts by 0."""
        if self.location not in params:
            return params
        return {**params, self.location: params[self.location] + y_shift}

    def regressed(self) -> "Model":
        """The same model, in the parameters that a regression uses."""
        return self

    def canonical(self, params: Params) -> Params:
        """The one labelling to report among those that give the same density."""
        return params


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
