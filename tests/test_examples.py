"""Run the examples in the docstrings, and require one of every public function."""

import doctest
import inspect
from importlib import import_module
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib import pyplot

import l2ejax as l2
from l2ejax import sklearn
from l2ejax.criteria.base import Criterion
from l2ejax.criteria.penalties import Penalty

ROOT = Path(__file__).parents[1]
MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(ROOT.glob("l2ejax/**/*.py"))
    if b">>>" in path.read_bytes()
]
FOUND = [each for name in MODULES for each in doctest.DocTestFinder().find(import_module(name))]
EXAMPLES = {each.name: each for each in FOUND if each.examples}
MAIN_CLASSES = (
    *(Criterion, Penalty, l2.Censored, l2.Chunks, l2.Density, l2.Mixture, l2.Partial),
    *(l2.Regression, l2.Truncated, l2.ZeroInflated, sklearn.BaseEstimator),
)


def test_every_public_function_and_main_class_has_an_example():
    public = [
        getattr(module, name)
        for module in (l2, l2.core, l2.datasets, l2.plots, sklearn)
        for name in module.__all__
    ]
    wanted = {
        f"{each.__module__}.{each.__name__}"
        for each in public
        if (issubclass(each, MAIN_CLASSES) if inspect.isclass(each) else callable(each))
    }
    assert sorted(wanted - EXAMPLES.keys()) == []


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_example_gives_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    EXAMPLES[name].globs = {"np": np, "jnp": jnp, "l2": l2}
    failed, _ = doctest.DocTestRunner(verbose=False).run(EXAMPLES[name])
    pyplot.close("all")
    assert not failed
