"""First points for a model that offers no start, in whatever units the data have.

Only the model knows which of its parameters carry units. So a pilot begins in the units of 1, y,
x or 1/x, or at a random guess, and then takes the best single move until none helps: one coordinate
goes to a value that the data suggest, or takes a step that grows for as long as the fit improves.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from l2ejax.criteria.objective import distributions
from l2ejax.execution.arrays import picked
from l2ejax.execution.stages import directly
from l2ejax.inputs.rows import PREDICTORS, Rows
from l2ejax.models.base import Params
from l2ejax.models.space import Space
from l2ejax.search.given import placed
from l2ejax.search.guards.checks import refuse_unnormalised
from l2ejax.search.guards.spurious import measured
from l2ejax.search.problem import Problem
from l2ejax.search.samples import TYPICAL_ROWS, Samples

_PILOTS = 6
_MOST_MOVED = 24
_MOST_COLUMNS = 4
_VALUES = 32
_GUESSES = 128
_LAG = 0.5
"""A pilot this many nats behind the best gives way to it."""
_IMPOSSIBLE = -1e290
_DEPTH = 6.0
"""No row counts as more nats than this below the bulk, so outliers have a bounded say."""
_LEAST_GAIN = 0.03
_TOLL = 0.03
"""For each unit of a logarithm or logit. It keeps a pilot off the plateaus at their limits."""
_FALL = 0.3
"""Steps stop growing this far below their best. On a plateau the toll adds up to it in 10 units."""
_UNFELT = 1e-6
"""A step pays no toll while the score has changed by less, as far from a parameter's units."""
_OFFERS = 8
"""The best moves of a turn, which are checked in order until one gains as a true density."""
_RUNGS = 6
"""So many steps are tried at once."""
_LOG_STEPS = np.geomspace(0.3, 80, 53)
_REAL_STEPS = np.sort(np.append(np.geomspace(1e-25, 1e25, 51), [0.3, 3.0]))


def pilots(problem: Problem, samples: Samples) -> np.ndarray:
    """Several θ for each member, of shape (members, pilots, q). Starts take them in turn.

    The first keeps the values that the model suggests or the user gave. The second begins there.
    """
    space, rows = problem.space, samples.typical
    members = len(rows.weight)
    hinted = np.zeros((members, _PILOTS, space.size))
    begins, keeps = np.zeros((2, _PILOTS, space.size), bool)
    for member in range(members):
        if hints := _hints(problem, samples, member):
            hinted[member] = placed(problem, samples.take([member]), hinted[member, :1], hints)
            for name in hints.keys() & space.slots.keys():
                begins[:2, space.slots[name].theta] = keeps[0, space.slots[name].theta] = True

    rng = np.random.default_rng(problem.seed)
    picks = rng.integers(_VALUES, size=(_PILOTS, _GUESSES, space.size), dtype=np.int8)
    picks[:4, 0] = np.arange(4)[:, None]
    noise = rng.standard_normal((_PILOTS, space.size)) * _noise_scale(space)
    suggested = _suggested(rows)
    theta = np.where(begins, hinted, suggested[:, space.unitless.astype(int), picks[:, 0]] + noise)
    score = np.full(theta.shape[:2], -np.inf)
    going = np.tile(np.arange(_PILOTS) < (1 if problem.only_start else _PILOTS), (members, 1))

    for turn in range(7 + 3 * len(_moved(space))):
        if not len(some := np.flatnonzero(going.any(1))):
            break
        # The first turn only scores the beginnings. The second replaces any that are no use.
        guessing = (turn == 1) & (score < _IMPOSSIBLE / 1e9)
        modes = [mode[some] for mode in (going, going & guessing, going & ~guessing & (turn > 0))]
        offers = directly(
            partial(_offers, space, problem.fixed, _Plan(picks, noise, begins, keeps)),
            rows.take(some),
            suggested[some],
            theta[some],
            modes,
            cells=_PILOTS * _RUNGS * TYPICAL_ROWS,
        )
        theta[some], reached = _taken(
            problem, samples.take(some), theta[some], score[some], *offers
        )
        going[some] &= (reached > score[some]) | (turn < 2)
        score[some] = reached

    best = score.argmax(1)[:, None]
    lagging = (score < score.max(1, keepdims=True) - _LAG) & ~keeps.any(1)
    index = np.hstack([best, np.where(lagging, best, np.arange(_PILOTS))])
    theta = np.take_along_axis(theta, index[..., None], 1)
    refuse_unnormalised(problem, samples, theta)
    return theta[:, 1:]


