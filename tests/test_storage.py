"""`Fit.save` and `load`: what comes back, what is left out, and what is refused."""

import io
import json
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from numpyro.distributions import constraints
from scipy import stats
from scipy.special import expit

import l2ejax as l2
from l2ejax.models.layers import refined
from l2ejax.storage import archive, catalogue
from tests.saved_fits import OWN, log_normal

STORED = Path(__file__).parent / "data" / "format-1"
LINE = l2.Regression(l2.Normal())
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(RNG.uniform(1, 3, (60, 3)), columns=["x", "floor area", "y"]).assign(
    g=pd.Categorical(np.resize(["b", "c", "a"], 60), ["c", "b", "a", "unused"]),
    h=np.where(np.arange(60) % 6 == 1, "u", "v"),
    day=pd.date_range("2020-01-01", periods=4, freq="100D", tz="Europe/Paris").repeat(15),
)
FRAME["band"] = pd.cut(FRAME["x"], 4)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.fit"


def fitted(formula, **context):
    """Every formula here has three columns, so that they share compiled code."""
    return l2.fit_formula(formula, FRAME, criterion=l2.DPD(0.2), context=context or {"np": np})


def edited(source, path, change):
    with zipfile.ZipFile(source) as old:
        members = {name: old.read(name) for name in old.namelist()}
    document = json.loads(members["fit.json"])
    change(document, members)
    with zipfile.ZipFile(path, "w") as new:
        for name, content in (members | {"fit.json": json.dumps(document)}).items():
            new.writestr(name, content)
    return path


def numbers_in(path):
    with zipfile.ZipFile(path) as file:
        arrays = [np.load(io.BytesIO(file.read(name))) for name in file.namelist()[1:]]
        found = [value for array in arrays for value in array.ravel()]
        json.loads(file.read("fit.json"), parse_float=lambda text: found.append(float(text)))
    return found


@pytest.mark.parametrize(
    "terms",
    [
        "g + np.log(x)",
        'C(g, Treatment("a")) + center(`floor area`)',
        "g.cat.codes + I(x - x[x > 2].min()) + exp10(x) + offset(`floor area`)",
        "bs(x, df=3)",
        "cr(x, df=3, constraints='center')",
        "poly(x, 2) + day.dt.month",
        "C(day, Sum)",
        "band",
        "g * h",
    ],
)
def test_a_formula_comes_back_with_its_levels_and_knots(terms, path):
    fit = fitted(f"y ~ {terms}")
    fit.save(path)
    l2.load(path).save(path)
    loaded, rows = l2.load(path), [8, 40]
    expected = np.array(fit.predict(FRAME, interval="confidence"))[:, rows]
    assert_allclose(loaded.predict(FRAME.iloc[rows], interval="confidence"), expected, rtol=1e-12)
    assert_allclose(expected[0], (FRAME["y"] - fit.residuals)[rows])
    assert loaded.summary() == fit.summary() and loaded.rsquared == fit.rsquared
    assert loaded.anova().equals(fit.anova())
    assert (loaded.model, loaded.criterion) == (fit.model, fit.criterion)


def test_a_loaded_formula_refuses_what_the_fit_did(path):
    fitted("y ~ g * h").save(path)
    with pytest.raises(ValueError, match="unseen in the fit"):
        l2.load(path).predict({"g": ["unused"], "h": ["v"]})
    with pytest.raises(ValueError, match="empty cell"):
        l2.load(path).predict({"g": ["a"], "h": ["u"]})


def test_a_file_holds_no_rows(path):
    other = RNG.normal(size=59)
    terms = "I(x - x[x > 2].mean()) + I(x**2 - other.mean()) + np.log(x)"
    fit = l2.fit_formula(f"y ~ {terms}", FRAME, offset=FRAME["floor area"], groups="day")
    fit.save(path)
    rows = np.append(FRAME[["x", "floor area", "y"]], other)
    assert not np.isin(rows, numbers_in(path)).any() and path.stat().st_size < 4000
    loaded = l2.load(path)
    assert_array_equal(loaded.covariance(), fit.covariance())
    assert_array_equal(*(each.predict(FRAME, fixed={"offset": 1}) for each in (loaded, fit)))
    for use in (loaded.outliers, loaded.predict, loaded.plot, lambda: l2.bootstrap(loaded)):
        with pytest.raises(ValueError, match="holds no rows"):
            use()
    assert pickle.loads(pickle.dumps(loaded)).summary() == fit.summary()


