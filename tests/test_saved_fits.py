"""Files that earlier versions wrote still load, and report what they did then."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import l2ejax as l2
from l2ejax.storage.writing import VERSION
from tests import saved_fits
from tests.saved_fits import OWN, batches_report, collection_report, report, row_report

DATA = Path(__file__).parent / "data"
RELEASED = DATA / "fits-0.1.0"
PICKLES = [f"{name}.pickle" for name in ("default", "formula", "trimmed", "streamed")]
JOBLIBS = [f"{name}.joblib" for name in ("counts", "mixture", "hellinger", "own")]


def recorded(path):
    """A stored fit that was converted from a released one has that one's record."""
    own = path.with_suffix(".json")
    return json.loads((own if own.exists() else RELEASED / own.name).read_text())


def assert_reports(fit, record):
    found = report(fit, record["new"])
    # A later summary may add lines, such as R², but keeps every one that it had.
    lines = record["summary"].splitlines()
    assert [line for line in found["summary"].splitlines() if line in lines] == lines
    assert found["names"] == record["names"]
    for key in ("estimates", "covariance", "predictions"):
        assert_allclose(found[key], record[key], rtol=1e-10)


@pytest.mark.parametrize("name", PICKLES + JOBLIBS)
def test_a_released_file_reports_the_same_and_can_be_saved(name, tmp_path):
    fit, record = l2.load(RELEASED / name, trust=True), recorded(RELEASED / name)
    if name == "streamed.pickle":  # the sample that it kept now gives the count of outliers too
        record["summary"] = recorded(RELEASED / "default.pickle")["summary"]
    assert_reports(fit, record)
    for key, values in row_report(fit).items() if name in JOBLIBS else ():
        assert_allclose(values, record[key], rtol=1e-9, atol=1e-12)
    fit.save(tmp_path / "fit")
    saved = l2.load(tmp_path / "fit", OWN if name == "own.joblib" else None)
    assert_reports(saved, record)
    assert saved.summary() == fit.summary()


@pytest.mark.parametrize("name", ["default", "trimmed"])
def test_a_released_pickle_has_its_rows(name):
    fit = l2.load(RELEASED / f"{name}.pickle", trust=True)
    X = np.random.default_rng(0).uniform(0, 3, (60, 2))
    assert_allclose(fit.predict(), fit.params["intercept"] + X @ fit.params["coef"])
    assert np.flatnonzero(fit.residuals > 15).tolist() == [0, 1, 2, 3]
    assert fit.weights[:4].max() < 1e-9


@pytest.mark.parametrize("name", PICKLES)
def test_a_released_fit_can_be_pickled_again(name, tmp_path):
    (path := tmp_path / name).write_bytes(pickle.dumps(l2.load(RELEASED / name, trust=True)))
    assert_reports(pickle.loads(path.read_bytes()), recorded(RELEASED / name))
    assert_reports(l2.load(path, trust=True), recorded(RELEASED / name))


def test_whatever_holds_released_fits_reports_the_same():
    held = l2.load(path := RELEASED / "collection.pickle", trust=True)
    found = collection_report(held)
    for key, values in recorded(path).items():
        assert_allclose(found[key], values, rtol=1e-9, atol=1e-12, err_msg=key)
    assert held["twice"][0] is held["twice"][1] is held["bootstrap"].fit
    assert b"stand_ins" not in pickle.dumps(held)
    for fits in (held["many"], held["bootstrap"].replicates):
        assert_allclose([fit.params["loc"] for fit in fits], fits.params["loc"], atol=1e-7)


def test_a_released_batch_gives_the_whole_fit_of_a_member():
    loaded = l2.load(path := RELEASED / "batches.pickle", trust=True)
    for held in (loaded, pickle.loads(pickle.dumps(loaded))):
        found = batches_report(held)
        for key, values in recorded(path).items():
            assert_allclose(found[key], values, rtol=1e-6, atol=1e-7, err_msg=key)
    assert loaded["by"][1].labels.dropped == 1
    assert_allclose(loaded["by"][1].stderr["coef"], loaded["by"].stderr["coef"][1], rtol=1e-6)
    assert loaded["estimator"].get_params()["penalty"] is None


def test_a_released_stream_has_the_rows_that_it_kept():
    streamed, whole = (
        l2.load(RELEASED / f"{name}.pickle", trust=True) for name in ("streamed", "default")
    )
    assert_allclose(streamed.predict(), whole.predict(), rtol=1e-9)
    assert_allclose(streamed.rsquared, whole.rsquared, rtol=1e-9)


def test_a_released_fit_across_processes_has_the_rows_of_the_one_that_saved_it():
    fit = l2.load(path := RELEASED / "processes.pickle", trust=True)
    assert_reports(fit, recorded(path))
    for key, values in row_report(fit).items():
        assert_allclose(values, recorded(path)[key], rtol=1e-9, atol=1e-12)
    with pytest.raises(ValueError, match="rows of all processes"):
        l2.bootstrap(fit)


def test_missing_code_of_the_users_own_is_named(monkeypatch):
    monkeypatch.delattr(saved_fits, "log_normal")
    with pytest.raises(ValueError, match=r"needs code that is not here.*log_normal"):
        l2.load(RELEASED / "own.joblib", trust=True)


def test_a_pickle_of_release_0_2_0_is_refused_with_a_remedy():
    with pytest.raises(ValueError, match=r"from l2ejax 0\.2\.0.*`save` the fit"):
        l2.load(DATA / "fits-0.2.0" / "default.pickle", trust=True)


@pytest.mark.parametrize("path", sorted(DATA.glob("format-*/*.fit")), ids=lambda path: path.stem)
def test_a_file_of_each_format_reports_the_same(path):
    assert_reports(l2.load(path, OWN if path.stem == "own" else None), recorded(path))


def test_every_version_of_the_format_has_fixtures():
    assert all(any(DATA.glob(f"format-{version + 1}/*.fit")) for version in range(VERSION))
