"""The record of a decomposition into normal components."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from scipy.special import logsumexp

from l2ejax.errors import InputError
from l2ejax.inputs.tables import as_numbers


@dataclass(frozen=True, eq=False, repr=False)
class Decomposition:
    """A mixture of normals from a fixed grid. `l2ejax.decompose` makes one."""

    params: dict[str, np.ndarray]
    """The `weights`, `loc` and `scale` of the components, in order of location."""
    grid: dict[str, np.ndarray]
    """The same for every component that was considered, with its weight under the penalty."""
    penalty: float
    """The λ that was used."""

    def log_density(self, y: Any) -> np.ndarray:
        """The mixture's log density at each value of y."""
        weights, loc, scale = self.params.values()
        terms = log_normal(np.asarray(as_numbers(y, "y"), float)[..., None], loc, scale)
        return logsumexp(terms + np.log(weights), axis=-1)

    def merged(self, components: int) -> dict[str, np.ndarray]:
        """`params` reduced to so many components: a summary, or a `start` for a `Mixture`.

        Each step joins the pair, or drops the one, that changes the density least in squared error.
        """
        parts = np.column_stack(list(self.params.values()))
        if not (isinstance(components, Integral) and 1 <= components <= len(parts)):
            raise InputError(
                f"`components` must be a whole number from 1 to {len(parts)}, not {components!r}."
            )
        while len(parts) > components:
            pairs = np.column_stack(np.triu_indices(len(parts), 1))
            joined = _joined(parts[pairs])
            costs = _square(np.concatenate([parts[pairs], joined[:, None] * [-1, 1, 1]], axis=1))
            best, alone = costs.argmin(), _square(parts[:, None])
            if alone.min() < costs[best]:
                parts = np.delete(parts, alone.argmin(), axis=0)
            else:
                parts = np.vstack([np.delete(parts, pairs[best], axis=0), joined[best]])
        weights, loc, scale = parts[np.argsort(parts[:, 1])].T
        return {"weights": weights / weights.sum(), "loc": loc, "scale": scale}

    def __repr__(self) -> str:
        rows = (
            f"{w:8.4f}{m:14.7g}{s:12.4g}" for w, m, s in zip(*self.params.values(), strict=True)
        )
        return "\n".join([f"{'weights':>8}{'loc':>14}{'scale':>12}", *rows])


def log_normal(y: Any, loc: Any, scale: Any) -> np.ndarray:
    with np.errstate(over="ignore"):
        return -0.5 * ((y - loc) / scale) ** 2 - np.log(scale * math.sqrt(2 * math.pi))


def overlaps(loc: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """∫φⱼφₖ for each pair of the normal densities on the last axis."""
    joint = np.hypot(scale[..., None], scale[..., None, :])
    return np.exp(log_normal(loc[..., None], loc[..., None, :], joint))


def _square(parts: np.ndarray) -> np.ndarray:
    """∫(Σwφ)² over the last axis but one. The last is (weight, loc, scale)."""
    weight, loc, scale = np.moveaxis(parts, -1, 0)
    return np.einsum("...j,...jk,...k->...", weight, overlaps(loc, scale), weight)


def _joined(pairs: np.ndarray) -> np.ndarray:
    """For each pair of components, the one with their weight, mean and variance."""
    weight, loc, scale = pairs.T
    share = weight / weight.sum(0)
    mean = (share * loc).sum(0)
    spread = np.hypot(*np.sqrt(share) * np.hypot(scale, loc - mean))
    return np.column_stack([weight.sum(0), mean, spread])
