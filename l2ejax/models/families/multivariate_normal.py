"""Multivariate normal family."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.execution.arrays import Arr, library
from l2ejax.models.array_code import array_code
from l2ejax.models.base import Params
from l2ejax.models.families.elliptical import Elliptical, normal_points
from l2ejax.models.matrices import whitener
from l2ejax.models.special import HALF_LOG_2PI, upper_gamma


@dataclass(frozen=True)
class MultivariateNormal(Elliptical):
    """The normal distribution of a vector, with mean `loc` and covariance `cov`."""

    matrix = "cov"
    least_squares = True

    def log_height(self, params: Params, dimension: int) -> float:
        return -dimension * HALF_LOG_2PI

    def fall(self, params: Params, dimension: int, distance: Array) -> Array:
        return distance / 2

    def log_shrinkage(self, params: Params, dimension: int, alpha: Array) -> Array:
        return -dimension / 2 * jnp.log1p(alpha)

    def log_overlap(self, first: Params, second: Params) -> Array:
        """log ∫f₁f₂, which gives a mixture its closed form at α = 1."""
        joint = {"loc": first["loc"], "cov": first["cov"] + second["cov"]}
        return self.log_density(joint, second["loc"])

    def tilted_points(self, params: Params, alpha: Array, count: int) -> tuple[Array, Array]:
        factor = self.factor(params)
        points = normal_points(count, len(factor)) @ factor.T / jnp.sqrt(1 + alpha)
        return params["loc"] + points, jnp.full(count, -np.log(count))

    def tail_probability(self, params: Params, y: Array) -> Array:
        return upper_gamma(len(y) / 2, self.distance(params, y) / 2)

    def sample(self, params: Params, key: Array) -> Array:
        factor = self.factor(params)
        return params["loc"] + jax.random.normal(key, (len(factor),)) @ factor.T

    def working(self, params: Params, y: Arr) -> tuple[Arr, Arr]:
        return y - params["loc"], np.ones(())

    @array_code
    def start(self, y: Arr, weight: Arr, known: Params) -> Params:
        return self.moments(y, weight, known)

    def exact_start(self, fixed: Collection[str]) -> bool:
        return True


class Normals(NamedTuple):
    """Normal components and their derivatives. This is array code, with the components' axis last.

    Each is y = A·z̃, where A = [μ | L] and z̃ = (1, z) for a standard normal z. Its coordinates are
    those of θ: μ, the Cholesky factor L below its diagonal, and the logarithms of that diagonal.
    With v = Σ⁻¹(y − μ), the derivative of −|z|²/2 in A is v·z̃ᵀ, so every sum over rows is a
    function of their weighted moments.
    """

    loc: Arr
    factor: Arr
    whitener: Arr

    @classmethod
    def of(cls, params: Params) -> "Normals":
        xp, inverse = library(params), whitener(params["cov"])
        loc, cov, inverse = xp.broadcast_arrays(params["loc"][..., None], params["cov"], inverse)
        return cls(loc[..., 0], xp.tril(cov @ inverse.mT), inverse)

    @property
    def entries(self) -> tuple[np.ndarray, np.ndarray]:
        """Each coordinate's row and column in A."""
        return _entries(self.loc.shape[-1])

    @property
    def logged(self) -> np.ndarray:
        """1 for the coordinates that are logarithms."""
        row, column = self.entries
        return 1.0 * (column == row + 1)

    @property
    def unit(self) -> Arr:
        """The derivative of each entry in its coordinate."""
        row = self.entries[0]
        return library(self).where(self.logged > 0, self.factor[..., row, row], 1.0)

    @property
    def log_peak(self) -> Arr:
        xp = library(self)
        return (xp.log(xp.linalg.diagonal(self.whitener)) - HALF_LOG_2PI).sum(-1)

    @property
    def inverse(self) -> Arr:
        """The derivative of z̃ in y."""
        return under(0.0, self.whitener)

    def at(self, y: Arr) -> "NormalTerms":
        """At points with the axes (..., 1, entry, point)."""
        z = self.whitener @ (y - self.loc[..., None]).clip(-1e150, 1e150)
        return NormalTerms(self.log_peak[..., None] - (z * z).sum(-2) / 2, self, under(1.0, z))

    def picked(self, matrix: Arr) -> Arr:
        """A derivative in A, as one in the coordinates."""
        return self.unit * matrix[..., *self.entries]

    def paired(self, other: "Normals", rows: Arr, columns: Arr, left: Arr, right: Arr) -> Arr:
        """A second derivative in these coordinates and the `other`'s.

        In A[a, b] and the other's A[c, e], it is rows[a, c]·columns[b, e] + left[a, e]·right[b, c].
        """
        a, b = self.entries
        straight = rows[..., a, :][..., a] * columns[..., b, :][..., b]
        crossed = left[..., a, :][..., b] * right[..., b, :][..., a]
        return self.unit[..., None] * (straight + crossed) * other.unit[..., None, :]

    def bent(self, matrix: Arr) -> Arr:
        """What the logarithms add to the second derivatives, where the first in A are `matrix`."""
        return self.picked(matrix)[..., None] * np.diag(self.logged)

    def curvature(self, moments: Arr) -> Arr:
        """The weighted sum of the second derivatives of log f, from that of z̃z̃ᵀ."""
        inverse = self.inverse
        first = inverse.mT @ moments
        half = self.paired(self, inverse.mT @ inverse, moments / 2, first, inverse)
        return self.bent(first) - half - half.mT


class NormalTerms(NamedTuple):
    """Components at some points, which are the last axis."""

    log_f: Arr
    normals: Normals
    standard: Arr
    """z̃."""

    def kept(self, mask: Arr) -> "NormalTerms":
        return self._replace(standard=library(self).where(mask[..., None, :], self.standard, 0))

    def each(self) -> Arr:
        """The slopes at each point. As in `gradient`, that in a log weight comes first."""
        xp, one, z = library(self), self.standard[..., :1, :], self.standard[..., 1:, :]
        v = self.normals.whitener.mT @ z
        below = [v[..., row, None, :] * z[..., :row, :] for row in range(1, z.shape[-2])]
        diagonal = xp.linalg.diagonal(self.normals.factor)[..., None] * v * z - 1
        return xp.concatenate([one, v, *below, diagonal], -2)

    def gradient(self, weight: Arr) -> Arr:
        normals, total = self.normals, weight.sum(-1, keepdims=True)
        first = normals.picked(normals.inverse.mT @ self._moments(weight))
        return after(total, first - normals.logged * total)

    def curvature(self, weight: Arr) -> Arr:
        return self.normals.curvature(self._moments(weight))

    def _moments(self, weight: Arr) -> Arr:
        return (self.standard * weight[..., None, :]) @ self.standard.mT


@cache
def _entries(size: int) -> tuple[np.ndarray, np.ndarray]:
    (row, column), each = np.tril_indices(size, -1), np.arange(size)
    return np.concatenate([each, row, each]), np.concatenate([0 * each, column + 1, each + 1])


def under(first: Arr, matrix: Arr) -> Arr:
    """The matrix under one more row."""
    xp = library(first, matrix)
    return xp.concatenate([first + xp.zeros_like(matrix[..., :1, :]), matrix], -2)


def after(first: Arr, rest: Arr) -> Arr:
    """With one more entry before those of the last axis."""
    xp = library(first, rest)
    first = first + xp.zeros_like(rest[..., :1])
    return xp.concatenate([first, rest + xp.zeros_like(first)], -1)
