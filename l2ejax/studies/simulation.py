"""Monte Carlo studies: many samples, a grid of settings and several criteria."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice, product
from typing import Any, NamedTuple

import jax
import numpy as np

from l2ejax.criteria.base import Criterion
from l2ejax.errors import InputError
from l2ejax.execution.place import sharded, working
from l2ejax.execution.progress import progress
from l2ejax.fitting.batch import BatchFitter
from l2ejax.fitting.many import shared_problem, varying
from l2ejax.fitting.options import checked_count, checked_criterion, require_rows
from l2ejax.fitting.steps import held_at_once
from l2ejax.inference.intervals import check_level, covers
from l2ejax.inputs.checks import Request
from l2ejax.inputs.rows import bucket
from l2ejax.models.base import Model, Params
from l2ejax.models.nesting import flattened
from l2ejax.models.space import relabelled
from l2ejax.models.values import checked_values
from l2ejax.results.record import packed
from l2ejax.search.problem import Problem
from l2ejax.sources.batch import read_batch
from l2ejax.studies.rivals import is_rival, rival_outcomes
from l2ejax.studies.sampling import Contamination, Sampler, from_function, from_model
from l2ejax.studies.study import Study

_MOST = 2**32 - 1
_MESSAGES = 10  # kept for each setting and criterion
_CONTAMINATION = "contamination."
_COLUMNS = {"criterion", "replication", "parameter", "truth", "estimate", "stderr", "status"}


class _Cell(NamedTuple):
    """One setting, checked and ready to run."""

    sampler: Sampler
    problem: Problem
    per_row: Params
    truth: np.ndarray


def simulate(
    model: Model,
    truth: Mapping[str, Any] | None = None,
    *,
    n: int | None = None,
    X: Any = None,
    contamination: Contamination | None = None,
    censoring: Callable | None = None,
    sampler: Callable | None = None,
    grid: Mapping[str, Iterable] | None = None,
    criteria: Any = None,
    replications: int = 1000,
    level: float = 0.95,
    start: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
    restarts: int | None = None,
    seed: int = 0,
    devices: Any = None,
    batch_size: int | None = None,
) -> Study:
    """Draw samples, fit each under every criterion, and measure bias, spread and coverage.

    All criteria see the same samples, and all settings the same random numbers, which sharpens
    comparisons. Replication i depends only on the seed and its setting.

    Args:
        model: The model to fit and, without `sampler`, to draw from.
        truth: The true parameters. With `sampler`, any may be left out, and then has no bias.
        n: The number of rows in a sample. By default, that of `X`.
        X: The predictors: rows that all samples share, or a JAX function `(key, n)` to draw them.
        contamination: Which share of the rows come from elsewhere, and from where.
        censoring: A JAX function `(key, y)` that returns a sample's y as `Censored`.
        sampler: A JAX function `(key, n, **setting)` that returns y or (y, X), in place of the
            model's own draws. It receives every entry of the grid but `n`. y may be `Censored`.
        grid: Lists of values, all of whose combinations are run. Its names are `"n"`, parameters,
            `"contamination.share"`, `"contamination.<parameter>"`, or the sampler's arguments.
        criteria: A criterion, a list of them, or a dict of them by label. In a dict, a
            function `(y, X)` is a rival estimator, which returns `params` or `(params, stderr)`.
        replications: The number of samples for each setting.
        level: Of the intervals whose coverage is counted.
        seed: For the samples, and for the starts of every fit.
        devices: JAX devices to share the samples among.
        batch_size: How many samples to hold at once. It changes no result.

    `start`, `fixed` and `restarts` are those of `fit`.

    Examples:
        >>> truth, bad = {"loc": 0.0, "scale": 1.0}, l2.Contamination(0.1, {"loc": 10.0})
        >>> study = l2.simulate(l2.Normal(), truth, n=100, contamination=bad, replications=20)
        >>> print(abs(study.params["loc"].mean()) < 0.1)
        True
    """
    labelled, settings = _labelled(model, criteria), _settings(grid)
    replications = checked_count(replications, "replications", _MOST, 1)
    seed = checked_count(seed, "seed", 2**63 - 1)
    if batch_size is not None:
        batch_size = checked_count(batch_size, "batch_size", _MOST, 1)
    check_level(level)
    if not isinstance(truth, Mapping | None) or not isinstance(fixed, Mapping | None):
        raise TypeError("`truth` and `fixed` must be dicts from parameter names to values.")
    if not isinstance(contamination, Contamination | None):
        raise TypeError("`contamination` must be one such as Contamination(0.1, {'loc': 5}).")
    if sampler is not None and (X is not None or contamination is not None):
        raise InputError("A `sampler` draws its own X and outliers: omit `X` and `contamination`.")
    truth, fixed = (flattened(model.nesting, values or {}) for values in (truth, fixed))
    if n is None and X is not None and not callable(X):
        n = len(X)

    def cell(setting: Mapping[str, Any]) -> _Cell:
        own = dict(setting)
        rows = checked_count(own.pop("n", n), "n", _MOST, 1)
        if sampler is None:
            mixed = _contamination(contamination, own)
            drawing = from_model(model, truth | own, mixed, X, fixed, rows, seed)
        else:
            drawing = from_function(sampler, rows, own, seed)
        drawing = drawing._replace(censoring=censoring)
        read = partial(read_batch, *drawing.draw(np.arange(2)), _request(model))
        per_row = varying(model, read({})[0].layout, fixed)
        problem = shared_problem(model, read(per_row)[0], fixed, start, restarts, seed)
        require_rows(problem, rows, rows)
        return _Cell(drawing, problem, per_row, _true_values(problem, truth, own))

    with sharded(devices):
        cells = [cell(setting) for setting in settings]
        if len({each.problem.space for each in cells}) > 1:
            raise InputError(
                "Every setting of `grid` must give the model the same parameter shapes."
            )
        shape = len(cells), len(labelled), replications, len(cells[0].truth)
        study = Study(
            cells[0].problem.space,
            settings,
            labelled,
            level,
            {},
            np.stack([each.truth for each in cells]),
            np.empty(shape),
            np.empty(shape),
            np.empty(shape, bool),
            np.empty(shape[:3], np.uint8),
            partial(_sample, tuple(each.sampler for each in cells)),
        )
        _fill(study, cells, batch_size)
    return study


def _fill(study: Study, cells: list[_Cell], batch_size: int | None) -> None:
    replications, model = study.code.shape[2], study.model
    with progress(study.code.size) as advance:
        for setting, (sampler, problem, per_row, truth) in enumerate(cells):
            step = batch_size or held_at_once(problem, bucket(sampler.rows))
            for first in range(0, replications, step):
                drawn = sampler.draw(np.arange(first, min(first + step, replications)))
                batch = read_batch(*drawn, _request(model), per_row)[0]
                for column, criterion in enumerate(study.criteria.values()):
                    if isinstance(criterion, Criterion):
                        fitter = BatchFitter(problem, criterion, batch, planned=replications)
                        found = fitter.outcomes(advance)
                    else:
                        found = rival_outcomes(criterion, problem.space, batch, advance)
                    at = setting, column, slice(first, first + step)
                    interval = found.interval(problem.space, study.level)
                    study.natural[at] = problem.space.nearest(found.natural, truth)
                    study.errors[at] = found.stderr
                    study.covered[at] = covers(problem.space, interval, truth)
                    study.code[at] = found.code
                    room = _MESSAGES - sum(key[:2] == at[:2] for key in study.messages)
                    for member, message in islice(found.messages.items(), room):
                        study.messages[setting, column, first + member] = message


def _request(model: Model) -> Request:
    return Request(model.multivariate, model.discrete)


def _sample(samplers: tuple[Sampler, ...], setting: int, replication: int) -> Any:
    sampler = samplers[setting]
    with working():
        ys, X = sampler.draw(np.array([replication]))
    return ys[0] if X is None else (ys[0], X if X is sampler.shared_x else X[0])


def _labelled(model: Model, criteria: Any) -> dict[str, Any]:
    if not isinstance(criteria, Mapping):
        listed = criteria if isinstance(criteria, list | tuple) else [criteria]
        checked = [checked_criterion(model, each) for each in listed]
        criteria = {each.describe(): each for each in checked}
        if len(criteria) < len(checked):
            raise InputError("Two of `criteria` have the same description. Label them in a dict.")
    if not criteria:
        raise InputError("`criteria` is empty. Give at least one, or None for the default.")
    return {
        label: each if is_rival(each) else checked_criterion(model, each)
        for label, each in criteria.items()
    }


def _settings(grid: Any) -> tuple[dict[str, Any], ...]:
    if not isinstance(grid, Mapping | None):
        raise TypeError("`grid` must be a dict of lists, such as {'n': [50, 100]}.")
    lists = {}
    for name, values in (grid or {}).items():
        if isinstance(values, np.ndarray | jax.Array):
            values = values.tolist()
        if isinstance(values, str) or not isinstance(values, Iterable) or not (own := list(values)):
            raise InputError(f"`grid[{name!r}]` must be a list of one or more values.")
        if name in _COLUMNS:
            raise InputError(f"The results have their own column {name!r}. Rename it in `grid`.")
        lists[name] = own
    return tuple(dict(zip(lists, values, strict=True)) for values in product(*lists.values()))


def _contamination(base: Contamination | None, setting: dict[str, Any]) -> Contamination | None:
    """This setting's contamination. Its entries are taken out of `setting`."""
    names = [name for name in setting if name.startswith(_CONTAMINATION)]
    if names and base is None:
        raise InputError(f"`grid` varies {names[0]!r}, so pass `contamination=Contamination(...)`.")
    changes = {name.removeprefix(_CONTAMINATION): setting.pop(name) for name in names}
    share = changes.pop("share", base and base.share)
    return base and replace(base, share=share, params={**base.params, **changes})


def _true_values(problem: Problem, truth: Params, setting: Mapping[str, Any]) -> np.ndarray:
    """The truth, labelled as a fit would label it."""
    space = problem.space
    model, layout = space.model, space.layout
    varied = {name: value for name, value in setting.items() if name in space.slots}
    values = checked_values(model, layout, truth | varied, "truth")
    if values.keys() >= space.slots.keys() and not space.fixed & space.distinguishing:
        values = relabelled(model, jax.tree.map(np.asarray, problem.fixed | values), 0)
    unknown = {name: np.full(slot.parameter.shape, np.nan) for name, slot in space.slots.items()}
    return packed(space, unknown | values)
