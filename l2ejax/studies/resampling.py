"""The bootstrap: refit resamples of the rows, or draws from the fitted model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from l2ejax.errors import InputError
from l2ejax.execution.place import sharded, working
from l2ejax.execution.progress import Advance, progress
from l2ejax.fitting.batch import BatchFitter
from l2ejax.fitting.options import checked_count
from l2ejax.fitting.steps import held_at_once
from l2ejax.inputs.rows import Rows, bucket
from l2ejax.models.layers import can_sample, log_mass
from l2ejax.results import rowwise
from l2ejax.results.fit import Fit
from l2ejax.results.many import BOUNDARY, Fits, Outcomes
from l2ejax.sources.batch import Batch, Column
from l2ejax.studies.replicates import Bootstrap, Jackknife

_MOST_ROWS = 10**7
_MOST_LEFT_OUT = 256


def bootstrap(
    fit: Fit,
    replications: int = 1999,
    *,
    method: str | None = None,
    seed: int = 0,
    devices: Any = None,
) -> Bootstrap:
    """Repeat a fit, with its own criterion and options, on many resamples of its data.

    Args:
        fit: From `fit` or `fit_formula`.
        method: `"rows"` draws rows with replacement, or whole clusters if the fit had `groups`, and
            holds when the model is only nearly right.
            `"parametric"` draws each y from the fitted model, at the same X. The default is rows;
            or parametric for a fit without Wald errors, as of `Uniform` or by `LeastQuantile`,
            for which resampling rows is not valid.
        seed: For the resamples.
        devices: JAX devices to share the resamples among.

    Examples:
        >>> time = l2.datasets.load("newcomb")["time"]
        >>> fit = l2.fit(l2.Normal(), time, criterion=l2.L2E())
        >>> l2.bootstrap(fit, 200).conf_int()["loc"].round()
        array([26., 29.])
    """
    if not isinstance(fit, Fit):
        raise TypeError(f"`fit` must be the result of l2ejax.fit(...), not {fit!r:.60}.")
    replications = checked_count(replications, "replications", 10**8, 2)
    seed = checked_count(seed, "seed", 2**63 - 1)
    regular = fit.errors.available
    method = _checked_method(fit, method, regular)
    with sharded(devices):
        rows = fit._intact_source.sample(fit.source.count, 0)
        units = _Draws.of(rows, fit.errors.clusters)
        if method == "rows":
            resamples = _Refits(fit, partial(_resampled, rows, units, seed))
        else:
            resamples = _Refits(fit, partial(_drawn, fit, _expanded(rows), seed))
        left_out = np.random.default_rng(seed).permutation(len(units.copies))
        left_out = left_out[: _MOST_LEFT_OUT * regular]
        with progress(replications + len(left_out)) as advance:
            outcomes, jackknife = resamples.outcomes(replications, advance), None
            if regular:
                without = _Refits(fit, partial(_without, rows, units, left_out))
                moved, copies = without.outcomes(len(left_out), advance), units.copies[left_out]
                used = moved.code <= BOUNDARY
                jackknife = Jackknife(moved.natural[used], copies[used], units.copies.sum())
    space, labels = fit.problem.space, replace(fit.labels, index=None, used=None, dropped=0)
    replicates = Fits(np.arange(replications), space, labels, outcomes, resamples.member)
    return Bootstrap(fit, method, replicates, jackknife and jackknife.acceleration(), jackknife)


def _checked_method(fit: Fit, method: str | None, regular: bool) -> str:
    if method not in (None, "rows", "parametric"):
        raise InputError(f"`method` must be 'rows' or 'parametric', not {method!r}.")
    if fit.penalty:
        raise InputError(
            "A bootstrap repeats a penalty's bias, so its intervals would not be valid. "
            "With `Ridge`, use `fit.conf_int()`, which allows for that bias."
        )
    if fit.solution.effects or fit.solution.smooths or getattr(fit.errors.clusters, "ndim", 1) > 1:
        raise InputError(
            "A bootstrap cannot take smooth terms, grouped effects, or clusters in two ways. "
            "Use `fit.conf_int()`, with `groups` if the rows of a group may be alike in other ways."
        )
    if not fit.converged:
        raise InputError(f"`fit` has the status {fit.status!r}, so there is no error to estimate.")
    if fit.source.count > _MOST_ROWS:
        raise InputError(
            f"`fit` has {fit.source.count:,} rows, and a bootstrap holds at most {_MOST_ROWS:,}. "
            "Use `fit.conf_int()`, which is accurate at this size."
        )
    if method == "rows" and not regular:
        raise InputError(
            "`method='rows'` is not valid for a fit without Wald errors. Use 'parametric'."
        )
    if method == "parametric" and fit.errors.clusters is not None:
        raise InputError("The model draws rows one by one, not in clusters. Use `method='rows'`.")
    method = method or ("rows" if regular else "parametric")
    if method == "parametric" and fit.source.layout.censored:
        raise InputError(
            "A parametric bootstrap cannot know how new rows would be censored. "
            "Use `method='rows'`, or `simulate` with `censoring`."
        )
    with working():
        whole = can_sample(fit.model) and not log_mass(fit.model, fit._working_params)
    if method == "parametric" and not whole:
        raise InputError(
            f"{fit.model!r} cannot draw a whole sample, as a parametric bootstrap must. "
            + ("Use `method='rows'`." if regular else "Fit a model that can.")
        )
    return method


class _Draws(NamedTuple):
    """What is drawn independently: a copy of a row, or a whole cluster."""

    copies: np.ndarray
    unit: np.ndarray
    """Per row, the unit that it belongs to."""
    weight: Any
    """Per row, its frequency in one copy of its unit."""

    @classmethod
    def of(cls, rows: Rows, clusters: np.ndarray | None) -> "_Draws":
        if clusters is None:
            return cls(rows.weight, np.arange(len(rows.weight)), 1.0)
        return cls(np.ones(clusters.max() + 1), clusters, rows.weight)

    def taken(self, rows: Rows, copies: np.ndarray) -> Batch:
        """A sample for each row of `copies`, which says how often it has each unit."""
        return _shared(rows, len(copies), weight=Column.stacked(copies[:, self.unit] * self.weight))


@dataclass(frozen=True)
class _Refits:
    """A fit, repeated on numbered samples that are made as they are needed."""

    fit: Fit
    make: Callable[[np.ndarray], Batch]

    def member(self, number: int) -> Fit:
        return self._members(np.array([number])).fit(0)

    def outcomes(self, count: int, advance: Advance) -> Outcomes:
        step = held_at_once(self.fit.problem, bucket(self.fit.source.count))
        numbers = np.split(np.arange(count), range(step, count, step))
        return Outcomes.joined([self._members(part, count).outcomes(advance) for part in numbers])

    def _members(self, numbers: np.ndarray, planned: int = 1) -> BatchFitter:
        labels = replace(self.fit.labels, index=None)
        batch = replace(self.make(numbers), labels=labels)
        criterion: Any = self.fit.criterion
        if self.fit.errors.clusters is not None and criterion.tuning == "keep":
            criterion = replace(criterion, keep=criterion.keep / self.fit.nobs)  # sizes vary
        return BatchFitter(self.fit.problem, criterion, batch, planned=planned)


def _resampled(rows: Rows, units: _Draws, seed: int, numbers: np.ndarray) -> Batch:
    """Units with replacement. Frequencies stay frequencies, however large they are."""
    count, total = len(rows.weight), units.copies.sum()
    generators = [np.random.default_rng([seed, number]) for number in numbers.tolist()]
    if (rows.weight != 1).any() or len(units.copies) < count:
        copies = np.stack(
            [rng.multinomial(round(total), units.copies / total) for rng in generators]
        )
        return units.taken(rows, copies)
    y, known, *_ = rows.take(np.stack([rng.integers(count, size=count) for rng in generators]))
    known = {name: Column.stacked(values) for name, values in known.items()}
    return Batch(Column.stacked(y), known, np.full(len(numbers), count))


def _drawn(fit: Fit, rows: Rows, seed: int, numbers: np.ndarray) -> Batch:
    """A new y from the fitted model at every row."""
    count = len(rows.weight)
    index = (count * numbers[:, None] + np.arange(count)).ravel()
    known = {name: values[index % count] for name, values in rows.known.items()}
    y = rowwise.on_new_rows(fit._space.model, rowwise.draw, fit._working_params, index, known, seed)
    return _shared(rows, len(numbers), y=Column(y, count * np.arange(len(numbers))))


def _expanded(rows: Rows) -> Rows:
    """Each copy of a row needs a draw of its own."""
    if (rows.weight % 1).any() or rows.weight.sum() > _MOST_ROWS:
        raise InputError(
            "A parametric bootstrap draws once for each unit of `sample_weight`, so the weights "
            f"must be whole numbers that add up to at most {_MOST_ROWS:,}."
        )
    return rows.take(np.repeat(np.arange(len(rows.weight)), rows.weight.astype(int)))


def _without(rows: Rows, units: _Draws, left_out: np.ndarray, numbers: np.ndarray) -> Batch:
    """The rows, less one copy of one unit."""
    removed = np.arange(len(units.copies)) == left_out[numbers, None]
    return units.taken(rows, np.maximum(units.copies - removed, 0))


def _shared(rows: Rows, members: int, **own: Any) -> Batch:
    known = {name: Column.shared(values, members) for name, values in rows.known.items()}
    count = np.full(members, len(rows.weight))
    return replace(Batch(Column.shared(rows.y, members), known, count), **own)
