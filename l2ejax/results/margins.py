"""The part of a `Fit` that says how far its mean moves with its predictors."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np

from l2ejax.errors import InputError
from l2ejax.inference.wald import Derived
from l2ejax.inputs.checks import new_predictors
from l2ejax.inputs.rows import PREDICTORS
from l2ejax.inputs.tables import listed
from l2ejax.results.prediction import NewRows

_STEP = 1e-5
"""For a derivative by differences, in typical distances between a column's values."""
_UNSTEADY = 0.01
"""A derivative that changes by this share with the step does not exist."""
_REJECTED = 1e-3
"""A row with less weight may have a wild x, and is left out of an average over the fitted rows."""


class Margins(NewRows):
    """Margins and contrasts."""

    weights: Any

    def margins(
        self, name: str | int, X: Any = None, *, fixed: Mapping[str, Any] | None = None
    ) -> Derived:
        """The change in the mean with one column, averaged over rows, as `delta` would give it.

        For a number it is the derivative, through every term that uses the column. For a category
        it is the change from the first level to each other, and `names` lists those.

        Args:
            name: A column of the formula's frame; or of X, by name or position.
            X: The rows to average over. The default is those that were fitted, less any that the
                fit has rejected.

        Examples:
            >>> fit = l2.fit_formula("stack_loss ~ np.log(Air_Flow)", l2.datasets.load("stackloss"))
            >>> print(fit.margins("Air_Flow").estimate.round(1))
            1.1
        """
        self._require_regression("margins")
        weight = None
        if X is None:
            X, fixed, weight = self._fitted_rows(fixed)
        values, changed, levels = self._column(name, X)
        if levels is not None:
            base, *others = (self._means(changed(level), fixed, weight) for level in levels)
            found = np.array(others) - base
            names = [f"{level} - {levels[0]}" for level in levels[1:]]
            return replace(self._difference(found[0] if len(found) == 1 else found), names=names)

        values = np.asarray(values, float)
        ends = self._range(values)
        step = _STEP * (np.nanmedian(np.abs(np.unique(values) - np.nanmedian(values))) or 1)
        step = np.minimum(step + 1e-9 * np.abs(values), np.where(values, abs(values) / 1e4, np.inf))

        def slope(step: np.ndarray) -> np.ndarray:
            above, below = (np.clip(values + each, *ends) for each in (step, -step))
            pair = (self._means(changed(x), fixed, weight, above - below) for x in (above, below))
            return np.subtract(*pair)

        fine, coarse = slope(step), slope(4 * step)
        found, change = self._difference(fine), self._difference(fine - coarse)
        if _size(change) > _UNSTEADY * _size(found):
            raise InputError(
                f"The mean has no derivative in {name!r} at some rows, where a term jumps or is "
                "infinitely steep. Use `contrast` for two of its values, or pass the other rows."
            )
        return found

    def contrast(self, new: Any, base: Any, *, fixed: Mapping[str, Any] | None = None) -> Derived:
        """The average mean at the rows `new` less that at `base`, as `delta` would give it.

        Examples:
            >>> fit = l2.fit_formula("stack_loss ~ Air_Flow", l2.datasets.load("stackloss"))
            >>> print(fit.contrast({"Air_Flow": [70]}, {"Air_Flow": [60]}).estimate.round())
            10.0
        """
        self._require_regression("contrast")
        if (places := [self._places(each) for each in (new, base)])[0] and not _alike(*places):
            raise InputError(
                "`new` and `base` must have the same groups, since the error of a difference "
                "between groups is not known. Compare `effects`, or use `C(name)`."
            )
        return self._difference(self._means(new, fixed) - self._means(base, fixed))

    def _require_regression(self, subject: str) -> None:
        if not self._space.layout.columns or self._space.layout.event or self.model.circular:
            raise InputError(f"`{subject}` needs a fit with predictors, of a y on a line.")

    def _means(self, X: Any, fixed: Any, weight: Any = None, over: Any = 1.0) -> np.ndarray:
        """The average of the rows' means, each `over` a number; and then its derivatives."""
        places = self._places(X)
        known = self._known(X, fixed, for_mean=True, places=places)
        mean, slopes, *_ = self._linearised(np.zeros(len(known[PREDICTORS])), known, places)
        weight = np.where(np.isnan(mean), 0, 1 if weight is None else weight)
        return np.average(
            (np.vstack([mean, slopes.T]) / over)[:, weight > 0], 1, weight[weight > 0]
        )

    def _difference(self, found: np.ndarray) -> Derived:
        return self._derived(found[..., 0][()], np.atleast_2d(found)[:, 1:])

    def _fitted_rows(self, fixed: Any) -> tuple[Any, Any, np.ndarray]:
        """Their X or their frame, their fixed values, and their weights in an average."""
        rows, used = self._own_rows(), self.labels.used
        believed = (self.weights if used is None else self.weights[used]) > _REJECTED
        own = {name: rows.known[name] for name in self.given.keys() & rows.fixed.keys()}
        if self.encoder is None:
            return rows.x, own | dict(fixed or {}), rows.weight * believed
        if self.encoder.fitted is None:
            raise InputError("This fit does not hold its frame. Pass the rows to average over.")
        if self.solution.effects and "offset" in own:
            own["offset"] = own["offset"] - self.solution.effects.of_rows(self._own_places)
        own = {
            name: value
            for name, value in own.items()
            if name != "offset" or name not in self.encoder.sums
        }
        return self.encoder.fitted, own | dict(fixed or {}), rows.weight * believed

    def _column(self, name: str | int, X: Any) -> tuple[Any, Any, Any]:
        """A column's values; a function that gives X with others in their place; and any levels."""
        if self.encoder is not None:
            from l2ejax.formulas import new_frames  # no other fit depends on formulaic

            return *new_frames.column(self.encoder, name, X), new_frames.levels_of(
                self.encoder, str(name)
            )
        x, names = new_predictors(X, self._space.layout, self.labels), self.labels.x or ()
        at = names.index(name) if name in names else name
        if not (isinstance(at, Integral) and -x.shape[1] <= int(at) < x.shape[1]):
            known = listed(names) if names else f"positions 0 to {x.shape[1] - 1}"
            raise InputError(f"`X` has no column {name!r}. It has {known}.")
        chosen = np.arange(x.shape[1]) == int(at) % x.shape[1]
        return x[:, chosen][:, 0], lambda values: np.where(chosen, values[:, None], x), None

    def _range(self, values: np.ndarray) -> tuple[float, float]:
        """A spline or a curve may end where its column does, so no step goes past that."""
        low, high = np.nanmin(values), np.nanmax(values)
        return (low, high) if low < high else (-np.inf, np.inf)


def _size(derived: Derived) -> float:
    return float(np.fmax(abs(derived.estimate), derived.stderr))


def _alike(first: Any, second: Any) -> bool:
    pairs = zip(first, second, strict=True)
    return all(np.array_equal(np.unique(a.codes), np.unique(b.codes)) for a, b in pairs)
