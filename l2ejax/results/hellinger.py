"""The record of a fit by the Hellinger distance."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from l2ejax.results.fit import Fit


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class HellingerFit(Fit):
    """A `Fit` by `Hellinger`. Its `objective` is ∫(√f − √ĝ)², and its `weights` are √(f/max f)."""

    moves: np.ndarray

    def _row_moves(self) -> Iterator[np.ndarray]:
        yield self.moves
