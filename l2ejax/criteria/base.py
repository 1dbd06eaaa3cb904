"""What every criterion shares."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class Criterion:
    """How the rows' log densities become one objective."""

    method: ClassVar[str]
    """The name of the procedure that minimises it and finds its errors."""

    compares_rows: ClassVar[bool] = True
    """Whether it ranks or smooths the rows' densities, and so cannot take probabilities as well."""

    def describe(self) -> str:
        """One line for the summary."""
        return repr(self)
