"""Divergence fits against values computed without l2ejax, and Scott's (2001) examples."""

from contextlib import suppress

import numpy as np
import pytest
from scipy import stats

import l2ejax as l2
from tests.reference import CASES, data_of, model_of

DPD_CASES = [name for name, case in CASES.items() if case["criterion"] == "dpd"]


def matches(params, expected):
    return all(np.allclose(params[k], v, rtol=1e-5, atol=0) for k, v in expected.items())


@pytest.mark.parametrize("name", DPD_CASES)
def test_reference_case(name):
    case = CASES[name]
    y, X, fixed = data_of(case)
    fit = l2.fit(model_of(case), y, X, criterion=l2.DPD(case["alpha"]), fixed=fixed)
    assert fit.converged
    if case.get("ambiguous"):
        case = next((m for m in case["other_minima"] if matches(fit.params, m["params"])), case)
    for key, value in case["params"].items():
        np.testing.assert_allclose(fit.params[key], value, rtol=1e-5, err_msg=key)
    assert fit.objective == pytest.approx(case["objective"], rel=1e-7)
    if "sandwich_se" in case:
        # A symmetric matrix is labelled by one triangle.
        errors = np.sqrt(np.diag(fit.covariance("sandwich")))
        parts = map(np.atleast_1d, case["sandwich_se"].values())
        expected = [part[np.triu_indices(len(part))] if part.ndim > 1 else part for part in parts]
        np.testing.assert_allclose(errors, np.concatenate(expected), rtol=1e-4)


def test_scott_poisson_example():
    y = np.repeat(np.arange(13), [1, 6, 9, 15, 19, 11, 15, 6, 10, 6, 0, 1, 1])
    for sample, rate in [(y, 4.80), (np.append(y, np.arange(15, 51, 5)), 4.85)]:
        fit = l2.fit(l2.Poisson(), sample, criterion=l2.L2E())
        assert fit.params["rate"] == pytest.approx(rate, abs=0.005)


@pytest.mark.parametrize(("factor", "dropped"), [(0.999, False), (1.001, True)])
def test_scott_uniform_threshold(factor, dropped):
    n = 25
    y = np.append(np.linspace(0.05, 1, n - 1), factor * n / (n - 2))
    fit = l2.fit(l2.Uniform(), y, criterion=l2.L2E(), fixed={"low": 0})
    assert fit.params["high"] == (1 if dropped else y[-1])


def test_scott_scale_inflation_is_removed_by_partial():
    """Weights on a grid stand in for the density 0.8·N(0, 1), and the rest is far away."""
    z = np.linspace(-8, 8, 81)
    y, weight = np.append(z, np.arange(1, 21) * 1e3), np.append(160 * stats.norm.pdf(z), [10] * 20)
    whole, part = (
        l2.fit(model, y, criterion=l2.L2E(), sample_weight=weight, weight_kind="frequency").params
        for model in (l2.Normal(), l2.Partial(l2.Normal()))
    )
    assert whole["scale"] == pytest.approx(1.175618, abs=1e-6)
    assert part == pytest.approx({"mass": 0.8, "loc": 0, "scale": 1}, abs=1e-6)


def test_scott_figure_6_has_both_lines():
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.normal(*cluster) for cluster in [(0, 1, 100), (8, 1, 100), (8, 1, 50)]])
    y = np.where(np.arange(250) < 200, x, 0) + rng.normal(size=250)
    fit = l2.fit(l2.Regression(l2.Normal()), y, x, criterion=l2.L2E(), fixed={"scale": 1})
    lines = np.array([[each.params["intercept"], *each.params["coef"]] for each in fit.minima])
    assert lines[0] == pytest.approx([0, 1], abs=0.25)
    assert (np.abs(lines).max(1) < 0.25).any()


@pytest.mark.parametrize("criterion", [l2.L2E(), None])
def test_scott_hard_mixture_needs_no_start(criterion):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        y = np.append(rng.normal(0, 1, 300), rng.normal(3, 1 / 3, 100))
        params = l2.fit(l2.Mixture(l2.Normal(), 2), y, criterion=criterion).params
        assert params["weights"] == pytest.approx([0.75, 0.25], abs=0.05)
        assert params["loc"] == pytest.approx([0, 3], abs=0.25)
        assert params["scale"] == pytest.approx([1, 1 / 3], rel=0.3)


def test_mixture_follows_a_change_of_units_and_ignores_wild_rows():
    rng = np.random.default_rng(0)
    y = np.concatenate([rng.normal(0, 1, 300), rng.normal(6, 0.5, 150), rng.uniform(-99, 99, 30)])
    model = l2.Mixture(l2.Normal(), 2)
    plain = l2.fit(model, y).params
    assert plain["loc"] == pytest.approx([0, 6], abs=0.2)
    for factor, shift in [(1e12, 0), (1e-12, 0), (1, 1e9)]:
        moved = l2.fit(model, y * factor + shift).params
        assert (moved["loc"] - shift) / factor == pytest.approx(plain["loc"], abs=1e-5)
        assert moved["scale"] / factor == pytest.approx(plain["scale"], rel=1e-5)


def test_rows_outside_the_support():
    y = np.random.default_rng(0).gamma(3, 2, 200)
    y[[7, 50]] = -1, 0
    fit = l2.fit(l2.Gamma(), y)
    assert fit.params == pytest.approx({"shape": 3, "scale": 2}, rel=0.25)
    assert list(np.flatnonzero(fit.weights == 0)) == [7, 50]
    assert "2 row" in str(fit.summary())
    with pytest.raises(ValueError, match=r"Row 7 of `y` is outside.*must lie above 0"):
        l2.fit(l2.Gamma(), y, criterion=l2.MLE())
    with pytest.raises(ValueError, match=r"row 1\b.*whole|whole.*row 1\b"):
        l2.fit(l2.Poisson(), [1, 2.5, 3])


@pytest.mark.parametrize("alpha", [0.0, 0.5])
def test_a_component_may_be_narrow_but_no_spike(alpha):
    rng, model = np.random.default_rng(0), l2.Mixture(l2.Normal(), 2)
    for y in [*rng.normal(size=(4, 300)), *np.round(rng.normal(0, 2, (4, 300)))]:
        with suppress(l2.FitError):
            params = l2.fit(model, y, criterion=l2.DPD(alpha)).params
            narrow = params["scale"].argmin()
            ratio = params["scale"][narrow] / params["scale"].max()
            assert ratio > (1e-3 if 300 * params["weights"][narrow] > 7 else 0.1)
    y = np.r_[rng.normal(0, 0.01, 15), rng.normal(3, 1, 285)]
    scale = l2.fit(model, y, criterion=l2.DPD(alpha)).params["scale"]
    np.testing.assert_allclose(scale, [y[:15].std(), y[15:].std()], rtol=0.3)
