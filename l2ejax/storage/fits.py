"""Load a saved fit."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from l2ejax.criteria.dpd import DPD
from l2ejax.criteria.objective import Objective, Setting, Widths
from l2ejax.errors import InputError
from l2ejax.execution.place import working
from l2ejax.inference.covariance import Errors
from l2ejax.inputs.groups import Smooth
from l2ejax.inputs.labels import Labels
from l2ejax.inputs.rows import Layout
from l2ejax.models.base import Model, Params
from l2ejax.models.composite.columns import by_position
from l2ejax.models.composite.precise import Precise
from l2ejax.models.composite.wrapper import check_wrapped
from l2ejax.models.space import Origin, Space
from l2ejax.results.fit import Fit
from l2ejax.search.problem import Answer, Minimum, Problem
from l2ejax.sources.source import Source
from l2ejax.storage import archive, catalogue, own_models, pickles
from l2ejax.storage.effects import built_effects
from l2ejax.storage.writing import FORMAT, VERSION


def load(
    path: str | PathLike[str],
    model: Model | None = None,
    trust: bool = False,
    *,
    context: Mapping[str, Any] | None = None,
) -> Fit:
    """Read a fit that `Fit.save` wrote. It has no rows, and all else.

    Args:
        path: The file.
        model: The model again, if it has your own code in it. It is checked against the file.
        trust: Whether the file may run code. A formula that uses more than the known transforms
            needs this, and so does a pickle or joblib file of this version or of release 0.1.0,
            which comes back with its rows.
        context: The functions that such a formula uses and that cannot be imported, by name.
            `None` looks among the caller's variables.

    Raises:
        ValueError: The file is damaged, needs `trust`, or is of a later format or another model.

    Examples:
        >>> time = l2.datasets.load("newcomb")["time"]
        >>> l2.fit(l2.Normal(), time).save("newcomb.fit")
        >>> l2.load("newcomb.fit").nobs
        66
    """
    path = Path(path)
    if not isinstance(trust, bool | np.bool_):
        raise TypeError(f"`trust` must be True or False, not {trust!r}.")
    if model is not None:
        check_wrapped(model, "model")
    if pickles.is_pickle(path):
        if not trust:
            raise InputError(
                f"{str(path)!r} looks like a pickle, and opening one can run any code. If you know "
                "where it came from, pass trust=True, and then `save` it in the safe format."
            )
        return pickles.unpickled(path)

    _require_known_format(path)
    with _intact(path):
        document = archive.read(path)
        layout = Layout(tuple(document["rows"]["y_shape"]), document["rows"]["x_columns"])
        stored, own = document["model"], document["own_model"]
        stored = None if own else catalogue.built_model(stored)
        formula, params = document["formula"], document["working"]
    model = model and by_position(model, document["names"]["x"])
    if formula:  # no other fit depends on formulaic
        from formulaic.utils.context import capture_context

        from l2ejax.storage import formulas

        context = (capture_context(1) or {}) if context is None else context
    with _intact(path):
        untrusted = formula and formulas.untrusted_part(formula)
    if untrusted and not trust:
        raise InputError(
            f"The formula in {str(path)!r} uses `{untrusted}`, which is not one of the known "
            "transforms, so predicting would run code from the file. If you know where it came "
            "from, pass trust=True."
        )
    if stored is None:
        if model is None:
            raise InputError(
                f"{str(path)!r} is a fit of your own {own['description']}, and a file holds no "
                "code. Pass the same model as `model=`."
            )
        stored = own_models.recognised(model, own, layout, params)
    elif model is not None and repr(model) != repr(stored):
        raise InputError(f"`model` is {model!r}, but {str(path)!r} is a fit of {stored!r}.")
    variables = formula and formulas.variables(formula, context or {})
    with _intact(path), working():
        encoder = formula and formulas.built_encoder(formula, iter(variables))
        encoder = formulas.vetted(encoder, formula) if formula and not trust else encoder
        fit = _restored(document, stored, layout, encoder)
        fit.summary()  # it reads nearly every entry, so a fault shows now and not later
    return fit


@contextmanager
def _intact(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # damage can raise nearly anything, in zipfile, NumPy or here
        raise InputError(
            f"{str(path)!r} is damaged, or is not a file that `Fit.save` wrote "
            f"({type(error).__name__}: {error})."
        ) from error


def _require_known_format(path: Path) -> None:
    with _intact(path):
        head = archive.read(path, bare=True)
        known = head["format"] == FORMAT
        later = known and head["version"] > VERSION
    if not known:
        raise InputError(f"{str(path)!r} is not a file that `Fit.save` wrote.")
    if later:
        raise InputError(
            f"{str(path)!r} is in version {head['version']} of the format, from l2ejax "
            f"{head.get('l2ejax')}. This one reads up to version {VERSION}: upgrade l2ejax."
        )


def _restored(document: dict[str, Any], model: Model, layout: Layout, encoder: Any) -> Fit:
    rows, names, fixed = document["rows"], document["names"], document["fixed"]
    labels = Labels(names["y"], names["x"], dropped=rows["dropped"], intercept=names["intercept"])
    labels = replace(labels, weights=rows.get("weights"))
    if labels.weight_kind == "precision":
        model = Precise(model)
    source = NoRows(layout, labels, tuple(rows["per_row"]), rows["count"], rows["weight"])
    space = Space(model, layout, frozenset([*fixed, *source.per_row]))
    minima = tuple(Minimum(**each) for each in document["minima"])
    for params in (document["working"], *(each.params for each in minima)):
        for name, slot in space.slots.items():
            if np.shape(np.asarray(params[name], float)) != slot.parameter.shape:
                raise InputError(f"`{name}` must have shape {slot.parameter.shape}")
    shared = {name: v for name, v in document["working"].items() if name not in space.slots}
    criterion, zero = catalogue.built_criterion(document["criterion"]), np.float64(0)
    shrinkage, effects, widths = map(document.get, ("shrinkage", "effects", "widths"))
    solution = Answer(
        criterion=criterion,
        objective=criterion.objective(space) if isinstance(criterion, DPD) else Objective(space),
        setting=Setting(
            shared, np.float64(criterion.power), zero, widths=widths and Widths(*widths)
        ),
        theta=space.unconstrain({name: document["working"][name] for name in space.slots}),
        origin=Origin(zero, zero),
        minima=minima,
        starts=document["starts"],
        status=document["status"],
        notes=tuple(document["notes"]),
        shrinkage=shrinkage and catalogue.built_shrinkage(shrinkage),
        effects=effects and built_effects(effects),
        smooths=tuple(Smooth(**each) for each in document.get("smooths", ())),
    )
    return RestoredFit(
        Problem(space, shared, {}, None, 0, model.smooth),
        solution,
        _errors(document["errors"], space, rows["outside_support"]),
        source,
        labels,
        {name: np.empty(0) if v is None else np.asarray(v, float)[()] for name, v in fixed.items()},
        encoder,
        working={name: np.asarray(v, float)[()] for name, v in document["working"].items()},
        outlier_count=rows["outliers"],
        explained=rows["rsquared"],
        signature=document["own_model"],
    )


def _errors(entry: dict[str, Any], space: Space, outside: float) -> Errors:
    unknown = Errors.unavailable(space, "").covariance
    covariance, sandwich = (
        unknown if entry[key] is None else entry[key] for key in ("covariance", "sandwich")
    )
    if not covariance.shape == sandwich.shape == unknown.shape:
        raise InputError(f"the covariance must have shape {unknown.shape}")
    factors = entry["factors"] and tuple(entry["factors"])
    errors = Errors(covariance, sandwich, entry["dof"], entry["method"], outside, factors=factors)
    return replace(errors, model=entry.get("model"), shares=entry.get("shares"))


def _no_rows(*_: Any, **__: Any) -> Any:
    raise InputError(
        "This fit was loaded from a file, which holds no rows. Pass new ones, as to `predict(X)` "
        "or `log_density(y, X)`, or fit again."
    )


@dataclass
class NoRows(Source):
    """What is known of the rows of a stored fit."""

    layout: Layout
    labels: Labels
    per_row: tuple[str, ...]
    count: int
    total: float

    sample = sum = map = _no_rows


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RestoredFit(Fit):
    """A `Fit` that takes from its file what another computes from its rows."""

    working: Params
    outlier_count: int | None
    explained: Any
    signature: dict[str, Any] | None
    """Of a user's own model."""

    @cached_property
    def rsquared(self) -> Any:
        return super().rsquared if self.explained is None else self.explained

    @property
    def _statistics(self) -> tuple[int | None, Any]:
        return self.outlier_count, self.explained

    @cached_property
    def _working_params(self) -> Params:
        return self.working

    clustered = _no_rows

    def _untrimmed(self, name: str, remedy: str) -> AttributeError:
        return AttributeError(f"A fit that was loaded from a file has no `{name}`: fit again.")