def test_an_exact_fit_comes_back(path):
    X = FRAME[["x", "floor area", "y"]].to_numpy()
    with pytest.warns(l2.ExactFitWarning):
        l2.fit(LINE, X @ [1, 2, 3] + 9 * (np.arange(60) < 5), X).save(path)
    loaded = l2.load(path)
    assert loaded.status == "exact_fit" and np.isnan(loaded.stderr["intercept"])
    assert loaded.predict([[1, 1, 1]]) == pytest.approx(6)


def test_every_built_in_model_and_criterion_has_an_entry():
    exported = [getattr(l2, name) for name in l2.__all__]
    kinds = [kind for kind in exported if "families" in getattr(kind, "__module__", "")]
    models = [kind() for kind in kinds] + [
        l2.Regression(l2.Binomial(), "probit", False),
        refined(l2.Partial(l2.Mixture(l2.Regression(l2.Gamma(), scale_columns=[0, 2]), 3))),
    ]
    criteria = [l2.DPD(), l2.L2E(), l2.Hellinger(0.3), l2.LeastQuantile(0.7, scale_ratio=np.inf)]
    criteria += [l2.Adaptive(0.1), l2.Trimmed(9), l2.Trimmed(rank_weights=[3, 2, 1])]
    assert len(kinds) >= 20
    for model in models:
        assert catalogue.built_model(catalogue.model_entry(model)) == model
    for criterion in criteria:
        assert catalogue.built_criterion(catalogue.criterion_entry(criterion)) == criterion
    lost = catalogue.built_criterion(
        catalogue.criterion_entry(l2.Trimmed(9, lambda rank: 1 / rank))
    )
    with pytest.raises(ValueError, match="had a function"):
        lost.ranks(9)
    curve = l2.Regression(l2.Normal(), function=abs, parameters={"a": constraints.real})
    for own in (OWN, l2.Mixture(OWN, 2), curve, type("Normal", (l2.Normal,), {})()):
        assert catalogue.model_entry(own) is None


def test_plain_values_keep_their_types(path):
    day = pd.Timestamp("2020-03-01 12:00", tz="Asia/Tokyo")
    values = [1, 1.0, True, "1", None, -np.inf, (1, "a"), {1: 2}, {"$": 3}, {4}, b"\0", 2**70, day]
    values += [day.date(), day.time(), day - day, pd.Period("2020Q2"), pd.Interval(0, 1, "left")]
    archive.write(path, {"values": values})
    found = archive.read(path)["values"]
    assert found == values and list(map(type, found)) == list(map(type, values))


# A user's own model


def test_an_own_model_is_passed_again():
    with pytest.raises(ValueError, match=r"your own Density\(log_normal\).*`model=`"):
        l2.load(STORED / "own.fit")
    again = l2.Density(lambda params, y: log_normal(params, y), OWN.parameters)
    loaded = l2.load(STORED / "own.fit", again)
    assert_allclose(
        loaded.log_density([20, 30]), stats.norm.logpdf([20, 30], *loaded.params.values())
    )


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (l2.Normal(), "its parameters are loc, scale, and the file's are centre, width"),
        (
            l2.Density(log_normal, dict.fromkeys(OWN.parameters, constraints.real)),
            "`range` of `width`",
        ),
        (l2.Density(lambda p, y: log_normal(p, y + 1e-3), OWN.parameters), "its log density is"),
    ],
)
def test_another_model_is_refused(model, message):
    with pytest.raises(ValueError, match=message):
        l2.load(STORED / "own.fit", model)
    with pytest.raises(ValueError, match=r"is a fit of Regression\(Normal\(\)\)"):
        l2.load(STORED / "default.fit", model)


# Code


def test_other_functions_need_trust(path):
    def double(x):
        return 2 * x

    fit = fitted("y ~ double(x) + squash(x) + I(x**2)", double=double, squash=expit)
    fit.save(path)
    with pytest.raises(ValueError, match=r"uses `double`.*trust=True"):
        l2.load(path)
    with pytest.raises(ValueError, match=r"uses `double`.*context="):
        l2.load(path, trust=True, context={})
    assert_array_equal(l2.load(path, trust=True).predict(FRAME), fit.predict(FRAME))


