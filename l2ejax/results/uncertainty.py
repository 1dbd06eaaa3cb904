"""The part of a `Fit` that gives errors, intervals and tests, all from one covariance."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from l2ejax.errors import InputError
from l2ejax.execution.arrays import taken
from l2ejax.execution.place import working
from l2ejax.inference import clusters, hypotheses, intervals, wald
from l2ejax.inference.covariance import Errors, suits_jackknife
from l2ejax.inputs.tables import as_numbers, listed
from l2ejax.models.base import Params
from l2ejax.results.record import Record, named, named_intervals


class Uncertainty(Record):
    """Errors, intervals and tests."""

    @property
    def names(self) -> list[str]:
        """The labels of the rows and columns of `covariance()`."""
        return list(self._labelled.values())

    @property
    def estimates(self) -> Any:
        """The free parameters as a pandas series, indexed by `names`."""
        return self.to_frame()["estimate"]

    def covariance(self, kind: str | None = None, *, frame: bool = False) -> Any:
        """The covariance of the free parameters: behind `stderr`, or of another `kind`.

        `"sandwich"` has no correction for a small sample. `"model"`, for a fit by `MLE()`, is the
        inverse of the observed information, which holds only if the model is right.
        It is an array or, with `frame`, a pandas frame with `names` on both axes.
        """
        errors = self.errors
        kinds = {None: errors.covariance, "sandwich": errors.sandwich, "model": errors.model}
        if kind not in kinds:
            raise InputError(f"`kind` must be None, 'sandwich' or 'model', not {kind!r}.")
        if (matrix := kinds[kind]) is None:
            raise InputError("`kind='model'` needs a fit by MLE() that has standard errors.")
        known = np.where(self._at_limit, np.nan, 1.0)
        matrix = (matrix * known * known[:, None])[np.ix_(*[list(self._labelled)] * 2)]
        return self._frame(matrix, self.names) if frame else matrix

    @property
    def stderr(self) -> dict[str, Any]:
        """Standard errors of the free parameters; NaN, with the reason in the summary, if none."""
        return named(self._space, self._flat_stderr)

    @property
    def pvalues(self) -> dict[str, Any]:
        """Two-sided p-values for each free parameter being 0."""
        return named(self._space, self._flat_test[1])

    def conf_int(self, level: float = 0.95, *, frame: bool = False) -> Any:
        """Confidence intervals inside each parameter's range, with a last axis (low, high).

        They are a dict like `params` or, with `frame`, a pandas frame indexed by `names`.
        """
        if frame:
            return self.to_frame(level)[["low", "high"]]
        return named_intervals(self._space, self._flat_interval(level))

    def to_frame(self, level: float = 0.95) -> Any:
        """The coefficient table as a pandas frame, indexed by `names`.

        Its columns are `estimate`, `stderr`, `t`, `pvalue`, `low` and `high`. The test is of the
        value 0, and is NaN where that is not inside the parameter's range, as for a scale.
        """
        table = self._table(level)[list(self._labelled)]
        return self._frame(table, ["estimate", "stderr", "t", "pvalue", "low", "high"])

    def delta(self, function: Callable[[Params], Any] | str) -> wald.Derived:
        """A function of the parameters, with its errors by the delta method.

        Args:
            function: Takes a dict like `params` and returns a number, an array or a list of
                numbers. It is written with `jax.numpy`. A linear one may be text, such as "a - b".
        """
        if isinstance(function, str):
            found = self._linear(function)
            return replace(found, estimate=found.estimate.squeeze()[()])

        linearised = self._linearising(function)
        value, slopes = linearised(self._flat)
        found = self._derived(value, slopes)
        for at in np.flatnonzero(self._space.angles):  # a sine, say, has no turns to ignore
            turn = 2 * np.pi * (np.arange(len(self._flat)) == at)
            moved = linearised(self._flat + turn)[0] - value
            linear = np.isclose(np.ravel(moved), slopes @ turn, atol=0)
            found = replace(found, period=found.period * linear)
        return found

    def wald_test(self, hypothesis: Any, value: Any = 0.0) -> wald.WaldTest:
        """Test jointly that some functions of the parameters equal `value`.

        Args:
            hypothesis: One of `names`, a parameter such as `"coef"`, a formula's term, linear
                equations in these such as `"a = b, c = 1"`, or a list of such texts; a dict from
                them to their values; a matrix with a column for each of `names`; or a function,
                as for `delta`.
            value: One number, or one for each restriction.
        """
        self._require_errors("A test")
        if callable(hypothesis):
            return wald.tested(self.delta(hypothesis), value)
        if isinstance(hypothesis, Mapping):
            shapes = [len(self._linear(text).estimate) for text in hypothesis]
            value = np.concatenate(list(map(np.broadcast_to, hypothesis.values(), shapes)))
        return wald.tested(self._linear(hypothesis), value)

    def anova(self, type: int = 2) -> Any:
        """A Wald test of each term of the formula, or each column of X, as a pandas frame.

        Its columns are `df`, `statistic`, `fvalue` and `pvalue`, as in `wald_test`. A term that
        cannot be tested, as with fewer clusters than columns, has NaN, and `wald_test` says why.

        Args:
            type: 2 tests a term given all that do not contain it, so that a main effect does not
                depend on the coding of its interactions. 3 tests it given all others, as
                `wald_test(term)` does.
        """
        import pandas as pd

        if type not in (2, 3):
            raise InputError(f"`type` must be 2 or 3, not {type!r}.")
        if not self._terms:
            raise InputError(
                f"`anova` tests the terms of a linear predictor, and this fit of {self.model!r} "
                "estimates none. Use `wald_test`."
            )
        self._require_errors("A test")

        def joint(positions: list[int]) -> wald.WaldTest:
            slopes = hypotheses.chosen(positions, len(self._flat))
            try:
                test = wald.tested(self._combined(slopes, 0.0), 0.0)
            except InputError:
                return wald.WaldTest(np.nan, len(positions), float(self.errors.dof))
            # A smooth term's statistic has about the degrees of freedom that its curves use.
            own = [s for s in self.solution.smooths if self._flat_columns(s)[0] in positions]
            unused = sum(len(each.columns) - np.ceil(1.25 * each.freedom - 0.3) for each in own)
            return replace(test, df=test.df - int(max(unused, 0)))

        rows, terms = [], self._terms.values()
        for factors, own in terms:
            above = [at for others, each in terms if type == 2 and factors < others for at in each]
            test = joint(own + above)
            if above:
                rest = joint(above)
                gain = np.maximum(test.statistic - rest.statistic, 0.0)
                test = wald.WaldTest(gain, test.df - rest.df, test.dof)
            rows.append((test.df, test.statistic, test.fvalue, test.pvalue))
        columns = ["df", "statistic", "fvalue", "pvalue"]
        return pd.DataFrame(rows, pd.Index(list(self._terms), name="term"), columns)

    def clustered(self, groups: Any) -> Self:
        """The same fit, with errors that allow for any dependence within clusters of rows.

        Args:
            groups: A label of any type for each row of the input; or a frame of two such columns,
                for rows that are dependent if they share either label.
        """
        ways = clusters.cluster_ways(groups, self.labels, self.source.count)
        errors = self._cluster_errors(ways) if self.errors.available else self.errors
        return replace(self, errors=replace(errors, clusters=ways[0] if len(ways) == 1 else ways))

    def _of_flat(self, function: Callable[[Params], Any] | str) -> Callable[[Any], Any]:
        """What `delta` takes, as a function of the flat natural values."""
        if isinstance(function, str):
            slopes, less = hypotheses.restrictions(function, self._named, len(self._flat))
            return lambda flat: (slopes @ flat - less).squeeze()
        return lambda flat: function(self._complete(self._space.unflatten(flat)))

    def _linearising(
        self, function: Callable[[Params], Any] | str, *, often: bool = False
    ) -> Callable[[Any], Any]:
        """The same with its derivatives."""
        of_flat = self._of_flat(function)
        if isinstance(function, str):
            slopes = hypotheses.restrictions(function, self._named, len(self._flat))[0]
            return lambda flat: (of_flat(flat), slopes)
        return wald.linearised(of_flat, compiled=often)

    def _frame(self, table: np.ndarray, columns: list[str]) -> Any:
        import pandas as pd

        return pd.DataFrame(table, pd.Index(self.names, name="parameter"), columns)

    def _cluster_errors(self, ways: np.ndarray) -> Errors:
        space, solution, codes = self._space, self.solution, clusters.crossed(ways)
        count, spent, meat = ways.max(1).min() + 1, self._spent(ways), None
        if self.errors.bread is None:
            pieces: Any = ((moves, None) for moves in self._row_moves())
        else:
            smooth = solution.smooth and len(ways) == 1  # two ways have no jackknife
            order = clusters.derivative_order(space, count, len(codes), smooth=smooth)
            static = solution.objective, int(order)
            pieces = self._mapped(clusters.block_derivatives, static, solution.setting[1:])
        sums = clusters.cluster_sums(pieces, codes, codes.max() + 1)
        own: Any = np.float64(self.source.total), count, *sums
        errors, *own = taken((replace(self.errors, clusters=None), *own), None)
        if len(ways) > 1:
            meat = clusters.two_way_meat(sums[0], codes, ways)[None]
        if sums[1] is not None and suits_jackknife(space, self.source.count):
            own.append(clusters.alone(solution, self._intact_source.sample(len(codes), 0), codes))
        with working():
            return taken(clusters.cluster_errors(errors, space, *own, meat=meat, spent=spent), 0)

    def _spent(self, ways: np.ndarray) -> int:
        """The degrees of freedom that these clusters lose to effects."""
        return 0

    def _row_moves(self) -> Iterator[np.ndarray]:
        """Where there is no `bread`: how far each row, with its copies, moves the estimates."""
        raise InputError(f"Errors by `groups` are not available for {self.criterion.describe()}.")

    def _derived(self, estimate: Any, slopes: np.ndarray) -> wald.Derived:
        known = np.where((slopes[:, self._at_limit] != 0).any(1), np.nan, 1.0)
        covariance = self.errors.propagated(np.where(self._at_limit, 0, slopes))
        period = wald.periods(slopes[:, self._space.angles])
        covariance = covariance * known * known[:, None]
        return wald.Derived(estimate, covariance, float(self.errors.freedom(slopes).min()), period)

    def _linear(self, hypothesis: Any) -> wald.Derived:
        """The left sides of a linear hypothesis, less any right sides that its text gives."""
        entries = [hypothesis] if isinstance(hypothesis, str) else hypothesis
        size = len(self._flat)
        if np.iterable(entries) and all(isinstance(entry, str) for entry in entries):
            found = [hypotheses.restrictions(entry, self._named, size) for entry in entries]
            slopes = np.vstack([np.empty((0, size)), *(rows for rows, _ in found)])
            return self._combined(slopes, np.hstack([[], *(values for _, values in found)]))
        matrix = np.atleast_2d(as_numbers(hypothesis, "hypothesis"))
        if matrix.shape[1:] != (len(self.names),):
            raise InputError(
                f"`hypothesis` has shape {matrix.shape}, but needs a column for each of "
                f"{listed(self.names)}."
            )
        slopes = np.zeros((len(matrix), size))
        slopes[:, list(self._labelled)] = matrix
        return self._combined(slopes, 0.0)

    def _combined(self, slopes: np.ndarray, less: Any) -> wald.Derived:
        return self._derived(slopes @ np.where(self._at_limit, 0, self._flat) - less, slopes)

    @cached_property
    def _named(self) -> hypotheses.Names:
        """What each term, label and parameter stands for. Of two with one name, the last wins."""
        labels = {label: [at] for at, label in self._labelled.items()}
        slots = {
            name: list(intervals.labelled(self._space, self.labels, [name]))
            for name in self._space.slots
        }
        terms = {name: at for name, (_, at) in self._terms.items()} if self.encoder else {}
        return terms | labels | slots

    @cached_property
    def _terms(self) -> dict[str, tuple[frozenset[str], list[int]]]:
        """Each term's factors and flat positions. Without a formula, a term is a column of X."""
        space, found = self._space, {}
        for name, columns in space.reads.items():
            slot, parameter = space.slots[name], name.removesuffix("coef").removesuffix("_")
            axis = len(slot.parameter.shape) - 1 - len(space.layout.event)
            if axis < 0 or slot.parameter.shape[axis] != len(columns):
                continue
            flat = np.arange(slot.flat.start, slot.flat.stop).reshape(slot.parameter.shape)
            if encoder := self.encoder and self.encoder.others.get(parameter, self.encoder):
                terms = encoder.term_columns
            else:
                names = [self.labels.x[at] if self.labels.x else f"coef[{at}]" for at in columns]
                terms = {each: (frozenset([each]), [at]) for at, each in enumerate(names)}
            for term, (factors, at) in terms.items():
                own = frozenset(f"{name}: {factor}" for factor in factors)
                key = f"{parameter}: {term}" if parameter else term
                found[key] = own, flat.take(at, axis).ravel().tolist()
        return found

    @cached_property
    def _labelled(self) -> dict[int, str]:
        return intervals.labelled(self._space, self.labels)

    @cached_property
    def _at_limit(self) -> np.ndarray:
        if self.status != "boundary":
            return np.zeros(len(self._flat), bool)
        low, high = intervals.ranges(self._space)
        with np.errstate(invalid="ignore"):
            return np.isinf(self._flat) | (self._flat - low < 1e-15) | (high - self._flat < 1e-15)

    @cached_property
    def _flat_stderr(self) -> np.ndarray:
        return np.where(self._at_limit, np.nan, np.sqrt(np.abs(np.diag(self.errors.covariance))))

    @cached_property
    def _flat_freedom(self) -> Any:
        errors = self.errors
        return errors.dof if errors.shares is None else errors.freedom(np.eye(len(self._flat)))

    @cached_property
    def _flat_test(self) -> tuple[np.ndarray, np.ndarray]:
        with np.errstate(divide="ignore", invalid="ignore"):
            statistic = self._flat / self._flat_stderr
        return statistic, intervals.p_value(statistic, self._flat_freedom)

    def _flat_interval(self, level: float) -> np.ndarray:
        margin = intervals.critical_value(level, self._flat_freedom) * self._flat_stderr
        return intervals.around(self._space, self._flat, margin)

    def _table(self, level: float) -> np.ndarray:
        """The columns of `to_frame`, for every flat value."""
        low, high = intervals.ranges(self._space)
        test = np.where((low < 0) & (high > 0), self._flat_test, np.nan)
        return np.column_stack([self._flat, self._flat_stderr, *test, self._flat_interval(level)])
