"""What in the rows themselves defeats every criterion. It is looked for after a fit has failed."""

import jax
import numpy as np

from l2ejax.criteria.objective import distributions
from l2ejax.errors import FitError, SeparationError
from l2ejax.inputs.rows import OPEN, PREDICTORS, Rows
from l2ejax.inputs.tables import listed
from l2ejax.models.base import Params
from l2ejax.models.space import Space
from l2ejax.search.problem import Problem
from l2ejax.search.weighted import fixed_ends
from l2ejax.sources.source import Source

_MOST_EXAMINED = 2**24
"""Numbers, of 8 bytes each. Of more, a sample is examined."""
_MOST_PROGRAMMED = 2**19
"""The numbers in X up to which a linear programme takes no more than a second or two."""
_FEW_EVENTS = 5
"""With no more, holding out a fold can leave a penalised fit none that it believes."""
ZEROS = "If the zeros are real, wrap the family in ZeroInflated(...)."


class Evidence:
    """The rows, beside those ends of their support that no free parameter moves."""

    def __init__(self, problem: Problem, source: Source):
        self.space, self.labels, self.penalised = problem.space, source.labels, problem.penalty
        count = min(source.count, _MOST_EXAMINED // (1 + (self.space.layout.columns or 0)))
        self.whole = count == source.count and jax.process_count() == 1
        """Whether the rows are those of this process's input, in order."""
        self.rows = source.sample(count, problem.seed)
        self.ends, self.open, self.outside = _ends(self.space, problem.fixed, self.rows)
        self.name = f"`{self.labels.y[0] if self.labels.y else 'y'}`"

    def outside_support(self) -> str:
        """A sentence on the rows that the model cannot give, if there are any."""
        if not self.outside.any():
            return ""
        at = int(self.outside.argmax())
        y, ends, (open_low, open_high) = self.rows.y[at], self.ends[at], self.open[at]
        if np.isfinite(ends).all():
            span = f"{'strictly ' * int(open_low & open_high)}between {ends[0]:g} and {ends[1]:g}"
            declared = self.space.model.declare(self.space.layout)
            span += " (the row's `trials`)" if "trials" in declared else ""
        elif np.isfinite(ends[0]):
            span = f"{'' if open_low else 'at or '}above {ends[0]:g}"
        else:
            span = f"{'' if open_high else 'at or '}below {ends[1]:g}"
        place = f" at row {self.labels.position(at)}" if self.whole else ""
        return (
            f"For {self.space.model!r}, {self.name} must lie {span}. {self.outside.sum():,} of "
            f"{len(self.outside):,} rows{'' if self.whole else ' examined'} do not, such as "
            f"{y:g}{place}. Convert or remove them, or choose another family."
        ) + f" {ZEROS}" * bool((self.rows.y[self.outside] == 0).mean() > 0.5 and ends[0] >= 0)

    @property
    def mostly_outside(self) -> bool:
        """Whether too many rows are outside for any criterion to take them as outliers."""
        return bool(np.average(self.outside, weights=self.rows.weight) >= 0.5)

    def separation(self) -> FitError | None:
        """The error for rows that a line in X can push to the ends of their range.

        Those are counts or atoms at an end, and censored rows whose interval reaches one.
        """
        model, censored = self.space.model, self.space.layout.censored
        if not (self.space.coef and (model.discrete or model.atoms or censored)):
            return None
        x, y, (low, high) = self.rows.known[PREDICTORS], self.rows.y, self.rows.ends
        least, most = self.ends.T.clip(-OPEN, OPEN)
        # A row that the fit cannot use is at both ends, and so stands in the way of nothing.
        lowest, highest = ends = np.array([low <= least, high >= most]) | self.outside
        names, constant = self.labels.x or range(x.shape[1]), bool(self.space.intercept)
        among = "" if self.whole else f", among {len(y):,} rows examined"
        if ends.all(axis=1).any():
            return SeparationError(f"{self.name} is at one end of its range in every row{among}.")
        if self.penalised:  # which keeps the coefficients finite
            return self._few_events(~ends[ends.sum(axis=1).argmax()])
        if found := _by_one_column(x, lowest, highest, constant):
            column, sign, edge = found
            beyond = sign * x[:, column] > edge
            side = SeparationError.side(y[beyond], censored)
            fact = f"{self.name} is {side} in all {beyond.sum():,} rows in which column "
            fact += f"{names[column]!r} is {'above' if sign > 0 else 'below'} {sign * edge + 0:g}"
        elif x.size <= _MOST_PROGRAMMED and (columns := _by_a_plane(x, lowest, highest, constant)):
            fact = f"The columns {listed([names[at] for at in columns])} do so together"
        else:
            return None
        fact += f"{among}. Fit without such a column."
        by_row = self.labels.align(ends.T, True) if self.whole else None
        return SeparationError.of(fact, by_row, censored)

    def _few_events(self, events: np.ndarray) -> FitError | None:
        """The error for a penalised fit in which only these rows differ from the rest."""
        if not self.whole or events.sum() > _FEW_EVENTS:
            return None
        return FitError(
            f"{self.name} is {SeparationError.side(self.rows.y[~events], False)} in all but "
            f"{events.sum()} row(s), such as row {self.labels.position(int(events.argmax()))}. A "
            "penalised fit holds out each row in turn, and so few events leave it nothing to learn "
            "from. Use more rows, or fit without predictors."
        )


def explained(error: FitError, problem: Problem, source: Source) -> FitError:
    """The error to raise for a search that failed."""
    if problem.space.layout.event:
        return error
    evidence = Evidence(problem, source)
    if evidence.mostly_outside:
        return FitError(evidence.outside_support())
    return evidence.separation() or FitError(f"{error} {evidence.outside_support()}".strip())


def _ends(space: Space, fixed: Params, rows: Rows) -> tuple[np.ndarray, ...]:
    """Each row's two ends, which of them are open, and whether the row is outside them."""
    member, (low, high) = rows.take(None), rows.ends
    ends = np.stack(np.broadcast_arrays(*fixed_ends(space, fixed, member), member.y)[:2], -1)[0]
    at = distributions(space, np.full((1, 1, space.size), 0.1), fixed, member)
    is_open = (-np.inf == at.log_density(ends.T[None])[0].T) & (not space.model.discrete)
    on_open = (is_open & (np.stack([high, low], 1) == ends)).any(1)
    return ends, is_open, (high < ends[:, 0]) | (low > ends[:, 1]) | on_open


def _by_one_column(
    x: np.ndarray, lowest: np.ndarray, highest: np.ndarray, constant: bool
) -> tuple[int, int, float] | None:
    """A column, a sign and an edge: past it all rows are at one end, and before it at the other."""
    for past, before in ((lowest, highest), (highest, lowest)):
        for sign in (1, -1):
            edge = (sign * x[~past]).max(axis=0) if constant else np.zeros(x.shape[1])
            good = ((sign * x <= edge) | past[:, None]) & ((sign * x >= edge) | before[:, None])
            for column in np.flatnonzero(good.all(axis=0) & (sign * x > edge).any(axis=0)):
                return int(column), sign, float(edge[column])
    return None


def _by_a_plane(
    x: np.ndarray, lowest: np.ndarray, highest: np.ndarray, constant: bool
) -> list[int]:
    """The columns of a sparse direction that moves some rows towards their ends, and none away."""
    from scipy.optimize import linprog

    unit = x - constant * np.median(x, axis=0)
    unit /= np.maximum(np.abs(unit).mean(axis=0), 1e-300)
    unit = np.c_[unit, np.full(len(x), float(constant))]
    limits = np.vstack([-unit[~lowest], unit[~highest]])
    limits = np.c_[limits, -limits]  # each coefficient is a difference of two that are not negative
    found = linprog(
        np.ones(len(limits.T)), limits, np.zeros(len(limits)), [-limits.sum(0)], [len(x)]
    )
    if not found.success:
        return []
    size = found.x.reshape(2, -1).sum(axis=0)[:-1]
    used = np.flatnonzero(size > 1e-9 * size.max())
    strong = used[size[used] >= np.median(size[used])]  # the others may only widen the margin
    fewer = _by_a_plane(x[:, strong], lowest, highest, constant) if len(strong) < len(used) else []
    return (strong[fewer] if fewer else used).tolist()
