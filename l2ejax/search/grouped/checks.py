"""What can leave a grouped regression without an answer, and its cause."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import combinations
from typing import Any

import numpy as np

from l2ejax.designs.groups import Equations, Grouping
from l2ejax.errors import FitError, InputError, SeparationError
from l2ejax.inputs.collinearity import dependent_columns
from l2ejax.inputs.groups import TermRows
from l2ejax.inputs.labels import Labels
from l2ejax.search.grouped.coordinates import Predictors, Standardised
from l2ejax.search.grouped.procedure import Weighed
from l2ejax.search.grouped.scoring import Scoring
from l2ejax.search.grouped.system import System

FEWEST_TRIALS = 8
"""With so many in a mean group, the corrected slopes of a binary regression are within about 3%."""
_ABSORBED = 1e-13
"""The share of a column's sum of squares that is left, if the effects absorb it."""
_EXACT, _RUNNING = 50.0, 0.1
"""A rise in log W, and a last step in a standard coefficient, that mean no finite fit."""
_HELD_UP = 1e-3
"""The rejected rows' mean squared pull, in deviations. With any real noise it is under 1e-6."""


class FewTrialsError(InputError):
    """Absorbed effects would bias the slopes."""


def telling_rows(groups: list[TermRows], ends: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Without the absorbed levels whose counts are all at one end; and those levels' signs."""
    telling, limits = np.ones(len(ends[0]), bool), [np.zeros(len(each.levels)) for each in groups]
    absorbed = [pair for pair in zip(groups, limits, strict=True) if pair[0].covaries is None]
    count = np.inf if np.any(ends) else 0
    while count > (count := telling.sum()):  # leaving some out can leave others so
        for each, limit in absorbed:
            above, below = (np.bincount(each.codes, telling & ~end, len(limit)) > 0 for end in ends)
            limit += 1.0 * above - below
            telling &= (above & below)[each.codes]
    if not telling.any():
        raise InputError("y is the same in all rows of each absorbed group, which leaves no slope.")
    return telling, limits


def require_estimable(
    scoring: Scoring, coordinates: Standardised, names: Sequence[Sequence[str]], has_scale: bool
) -> None:
    """Raise for effects or columns that the rows cannot tell apart. `names` are by parameter."""
    x, groupings, total = scoring.x, scoring.groupings, scoring.frequency.sum()
    binary = scoring.family.discrete and scoring.family.y.max() <= 1
    for each in groupings:
        if each.random and each.count < 2:
            raise InputError(f"`{each.name}` has one level. A random effect needs several.")
        if total <= each.size and (has_scale or binary or not each.random):
            rows = "one row" if each.width == 1 else f"no more rows than its {each.width} effects"
            raise InputError(
                f"`{each.name}` has {rows} in every group, so its effects cannot be told from the "
                "noise. Group by a column whose labels repeat, or drop the term."
            )
    for first, second in combinations(groupings, 2):
        first, second = sorted((first, second), key=lambda each: each.random)
        one_each = np.zeros(first.count, int)
        one_each[first.codes] = second.codes
        within = (
            second.random and second.width == 1 and (one_each[first.codes] == second.codes).all()
        )
        alike = first.count == second.count and first.width == 1
        if within and (alike or not first.random) and np.array_equal(first.values, second.values):
            raise InputError(
                f"The effects of `{first.name}` leave nothing for those of `{second.name}`, whose "
                "groups they make up. Drop one of the two."
            )

    absorbed = [each for each in groupings if not each.random]
    spent = (
        x.shape[1]
        - sum(map(len, scoring.curves[0]))
        + sum(each.count - 1 for each in absorbed)
        + bool(absorbed)
    )
    if len(absorbed) < 2 and total < spent + has_scale:
        raise InputError(f"There are {total:,.10g} usable rows, and {spent:,} effects and slopes.")
    for own, columns in zip((coordinates.linked, *coordinates.others.values()), names, strict=True):
        _require_independent(own, columns, absorbed if own is coordinates.linked else [])


def _require_independent(own: Predictors, names: Sequence[str], absorbed: list[Grouping]) -> None:
    """A penalty tells a curve's columns apart, so those are left out."""
    plain = np.setdiff1d(np.arange(own.x.shape[1]), np.concatenate([[], *own.curves]))
    x, names = (
        own.x[:, plain] if own.curves else own.x,
        [names[at - own.constant] for at in plain[own.constant :]],
    )
    weight = 1 / (1 + np.einsum("ij,ij->i", x, x))
    whole = x.T @ (weight[:, None] * x)
    unit = np.sqrt(whole.diagonal())[:, None] + 1e-300
    if (np.linalg.eigvalsh(whole / unit / unit.T) < 1e-10).any():
        centred = own.constant or bool(absorbed)
        dependent_columns(x[:, own.constant :], names, constant=centred, argument="formula")
    if absorbed:
        nothing = [np.zeros((each.count, 1, 1)) for each in absorbed]
        system = System(Equations(absorbed, weight, nothing), x)
        _require_variation(system.squares(weight), whole.diagonal(), names, absorbed)


def _require_variation(left: np.ndarray, whole: np.ndarray, names: Any, absorbed: Any) -> None:
    """Raise for the first column that the effects and the earlier columns explain."""
    left = left / np.sqrt(whole) / np.sqrt(whole)[:, None]
    alone, factors = left.diagonal().copy(), " and ".join(f"`{each.name}`" for each in absorbed)
    for at, name in enumerate(names):
        if left[at, at] < _ABSORBED:
            how = "" if alone[at] < _ABSORBED else ", apart from the columns before it"
            raise InputError(
                f"The effects of {factors} absorb {name!r}: it does not vary within their "
                f"groups{how}. Drop it, or use a random effect, as in `(1 | {absorbed[0].name})`."
            )
        left = left - np.outer(left[at], left[at] / left[at, at])


def require_enough_trials(scoring: Scoring, phi: np.ndarray) -> None:
    """Raise where the absorbed effects of binary rows would bias the slopes past mending."""
    trials = scoring.frequency @ scoring.family.bounds(phi)[1]
    for each in scoring.groupings:
        if not each.random and trials < FEWEST_TRIALS * each.count:
            raise FewTrialsError(
                f"The groups of `{each.name}` have {trials / each.count:.1f} binary trials on "
                f"average. With fewer than {FEWEST_TRIALS}, absorbed effects bias the slopes away "
                f"from 0, by up to twice. Use a random effect, `(1 | {each.name})`."
            )


def require_finite(
    scoring: Scoring, found: Weighed, first: float, coordinates: Standardised, labels: Labels
) -> None:
    """Raise if the search ran off. `first` is the W that it began at."""
    last, family = found.last, scoring.family
    lost = (last.observed.log_f == -np.inf) & (found.weights > 0)
    if lost.any():
        raise FitError(
            f"{lost.sum():,} row(s) are outside the support of {family.objective.space.model!r}, "
            "so their likelihood is 0. Mend them, or use the default criterion."
        )
    if not family.discrete and _has_no_noise(scoring, found, first):
        raise FitError(NO_NOISE)
    stride = np.abs(last.stride[coordinates.linked.constant :])
    if family.discrete and family.linked and (stride > _RUNNING).any():
        name = (labels.x or ())[stride.argmax()]
        raise SeparationError.of(f"The coefficient of {name!r} runs off: drop it.", None, False)


def _has_no_noise(scoring: Scoring, found: Weighed, first: float) -> bool:
    """Whether the scale fell to rounding, or to the bias from rejected rows' least weights."""
    information, frequency = found.last.expected.information, scoring.frequency
    pulls = (found.beliefs.rows * found.last.observed.scores[0]) ** 2 / information
    held_up = np.nansum(frequency * pulls, where=found.weights == 0) > _HELD_UP * frequency.sum()
    return bool(held_up or np.log(np.median(information) / first) > _EXACT)


NO_NOISE = "The effects and the predictors fit most rows exactly, so there is no scale to estimate."
_NOT_FINITE = (
    "No finite fit was found. The predictors and the effects may separate the outcomes, or the "
    "counts may vary far more than this family allows."
)
_NO_LOCAL_NOISE = (
    "Some rows are fitted exactly, as ties may be, so that their own spread fell to 0. Give it "
    "simpler `predictors`, or use a family for counts if y is rounded."
)


@contextmanager
def explaining(scoring: Scoring, ends: np.ndarray) -> Iterator[None]:
    """`ends` are those of the input's rows, as `SeparationError` has them."""
    try:
        yield
    except SeparationError as error:
        error.ends = ends
        raise
    except np.linalg.LinAlgError:
        if scoring.family.discrete:
            found = SeparationError(_NOT_FINITE)
            found.ends = ends
            raise found from None
        cause = _NO_LOCAL_NOISE if scoring.family.designs else NO_NOISE
        raise FitError(f"The equations for the effects became singular. {cause}") from None