def _taken(
    problem: Problem, samples: Samples, theta: Any, score: Any, offers: Any, claims: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Each pilot after the first offer that still gains once its excess mass is taken off."""
    waiting = np.ones(score.shape, bool)
    for offer, claim in zip(np.moveaxis(offers, 2, 0), np.moveaxis(claims, 2, 0), strict=True):
        waiting &= claim > score + _LEAST_GAIN
        if not waiting.any():
            break
        offer = np.where(waiting[..., None], offer, theta)
        excess = measured(problem, samples, offer).excess
        if problem.space.model.constant == "numerical":  # only a floor, so the truth may be worse
            excess = np.where(excess > 0, np.inf, 0)
        earned = claim - excess
        gains = waiting & (earned > score + _LEAST_GAIN)
        theta, score = np.where(gains[..., None], offer, theta), np.where(gains, earned, score)
        waiting &= ~gains
    return theta, score


def _hints(problem: Problem, samples: Samples, member: int) -> Params:
    rows = samples.rows.take((member, samples.rows.weight[member] > 0))
    x = rows.known.get(PREDICTORS)
    x = None if x is None else x + samples.origin.x[member]
    return problem.space.model.suggest(rows.y + samples.origin.y[member], x) | problem.start


def _suggested(rows: Rows) -> np.ndarray:
    """(members, 2, values) for a real coordinate and for a logarithm: first of 1, y, x and 1/x."""
    y = rows.y.reshape(len(rows.y), TYPICAL_ROWS, -1)
    columns = np.concatenate([y, rows.known.get(PREDICTORS, y), y], -1)[..., : 1 + _MOST_COLUMNS]
    least, low, middle, high, most = np.quantile(columns, [0, 0.25, 0.5, 0.75, 1], axis=1)
    spread = np.where(high > low, high - low, np.where(most > least, most - least, 1.0))
    size, width = np.log(np.where(middle == 0, spread, abs(middle))), np.log(spread)
    zero, below = np.zeros_like(middle), np.log(np.where(least > 0, least, spread)) - 0.1
    ends = least - spread / 10, most + spread / 10, low - 2 * spread, high + 2 * spread

    def listed(unit: Any, inverse: Any, of_y: list[Any], of_others: list[Any]) -> np.ndarray:
        first = [zero[:, 0], unit[:, :2], inverse[:, 1], *(a[:, 0] for a in of_y)]
        values = np.column_stack([*first, *(a[:, 1:] for a in of_others)])
        return values.take(range(_VALUES), axis=1, mode="wrap")

    reals = listed(middle, 1 / spread, [low, high, *ends, size, width], [middle, low, high, size])
    logs = listed(width, -width, [size, -size, -width, 2 * width, below], [size, width])
    return np.stack([reals, logs], 1)


def _noise_scale(space: Space) -> np.ndarray:
    """Noise for real matrices. It parts the units of a network, which equal weights leave alike."""
    scale = np.zeros(space.size)
    for slot in space.slots.values():
        if len(slot.theta_shape) > 1:
            scale[slot.theta] = min(slot.theta_shape) ** -0.5
    return scale * ~space.unitless


def _moved(space: Space) -> np.ndarray:
    """The coordinates to search, from the smallest parameters. Long coefficients can stay at 0."""
    groups = sorted((np.arange(space.size)[slot.theta] for slot in space.slots.values()), key=len)
    most = _MOST_MOVED
    if space.layout.columns and not space.layout.event:
        most = min(most, _MOST_COLUMNS + sum(len(group) for group in groups if len(group) < 4))
    return np.concatenate(groups)[:most]


class _Plan(NamedTuple):
    """Arrays with a leading axis of pilots."""

    picks: np.ndarray
    """For each guess and coordinate, the number of a suggested value."""
    noise: np.ndarray
    begins: np.ndarray
    keeps: np.ndarray
    """The coordinates that a pilot begins with, and those that it never moves."""


def _scores(
    space: Space, fixed: Params, rows: Rows, trials: np.ndarray, live: np.ndarray
) -> np.ndarray:
    """The mean log f of the `live` trials, in which an outlier's cost is bounded; or −inf."""
    score, live = np.full(live.shape, -np.inf), live.reshape(len(live), -1)
    if not live.any():
        return score
    order = np.argsort(~live, 1, stable=True)[:, : live.sum(1).max()]
    order = np.where(picked(live, order), order, order[:, :1])
    at = distributions(space, picked(trials.reshape(*live.shape, -1), order), fixed, rows)
    log_f = at.log_density(rows.y[:, None]) - at.log_mass()
    log_f = np.where(np.isfinite(log_f), np.maximum(log_f, -1e200), _IMPOSSIBLE)
    bulk = np.sort(log_f)[..., TYPICAL_ROWS * 2 // 5, None]
    np.put_along_axis(
        score.reshape(live.shape), order, np.maximum(log_f, bulk - _DEPTH).mean(-1), 1
    )
    return np.where(live.reshape(score.shape), score, -np.inf)


def _offers(
    space: Space,
    fixed: Params,
    plan: _Plan,
    rows: Rows,
    suggested: np.ndarray,
    theta: np.ndarray,
    modes: Any,
) -> tuple[np.ndarray, np.ndarray]:
    """Each pilot's best trials, and their scores.

    Trials form a table, with a column for each direction of each coordinate. Its rungs are θ
    itself, then growing steps, then the suggested values. A column's steps stop once the score
    falls, so the model is not run at the absurd values far beyond.
    """
    columns, values = np.tile(_moved(space), 2), suggested[:, space.unitless.astype(int)]
    signs, across = np.repeat([1, -1], len(columns) // 2), np.arange(len(columns))
    steps = signs * np.where(space.unitless[columns], _LOG_STEPS[:, None], _REAL_STEPS[:, None])
    steps = theta[:, :, None, columns] + np.vstack([0 * signs, steps])
    jumps = np.concatenate(np.split(values[:, _moved(space)].mT, 2, 1), 2)[:, None]
    targets = np.concatenate([steps, jumps.repeat(_PILOTS, 1)], 2)
    going, guessing, moving = (each[..., None, None] for each in modes)
    member, pilot = np.ix_(range(len(theta)), range(_PILOTS), [0], [0])[:2]
    begun, stepped = theta[:, :, None, None], steps.shape[2]

    def trials(rung: np.ndarray, column: np.ndarray) -> np.ndarray:
        """With the axes (member, pilot, two of the arguments, coordinate)."""
        moved = np.arange(space.size) == columns[column, None]
        move = np.where(moved, targets[member, pilot, rung, column, None], begun)
        pick = plan.picks[pilot, ((rung - 1) * len(columns) + column) % _GUESSES]
        guess = values[member[..., None], np.arange(space.size), pick] + plan.noise[pilot]
        guess = np.where(plan.begins[pilot], begun, guess)
        return np.where((guessing & (rung > 0))[..., None], guess, move)

    def is_live(rung: np.ndarray, rising: np.ndarray) -> np.ndarray:
        live = moving & ~plan.keeps[:, None, columns] & (rising | (rung >= stepped))
        guesses = guessing & ((rung - 1) * len(columns) + across < _GUESSES)
        return live | guesses | (going & (rung == 0))

    score, net = np.full((2, *targets.shape), -np.inf)
    unfelt, top, rising = 0.0, -np.inf, np.ones_like(score[:, :, :1], bool)
    for rungs in np.split(np.arange(targets.shape[2])[:, None], range(_RUNGS, stepped + 1, _RUNGS)):
        if not (live := is_live(rungs, rising)).any():
            continue
        tried = trials(rungs, across)
        found = _scores(space, fixed, rows, tried, live)
        distances = abs(tried - begun) @ space.unitless
        for at, rung in enumerate(rungs[:, 0]):
            own, distance = found[:, :, at, None], distances[:, :, at, None]
            own = score[:, :, rung, None] = np.where(is_live(rung, rising), own, -np.inf)
            unfelt = np.where(abs(own - score[:, :, :1]) < _UNFELT, distance, unfelt) * (
                rung < stepped
            )
            own = net[:, :, rung, None] = own - _TOLL * (distance - unfelt)
            rising, top = rising & (own >= top - _FALL - 1e-9 * abs(top)), np.maximum(top, own)

    # One step and one jump from each column, so that noise in one cannot crowd out the rest.
    rung = np.dstack([net[:, :, :stepped].argmax(2), stepped + net[:, :, stepped:].argmax(2)])[
        :, :, None
    ]
    column = np.tile(across, 2)
    best = np.argsort(-net[member, pilot, rung, column], stable=True)[..., :_OFFERS]
    places = np.take_along_axis(rung, best, -1), column[best]
    return trials(*places)[:, :, 0], score[member, pilot, *places][:, :, 0]
