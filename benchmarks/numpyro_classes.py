"""Fit every distribution of the installed numpyro to its own samples, or show why it is refused.

python -m benchmarks.numpyro_classes [name ...]
"""

import inspect
import sys

import jax
import numpy as np
from numpyro import distributions

import l2ejax as l2
from benchmarks.densities import MOST_ERRORS, ROWS
from benchmarks.tables import header, row

MATRIX = np.array([[2.0, 0.6], [0.6, 1.0]])
VALUES = {
    "alpha": -2.5,
    "concentration": 2.5,
    "concentration0": 4.0,
    "concentration1": 3.0,
    "correlation_matrix": np.array([[1.0, 0.5], [0.5, 1.0]]),
    "covariance_matrix": MATRIX,
    "df": 4.0,
    "gate": 0.3,
    "high": 9.0,
    "logits": -0.5,
    "low": 0.5,
    "probs": 0.3,
    "quantile": 0.3,
    "scale_tril": np.linalg.cholesky(MATRIX),
    "temperature": 0.7,
    "total_count": 6.0,
}
"""True values by the argument's name. Any other is 1.5."""
OWN_VALUES = {
    "BetaProportion": {"mean": 0.3},
    "Categorical": {"probs": np.array([0.2, 0.5, 0.3])},
    "CategoricalProbs": {"probs": np.array([0.2, 0.5, 0.3])},
    "CirculantNormal": {"covariance_row": np.array([2.0, 0.6])},
    "Dirichlet": {"concentration": np.array([2.0, 5.0, 3.0])},
    "OrderedLogistic": {"cutpoints": np.array([-1.0, 1.0])},
    "Pareto": {"alpha": 2.5},
}
KEYWORDS = {
    **{name: {"dimension": 3} for name in ("Categorical", "CategoricalProbs", "Dirichlet")},
    **{f"Binomial{form}": {"total_count": 12} for form in ("", "Logits", "Probs")},
    **{f"Truncated{base}": {"low": 0.5} for base in ("Cauchy", "Gamma", "Normal")},
    "BetaBinomial": {"total_count": 12},
    "BetaNegativeBinomial": {"n": 1.5},
    "DoublyTruncatedPowerLaw": {"high": 9.0},
    "OrderedLogistic": {"dimension": 2, "predictor": 0.0},
    "ZeroInflatedNegativeBinomial2": {"parameters": ["gate"]},
}
"""What a user would pass as well. `dimension=2` is added wherever it is asked for."""


def classes():
    """numpyro's distributions by name, with the functions that choose among them."""
    found = {name: getattr(distributions, name) for name in dir(distributions)}
    return {
        name: each
        for name, each in found.items()
        if name[0].isupper() and (inspect.isfunction(each) or _is_distribution(each))
    }


def _is_distribution(each):
    return inspect.isclass(each) and issubclass(each, distributions.Distribution)


def model_of(name):
    """The model, or ValueError."""
    keywords = KEYWORDS.get(name, {})
    try:
        return l2.from_numpyro(getattr(distributions, name), **keywords)
    except ValueError as refusal:
        if "pass its length as `dimension`" not in str(refusal):
            raise
    return l2.from_numpyro(getattr(distributions, name), dimension=2, **keywords)


def truth_of(name, model):
    values = VALUES | OWN_VALUES.get(name, {})
    return {
        key: np.broadcast_to(values.get(key, 1.5) if default is None else default, shape)
        for key, (_, shape, default) in model.parameters.items()
    }


def outcome(name):
    try:
        model = model_of(name)
    except ValueError as refusal:
        return "refused", refusal
    truth = truth_of(name, model)
    try:
        with jax.enable_x64(True):
            given = truth | {k: v for k, v in KEYWORDS.get(name, {}).items() if k in truth}
            law = getattr(distributions, name)(**jax.tree.map(jax.numpy.asarray, given))
            y = np.asarray(law.sample(jax.random.key(0), (ROWS,)))
    except ImportError as lack:  # some samplers need TensorFlow Probability
        return "not drawn", lack
    try:
        fit = l2.fit(model, y)
    except (l2.FitError, ValueError) as refusal:
        return "refused", refusal
    gaps = []
    for key, error in fit.stderr.items():  # with a moving end there are none, so take a tenth
        error = np.where(np.isnan(error), abs(truth[key]) / 10, error)
        gaps.append(np.max(abs(fit.params[key] - truth[key]) / np.maximum(error, 1e-12)))
    if max(gaps) <= MOST_ERRORS:
        return "fitted", f"{max(gaps):.1f} standard errors off"
    return "wrong", f"{fit.status}: {fit.params}"


def main(names):
    header("distribution", "outcome", "")
    results = []
    for name in names or classes():
        result, detail = outcome(name)
        row(name, result, detail)
        results.append(result)
        jax.clear_caches()
    print("\n" + ", ".join(f"{results.count(k)} {k}" for k in dict.fromkeys(results)))


if __name__ == "__main__":
    main(sys.argv[1:])
