"""The weighted normal equations for the coefficients and the effects together."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from l2ejax.designs.groups import Equations, scattered
from l2ejax.execution.arrays import added
from l2ejax.execution.threads import overlapped

_NUMBERS = 2**17
"""In a block of X, so that what is made of it stays in a core's cache."""
_ALONE = 1e-7
"""A row with a leverage so near to 1 has no others to be judged by."""


class Move(NamedTuple):
    coef: np.ndarray
    effects: list[np.ndarray]


@dataclass(frozen=True, eq=False)
class System:
    """The effects are partialled out of X, which leaves a small dense matrix H."""

    equations: Equations
    x: np.ndarray
    precisions: Any = 0.0
    """Of the coefficients."""

    @cached_property
    def following(self) -> list[np.ndarray]:
        """The effects that each column of X would have, if it were y."""
        weighted = self.equations.weight[:, None] * self.x
        return self.equations.solve([each.gathered(weighted) for each in self.equations.groupings])

    @cached_property
    def within(self) -> np.ndarray:
        """X less those."""
        if not self.following:
            return self.x
        found = scattered(self.equations.groupings, self.following)
        return np.subtract(self.x, found, found)

    @cached_property
    def between(self) -> np.ndarray:
        """The part of H that the random effects and the smooth curves give."""
        return self._of_groups + self._prior

    @cached_property
    def _of_groups(self) -> Any:
        return self.across(self.equations.precisions)

    @property
    def _prior(self) -> np.ndarray:
        return self.precisions * np.eye(self.x.shape[1])

    @cached_property
    def unpenalised(self) -> np.ndarray:
        """H without the smooth curves' part."""
        return self.squares(self.equations.weight) + self._of_groups

    @cached_property
    def information(self) -> np.ndarray:
        return self.unpenalised + self._prior

    @cached_property
    def inverse(self) -> np.ndarray:
        root = linalg.cholesky(self.information, check_finite=False)
        return linalg.cho_solve((root, False), np.eye(len(root)), check_finite=False)

    @cached_property
    def variances(self) -> np.ndarray:
        """What the coefficients add to the variance of each row's predictor."""
        return self.quadratic(self.inverse)

    def squares(self, weight: np.ndarray) -> np.ndarray:
        return cross_products(self.within, weight)

    def quadratic(self, matrix: np.ndarray) -> np.ndarray:
        parts = _by_blocks(lambda x: np.einsum("ij,ij->i", x @ matrix, x), self.within)
        return np.concatenate(list(parts))

    def across(self, matrices: Sequence[np.ndarray]) -> Any:
        """Σ AᵀBA over the levels of every grouping, with A from `following`."""
        pairs = zip(self.following, matrices, strict=True)
        return sum(np.tensordot(each, matrix @ each, ([0, 1], [0, 1])) for each, matrix in pairs)

    def gradients(self, scores: np.ndarray, effects: Sequence[np.ndarray]) -> list[np.ndarray]:
        """In the effects, of the log likelihood and their own log density."""
        parts = zip(self.equations.groupings, self.equations.precisions, effects, strict=True)
        return [each.gathered(scores[:, None]) - prior @ b[..., None] for each, prior, b in parts]

    def step(
        self, scores: np.ndarray, effects: Sequence[np.ndarray], pull: np.ndarray, share: float
    ) -> Move:
        """Fisher's, where the coefficients feel a further `pull` and go a `share` of the way."""
        gradients = self.gradients(scores, effects)
        parts = zip(self.following, self.equations.precisions, effects, strict=True)
        held = sum(np.tensordot((prior @ b[..., None])[..., 0], a, 2) for a, prior, b in parts)
        coef = share * self.inverse @ (scores @ self.within + held + pull)
        pairs = zip(self.equations.solve(gradients), self.following, strict=True)
        return Move(coef, [own[..., 0] - following @ coef for own, following in pairs])

    def held_out(
        self,
        scores: np.ndarray,
        effects: Sequence[np.ndarray],
        belief: np.ndarray,
        level_beliefs: Sequence[np.ndarray],
        share: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        """How each row's predictor would move without it, and its variance then.

        The groupings are taken one at a time. The variance is a sandwich, so that it does not grow
        where the other rows are little believed. It is infinite for a row that has no others.
        The move is NaN for the one believed row of a larger group, which the rest contradict.

        Args:
            scores: Times the rows' weights.
            belief: The factor on each row's frequency, and `level_beliefs` on each precision.
            share: Of each row's frequency, that one copy is.
        """
        equations, weight = self.equations, self.equations.weight
        own, squared = weight * share, weight * belief
        pairs = zip(equations.precisions, level_beliefs, strict=True)
        priors = [prior * each[:, None, None] for prior, each in pairs]
        meat = self.squares(squared) + self.across(priors) + self._prior
        of_coef = self.variances, self.quadratic(self.inverse @ meat @ self.inverse)
        shift, spread = np.zeros((2, len(weight)))

        def add(step: Any, reach: np.ndarray, variance: np.ndarray) -> None:
            left = 1 - own * reach
            left[alone := left < _ALONE] = 1
            shift[:] += (step - reach * share * scores) / left
            spread[:] += np.maximum(variance - reach**2 * own * belief, 0) / left**2
            spread[alone] = np.inf

        if not equations.groupings:
            add(0, *of_coef)
        for at, gradient in enumerate(self.gradients(scores, effects)):
            grouping, inverse = equations.groupings[at], equations.own_inverses[at]
            sandwich = inverse @ (grouping.blocks(squared) + priors[at]) @ inverse
            both = np.array([grouping.quadratic(each) for each in (inverse, sandwich)])
            larger = (grouping.totals(1 / share) > 2)[grouping.codes]
            shift[larger & (1 - own * both[0] < _ALONE)] = np.nan
            add(grouping.scattered(inverse @ gradient)[:, 0], *(both if at else both + of_coef))
        return shift, spread


def cross_products(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """XᵀWX."""
    return added(_by_blocks(lambda x, weight: (x.T * weight) @ x, x, weight))


def _by_blocks(work: Callable[..., Any], x: np.ndarray, *more: np.ndarray) -> Iterator[Any]:
    size = max(_NUMBERS // max(x.shape[1], 1), 4 * x.shape[1])
    blocks = (slice(first, first + size) for first in range(0, len(x), size))
    return overlapped([partial(work, *(a[block] for a in (x, *more))) for block in blocks])
