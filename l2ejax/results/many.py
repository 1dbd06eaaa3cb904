"""The record of many fits of one model."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from operator import index
from typing import Any, NamedTuple, Protocol

import numpy as np

from l2ejax.errors import FitError, InputError
from l2ejax.inference import intervals
from l2ejax.inputs.labels import Labels
from l2ejax.inputs.rows import Rows
from l2ejax.inputs.tables import listed
from l2ejax.models.base import Model, Params
from l2ejax.models.space import Space
from l2ejax.results import rowwise
from l2ejax.results.fit import Fit
from l2ejax.results.record import named, named_intervals, packed
from l2ejax.search.members import Point
from l2ejax.sources.batch import Batch

STATUSES = np.array(["converged", "boundary", "exact_fit", "stopped", "failed", "invalid"], object)
CONVERGED, BOUNDARY, EXACT_FIT, STOPPED, FAILED, INVALID = range(len(STATUSES))


class Outcomes(NamedTuple):
    """The numbers kept of each member. The last axis of the first two is `Space.natural`'s."""

    natural: np.ndarray
    stderr: np.ndarray
    dof: np.ndarray
    objective: np.ndarray
    nobs: np.ndarray
    code: np.ndarray
    """A position in `STATUSES`."""
    messages: dict[int, str]

    @classmethod
    def blank(cls, space: Space, members: int) -> "Outcomes":
        size = max(slot.flat.stop for slot in space.slots.values())
        natural, stderr = np.full((2, members, size), np.nan)
        dof, objective, nobs = np.full((3, members), np.nan)
        return cls(natural, stderr, dof, objective, nobs, np.full(members, FAILED, np.uint8), {})

    @classmethod
    def joined(cls, parts: list["Outcomes"]) -> "Outcomes":
        """One part's members after another's."""
        *arrays, messages = zip(*parts, strict=True)
        starts = np.cumsum([0, *(len(part.code) for part in parts[:-1])]).tolist()
        pairs = zip(starts, messages, strict=True)
        moved = {start + member: text for start, own in pairs for member, text in own.items()}
        return cls._make([*map(np.concatenate, arrays), moved])

    def error(self, member: int) -> Exception:
        """What `fit` raises for a member that has no fit."""
        return (FitError if self.code[member] == FAILED else InputError)(self.messages[member])

    def attempt(self, member: int, fitting: Callable[[], Fit]) -> Fit | None:
        """Record a member's fit, or the reason why it has none."""
        try:
            fit = fitting()
        except (FitError, InputError) as error:
            self.code[member] = FAILED if isinstance(error, FitError) else INVALID
            self.messages[member] = str(error)
            return None
        self.natural[member] = packed(fit.problem.space, fit.params)
        self.stderr[member] = packed(fit.problem.space, fit.stderr)
        self.dof[member], self.objective[member] = fit.errors.dof, fit.objective
        self.nobs[member], self.code[member] = fit.nobs, STATUSES.tolist().index(fit.status)
        if not fit.converged:
            self.messages[member] = " ".join(fit.solution.notes) or "The solver spent its budget."
        return fit

    def interval(self, space: Space, level: float) -> np.ndarray:
        """Wald intervals, of shape (members, values, 2)."""
        dof, which = np.unique(self.dof, return_inverse=True)
        margin = intervals.critical_value(level, dof)[which, None] * self.stderr
        return intervals.around(space, self.natural, margin)


class RowValue(NamedTuple):
    """A number that a fit gives to each of its rows."""

    of_fit: Callable[[Fit], np.ndarray]
    of_members: Callable[[Point, Rows], np.ndarray]
    left_out: float
    """That of a row which the fit did not use."""


_WEIGHT = RowValue(lambda fit: fit.weights, rowwise.members_weights, 0.0)
_MEAN = RowValue(lambda fit: fit._fitted(), rowwise.members_means, np.nan)
_TAIL = RowValue(lambda fit: fit._tails(), rowwise.members_tails, np.nan)


class Fitted(Protocol):
    """The samples behind a batch."""

    @property
    def batch(self) -> Batch: ...

    def by_row(self, value: RowValue) -> np.ndarray:
        """For each row, member after member."""


