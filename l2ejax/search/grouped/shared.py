"""The step of φ: a scale or a shape that the rows share, or the coefficients of its predictor."""

from typing import NamedTuple

import numpy as np

from l2ejax.search.grouped.family import Conditional
from l2ejax.search.grouped.smoothing import inverse_of


class SharedStep(NamedTuple):
    step: np.ndarray
    gain: np.ndarray
    """Each entry's, as a signed number of standard errors."""
    running: np.ndarray
    """The sign in which each parameter without predictors would go further than it may, or 0."""


def summed(family: Conditional, by_row: np.ndarray) -> np.ndarray:
    """A matrix for φ, from each row's for the family's other parameters, flattened."""
    features = family.features
    by_row = by_row.reshape(len(features), len(features), len(family.y))
    blocks = [
        [left.T @ (each[:, None] * right) for each, right in zip(line, features, strict=True)]
        for line, left in zip(by_row, features, strict=True)
    ]
    return np.block(blocks) if blocks else np.zeros((0, 0))


def shared_step(
    family: Conditional, score: np.ndarray, information: np.ndarray, trusted: np.ndarray
) -> SharedStep:
    """Fisher's, damped so that no row's parameter moves by more than 1, or its like in units."""
    features, own = family.features, information.diagonal() + 1e-300
    units = np.array([np.sqrt(trusted.sum() / each[0]) for each in family.split(own)])
    longest = np.where(family.unitless, 1, units)

    def excess(step: np.ndarray) -> float:
        pairs = zip(features, family.split(step), strict=True)
        moves = [np.abs(each if len(each) == 1 else x[trusted] @ each).max() for x, each in pairs]
        return max(np.max(moves / longest), 1)

    limit = np.repeat(longest, [each.shape[1] for each in features])
    if excess(step := inverse_of(information) @ score) > 1:
        step = inverse_of(information + np.diag(np.abs(score) / limit)) @ score
        step /= excess(step)
    alone = np.arange(len(own)) >= sum(each.shape[1] for each in family.designs.values())
    running = np.sign(score) * (np.abs(score) > limit * own) * alone
    return SharedStep(step, np.sign(step) * np.sqrt(np.abs(step * score)), running)
