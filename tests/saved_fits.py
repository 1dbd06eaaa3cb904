"""Save a few fits, and what they report, for later versions to load.

With release 0.1.0 installed, `main("tests/data/fits-0.1.0")` writes those that are not there yet,
and `shared` the rest.
"""

import json
import pickle
from pathlib import Path
from types import MappingProxyType

import jax
import joblib
import numpy as np
import pandas as pd
from jax.scipy.stats import norm
from numpyro.distributions import Normal, constraints

import l2ejax as l2
from l2ejax.sklearn import RobustRegressor


def report(fit, new):
    return {
        "summary": str(fit.summary()),
        "names": fit.names,
        "estimates": fit.to_frame()["estimate"].tolist(),
        "covariance": fit.covariance().tolist(),
        "predictions": np.array(fit.predict(new, interval="confidence")).tolist(),
    }


def fits():
    """Each with new rows to predict. Plain arrays keep pandas out, but for one RangeIndex."""
    rng = np.random.default_rng(0)
    X, g = rng.uniform(0, 3, (60, 2)), rng.choice(["a", "b", "c"], 60)
    y = X @ [1, 2] + (g == "b") + rng.normal(0, 0.3, 60) + 20 * (np.arange(60) < 4)
    line, new = l2.Regression(l2.Normal()), [[1, 2], [2.5, 0.5]]
    yield "default", l2.fit(line, y, X), new
    yield "trimmed", l2.fit(line, y, X, criterion=l2.Trimmed()), new
    yield "streamed", l2.fit(line, l2.Chunks(lambda: [(y, X)])), new
    formula = "y ~ g + bs(x, df=4) + center(`floor area`) * C(k)"
    frame = {"y": y, "g": g, "x": X[:, 0], "floor area": X[:, 1], "k": np.arange(60) % 2}
    new = {"g": ["c", "b"], "x": [1, 2.5], "floor area": [2, 0.5], "k": [1, 1]}
    yield "formula", l2.fit_formula(formula, frame), new


def log_normal(params, y):
    return norm.logpdf(y, params["centre"], params["width"])


OWN = l2.Density(log_normal, {"centre": constraints.real, "width": constraints.positive})


