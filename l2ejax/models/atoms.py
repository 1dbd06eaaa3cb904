"""Numerical defaults for a continuous y that takes a few values with positive probability."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.integrals.locate import finite, joined
from l2ejax.integrals.univariate import Univariate
from l2ejax.models import numeric
from l2ejax.models.base import Model, Params
from l2ejax.models.layers import is_mixed, log_stretch, numerical
from l2ejax.models.within import Part, log_atoms, log_sum, log_within, off_atoms


def at_atoms(model: Model, y: Any) -> Any:
    """Which values of a scalar y, in an array of any library, are among the model's `atoms`."""
    return (y[..., None] == np.array(model.atoms)).any(-1)


class Mixed(NamedTuple):
    """A batch of distributions with atoms, in NumPy. It answers as `Univariate` does."""

    rest: Univariate
    atoms: np.ndarray
    log_masses: np.ndarray

    @classmethod
    def of(cls, model: Model, whole: Univariate) -> "Mixed":
        atoms = np.array(model.atoms)
        rest = whole._replace(
            log_f=lambda y: whole.log_f(off_atoms(model, y)),
            log_stretch=whole.log_stretch and (lambda y: log_stretch(model, off_atoms(model, y))),
            marks=joined(atoms, whole.marks),
            hermite=None,
        )
        return cls(rest, atoms, whole.log_f(atoms[None]))

    def packed_rule(self, power: np.ndarray) -> np.ndarray:
        """That of the rest alone, which is what a `Part` integrates."""
        return self.rest.packed_rule(power)

    def log_integral(self, power: np.ndarray, doublings: int = 0) -> np.ndarray:
        terms = joined(power * self.log_masses, finite(self.rest.log_integral(power, doublings)))
        return np.logaddexp.reduce(terms, -1, keepdims=True)

    def nodes(self) -> tuple[np.ndarray, np.ndarray]:
        y, log_weight = self.rest.nodes()
        return joined(y, self.atoms), joined(log_weight, np.zeros(len(self.atoms)))

    def mass_below(self, level: np.ndarray) -> np.ndarray:
        return self._share * self.rest.mass_below(level)

    def mean(self) -> np.ndarray:
        on_atoms = (np.exp(self.log_masses) * self.atoms).sum(-1, keepdims=True)
        return on_atoms + np.where(self._share > 0, self._share * self.rest.mean(), 0.0)

    def log_peak(self) -> np.ndarray:
        return self.rest.log_peak()

    @property
    def _share(self) -> np.ndarray:
        return np.maximum(1 - np.exp(self.log_masses).sum(-1, keepdims=True), 0.0)


class WithAtoms(Model):
    """A model that may have `atoms`. Each answer is that of its `rest`, with the atoms added."""

    @property
    def rest(self) -> Model:
        """The distribution of y away from the atoms, up to a factor."""
        return Part.of(self)

    def nodes(self, params: Params) -> tuple[Array, Array]:
        if not is_mixed(self):
            return numeric.placed_nodes(self, params)
        y, log_weight = numeric.nodes(self.rest, params)
        return jnp.append(y, np.array(self.atoms)), jnp.append(
            log_weight, np.zeros(len(self.atoms))
        )

    @numerical
    def log_integral(self, params: Params, alpha: Array) -> Array:
        if not is_mixed(self):
            return super().log_integral(params, alpha)
        rest = Part.of(self).log_integral(params, alpha)
        rest = jnp.where(rest < jnp.inf, rest, -jnp.inf)  # the atoms may hold all the mass
        return log_sum(jnp.append((1 + alpha) * log_atoms(self, params), rest))

    @numerical
    def log_peak(self, params: Params) -> Array:
        return Part.of(self).log_peak(params) if is_mixed(self) else super().log_peak(params)

    @numerical
    def tail_probability(self, params: Params, y: Array) -> Array:
        """A probability is no density, so an atom is as unusual as it is improbable."""
        if not is_mixed(self):
            return super().tail_probability(params, y)
        masses, here = jnp.exp(log_atoms(self, params)), y == np.array(self.atoms)
        rest = jnp.maximum(1 - masses.sum(), 0) * self.rest.tail_probability(params, y)
        return jnp.where(here.any(), masses @ here, rest)

    @numerical
    def quantile(self, params: Params, probability: Array) -> Array:
        if not is_mixed(self):
            return super().quantile(params, probability)
        atoms, masses = np.array(self.atoms), jnp.exp(log_atoms(self, params))

        def through(atom: Any) -> Array:
            return jnp.exp(log_within(self, params, -jnp.inf, atom)[0])

        tops = jax.vmap(through)(atoms)
        on = (tops - masses < probability) & (probability <= tops)
        share = (probability - masses @ (tops < probability)) / (1 - masses.sum())
        return jnp.where(on.any(), atoms @ on, self.rest.quantile(params, jnp.clip(share, 0, 1)))
