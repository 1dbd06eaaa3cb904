"""A fit in words and one table."""

import math
import textwrap
from collections import Counter
from collections.abc import Iterator
from html import escape

import numpy as np

from l2ejax.inference import intervals
from l2ejax.results.fitted import BaseFit
from l2ejax.results.latex import latex
from l2ejax.results.record import packed

_MOST_ENTRIES = 200
_RIVAL_ERRORS = 3.0


class Summary(str):
    """Plain text, which a notebook shows as a table."""

    html: str
    _parts: tuple[dict[str, str], list[list[str]], list[str]]

    def to_latex(self) -> str:
        """The same as LaTeX, which needs no package. Names are escaped."""
        return latex(*self._parts)

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.html


def summarise(fit: BaseFit, level: float) -> Summary:
    curved = Counter(each.parameter for each in fit.solution.smooths for _ in each.columns)
    brief = [
        name
        for name, slot in fit._space.slots.items()
        if math.prod(slot.parameter.shape) - curved[name] <= _MOST_ENTRIES
    ]
    shown = intervals.labelled(fit._space, fit.labels, brief)
    if (selected := _selected(fit)) is not None and len(selected) <= _MOST_ENTRIES:
        coef = "coef"
        others = intervals.labelled(fit._space, fit.labels, set(brief) - {coef})
        shown = dict(sorted((others | {at: fit._labelled[at] for at in selected}).items()))
        brief.append(coef)
    for smooth in fit.solution.smooths:
        for at in fit._flat_columns(smooth).tolist():
            shown.pop(at, None)
    facts, table, notes = _facts(fit), _table(fit, shown, brief, level), _notes(fit, shown)
    summary = Summary(_text(facts, table, notes))
    summary.html, summary._parts = _html(facts, table, notes), (facts, table, notes)
    return summary


def _selected(fit: BaseFit) -> list[int] | None:
    """The flat positions of the coefficients that are not 0, if the penalty sets any to 0."""
    if not (fit.penalty and fit.penalty.absolute and (coef := fit._space.coef)):
        return None
    return (coef.flat.start + np.flatnonzero(fit._flat[coef.flat])).tolist()


def _shrinkage(fit: BaseFit) -> dict[str, str]:
    if (found := fit.solution.shrinkage) is None:
        return {}
    how = f", by {found.folds}-fold cross-validation" if found.folds else ""
    size = f"{found.freedom:,.1f} effective degrees of freedom"
    if (selected := _selected(fit)) is not None:
        count = len(found.x_scale) * fit._space.dimension
        size += f"; {len(selected):,} of {count:,} coefficients are not 0"
    return {"Penalty": f"{found.penalty.describe()}{how}", "Size": size}


def _groups(fit: BaseFit) -> dict[str, str]:
    found: dict[str, list[str]] = {}
    for term in fit.solution.effects.terms if fit.solution.effects else ():
        key = "Absorbed" if term.covariance is None else "Random"
        found.setdefault(key, []).append(f"{term.name}, {len(term.levels):,} levels")
    return {key: "; ".join(terms) for key, terms in found.items()}


def _smooths(fit: BaseFit) -> dict[str, str]:
    each = "; ".join(f"{name}, {freedom:.1f}" for name, freedom in fit.smooths.items())
    return {"Smooth": f"{each} effective degrees of freedom"} if each else {}


def _spreads(fit: BaseFit) -> Iterator[list[str]]:
    """Rows of the table for the random effects."""
    for term in fit.solution.effects.terms if fit.solution.effects else ():
        if (covariance := term.covariance) is None:
            continue
        deviations = np.sqrt(covariance.diagonal())
        for name, deviation in zip(term.columns, deviations, strict=True):
            yield [f"sd({name} | {term.name})", f"{deviation:.4g}"]
        for i, j in zip(*np.nonzero(np.triu(covariance, 1)), strict=True):
            correlation = covariance[i, j] / deviations[i] / deviations[j]
            yield [f"cor({term.columns[i]}, {term.columns[j]} | {term.name})", f"{correlation:.3f}"]


def _text(facts: dict[str, str], table: list[list[str]], notes: list[str]) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    body = [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for name, *cells in table
    ]
    rule = "-" * len(body[0])
    lines = [f"{key + ':':<12}{value}" for key, value in facts.items()]
    lines += [rule, body[0], rule, *body[1:], rule, *(textwrap.fill(note, 88) for note in notes)]
    return "\n".join(lines)


def _html(facts: dict[str, str], table: list[list[str]], notes: list[str]) -> str:
    def row(name: str, *cells: str, tag: str = "td") -> str:
        first = f'<th style="text-align:left">{escape(name)}</th>'
        return f"<tr>{first}{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    # The classes stop a notebook from reading dollar signs in a name as mathematics.
    return (
        '<div class="tex2jax_ignore mathjax_ignore"><p>'
        + "<br>".join(f"<b>{key}:</b> {escape(value)}" for key, value in facts.items())
        + f"</p><table><thead>{row(*table[0], tag='th')}</thead><tbody>"
        + "".join(row(*cells) for cells in table[1:])
        + "</tbody></table>"
        + "".join(f"<p>{escape(note)}</p>" for note in notes)
        + "</div>"
    )


