"""Plots of how an estimator behaves: along its tuning value, under one new row, and in a study."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from l2ejax.errors import FitError, InputError
from l2ejax.inference import asymptotics, intervals
from l2ejax.inputs.labels import Labels
from l2ejax.inputs.tables import listed
from l2ejax.models.nesting import flattened
from l2ejax.plots import canvas
from l2ejax.plots.canvas import GUIDE, LITERAL, colour
from l2ejax.plots.rows import Shown, require
from l2ejax.plots.smoothing import kernel_estimate
from l2ejax.results.fitted import BaseFit

_MOST_PANELS = 12
_MOST_LINES = 300
_POINTS = 256


def path(path: Any, ax: Any = None, *, parameters: Sequence[str] | None = None) -> Any:
    """The estimates of `fit_path` with their 95% intervals. A line breaks where the fit jumps.

    Args:
        ax: One axes for all parameters, or one for each. By default each has a panel.
        parameters: Some of `path.names`. The default is the first twelve.

    Examples:
        >>> time = l2.datasets.load("newcomb")["time"]
        >>> ax = l2.plots.path(l2.fit_path(l2.Normal(), time, alphas=[0, 0.25, 0.5, 1]))
    """
    chosen = _chosen(intervals.labelled(path.space, path.labels), parameters)
    panels, order = canvas.panels(ax, len(chosen)), np.argsort(path.values)
    values, branch = path.values[order], path.branch[order]
    estimates, ends = path.outcomes.natural[order], path.outcomes.interval(path.space, 0.95)[order]
    shared = len(panels) < len(chosen)
    for index, (position, name) in enumerate(chosen.items()):
        panel, style = panels[index % len(panels)], {"color": colour(index * shared)}
        for number in np.unique(branch):
            on, label = branch == number, name if shared and number == branch[0] else None
            panel.plot(values[on], estimates[on, position], ".-", label=label, **style)
            panel.fill_between(values[on], *ends[on, position].T, alpha=0.15, linewidth=0, **style)
    return _along(path, ax, panels, ["estimate"] * len(panels) if shared else chosen.values())


def strengths(path: Any, ax: Any = None) -> Any:
    """The standardised coefficients of a penalty's `fit_path`, and beside them its held-out loss.

    The seven that are largest at the best strength are named.

    Args:
        ax: One axes for the coefficients alone, or two.

    Examples:
        >>> *columns, loss = l2.datasets.load("stackloss").values()
        >>> X = np.column_stack(columns)
        >>> path = l2.fit_path(l2.Regression(l2.Normal()), loss, X, penalty=l2.Lasso())
        >>> ax = l2.plots.strengths(path)
    """
    require(path.over == "strength", "strengths", "a path with a `penalty`", "`path`")
    panels, order = canvas.panels(ax, 2), np.argsort(path.values)
    coef, scales, values = path.space.coef.flat, path.best.penalty_scales, path.values
    unit = np.divide.outer(scales["X"], scales["y"]).ravel()
    estimates = path.outcomes.natural[:, coef] * unit
    ranked = np.argsort(-np.abs(estimates[path.best_index]))
    ranked = ranked[np.nan_to_num(estimates[:, ranked]).any(0)][:_MOST_LINES]
    names, named = path.names[coef], len(canvas.COLOURS)
    panels[0].plot(values[order], estimates[order][:, ranked[named:]], color="0.75", linewidth=0.7)
    for index, at in enumerate(ranked[:named]):
        panels[0].plot(values[order], estimates[order, at], color=colour(index), label=names[at])
    if len(panels) > 1:
        panels[1].plot(values[order], path.scores[order], ".-", color=colour(0))
    for panel in panels[:2]:
        panel.set_xscale("log")
    return _along(path, ax, panels, ["standardised coefficient", "excess held-out loss"])


def _along(path: Any, ax: Any, panels: list[Any], names: Iterable[str]) -> Any:
    """Label the panels of a path, and mark its best value if it has one."""
    for panel, name in zip(panels, names, strict=False):
        with suppress(FitError):
            best = path.values[path.best_index]
            panel.axvline(best, **GUIDE)
            canvas.note(panel, f"best {path.over}: {best:.3g}")
        canvas.finish(panel, path.over, name)
    return _returned(ax, panels)


def study(study: Any, ax: Any = None, *, parameters: Sequence[str] | None = None) -> Any:
    """The estimates of `simulate`: box plots by setting or, for one setting, frequency curves.

    Args:
        ax: One axes for each parameter to draw. By default each has a panel.
        parameters: Some of `study.names`. The default is the first twelve.

    Examples:
        >>> truth, bad = {"loc": 0.0, "scale": 1.0}, l2.Contamination(0.1, {"loc": 10.0})
        >>> study = l2.simulate(l2.Normal(), truth, n=100, contamination=bad, replications=20)
        >>> ax = l2.plots.study(study)
    """
    chosen = _chosen(intervals.labelled(study.space, Labels()), parameters)
    panels = canvas.panels(ax, len(chosen))
    for panel, (position, name) in zip(panels, chosen.items(), strict=False):
        estimates = np.where(study.converged, study.natural[..., position], np.nan)
        samples = {
            label: [values[np.isfinite(values)] for values in estimates[:, column]]
            for column, label in enumerate(study.criteria)
        }
        truth, first = study.true_values[:, position], panel is panels[0]
        if len(study.settings) == 1:
            _frequency_curves(panel, samples, truth[0])
            canvas.finish(panel, name, "density", legend=first)
            continue
        _boxes(panel, samples, truth)
        ticks = [", ".join(_short(value) for value in each.values()) for each in study.settings]
        step = -(-sum(len(tick) + 2 for tick in ticks) // 60)
        panel.set_xticks(range(0, len(ticks), step), ticks[::step], **LITERAL)
        canvas.finish(panel, ", ".join(study.settings[0]), name, legend=first)
    if failures := int((~study.converged).sum()):
        canvas.note(panels[0], f"{failures:,} failed fits are not shown")
    return _returned(ax, panels)


def _frequency_curves(ax: Any, samples: dict[str, list[np.ndarray]], truth: float) -> None:
    for index, (label, (values,)) in enumerate(samples.items()):
        if len(values):
            ends = canvas.window(values, np.quantile(values, [0.05, 0.95]), 1)
            curve = kernel_estimate(values, np.ones(len(values)), *ends)
            ax.plot(*curve, color=colour(index), label=label)
    if np.isfinite(truth):
        ax.axvline(truth, **GUIDE, label="truth")
    ax.margins(y=0.25)
    ax.set_ylim(bottom=0)


def _boxes(ax: Any, samples: dict[str, list[np.ndarray]], truth: np.ndarray) -> None:
    """Boxes span the quartiles, and whiskers the middle 95%."""
    width, places = 0.8 / len(samples), np.arange(len(truth))
    for index, (label, cells) in enumerate(samples.items()):
        levels = [0.025, 0.25, 0.5, 0.75, 0.975]
        marks = [np.quantile(values if len(values) else [np.nan], levels) for values in cells]
        least, low, median, high, most = np.transpose(marks)
        x = places + (index + 0.5) * width - 0.4
        ax.vlines(x, least, most, color=colour(index), linewidth=0.8)
        ax.bar(x, high - low, 0.85 * width, low, color=colour(index), label=label, zorder=2)
        ax.hlines(median, x - width / 2.4, x + width / 2.4, color="black", linewidth=1, zorder=3)
    if np.isfinite(truth).any():
        ax.hlines(truth, places - 0.5, places + 0.5, **GUIDE, label="truth")
    ax.use_sticky_edges = False


def influence(
    fit: BaseFit, ax: Any = None, *, parameters: Sequence[str] | None = None, compare: bool = True
) -> Any:
    """The influence function of each estimate at the fitted model (Scott's Example 3.2).

    Args:
        parameters: Some of `fit.names`. The default is the first twelve.
        compare: Whether to draw maximum likelihood's too.

    Examples:
        >>> time = l2.datasets.load("newcomb")["time"]
        >>> ax = l2.plots.influence(l2.fit(l2.Normal(), time, criterion=l2.L2E()))
    """
    shown = Shown.of(fit, "influence")
    require(fit.criterion.tuning == "alpha", "influence", "a density power divergence", "`weights`")
    simple = shown.rows.y.ndim == 1 and not shown.rows.known
    require(simple, "influence", "one univariate density for all rows", "`l2ejax.influence`")
    least, low, high, most = fit.quantile([1e-9, 0.02, 0.98, 1 - 1e-9])
    reach = 0.7 * (high - low)
    y = np.linspace(max(least, low - reach), min(most, high + reach), _POINTS)
    y = np.unique(y.round()) if fit.model.discrete else y
    params = {name: fit._working_params[name] for name in fit._space.slots}

    def curve(criterion: Any) -> np.ndarray:
        found = asymptotics.influence(fit.model, params, criterion, y, fixed=fit.given)
        found = flattened(fit.model.nesting, found)
        return np.hstack([found[name].reshape(len(y), -1) for name in params])

    curves = np.stack([curve(each) for each in [fit.criterion, 0.0][: 1 + compare]])

    ax, chosen = canvas.axes(ax), _chosen(fit._labelled, parameters)
    for index, (position, name) in enumerate(chosen.items()):
        ax.plot(y, curves[0, :, position], color=colour(index), linewidth=2, label=name)
    ax.axhline(0, **GUIDE)
    if compare and fit.criterion.power:
        ax.set_ylim(1.5 * np.array(ax.get_ylim()))  # the likelihood's curves are unbounded
        for index, position in enumerate(chosen):
            ax.plot(y, curves[1, :, position], "--", color=colour(index), linewidth=1)
        ax.plot([], [], "--", color="0.45", linewidth=1, label="maximum likelihood")
    return canvas.finish(ax, shown.y_name(), "influence")


def _chosen(labelled: dict[int, str], parameters: Sequence[str] | None) -> dict[int, str]:
    if parameters is None:
        return dict(list(labelled.items())[:_MOST_PANELS])
    positions = {name: position for position, name in labelled.items()}
    names = [parameters] if isinstance(parameters, str) else list(parameters)
    if not names or not positions.keys() >= set(names):
        raise InputError(f"`parameters` must be some of {listed(list(positions))}, not {names}.")
    return {positions[name]: name for name in names}


def _short(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _returned(ax: Any, panels: list[Any]) -> Any:
    if ax is not None:
        return ax
    return panels[0] if len(panels) == 1 else np.array(panels)
