"""The record of a fit with absorbed or random effects."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from l2ejax.errors import InputError
from l2ejax.inputs.groups import Places
from l2ejax.results.fit import Fit


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class GroupedFit(Fit):
    """A `Fit` with smooth terms or `effects`. Its source's offset has the effects added."""

    places: list[Places]
    believed: np.ndarray
    moves: np.ndarray
    """For each row of the source: its groups, its weight, and how far it moves the estimates."""

    def iter_weights(self) -> Iterator[np.ndarray]:
        """Each row's weight, from how far it is from what the others predict."""
        whole = len(self.believed) == self.source.count  # a plot may hold only a sample
        return iter([self.believed]) if whole else super().iter_weights()

    @property
    def _own_places(self) -> list[Places]:
        return self.places

    def _row_moves(self) -> Iterator[np.ndarray]:
        yield self.moves

    def _spent(self, ways: np.ndarray) -> int:
        """The absorbed levels that cut across clusters. A random group may not."""
        effects: Any = self.solution.effects
        spent = 0
        for term, (codes, _) in zip(effects.terms if effects else (), self.places, strict=True):
            cluster = np.zeros((len(ways), len(term.levels)), int)
            cluster[:, codes] = ways
            if (cluster[:, codes] == ways).all(1).any():
                continue
            if term.covariance is not None:
                raise InputError(
                    f"The clusters of `groups` cut across the groups of `{term.name}`, whose rows "
                    "share a random effect. Give clusters that hold whole groups."
                )
            spent += np.isfinite(term.estimates).sum() - 1
        return spent


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FactorFit(GroupedFit):
    """One whose effects have been written out as coefficients, so that it has no `effects`."""

    jacobian: np.ndarray
    """From the parameters that `moves` is in to this fit's."""

    def profile(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError("`profile` cannot take a factor of so many levels. Use `conf_int`.")

    def _row_moves(self) -> Iterator[np.ndarray]:
        pieces = np.array_split(self.moves, len(self.moves) * len(self.jacobian) // 2**22 + 1)
        return (piece @ self.jacobian.T for piece in pieces)

    def _spent(self, ways: np.ndarray) -> int:
        return 0
