"""The record of a trimmed fit."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from jax import Array

from l2ejax.inference.covariance import Errors
from l2ejax.inference.truncation import block_moves, block_weights
from l2ejax.inputs.rows import Rows
from l2ejax.models.space import Space
from l2ejax.results.fit import Fit
from l2ejax.results.fitted import frozen
from l2ejax.search.guards.exact import fits_exactly
from l2ejax.search.problem import Answer
from l2ejax.search.trimming.passes import Cut, block_losses


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TrimmedFit(Fit):
    """A `Fit` by `Trimmed` or `LeastQuantile`.

    `params`, the errors and `weights` are those of the consistent, reweighted estimate.
    `objective` and `kept` describe the bare optimum, which is `raw`.
    """

    optimum: Answer
    cut: Cut
    rank_weights: tuple[np.ndarray, np.ndarray] | None = None
    """With rank weights: some losses at the optimum, in order, and the weights of their ranks."""
    taper: float | None = None
    """Where the reweighted estimate's weights begin to fall. None for any other estimate."""

    @cached_property
    def raw(self) -> "TrimmedFit":
        """The fit at the bare optimum. Its scale is too small, and it has no errors."""
        if self.solution is self.optimum:
            return self
        reason = "as the bare optimum is not consistent: use the reweighted fit or `bootstrap`"
        errors = Errors.unavailable(self._space, reason)
        return replace(self, solution=self.optimum, errors=errors, taper=None)

    @cached_property
    def kept(self) -> np.ndarray:
        """The positions in the input of the rows that the optimum keeps, in order."""
        return frozen(np.flatnonzero(self._aligned(self.iter_kept(), False)))

    def iter_kept(self) -> Iterator[np.ndarray]:
        """Whether each row used is kept, piece by piece, for data larger than memory."""
        return (share > 0 for share, _ in self.raw._kept_shares())

    def iter_weights(self) -> Iterator[np.ndarray]:
        """Each row's weight in the reweighted fit; in `raw`, that of its rank, with a top of 1."""
        if self.taper is not None:
            return self._mapped(block_weights, self._space, self.taper, asks="log_peak")
        if self.status == "exact_fit" or self.solution is not self.optimum:
            return super().iter_weights()
        ranks = self.rank_weights or (np.zeros(1), np.ones(1))
        return (share * np.interp(loss, *ranks) for share, loss in self.raw._kept_shares())

    def _row_moves(self) -> Iterator[np.ndarray]:
        return self._mapped(block_moves, self._space, self.taper, self.errors.back)

    def _kept_shares(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """How much of each row's frequency is kept, and its loss. Of tied rows, the first stay."""
        cut, exact = self.cut, self.status == "exact_fit"
        room = cut.ties
        for loss, weight in self._mapped(_ranked, (self._space, exact), self.solution.slack):
            tied = weight * (np.abs(loss - cut.level) <= cut.slack)
            taken = np.clip(np.round(room - np.cumsum(tied) + tied, 9), 0, tied)
            room -= taken.sum()
            yield (loss < cut.level - cut.slack) + taken / weight, loss


def _ranked(static: tuple[Space, bool], block: Rows, *arguments: Any) -> tuple[Array, Array]:
    """Each row's loss and frequency. In an exact fit the loss is 0 on the plane and 1 off it."""
    space, exact = static
    if exact:
        return 1.0 - fits_exactly(space, block, *arguments), block.weight
    return block_losses(space, block, *arguments[:-1]), block.weight
