"""No level of a factor is fitted to its own minority of outliers."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import l2ejax as l2
from l2ejax.fitting.options import opened, problem_for
from l2ejax.search.guards.factors import factors
from l2ejax.search.guards.levels import has_lost_levels, recentred
from l2ejax.search.members import Members

LINE = l2.Regression(l2.Normal())
LEVELS = 20
CODINGS = {
    "dummy": lambda k: np.eye(k)[:, 1:],
    "standardised": lambda k: (np.eye(k)[:, 1:] - 0.3) / 0.7,
    "sum": lambda k: np.vstack([np.eye(k - 1), -np.ones(k - 1)]),
    "helmert": lambda k: np.diag(np.arange(k))[:, 1:] - np.triu(np.ones((k, k)), 1)[:, 1:],
    "difference": lambda k: np.tril(np.ones((k, k)), -1)[:, :-1],
}


def level_sets(X, intercept=True):
    """The rows of each level that `factors` finds, whose predictors alone must move, by 1."""
    moves = np.c_[np.ones(len(X)), X] @ np.hstack(factors(X, intercept))
    assert_allclose(moves, moves > 0.5, atol=1e-9)
    return {tuple(rows) for rows in (moves > 0.5).T}


def sets_of(labels):
    return {tuple(labels == label) for label in np.unique(labels)}


@pytest.mark.parametrize("coding", CODINGS.values(), ids=CODINGS)
def test_every_level_is_found_from_the_numbers(coding):
    rng = np.random.default_rng(0)
    g, h = rng.integers(0, 5, 300), rng.integers(0, 3, 300)
    X = np.c_[coding(5)[g], rng.normal(size=300), coding(3)[h], rng.integers(0, 4, 300)]
    assert level_sets(rng.permutation(X, axis=1)) >= sets_of(g) | sets_of(h)


def test_the_cells_of_an_interaction_are_levels():
    g, h = np.random.default_rng(0).integers(0, 3, (2, 200))
    G, H = np.eye(3)[g, 1:], np.eye(3)[h, 1:]
    X = np.c_[G, H, (G[:, :, None] * H[:, None]).reshape(200, -1)]
    assert level_sets(X) >= sets_of(3 * g + h)
    assert level_sets(np.eye(3)[g], intercept=False) == sets_of(g)


def prepared(y, X):
    source = opened(LINE, y, X, None, None, None, "raise")[1]
    problem = problem_for(LINE, source.layout, None, None, None, 0)[0]
    return problem, source, Members.of(problem, source).samples


@pytest.mark.parametrize("tied", [False, True])
def test_a_design_without_factors_pays_nothing(tied, compilations):
    rng = np.random.default_rng(0)
    X = rng.integers(0, 4, (5000, 4)) if tied else rng.normal(size=(5000, 4))
    with jax.enable_x64(True):
        problem, source, samples = prepared(rng.normal(size=5000), X)
        before = source.passes, len(compilations)
        assert recentred(problem, source, samples, np.full(6, 9.0)) is None
    assert (source.passes, len(compilations)) == before


def contaminated(seed, rows, decay=0.0):
    """y, X and the true means. Three in ten of every level's rows are 30 deviations out."""
    rng = np.random.default_rng(seed)
    shares = np.arange(LEVELS, 0.0, -1) ** -decay  # the reference level is the rarest
    sizes = 10 * np.ceil(rows / 10 * shares / shares.sum()).astype(int)
    g = np.repeat(np.arange(LEVELS), sizes)
    x = rng.normal(size=len(g))
    mean = x + rng.normal(0, 10, LEVELS)[g]
    y = mean + rng.normal(size=len(g)) + 30 * (np.arange(len(g)) % 10 < 3)
    return y, np.c_[np.eye(LEVELS)[g, 1:], x], mean


@pytest.mark.parametrize(
    ("criterion", "rows", "decay"),
    [(l2.DPD(0.5), 400, 0), (l2.Trimmed(), 400, 0), (l2.DPD(0.5), 6000, 2)],
)
def test_no_level_follows_its_outliers(criterion, rows, decay):
    for seed in range(3):
        y, X, mean = contaminated(seed, rows, decay)
        fit = l2.fit(LINE, y, X, criterion=criterion)
        assert np.abs(fit.params["intercept"] + X @ fit.params["coef"] - mean).max() < 2


@pytest.mark.parametrize("distance", [30, 1e7])
def test_a_start_on_the_outliers_of_the_reference_level_is_left(distance):
    y, X, mean = contaminated(0, 400)
    y = np.where(y - mean > 15, y + distance - 30, y)
    truth = np.linalg.lstsq(np.c_[np.ones(len(X)), X], mean)[0]
    shift = distance * (np.arange(LEVELS) < LEVELS - 1)
    start = {"intercept": truth[0] + distance, "coef": truth[1:] - shift, "scale": 1.0}
    fit = l2.fit(LINE, y, X, criterion=l2.L2E(), start=start, restarts=0)
    assert np.abs(fit.params["intercept"] + X @ fit.params["coef"] - mean).max() < 2


def test_a_batch_notices_which_members_have_lost_a_level():
    y, X, mean = contaminated(0, 400)
    with jax.enable_x64(True):
        problem, _, samples = prepared(y, X)
        design = np.c_[np.ones(len(X)), X - samples.origin.x]
        right = np.append(np.linalg.lstsq(design, mean - samples.origin.y)[0], 0.0)
        theta = np.stack([right, right + 30 * (np.arange(len(right)) == 5), right])
        lost = has_lost_levels(problem, samples.take(np.zeros(3, int)), theta[:, None])
    assert lost.tolist() == [False, True, False]
