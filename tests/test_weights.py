"""Frequencies give the fit of the copies that they stand for, however many rows there are."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import l2ejax as l2
from l2ejax.inputs.rows import Rows
from l2ejax.sources.sampling import heaviest

LINE = l2.Regression(l2.Normal())


def line(count):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(count, 2))
    return 1 + X @ [1, 2] + rng.normal(size=count), X, np.ones(count, int)


def assert_like_copies(fit, y, X, weight):
    copies = np.repeat(np.arange(len(y)), weight)
    expected = l2.fit(LINE, y[copies], X[copies]).to_frame()["estimate"]
    assert_allclose(fit.to_frame()["estimate"], expected, atol=0.03)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_few_heavy_outliers_are_in_every_sample(streamed):
    y, X, weight = line(15_000)
    y[-3:] += 6
    weight[-3:] = 1200
    blocks = list(zip(*(np.split(each, 5) for each in (y, X, weight)), strict=True))
    fit = l2.fit(LINE, l2.Chunks(blocks)) if streamed else l2.fit(LINE, y, X, sample_weight=weight)
    assert_like_copies(fit, y, X, weight)


@pytest.mark.parametrize("count", [600, 9000])
def test_most_rows_may_be_outliers_if_they_are_light(count):
    y, X, weight = line(count)
    good = count // 60
    y[good:] = 40 - 3 * X[good:, 0] + y[good:] / 4
    weight[:good] = 2 * count // good
    fit = l2.fit(LINE, y, X, sample_weight=weight, criterion=l2.DPD(0.1), fixed={"scale": 1.0})
    alone = l2.fit(LINE, y[:good], X[:good], criterion=l2.DPD(0.1), fixed={"scale": 1.0})
    assert_allclose(fit.params["coef"], alone.params["coef"], atol=1e-6)


def test_a_sample_by_weight_estimates_sums_however_the_rows_are_cut():
    rng = np.random.default_rng(0)
    rows = Rows(rng.random(50_000), {}, rng.pareto(1.1, 50_000))
    whole, cut = (
        heaviest((rows.take(slice(at, at + step)) for at in range(0, 50_000, step)), 2000)
        for step in (50_000, 777)
    )
    assert np.array_equal(whole.position, cut.position) and rows.weight.argmax() in whole.position
    assert whole.rows.weight @ whole.rows.y == pytest.approx(rows.weight @ rows.y, rel=0.05)
