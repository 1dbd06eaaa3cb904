"""The covariance Σ of a grouping's random effects. Each level counts as a row, with a weight."""

from typing import NamedTuple

import numpy as np

from l2ejax.designs.groups import inverses

LEAST = 1e-5
"""The least variance, over that of the noise in a level's own estimate. It stands for 0."""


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
        shrink = inverses(np.eye(len(covariance)) + self.noise @ covariance)
        return shrink @ self.noise, shrink @ self.natural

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
    levels: Levels, covariance: np.ndarray, weight: np.ndarray, covaries: np.ndarray, pace: float
) -> Update:
    """A step of Fisher scoring, projected on the semidefinite matrices in the step's own metric."""
    precision, natural = levels.under(covariance)
    mode, skew, total = natural[..., :1], natural[..., 1:], weight.sum()

    def mean(matrices: np.ndarray) -> np.ndarray:
        return np.tensordot(weight, matrices, 1) / total * covaries

    root = np.linalg.cholesky(mean(precision))
    back = np.linalg.inv(root)
    score = back @ mean(mode @ (mode + skew).mT + skew @ mode.mT - precision) @ back.T
    unevenness = weight @ ((back @ precision @ back.T) ** 2).sum((1, 2)) / total / len(root)
    before = root.T @ covariance @ root
    values, vectors = np.linalg.eigh(before + pace * score / unevenness)
    after, reported = (
        (vectors * np.where(values > LEAST, values, least)) @ vectors.T for least in (LEAST, 0)
    )
    change = (after - before).ravel() * np.sqrt(total * unevenness / 2) / pace
    after, reported = (back.T @ each @ back * covaries for each in (after, reported))
    return Update(after, change, reported, bool(values[0] <= LEAST))