@pytest.mark.parametrize(
    ("code", "variables", "part"),
    [
        ("open('mark', 'w')", {}, "open"),
        ("np.save('mark', x)", {}, "save"),
        ("x.to_csv('mark')", {}, "to_csv"),
        ("x.map(open)", {}, "open"),
        ("x.agg('to_csv', 0, 'mark')", {}, "agg"),
        ("I(x.__class__)", {}, "__class__"),
        ("I([open][0]('mark', 'w'))", {}, r"\[open\]"),
        ("I(lambda: 0)", {}, "lambda"),
        ("I(f'{x}')", {}, "f'"),
        ("center(x, _state={})", {}, "_state"),
        ("open('mark', 'w')", {"open": {"value": 1}}, "open"),
        ("log('mark')", {"log": {"import": "os:mkdir"}}, "log"),
        ("np.log(x)", {"np": {"import": "this"}}, "np"),
    ],
)
@pytest.mark.parametrize("place", ["terms", "fixed"])
def test_a_file_cannot_run_code(code, variables, part, place, path, monkeypatch):
    def change(document, _):
        formula = document["formula"]
        formula["variables"] |= variables
        formula[place] = [[["code", code]]] if place == "terms" else {"offset": [["number", code]]}

    monkeypatch.chdir(path.parent)
    with pytest.raises(ValueError, match=f"uses `{part}.*trust=True"):
        l2.load(edited(STORED / "counts.fit", path, change))
    assert os.listdir() == [path.name]


class Marker:
    def __reduce__(self):
        return os.mkdir, ("mark",)


def test_no_pickle_is_opened_without_trust(path, monkeypatch):
    def change(_, members):
        np.save(buffer := io.BytesIO(), np.array([Marker()]))
        members["0.npy"] = buffer.getvalue()

    monkeypatch.chdir(path.parent)
    with pytest.raises(ValueError, match="damaged"):
        l2.load(edited(STORED / "default.fit", path, change), trust=True)
    path.write_bytes(pickle.dumps(Marker()))
    with pytest.raises(ValueError, match=r"looks like a pickle.*trust=True"):
        l2.load(path)
    with pytest.raises(TypeError, match="True or False"):
        l2.load(path, trust="no")
    assert os.listdir() == [path.name]


# Damage


def test_damage_is_an_error_or_is_harmless(path):
    whole, expected = (STORED / "default.fit").read_bytes(), l2.load(STORED / "default.fit")
    for damaged in (b"", b"x,y\n1,2\n", whole[:100], whole[:-1]):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"saved\.fit' is damaged"):
            l2.load(path)
    for at in range(0, len(whole), 13):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 16]) + whole[at + 1 :])
        try:
            assert l2.load(path).summary() == expected.summary()
        except ValueError as error:
            assert "is damaged" in str(error)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"version": 999, "rows": {"$": ["new tag"]}}, "version 999 of the format.*upgrade"),
        ({"format": "other"}, "is not a file that"),
        ({"model": {"name": "simulate"}}, "has no model 'simulate'"),
        ({"minima": []}, "damaged"),
        ({"working": {"intercept": 0, "coef": [1], "scale": 1}}, "`coef` must have shape"),
        ({"errors": {}}, "damaged"),
    ],
)
def test_a_wrong_document_is_refused(entries, message, path):
    with pytest.raises(ValueError, match=message):
        l2.load(edited(STORED / "default.fit", path, lambda document, _: document.update(entries)))


@pytest.mark.parametrize(
    ("content", "message"), [(pickle.dumps([1]), "holds a list"), (b"\x80\x04\x95", "damaged")]
)
def test_a_wrong_pickle_is_refused(content, message, path):
    path.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        l2.load(path, trust=True)


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    fit = l2.load(STORED / "default.fit")
    with pytest.raises(FileNotFoundError, match="no folder"):
        fit.save(path / "inner")
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        fit.save(path)
    assert path.read_text() == "old" and os.listdir(path.parent) == [path.name]
