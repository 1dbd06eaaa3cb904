"""`check_model` passes every exported family, and catches a model whose parts disagree."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import l2ejax as l2
from l2ejax.inputs.rows import Layout
from l2ejax.models.space import Space

FAMILIES = [
    name for name in l2.__all__ if ".families." in getattr(getattr(l2, name), "__module__", "")
]


def check(model, x=None, **given):
    """Check at an arbitrary point, so that a new family needs no entry here."""
    space = Space(model, Layout((2,) if model.multivariate else (), x and len(x)))
    with jax.enable_x64(True):
        params = jax.jit(space.constrain)(np.linspace(0.4, 1.1, space.size))
    return l2.check_model(model, params | given, x=x)


@pytest.mark.parametrize("name", FAMILIES)
def test_family_conforms(name):
    report = check(getattr(l2, name)())
    assert {"total mass", "integral", "derivatives", "sampler"} <= set(report.checks)


def test_composed_models_conform():
    grouped = l2.Partial(l2.Regression(l2.Binomial(), "probit"))
    assert "change of units" in check(grouped, [-1.0], trials=30).checks
    assert "change of units" in check(l2.Mixture(l2.Normal(), 2), loc=[0, 3]).checks
    assert check(l2.ZeroInflated(l2.Exponential())).mass == pytest.approx(1)


@dataclass(frozen=True)
class Flawed(l2.Exponential):
    """Each of the extra parameters breaks one part."""

    parameters = l2.Exponential.parameters | {
        name: l2.Parameter(l2.Normal.parameters["loc"], default=0.0)
        for name in ("mass", "integral", "draw", "tail", "hole")
    }

    def log_density(self, params, y):
        hole = jnp.where(abs(y - 1) < params["hole"], jnp.nan, 0.0)
        return super().log_density(params, y) + params["mass"] + hole

    def log_integral(self, params, alpha):
        return super().log_integral(params, alpha) + params["integral"]

    def sample(self, params, key):
        return super().sample(params, key) * (1 + params["draw"])

    def tail_probability(self, params, y):
        return super().tail_probability(params, y) + params["tail"]


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ({"mass": 1e-4}, "integrates to 1.0001"),
        ({"integral": 1e-4}, "quadrature gives"),
        ({"draw": 0.3}, "`sample` does not follow"),
        ({"tail": 0.1}, "`tail_probability` is"),
        ({"hole": 0.1}, "NaN"),
        ({"scale": -1.0}, "must be finite and satisfy Positive"),
    ],
)
def test_flaws_are_named(flaw, message):
    with pytest.raises(ValueError, match=message):
        l2.check_model(Flawed(), {"scale": 2.0} | flaw)
