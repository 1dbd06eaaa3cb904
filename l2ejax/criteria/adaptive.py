"""The default: a normalised divergence whose α is as small as the data allow."""

from dataclasses import dataclass
from typing import Any, Literal

from l2ejax.criteria.dpd import DPD


@dataclass(frozen=True)
class Adaptive(DPD):
    """Maximise the mean of f(yᵢ)^α / (∫f^(1+α))^(α/(1+α)), the γ-divergence taken row by row.

    A search at a cautious α finds the fit of the majority. α then falls for as long as that fit
    stays put, or comes nearer to its rows. `None` and `DPD()` both mean `Adaptive()`.

    Args:
        alpha: Where α ends. None lets the data choose.
        ranking: Which rows decide between the search's minima, as for `DPD`.

    Examples:
        >>> time = l2.datasets.load("newcomb")["time"]
        >>> first = l2.fit(l2.Normal(), time)
        >>> again = l2.fit(l2.Normal(), time[1:], criterion=first.criterion)
        >>> again.criterion.alpha == first.criterion.alpha
        True
    """

    ranking: Literal["all", "ordinary"] | None = "ordinary"

    @property
    def adapts(self) -> bool:
        return self.alpha != 0

    def describe(self) -> str:
        if not self.alpha:
            return super().describe()
        return f"normalised divergence, alpha = {self.alpha:.3g}"


def normaliser(alpha: Any, spent: Any) -> Any:
    """The power of ∫f^(1+α) that divides f, when coefficients use up a share `spent` of the rows.

    With none it is 1/(1+α). The rest makes a variance's divisor n − p instead of n, as in REML.
    """
    return (1 + spent / alpha) / (1 + alpha)
