"""Why something from numpyro cannot be fitted, and what to do in its place."""

import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

import jax
from numpyro import distributions
from numpyro.distributions import constraints
from numpyro.primitives import Messenger

from l2ejax.errors import InputError
from l2ejax.models.base import Params

_FUNCTION = (
    "Pass a function that takes the parameters to estimate and returns the distribution of one "
    "row, as in from_numpyro(lambda scale: FoldedDistribution(Normal(1.0, scale)), "
    "{'scale': constraints.positive})."
)
_WITH_PREDICTORS = (
    "With predictors, write Density(lambda p, y, x: Normal(p['a'] + x @ p['b']).log_prob(y), ...)."
)
_REDUCED = "Write a Density of its free coordinates, as a vector."
_MATRICES = "its values are matrices", _REDUCED
_COUNTS = (
    "its values are vectors of counts",
    "Fit one count at a time, as Binomial or BetaBinomial; or give each trial a row, and fit "
    "Categorical.",
)
_NO_DENSITY = "it is no density to estimate", "Write a log density, and pass it to Density."
_BY_NAME = {
    **dict.fromkeys(["Delta", "Distribution", "ImproperUniform", "Unit"], _NO_DENSITY),
    "TruncatedPolyaGamma": _NO_DENSITY,
    "Multinomial": _COUNTS,
    "ZeroSumNormal": ("its values lie on a plane", _REDUCED),
    "CategoricalLogits": (
        "adding a number to all its logits changes nothing, so no data determine them",
        "Use CategoricalProbs, or a function that appends a logit of 0 to the others.",
    ),
    "CirculantNormal": (
        "numpyro has no map onto its valid covariances",
        "Use MultivariateNormal, or a function that builds it from a positive spectrum.",
    ),
    "DiscreteUniform": (
        "its parameters are whole numbers, which no gradient can move",
        "Fit Uniform() and round its ends, or fit Categorical.",
    ),
}
"""Not every version of numpyro has each."""
_TO_BE_GIVEN = {
    "BetaNegativeBinomial": (
        ("n", "concentration1"),
        "swapping `n` and `concentration1` changes nothing, so no data tell them apart",
    ),
    "DoublyTruncatedPowerLaw": (
        ("high",),
        "a robust fit discounts the few rows that show where `high` is",
    ),
}
"""Classes that fit once any one of these arguments is known."""
_BUILT_ON = re.compile(r"(base|marginal|init|mixing)_dist")
"""numpyro's names for an argument that is a distribution."""


class _Refusal(InputError):
    """One that already gives its reason and remedy."""


class _NoSites(Messenger):
    def process_message(self, msg: Any) -> None:
        raise _Refusal(
            f"This is a numpyro model, with the {msg['type']} site {msg['name']!r}, and l2ejax "
            f"takes no priors or latent variables. {_FUNCTION} {_WITH_PREDICTORS}"
        )


def attempted(
    distribution: Callable[..., Any], use: Callable[[Params], Any], params: Params
) -> None:
    """Trace a use of the distribution, and put whatever numpyro raises in the user's terms."""
    try:
        with _NoSites():
            jax.eval_shape(use, params)
    except _Refusal as refusal:
        raise InputError(*refusal.args) from None
    except Exception as error:  # a constructor that is given numbers for objects can raise anything
        name = getattr(distribution, "__name__", "The distribution")
        raise InputError(
            f"{name} has no log density when its arguments ({', '.join(params) or 'none'}) are "
            f"numbers to estimate: {error!r:.120}. It may need another distribution, a shape or a "
            f"flag, or be a model that calls numpyro.sample. {_FUNCTION}"
        ) from error


def refuse_class(
    distribution: Callable[..., Any], arguments: Iterable[str], given: Collection[str]
) -> None:
    """Raise if one of numpyro's own shows, before it has an instance, that it cannot be fitted."""
    name = getattr(distribution, "__name__", "")
    if getattr(distributions, name, None) is not distribution:
        return
    obstacle, support = _BY_NAME.get(name), getattr(distribution, "support", None)
    if inner := next(filter(_BUILT_ON.match, arguments), None):
        obstacle = f"its `{inner}` is another distribution", _FUNCTION
    elif isinstance(support, constraints.Constraint) and not constraints.is_dependent(support):
        obstacle = _MATRICES if support.event_dim > 1 else obstacle
    needed, reason = _TO_BE_GIVEN.get(name, ((), ""))
    if needed and set(needed).isdisjoint(given):
        obstacle = reason, f"Pass {' or '.join(f'{each}=...' for each in needed)} to from_numpyro."
    if obstacle:
        raise InputError(_message(name, *obstacle))


def _message(name: str, reason: str, remedy: str) -> str:
    return f"{name} cannot be fitted, as {reason}. {remedy}"


def refuse_unsuited(instance: Any) -> None:
    """Raise unless this is the distribution of a number, a count or a continuous vector."""
    if not isinstance(instance, distributions.Distribution):
        raise _Refusal(f"`distribution` must return a numpyro distribution. {_FUNCTION}")
    if obstacle := _obstacle(instance):
        raise _Refusal(_message(type(instance).__name__, *obstacle))


def _obstacle(instance: Any) -> tuple[str, str] | None:
    support, kinds = instance.support, type(instance).__mro__
    if not support.is_discrete and any(kind.__name__.startswith("Hurdle") for kind in kinds):
        return "it has an atom at 0", "Use ZeroInflated(family), or a Density with `atoms`."
    if len(instance.event_shape) > 1:
        return _MATRICES
    if instance.event_shape and support.is_discrete:
        return _COUNTS
    if instance.batch_shape:
        return "it is a batch of distributions", "Leave `dimension` out, or end with .to_event(1)."
    if instance.event_shape and getattr(support, "base_constraint", None) is constraints.circular:
        return "its values are several angles", (
            "Fit each with VonMises(), or one given the other as a Density with "
            "support=constraints.circular and normalize=True."
        )
    if support is constraints.sphere or isinstance(support, constraints.zero_sum):
        return "its values lie on a surface", _REDUCED
    return None
