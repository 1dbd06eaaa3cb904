"""The covariance Σ of a grouping's random effects. Each level counts as a row, with a weight."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from l2ejax.designs.groups import inverses, log_determinants
from l2ejax.search.solving import answer
from l2ejax.solvers import newton
from l2ejax.solvers.loop import descended

LEAST = 1e-5
"""The least variance, over that of the noise in a level's own estimate. It stands for 0."""
_SKEWED = np.array([[1.0, 1.0], [1.0, 0.0]])
"""The square of a mode and its skew together, less that of the skew."""
_UNINFORMED = 0.01
"""A level says next to nothing with under this share of a row's information."""
_INVERTIBLE = 1e-10
"""No correlation is nearer to ±1."""
_MOST_STEPS = 8


class Levels(NamedTuple):
    """What the rows say of each level. Its estimate m, unshrunk, has a variance V = Σ + noise."""

    noise: np.ndarray
    """The inverse of that noise, which may be singular."""
    natural: np.ndarray
    """That inverse times m; and then times the skew between the effect's mode and its mean."""

    @classmethod
    def of(
        cls, effects: np.ndarray, skew: np.ndarray, variance: np.ndarray, prior: np.ndarray
    ) -> "Levels":
        """From the effects' modes and variances under these prior precisions."""
        whole = inverses(variance)
        return cls(whole - prior, whole @ np.stack([effects, skew], -1))

    def under(self, covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """V⁻¹, and the like of `natural` for it."""
        shrink = inverses(np.eye(len(covariance)) + _times(self.noise, covariance))
        return shrink @ self.noise, shrink @ self.natural

    def deviance(self, covariance: np.ndarray, share: np.ndarray) -> tuple[Any, ...]:
        """The levels' mean −2 log likelihood of Σ, up to a constant, and two derivatives."""
        (precision, natural), size = self.under(covariance), len(covariance)
        skewed = _times(natural, _SKEWED)
        value = share @ log_determinants(np.eye(size) + _times(self.noise, covariance))
        both = np.tensordot(share[:, None, None] * self.natural, skewed, ((0, 2), (0, 2)))
        value, pulls = value - np.vdot(both, covariance), skewed @ natural.mT
        bend = np.tensordot(share[:, None, None] * precision, 2 * pulls - precision, (0, 0))
        return value, np.tensordot(share, precision - pulls, 1), bend

    def squares(self, covariance: np.ndarray) -> np.ndarray:
        """mᵀV⁻¹m."""
        precision, natural = self.under(covariance)
        natural = natural[..., :1]
        found = natural.mT @ inverses(precision + 1e-5 * precision.mean(0)) @ natural
        return np.maximum(found[:, 0, 0], 0)


class Update(NamedTuple):
    covariance: np.ndarray
    change: np.ndarray
    """In standard errors."""
    reported: np.ndarray
    """With 0 in place of any variance that is at its least."""
    singular: bool


def updated(
    levels: Levels,
    covariance: np.ndarray,
    weight: np.ndarray,
    covaries: np.ndarray,
    pace: float,
    information: float,
) -> Update:
    """A step to the levels' own maximum likelihood.

    Args:
        pace: What multiplies the step.
        information: That of a mean row, which bounds the least variance if the levels have none.
    """
    precision, share = levels.under(covariance)[0], weight / weight.sum()
    typical = np.tensordot(share, precision, 1) * covaries
    root = np.linalg.cholesky(typical)
    back = np.linalg.inv(root)
    whitened = Levels(_between(levels.noise, back), _times(levels.natural.mT, back.T).mT.copy())
    target = back.T @ _likeliest(whitened, share, root.T @ covariance @ root, covaries) @ back
    metric = typical + _UNINFORMED * information * np.eye(len(root))
    after, reported, singular = _floored(covariance + pace * (target - covariance), metric)
    unevenness = np.tensordot(share, _between(precision, back) ** 2, 1).sum() / len(root)
    change = (root.T @ (after - covariance) @ root).ravel() * np.sqrt(weight.sum() * unevenness / 2)
    return Update(after * covaries, change / pace, reported * covaries, singular)


def _times(blocks: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """As one product, which is far quicker than one for each level."""
    return np.tensordot(blocks, matrix, 1)


def _between(blocks: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """ABAᵀ for each symmetric B."""
    return _times(_times(blocks, matrix.T).mT, matrix.T)


def _floored(covariance: np.ndarray, precision: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """With no variance under its least; with 0 for any that was; and whether any was."""
    root = np.linalg.cholesky(precision)
    values, vectors = np.linalg.eigh(root.T @ covariance @ root)
    axes = np.linalg.solve(root.T, vectors)
    raised, zeroed = ((axes * np.where(values > LEAST, values, low)) @ axes.T for low in (LEAST, 0))
    return raised + _INVERTIBLE * np.diag(raised.diagonal()), zeroed, bool(values[0] <= LEAST)


def _likeliest(levels: Levels, share: np.ndarray, start: np.ndarray, covaries: np.ndarray) -> Any:
    """By Newton's method in Σ's symmetric root, where a singular Σ is a point like any other."""
    free = np.tril(covaries) > 0
    units = np.eye(free.size)[free.ravel()].reshape(-1, *free.shape)
    units = np.maximum(units, units.mT)

    def evaluation(state: newton.State) -> newton.Evaluation:
        factor = np.tensordot(state.trial, units, 1)
        value, slope, bend = levels.deviance(factor @ factor.T, share)
        moves = units @ factor.T + factor @ units.mT
        hessian = np.einsum("iab,jcd,bcda->ij", moves, moves, bend)
        hessian += 2 * np.einsum("iab,jcb,ac->ij", units, units, slope)
        return newton.Evaluation(value, np.ones(()), np.tensordot(moves, slope), hessian)

    step = partial(newton.step, unitless=np.zeros(len(units), bool))
    values, vectors = np.linalg.eigh(start)
    first = newton.init((vectors * np.sqrt(abs(values)) @ vectors.T)[free], -np.inf)
    factor = np.tensordot(answer(descended(step, evaluation, first, _MOST_STEPS)), units, 1)
    return factor @ factor.T