@dataclass(frozen=True, eq=False, repr=False)
class Fits:
    """Many fits, as arrays with a leading axis. `l2ejax.fit_many` makes one.

    `fits[i]` is the whole `Fit` of sample i. If that sample has none, it raises the reason.
    """

    keys: np.ndarray
    """What names each member: its position, its label in `by`, or its key in a dict."""
    space: Space
    labels: Labels
    outcomes: Outcomes
    member: Callable[[int], Any]
    given: Params = field(default_factory=dict)
    """The fixed values that all rows share."""
    samples: Fitted | None = None
    """Without them, the values of the rows come from one `member` at a time."""
    encoder: Any = None
    by: str | None = None
    """After a formula: its encoding, and the column whose labels are the `keys`."""

    @property
    def model(self) -> Model:
        """The fitted model."""
        return self.space.model

    @property
    def params(self) -> dict[str, np.ndarray]:
        """The estimates, which are NaN for a member without a fit, and the shared fixed values."""
        fixed = {name: np.full((len(self), *np.shape(v)), v) for name, v in self.given.items()}
        return named(self.space, self.outcomes.natural, fixed)

    @property
    def stderr(self) -> dict[str, np.ndarray]:
        """Standard errors of the free parameters; NaN where there are none."""
        return named(self.space, self.outcomes.stderr)

    @property
    def pvalues(self) -> dict[str, np.ndarray]:
        """Two-sided p-values for each free parameter being 0."""
        return named(self.space, self._pvalues)

    @property
    def _pvalues(self) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            statistic = self.outcomes.natural / self.outcomes.stderr
        return intervals.p_value(statistic, self.outcomes.dof[:, None])

    def at(self, label: Any) -> Fit:
        """The whole `Fit` of the member with this label among `keys`."""
        return self[int(self._positions([label])[0])]

    def predict(self, X: Any = None, *, fixed: Mapping[str, Any] | None = None) -> Any:
        """The members' means. They are NaN for a member without a fit.

        Without X, they are at the fitted rows, in the form of `ys`. If X is a frame with the column
        `by`, each row has its own member's mean. Otherwise the result is members × rows.
        """
        if X is None and fixed is None:
            return self._by_row(_MEAN, lambda means: means)
        if not len(fitted := np.flatnonzero(self.outcomes.code < FAILED)):
            raise self.outcomes.error(0)
        known = self[int(fitted[0])]._known(X, fixed, for_mean=True)
        shared = self[int(fitted[0])].problem.fixed
        free = self.space.unflatten(self.outcomes.natural)
        count = max(map(len, known.values()), default=1)
        members, rows = np.divmod(np.arange(len(self) * count), count)
        labels = self._labels_in(X)
        if own := labels is not None:
            members, rows = self._positions(labels), np.arange(count)
        known = {name: value[rows % len(value)] for name, value in known.items()}
        known |= {name: value[members] for name, value in free.items()}
        found = rowwise.on_new_rows(self.space.model, rowwise.mean, shared, 0.0 * rows, known)
        return found if own else found.reshape(len(self), count, *found.shape[1:])

    def _labels_in(self, X: Any) -> Any:
        if self.by is None:
            return None
        from l2ejax.formulas import new_frames  # no other fit depends on formulaic

        return new_frames.labels(X, self.by)

    def _positions(self, labels: Any) -> np.ndarray:
        import pandas as pd

        wanted = pd.Index(labels, tupleize_cols=False)
        found = pd.Index(self.keys, tupleize_cols=False).get_indexer(wanted)
        if (found < 0).any():
            raise InputError(
                f"No fit has the label {wanted.tolist()[found.argmin()]!r}. "
                f"The labels are {listed(pd.Index(self.keys, tupleize_cols=False).tolist())}."
            )
        return found

    def conf_int(self, level: float = 0.95) -> dict[str, np.ndarray]:
        """Confidence intervals inside each parameter's range, with a last axis (low, high)."""
        return named_intervals(self.space, self.outcomes.interval(self.space, level))

    @property
    def objective(self) -> np.ndarray:
        """Each member's `Fit.objective`."""
        return self.outcomes.objective.copy()

    @property
    def nobs(self) -> np.ndarray:
        """The number of rows in each fit, counting frequencies."""
        return self.outcomes.nobs.copy()

    @property
    def status(self) -> np.ndarray:
        """`Fit.status`; or `"failed"` (no valid minimum) or `"invalid"` (bad input)."""
        return STATUSES[self.outcomes.code]

    @property
    def converged(self) -> np.ndarray:
        """Which members are at a checked minimum."""
        return self.outcomes.code <= BOUNDARY

    @property
    def messages(self) -> dict[int, str]:
        """Why, for the position of each member that did not converge."""
        return dict(sorted(self.outcomes.messages.items()))

    @property
    def names(self) -> list[str]:
        """The labels of the free values, as in `Fit.names`."""
        return list(intervals.labelled(self.space, self.labels).values())

    @property
    def weights(self) -> Any:
        """Each member's `Fit.weights`, in the form of `ys`. They are NaN for one without a fit."""
        return self._by_row(_WEIGHT, lambda weights: weights)

    def outliers(self, level: float = 0.99) -> Any:
        """Each member's `Fit.outliers`, in the form of `ys`. One without a fit has none."""
        intervals.check_level(level)
        return self._by_row(_TAIL, lambda tails: tails < 1 - level)

    def _by_row(self, value: RowValue, shown: Callable[[np.ndarray], np.ndarray]) -> Any:
        if self.samples is not None:
            return self.samples.batch.shaped(shown(self.samples.by_row(value)), self.keys)
        fitted = np.flatnonzero(self.outcomes.code < FAILED)
        rows = np.stack([value.of_fit(self[member]) for member in fitted.tolist()])
        every = np.full((len(self), rows.shape[1]), np.nan)
        every[fitted] = rows
        return shown(every)

    def to_frame(self, level: float = 0.95) -> Any:
        """A pandas frame with one row for each member and free value."""
        found, interval = self.outcomes, self.outcomes.interval(self.space, level)
        values = {"estimate": found.natural, "stderr": found.stderr}
        values |= {"low": interval[..., 0], "high": interval[..., 1]}
        values["status"] = self.status[:, None]
        return tidy(self.space, self.labels, self._leading(), values)

    def _leading(self) -> dict[str, Any]:
        """The first columns of `to_frame`, which tell the members apart."""
        return {self.by or "sample": self.keys}

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, position: int) -> Fit:
        if not -len(self) <= index(position) < len(self):
            raise IndexError(f"There are {len(self)} fits, so none is at position {position}.")
        position = index(position) % len(self)
        if self.outcomes.code[position] >= FAILED:
            raise self.outcomes.error(position)
        fit = self.member(position)
        if self.encoder is None:
            return fit
        labels = replace(fit.labels, y=self.labels.y, intercept=self.labels.intercept)
        return replace(fit, labels=labels, encoder=self.encoder)

    def __iter__(self) -> Iterator[Fit]:
        return (self[position] for position in range(len(self)))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.model!r}: {tally(self.outcomes.code)}>"


def tally(code: np.ndarray) -> str:
    """How many have each status, in words."""
    counts = Counter(dict(zip(STATUSES, np.bincount(code.ravel()), strict=False)))
    return ", ".join(f"{count:,} {status}" for status, count in counts.most_common() if count)


def tidy(
    space: Space, labels: Labels, leading: Mapping[str, Any], values: Mapping[str, np.ndarray]
) -> Any:
    """A long frame. `leading` has an entry a case; `values` broadcast to (cases, values)."""
    import pandas as pd

    names = intervals.labelled(space, labels)
    shape = np.broadcast_shapes(*(array.shape for array in values.values()))
    columns = {name: np.repeat(entries, len(names)) for name, entries in leading.items()}
    columns["parameter"] = np.tile(np.array(list(names.values()), object), shape[0])
    for name, array in values.items():
        columns[name] = np.broadcast_to(array, shape)[:, list(names)].ravel()
    return pd.DataFrame(columns)