def _facts(fit: BaseFit) -> dict[str, str]:
    rows = f"{fit.nobs:,.10g}"
    if fit.labels.weights:
        kind, worth = fit.labels.weights
        rows = (
            f"{fit.source.count:,}, with {kind} weights that are as even as {worth:,.0f} equal ones"
        )
    elif fit.nobs != fit.source.count or getattr(fit.source, "weighted", False):
        rows += f" by frequency, in {fit.source.count:,} rows"
    if fit.labels.dropped:
        rows += f", after {fit.labels.dropped:,} with missing values were dropped"
    outliers, rsquared = fit._statistics
    if outliers is not None:
        rows += f"; {outliers:,} outside the model's 99% region"
    explained = {}
    if rsquared is not None:
        key = "R²" if fit._is_likelihood else "Robust R²"
        explained[key] = textwrap.shorten(", ".join(f"{v:z.4f}" for v in np.ravel(rsquared)), 76)
    errors = fit.errors.method
    if fit.errors.shares:
        errors += ", t quantiles by Satterthwaite's rule"
    elif np.isfinite(fit.errors.dof):
        errors += f", t({fit.errors.dof:,.0f}) quantiles"
    minima = fit.solution.minima
    search = f"{minima[0].hits} of {fit.solution.starts} starts agreed"
    if len(minima) > 1:
        search += f"; {len(minima)} distinct minima"
    searched = fit.converged and fit.solution.starts and not fit.penalty
    response = {"Response": textwrap.shorten(", ".join(fit.labels.y), 76)} if fit.labels.y else {}
    return {
        "Model": repr(fit.model),
        **response,
        "Criterion": f"{fit.criterion.describe()}; objective {fit.objective:.6g}",
        **_shrinkage(fit),
        "Rows": rows,
        **_groups(fit),
        **_smooths(fit),
        "Status": f"{fit.status}; {search}" if searched else fit.status,
        "Errors": errors,
        **explained,
    }


def _table(fit: BaseFit, shown: dict[int, str], brief: list[str], level: float) -> list[list[str]]:
    numbers, tail = fit._table(level), 50 * (1 - level)
    table = [["", "estimate", "std. error", "t", "p-value", f"{tail:.3g}%", f"{100 - tail:.5g}%"]]
    for position, name in shown.items():
        estimate, error, t, p, low, high = numbers[position]
        test = ["", ""]
        if np.isfinite(t):
            test = [f"{t:.2f}", f"{p:.4f}" if p >= 1e-4 else "<0.0001"]
        estimate, error, low, high = (_rounded(v, error) for v in (estimate, error, low, high))
        table.append([name, estimate, error, *test, low, high])
    for name, slot in fit._space.slots.items():
        if name not in brief:
            table.append([name, " × ".join(map(str, slot.parameter.shape)) + " values"])
    table += _spreads(fit)
    for name, value in fit.given.items():
        table.append([name, f"{value:.6g}" if np.ndim(value) == 0 else "given", "fixed"])
    table = [cells + [""] * (len(table[0]) - len(cells)) for cells in table]
    filled = [any(column[1:]) for column in zip(*table, strict=True)]
    return [[cell for cell, keep in zip(cells, filled, strict=True) if keep] for cells in table]


def _rounded(value: float, error: float) -> str:
    """A value to the decimal place of its error's third digit."""
    if np.isnan(value):
        return ""
    if not 0 < error < np.inf or np.isinf(value):
        return f"{value:.6g}"
    place = math.floor(math.log10(error)) - 2
    size = math.floor(math.log10(max(abs(value), error)))
    if place >= -7 and size < 9:
        return f"{value:z.{max(-place, 0)}f}"
    return f"{value:.{min(size - place, 15)}e}"


def _notes(fit: BaseFit, shown: dict[int, str]) -> list[str]:
    notes = fit._notes
    if fit.errors.outside:
        notes.append(
            f"{fit.errors.outside:,.10g} row(s) are outside the model's support, or too far out "
            "for it to give them any density, and have weight 0."
        )
    if limited := [name for at, name in shown.items() if fit._at_limit[at]]:
        notes.append(f"At the limit of its range, and so without an error: {', '.join(limited)}.")
    for number, other in enumerate(fit.solution.minima[1:] if shown else (), 1):
        flat = packed(fit._space, other.params)
        with np.errstate(invalid="ignore", divide="ignore"):
            gaps = np.nan_to_num(np.abs(flat - fit._flat) / fit._flat_stderr)
        at = max(shown, key=gaps.__getitem__)
        if other.sound and gaps[at] > _RIVAL_ERRORS:
            notes.append(
                f"Another sound minimum disagrees: it has {shown[at]} = {flat[at]:.4g} "
                f"and objective {other.objective:.6g}. See `minima[{number}]`."
            )
            break
    return notes
