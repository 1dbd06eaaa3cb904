"""The scikit-learn estimators: its own checks, its tools, and known truths."""

import importlib
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.base import clone
from sklearn.covariance import EmpiricalCovariance
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import (
    check_outliers_fit_predict,
    check_outliers_train,
    estimator_checks_generator,
)

import l2ejax as l2
from l2ejax.sklearn import RobustCovariance, RobustMixture, RobustRegressor

SLOPES = [1.0, 2.0, 3.0]


def checks():
    wide = "It fits 30 columns to 15 rows, which only a regularised estimator can."
    clean = "It wants rows flagged in data that have no outliers. With `contamination` it passes."
    failures = {
        "check_sample_weight_equivalence_on_dense_data": wide,
        "check_outliers_train": clean,
        "check_outliers_fit_predict": clean,
    }
    for kind in (RobustRegressor, RobustCovariance, RobustMixture):
        for estimator, check in estimator_checks_generator(kind()):
            name = check.func.__name__
            marks = [pytest.mark.xfail(reason=failures[name])] if name in failures else []
            yield pytest.param(estimator, check, id=f"{kind.__name__}-{name}", marks=marks)


@pytest.mark.filterwarnings("ignore::l2ejax.errors.ExactFitWarning")
@pytest.mark.parametrize(("estimator", "check"), list(checks()))
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("check", [check_outliers_train, check_outliers_fit_predict])
def test_detector_checks_with_a_share_to_flag(check):
    check("RobustCovariance", RobustCovariance(contamination=0.1))


@pytest.fixture
def leverage():
    """Rows of which every tenth has a wrong first predictor."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 3))
    y = X @ SLOPES + rng.normal(0, 0.3, 60)
    X[::10, 0] += 10
    return X, y


def test_a_search_over_a_pipeline_finds_the_robust_fit(leverage):
    X, y = leverage
    pipeline = make_pipeline(StandardScaler(), RobustRegressor())
    grid = {"robustregressor__criterion": [l2.MLE(), l2.DPD(0.4)]}
    search = GridSearchCV(pipeline, grid, scoring="neg_median_absolute_error", cv=3).fit(X, y)
    scaler, regressor = search.best_estimator_
    assert_allclose(regressor.coef_ / scaler.scale_, SLOPES, atol=0.15)
    assert regressor.scale_ == pytest.approx(0.3, abs=0.1) and regressor.outliers_[::10].all()
    assert not hasattr(clone(regressor), "coef_")


def test_at_alpha_0_they_are_the_classical_estimators(leverage):
    X, y = leverage
    weight = np.arange(60) % 4
    ours, theirs = RobustRegressor(alpha=0).fit(X, y, weight), LinearRegression().fit(X, y, weight)
    assert_allclose(ours.predict(X), theirs.predict(X), rtol=1e-6)
    assert ours.intercept_ == pytest.approx(theirs.intercept_)
    ours, theirs = RobustCovariance(alpha=0).fit(X), EmpiricalCovariance().fit(X)
    assert_allclose(ours.precision_, theirs.precision_, rtol=1e-5)
    assert_allclose(ours.mahalanobis(X), theirs.mahalanobis(X), rtol=1e-5)


@pytest.mark.parametrize("estimator", [RobustRegressor(), RobustCovariance(), RobustMixture()])
def test_weights_equal_repeated_rows(leverage, estimator):
    X, y = leverage
    weight = np.resize([1, 0, 2], 60)
    weighted = clone(estimator).fit(X, y, sample_weight=weight).result_.params
    repeated = clone(estimator).fit(X.repeat(weight, axis=0), y.repeat(weight)).result_.params
    for name, value in repeated.items():
        assert_allclose(weighted[name], value, rtol=1e-5, atol=1e-7)


def test_frames_bring_their_names_and_are_not_misaligned(leverage):
    X, y = pd.DataFrame(leverage[0], columns=["a", "b", "c"]), pd.Series(leverage[1])
    assert list(RobustRegressor().fit(X, y).result_.names)[1:4] == ["a", "b", "c"]
    with pytest.raises(ValueError, match="indexes of `X` and `y` disagree"):
        RobustRegressor().fit(X, y[::-1])


def test_the_detector_flags_by_level_or_by_share(leverage):
    X, _ = leverage
    planted = np.arange(60) % 10 == 0
    detector = RobustCovariance(level=0.9999).fit(X)
    assert_array_equal(detector.predict(X) == -1, planted)
    assert detector.offset_ == pytest.approx(-stats.chi2.ppf(0.9999, 3))
    assert detector.predict([[1e300, 0, -1e300]]) == -1
    assert (RobustCovariance(contamination=0.25).fit_predict(X) == -1).sum() == 15


@pytest.mark.parametrize(("rows", "width"), [(480, 1), (240, 2)])
def test_the_mixture_finds_its_components_among_outliers(rows, width):
    rng = np.random.default_rng(1)
    labels = np.arange(rows) % 3 == 0
    X = rng.normal(size=(rows, width)) + 8 * labels[:, None]
    X[:6] = rng.uniform(50, 100, (6, width))
    mixture = RobustMixture(2)
    assert_array_equal(mixture.fit_predict(X)[6:], labels[6:])
    assert_allclose(mixture.means_, np.repeat([[0], [8]], width, axis=1), atol=0.4)
    assert_allclose(mixture.covariances_, [np.eye(width)] * 2, atol=0.5)
    assert mixture.outliers_[:6].all()

    parts = zip(mixture.weights_, mixture.means_, mixture.covariances_, strict=True)
    joint = np.array([w * stats.multivariate_normal(m, c).pdf(X[6:]) for w, m, c in parts])
    assert_allclose(mixture.score_samples(X[6:]), np.log(joint.sum(axis=0)))
    assert_allclose(mixture.predict_proba(X[6:]), (joint / joint.sum(axis=0)).T, atol=1e-12)
    draws, drawn = mixture.sample(20_000)
    assert drawn.mean() == pytest.approx(mixture.weights_[1], abs=0.02)
    assert_allclose(np.cov(draws[drawn == 1].T), mixture.covariances_[1].squeeze(), atol=0.1)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (RobustRegressor(alpha=0.5, criterion=l2.L2E()), "only one"),
        (RobustCovariance(level=99), "`level`"),
        (RobustCovariance(contamination=0.7), "`contamination`"),
    ],
)
def test_bad_options(leverage, estimator, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(*leverage)


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.base", None)
    monkeypatch.delitem(sys.modules, "l2ejax.sklearn")
    with pytest.raises(ImportError, match=r'pip install "\.\[sklearn\]"'):
        importlib.import_module("l2ejax.sklearn")
