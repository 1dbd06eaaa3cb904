"""What every criterion shares."""

from dataclasses import dataclass
from typing import ClassVar

from l2ejax.criteria.objective import Objective
from l2ejax.models.space import Space


@dataclass(frozen=True)
class Criterion:
    """How the rows' log densities become one objective."""

    tuning: ClassVar[str | None] = None
    """The field along which `fit_path` can vary it."""

    compares_rows: ClassVar[bool] = True
    """Whether it ranks or smooths the rows' densities, and so cannot take probabilities as well."""

    @property
    def power(self) -> float:
        """The α to which its objective raises f."""
        return 0.0

    def objective(self, space: Space) -> Objective:
        """What a descent minimises. Unless a criterion has its own, a weighted likelihood."""
        return Objective.likelihood(space)

    def describe(self) -> str:
        """One line for the summary."""
        return repr(self)
