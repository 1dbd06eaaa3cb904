"""The records of a penalised fit, and of a path of them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from l2ejax.errors import InputError
from l2ejax.results.fit import Fit
from l2ejax.results.path import Path

NO_GROUPS = (
    "A penalised fit takes no `groups`: its folds and its errors treat the rows as independent. "
    "Leave `groups` out, or fit without a penalty."
)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PenalisedFit(Fit):
    """A `Fit` with a `penalty`."""

    aside: np.ndarray
    """The positions in the source of the rows that were set aside."""

    def iter_weights(self) -> Iterator[np.ndarray]:
        """The criterion's weights, and 0 for the rows that were set aside."""
        weights = np.concatenate(list(super().iter_weights()))
        if len(weights) == self.solution.minima[0].rows:  # a plot may hold only a sample
            weights[self.aside] = 0
        yield weights

    def clustered(self, groups: Any) -> NoReturn:
        raise InputError(NO_GROUPS)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StrengthPath(Path):
    """A `Path` along a penalty's strength. `l2ejax.fit_path` makes one when given a `penalty`."""

    scores: np.ndarray
    """Each strength's mean held-out loss on the trusted rows, less that of `best`."""

    @property
    def best_index(self) -> int:
        """The position of `best`, which no other fit clearly improves on."""
        return int(np.abs(self.scores).argmin())

    @property
    def mse(self) -> NoReturn:  # type: ignore[override]
        raise AttributeError("A path of strengths is judged by cross-validation: see `scores`.")

    def _leading(self) -> dict[str, Any]:
        return {self.over: self.values, "score": self.scores}