def joblib_fits():
    """The same, for fits whose rows are recorded too."""
    rng = np.random.default_rng(1)
    x, g, hours = rng.uniform(0, 2, 60), rng.choice(["a", "b"], 60), rng.uniform(1, 3, 60)
    frame = {"y": rng.poisson(hours * np.exp(1 + x)) + 90 * (np.arange(60) < 3), "g": g}
    frame |= {"x": np.where(np.arange(60) == 7, np.nan, x), "hours": hours}
    formula, options = (
        "y ~ x + g + offset(np.log(hours))",
        {"missing": "drop", "groups": np.arange(60) // 3},
    )
    new = {"x": [0.5, 1.5], "g": ["b", "a"], "hours": [1, 2]}
    yield "counts", l2.fit_formula(formula, frame, family=l2.Poisson(), **options), new
    eruptions = l2.datasets.load("faithful")["eruptions"]
    yield "mixture", l2.fit(l2.Mixture(l2.Normal(), 2), eruptions), None
    time = l2.datasets.load("newcomb")["time"]
    yield "hellinger", l2.fit(l2.Normal(), time, criterion=l2.Hellinger()), None
    yield "own", l2.fit(OWN, time), None


def row_report(fit):
    return {"weights": fit.weights.tolist(), "residuals": fit.residuals.tolist()}


class OwnNormal(l2.Family):
    parameters = MappingProxyType(
        {"centre": l2.Parameter(constraints.real), "width": l2.Parameter(constraints.positive)}
    )

    def log_density(self, params, y):
        return log_normal(params, y)


def blocks():
    return np.split(np.random.default_rng(3).normal(size=40), 2)


def collection():
    """Other kinds of fit, and the results that hold fits, all in one object."""
    y, normal, criterion = np.concatenate(blocks()), l2.Normal(), l2.DPD(0.5)
    plain = l2.fit(normal, y, criterion=criterion)
    X, g = np.linspace(1, 2, 40)[:, None], np.arange(40) // 2
    frame = {"y": np.exp(y), "t 0": X[:, 0]}
    path = l2.fit_path(normal, y, alphas=[0.1, 0.5])
    return {
        "twice": (plain, plain),
        "fits": [
            l2.fit(OwnNormal(), y, criterion=criterion),
            l2.fit(l2.from_numpyro(Normal), y, criterion=criterion),
            l2.fit(normal, l2.Chunks(blocks), criterion=criterion),
            l2.fit(normal, y, criterion=l2.MLE(), fixed={"scale": X[:, 0]}, groups=g),
            l2.fit(normal, y, criterion=l2.Trimmed()).raw,
            l2.fit_formula("y ~ np.log(`t 0`)", frame, family=l2.Gamma(), criterion=criterion),
        ],
        "path": path,
        "many": l2.fit_many(normal, np.stack(blocks()), criterion=criterion),
        "bootstrap": l2.bootstrap(plain, 20),
        "study": l2.simulate(normal, {"loc": 0, "scale": 1}, n=20, replications=4),
    }


def collection_report(held):
    fits, study = [*held["fits"], held["path"].best], held["study"]
    values = {f"weights {at}": fit.weights for at, fit in enumerate(fits)}
    values |= {f"estimates {at}": fit.to_frame()["estimate"] for at, fit in enumerate(fits)}
    values |= {name: held[name].conf_int()["loc"] for name in ("path", "many", "bootstrap")}
    values |= {"study": study.to_frame()["estimate"], "sample": study.sample(1)}
    values |= {"predictions": fits[5].predict({"t 0": [1, 3]})}
    return {name: np.asarray(each).tolist() for name, each in values.items()}


def doubled(key, n, shift):
    return shift + 2 * jax.random.normal(key, (n,))


def batches():
    """Results that fit a member again when it is asked for, and others that call l2ejax later."""
    rng, normal, criterion = np.random.default_rng(4), l2.Normal(), l2.DPD(0.3)
    x, shop = rng.uniform(0, 3, 60), np.repeat(["b", "a"], [35, 25])
    y = x + rng.normal(0, 0.3, 60) + 9 * (np.arange(60) % 20 == 0)
    options = {"criterion": criterion, "missing": "drop", "groups": np.arange(60) // 2}
    holed, line = np.where(np.arange(60) == 7, np.nan, y), l2.Regression(normal)
    weighted = l2.fit(normal, y, criterion=criterion, sample_weight=1 + np.arange(60) % 3)
    return {
        "default": l2.fit_many(normal, [y[:12], y[12:]]),
        "by": l2.fit_many(line, holed, x, by=shop, fixed={"offset": x / 2}, **options),
        "rows": l2.bootstrap(weighted, 4, seed=1),
        "parametric": l2.bootstrap(weighted, 4, method="parametric", seed=2),
        "study": l2.simulate(normal, n=20, sampler=doubled, grid={"shift": [1.0]}, replications=2),
        "estimator": RobustRegressor(criterion=criterion).fit(x[:, None], y),
    }


def batches_report(held):
    every = {name: getattr(held[name], "replicates", held[name]) for name in list(held)[:4]}
    values = {f"{name} {at}": each[at] for name, each in every.items() for at in (0, 1)}
    values = {name: np.r_[fit.criterion.alpha, fit.weights] for name, fit in values.items()}
    values |= {"sample": held["study"].sample(1), "predictions": held["estimator"].predict([[1]])}
    return {name: np.asarray(each).tolist() for name, each in values.items()}


def shared(folder, port, process):
    """Run it in two processes at once. The second saves their fit, with its own rows."""
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)
    fit = l2.fit(l2.Normal(), blocks()[process], criterion=l2.DPD(0.5), devices=jax.devices())
    if process:
        path = Path(folder, "processes.pickle")
        path.write_bytes(pickle.dumps(fit))
        record = {"new": None, **report(pickle.loads(path.read_bytes()), None), **row_report(fit)}
        path.with_suffix(".json").write_text(json.dumps(record) + "\n")


def main(folder):
    if not (path := Path(folder, "batches.pickle")).exists():
        path.write_bytes(pickle.dumps(held := batches()))
        path.with_suffix(".json").write_text(json.dumps(batches_report(held)) + "\n")
    if not (path := Path(folder, "collection.pickle")).exists():
        record = collection_report(held := collection())  # and so the pickle has cached values
        path.write_bytes(pickle.dumps(held))
        path.with_suffix(".json").write_text(json.dumps(record) + "\n")
    for name, fit, new in fits():
        if not (path := Path(folder, f"{name}.pickle")).exists():
            path.write_bytes(pickle.dumps(fit))
            record = {"new": new, **report(pickle.loads(path.read_bytes()), new)}
            path.with_suffix(".json").write_text(json.dumps(record) + "\n")
    for compress, (name, fit, new) in zip([3, "xz", 0, "gzip"], joblib_fits(), strict=True):
        if not (path := Path(folder, f"{name}.joblib")).exists():
            joblib.dump(fit, path, compress)
            record = {"new": new, **report(fit, new), **row_report(fit)}
            path.with_suffix(".json").write_text(json.dumps(record) + "\n")


def stored(folder):
    """Save a fit whose formula has every part of the format. Run it for each new version."""
    rng = np.random.default_rng(2)
    x, g = rng.uniform(1, 3, 90), np.resize(["a", "b", "c"], 90)
    frame = {"x": x, "g": pd.Categorical(g, ["c", "a", "b"]), "k": np.arange(90) % 6 == 1}
    frame |= {"y": x + 1 / x + rng.normal(0, 0.1, 90) + 9 * (np.arange(90) < 4), "t 0": x * x}
    formula = "y ~ g * k + bs(x, knots=knots, degree=1) + offset(np.log(`t 0` / `t 0`.max()))"
    fit = l2.fit_formula(formula, frame, context={"knots": [2.0], "np": np})
    new = {"x": [1.5, 2.5], "g": ["b", "c"], "k": [True, False], "t 0": [1, 2]}
    fit.save(Path(folder, "adaptive.fit"))
    Path(folder, "adaptive.json").write_text(json.dumps({"new": new, **report(fit, new)}) + "\n")


def grouped(folder):
    """The same for version 2, which added effects."""
    rng, (g, k) = np.random.default_rng(5), np.divmod(np.arange(120), 10)
    x = rng.uniform(1, 3, 120)
    y = x * (1 + rng.normal(size=12)[g]) + rng.normal(size=12)[g] + k % 3 + rng.normal(0, 0.3, 120)
    frame = {"y": y + 30 * (np.arange(120) == 5), "x": x, "k": np.array(list("abc"))[k % 3]}
    frame |= {"site": g // 4, "plot": g % 4}
    fit = l2.fit_formula("y ~ x + (1 + center(x) | site:plot) | k", frame)
    new = {"x": [1.5, 2.5], "k": ["b", "c"], "site": [0, 7], "plot": [3, 1]}
    fit.save(Path(folder, "grouped.fit"))
    Path(folder, "grouped.json").write_text(json.dumps({"new": new, **report(fit, new)}) + "\n")
