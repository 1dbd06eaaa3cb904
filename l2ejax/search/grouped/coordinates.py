"""A grouped regression's columns as the search takes them, free of units and of far origins."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from l2ejax.designs.groups import Grouping
from l2ejax.errors import InputError
from l2ejax.inputs.groups import Smooth, TermRows
from l2ejax.inputs.rows import Rows
from l2ejax.search.grouped.scoring import Estimates
from l2ejax.search.grouped.weights import median
from l2ejax.search.quantiles import weighted_quantile

_FARTHEST = 1e45
"""A row that is further out is as remote as any, and its products would overflow."""
_BULK = 100.0
"""Rows within this many medians of a column's size set the units of its random effects."""


class Predictors(NamedTuple):
    """The columns of one parameter. The penalised ones of a smooth curve are left as they are."""

    x: np.ndarray
    """With a first column of ones if `constant`."""
    constant: bool
    centre: np.ndarray
    scale: np.ndarray
    curves: list[np.ndarray]
    """The positions in `x` of each curve's penalised columns."""

    @classmethod
    def of(
        cls,
        x: np.ndarray,
        weight: np.ndarray,
        smooths: list[Smooth],
        *,
        constant: bool,
        centred: bool,
    ) -> "Predictors":
        columns, plain = np.array(x.T, order="C"), np.ones(x.shape[1], bool)
        for each in smooths:
            plain[each.rough] = False
        centre = weighted_quantile(columns, weight, weight.sum() / 2) * (plain & centred)
        columns -= centre[:, None]
        scale = np.where(plain, [_size(column, weight) for column in columns], 1.0)
        x = np.ones((len(weight), constant + len(columns)))
        x[:, int(constant) :] = np.clip(columns / scale[:, None], -_FARTHEST, _FARTHEST).T
        return cls(x, constant, centre, scale, [constant + each.rough for each in smooths])

    @property
    def to_natural(self) -> np.ndarray:
        """From the coefficients of `x` to the intercept, if any, and those of the user's X."""
        found = np.diag(np.append(np.ones(int(self.constant)), 1 / self.scale))
        found[: self.constant, self.constant :] = -self.centre / self.scale
        return found


@dataclass(frozen=True, eq=False)
class Standardised:
    """Each list has an entry for each grouping, the largest first."""

    linked: Predictors
    others: dict[str, Predictors]
    """Those of the other parameters that have any."""
    groupings: list[Grouping]
    order: list[int]
    """The positions in the formula."""
    present: list[np.ndarray]
    """The levels that have rows here."""
    back: list[np.ndarray]
    """From a level's effects to those of the formula's own columns."""

    @classmethod
    def of(
        cls, model: Any, rows: Rows, groups: list[TermRows], smooths: list[Smooth], used: np.ndarray
    ) -> "Standardised":
        """For `rows`, which are those that are `used` of the ones that the `groups` describe."""

        def predictors(name: str, coef: str, constant: bool) -> Predictors:
            own = [each for each in smooths if each.parameter == coef]
            centred = constant or any(each.covaries is None for each in groups)
            x = model.own_x(name, rows.x)
            return Predictors.of(x, rows.weight, own, constant=constant, centred=centred)

        linked = predictors(model.linked_name, "coef", model.intercept)
        others = {name: predictors(name, f"{name}_coef", True) for name in model.driven}
        found: list[Any] = [_grouping(each, used, rows.weight) for each in groups]
        order = sorted(range(len(found)), key=lambda at: -found[at][0].size)
        groupings, present, back = ([found[at][part] for at in order] for part in range(3))
        return cls(linked, others, groupings, order, present, back)

    @property
    def curves(self) -> tuple[list[np.ndarray], ...]:
        """As in `Scoring`."""
        starts = np.cumsum([0, *(each.x.shape[1] for each in self.others.values())])
        pairs = zip(starts, self.others.values(), strict=False)
        return self.linked.curves, [start + own for start, each in pairs for own in each.curves]

    @property
    def absorbed(self) -> list[int]:
        """Which groupings are, in the formula's order."""
        every = np.argsort(self.order).tolist()
        return [at for at in every if not self.groupings[at].random]

    def natural(
        self, point: Estimates, following: list[np.ndarray]
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The effects, and how they follow each natural coefficient.

        The first absorbed factor has the constant, and the first level of any other is 0.
        """
        _, constant, centre, scale, _ = self.linked
        own = np.diag(np.append(np.ones(int(constant)), scale))
        own[:constant, constant:] = centre
        both = [
            back @ np.concatenate([effects[..., None], each @ own], -1)
            for back, effects, each in zip(self.back, point.effects, following, strict=True)
        ]
        for at in self.absorbed[1:]:
            both[self.absorbed[0]] += both[at][0]
            both[at] = both[at] - both[at][0]
        for at in self.absorbed[:1]:
            both[at] += np.append(-centre @ (point.coef / scale), centre)
        return [each[..., 0] for each in both], [each[..., 1:] for each in both]


def _size(column: np.ndarray, weight: np.ndarray) -> float:
    return median(np.abs(column), weight, 0.0)


def _grouping(groups: TermRows, used: np.ndarray, weight: np.ndarray) -> tuple[Grouping, Any, Any]:
    """With orthonormal columns in each set of effects that covary; its levels; and the way back."""
    codes, values = groups.codes[used], groups.values[used]
    has_rows = np.bincount(codes, minlength=len(groups.levels)) > 0
    back = np.eye(values.shape[1])
    if groups.covaries is not None and not (values == 1).all():
        sizes = np.array([_size(column, weight) for column in values.T])
        bulk = (np.abs(values) < _BULK * sizes).all(1) * weight
        unit = values / sizes * np.sqrt(bulk / bulk.sum())[:, None]
        for own in np.unique(groups.covaries, axis=0):
            root = np.linalg.qr(unit[:, own]).R
            if len(root) < own.sum() or np.abs(root.diagonal()).min() < 1e-9:
                raise InputError(f"The random effects of `{groups.name}` have collinear columns.")
            back[np.ix_(own, own)] = np.linalg.inv(root) / sizes[own, None]
    codes, count = (has_rows.cumsum() - 1)[codes], int(has_rows.sum())
    grouping = Grouping(
        groups.name, codes, count, np.clip(values @ back, -_FARTHEST, _FARTHEST), groups.covaries
    )
    return grouping, np.flatnonzero(has_rows), back
