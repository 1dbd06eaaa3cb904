"""What l2ejax assumes of JAX, formulaic and pandas holds, or is an error that says why not."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from numpy.testing import assert_allclose
from numpyro.distributions import constraints
from scipy import special

import l2ejax as l2
from l2ejax.models.declared.derivatives import Differentiable
from l2ejax.sources import opening
from l2ejax.storage import archive

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame({"x": RNG.uniform(1, 3, 60), "y": RNG.normal(size=60), "g": [*"abc"] * 20})


def renamed(state):
    return {f"old {key}": value for key, value in state.items()}


@pytest.mark.parametrize(
    ("term", "part", "change"),
    [
        ("scale(x)", "transforms", lambda state: {}),
        ("center(x)", "transforms", renamed),
        ("poly(x, 2)", "transforms", renamed),
        ("bs(x, df=4)", "transforms", renamed),
        ("cr(x, df=3, constraints='center')", "transforms", renamed),
        ("I(x - x.mean())", "summaries", None),
        ("g", "factors", lambda state: state | {"levels": None}),
    ],
)
def test_a_loaded_formula_never_learns_again(term, part, change, tmp_path):
    path, fit = tmp_path / "saved.fit", l2.fit_formula(f"y ~ {term}", FRAME, criterion=l2.MLE())
    fit.save(path)
    assert_allclose(l2.load(path, trust=True).predict(FRAME[:9]), fit.predict()[:9])
    document = archive.read(path)
    stored = document["formula"][part]
    document["formula"][part] = {code: change(stored[code]) for code in stored if change}
    archive.write(path, document)
    loaded = l2.load(path, trust=True)
    for _ in range(2):
        with pytest.raises(ValueError, match="would learn again"):
            loaded.predict(FRAME[:9])


@pytest.mark.parametrize("zone", ["Europe/Paris", "UTC", "+02:00"])
def test_zoned_times_are_levels_of_a_loaded_fit(zone, tmp_path):
    days = pd.date_range("2020-01-01", periods=3, freq="100D", tz=zone)
    frame = FRAME.assign(day=days.repeat(20))
    l2.fit_formula("y ~ C(day)", frame, criterion=l2.MLE()).save(tmp_path / "saved.fit")
    loaded = l2.load(tmp_path / "saved.fit")
    assert_allclose(loaded.predict({"day": days}), frame.groupby("day").y.mean(), atol=1e-8)
    archive.write(tmp_path / "day", {"day": days[0]})
    assert str(archive.read(tmp_path / "day")["day"].tz) == str(days.tz)


def test_a_fit_with_no_formula_is_loaded_and_saved_without_formulaic(tmp_path):
    code = (
        "import sys, l2ejax as l2\n"
        "sys.modules['formulaic'] = None\n"
        "l2.load('tests/data/format-1/default.fit').save(sys.argv[1])"
    )
    command = [sys.executable, "-c", code, tmp_path / "again.fit"]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)


def test_a_callback_is_refused_unless_it_has_float64():
    def outside(function, x):
        return jax.pure_callback(function, x, x, vmap_method="expand_dims")

    @jax.custom_jvp
    def log_factorial(y):
        return outside(lambda y: special.gammaln(np.asarray(y) + 1), y)

    log_factorial.defjvp(lambda y, dy: (log_factorial(*y), 0 * dy[0]))
    model = l2.Density(
        lambda p, y: y * jnp.log(p["rate"]) - p["rate"] - log_factorial(y),
        {"rate": constraints.positive},
        support=constraints.nonnegative_integer,
    )
    y = RNG.poisson(4, 60)
    with pytest.raises(ValueError, match=r"float32.*jax_enable_x64"):
        l2.fit(model, y, criterion=l2.MLE())
    jax.config.update("jax_enable_x64", True)
    try:
        assert l2.fit(model, y, criterion=l2.MLE()).params["rate"] == pytest.approx(y.mean())
    finally:
        jax.config.update("jax_enable_x64", False)


def test_strict_promotion_of_types():
    y = RNG.poisson(4, 60)
    with jax.numpy_dtype_promotion("strict"):
        fit = l2.fit(l2.Poisson(), y, criterion=l2.MLE())
        assert fit.summary() and fit.delta(lambda p: p["rate"] * jnp.arange(2)).stderr[1] > 0
        assert jax.numpy_dtype_promotion.value == "strict"
    assert fit.params["rate"] == pytest.approx(y.mean())


def test_a_large_fixed_array_on_a_mesh(monkeypatch):
    for module in (opening, l2.inputs.arrays):
        monkeypatch.setattr(module, "LARGE", 100)
    scale = np.float32(FRAME.x)
    by_rows = NamedSharding(jax.make_mesh((4,), ("data",)), PartitionSpec("data"))
    fixed = {"scale": jax.device_put(scale, by_rows)}
    fit = l2.fit(l2.Normal(), FRAME.y, fixed=fixed, criterion=l2.MLE())
    assert fit.params["loc"] == pytest.approx(np.average(FRAME.y, weights=scale**-2))


def test_a_loop_under_a_checkpoint_has_the_limit_on_iterations():
    counted = jax.checkpoint(
        lambda end: jax.lax.while_loop(lambda t: t < end, lambda t: t + 1, 0.0 * end)
    )
    limited = jax.jit(Differentiable(counted))
    assert limited(10.0) == 10 and np.isnan(limited(1e5))


def test_unequal_numbers_of_devices_are_refused(monkeypatch):
    devices = tuple(SimpleNamespace(process_index=process) for process in (0, 0, 1))
    monkeypatch.setattr(opening, "resolve", lambda _: devices)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(jax, "local_devices", lambda process: [devices[:2], devices[2:]][process])
    with pytest.raises(ValueError, match=r"have \[2, 1\] devices"):
        l2.fit(l2.Normal(), FRAME.y, devices=devices)
