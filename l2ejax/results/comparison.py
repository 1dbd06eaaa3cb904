"""Rank fits to the same rows by a BIC that outliers cannot steer.

The log likelihood is the one scale that all models and criteria share, so the only question is
which rows count. Each fit would answer it in its own favour. The one that describes the bulk of the
rows best answers for all.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from l2ejax.criteria.objective import on_block
from l2ejax.errors import InputError
from l2ejax.execution.arrays import Arr, library
from l2ejax.inputs.rows import Rows
from l2ejax.models.base import Model
from l2ejax.models.space import Space
from l2ejax.results import rowwise
from l2ejax.results.fit import Fit

_FALSE_OUTLIERS = 0.1
"""How many rows of a clean sample, of any size, are expected to be left out."""


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """Fits to the same rows, ranked. `l2ejax.compare` makes one."""

    fits: tuple[Fit, ...]
    """In the order given."""
    scores: np.ndarray
    """One for each fit, on the scale of BIC. The lowest is best."""
    log_likelihoods: np.ndarray
    """Of the rows that count."""
    outliers: np.ndarray
    """For each row of the input, whether it was left out of every score."""

    @property
    def best(self) -> Fit:
        """The fit with the lowest score."""
        return self.fits[int(self.scores.argmin())]

    def to_frame(self) -> Any:
        """A pandas frame, best first, indexed by each fit's position in the call.

        Its columns are `model`, `criterion`, `parameters`, `log_likelihood`, `score` and
        `difference` from the best; and `aic` and `bic` if every fit is by `MLE()`, unpenalised.
        """
        import pandas as pd

        sizes = np.array([fit._size for fit in self.fits])
        columns = {
            "model": list(map(_described, self.fits)),
            "criterion": [fit.criterion.describe() for fit in self.fits],
            "parameters": sizes,
            "log_likelihood": self.log_likelihoods,
            "score": self.scores,
            "difference": self.scores - self.scores.min(),
        }
        if all(fit._is_likelihood and not fit.penalty for fit in self.fits):
            columns |= {"aic": 2 * sizes - 2 * self.log_likelihoods, "bic": self.scores}
        return pd.DataFrame(columns).rename_axis("fit").sort_values("score", kind="stable")

    def __repr__(self) -> str:
        return f"{self._shown().to_string()}\n{self._note()}"

    def _repr_html_(self) -> str:
        table = self._shown().to_html()
        return f'<div class="tex2jax_ignore mathjax_ignore">{table}<p>{self._note()}</p></div>'

    def _shown(self) -> Any:
        return self.to_frame().drop(columns=["criterion", "log_likelihood"]).round(2)

    def _note(self) -> str:
        if all(fit._is_likelihood for fit in self.fits):
            return "The score is BIC. Lower is better."
        return f"The score is BIC without {self.outliers.sum():,} outlier(s). Lower is better."


def compare(*fits: Fit, trim: float = 0.12) -> Comparison:
    """Rank fits to the same rows, whatever their families, predictors and criteria.

    The score is −2·log likelihood + parameters·log n, over the same rows for every fit: all but the
    gross outliers of the fit that best describes the bulk. If every fit is by `MLE()`, no row is
    left out, and the score is the ordinary BIC. A penalised fit counts its `effective_df`.

    Args:
        *fits: Fits to the same y, in the same order and with the same `sample_weight`.
        trim: The share of the rows that a fit may ignore in describing the bulk. A smaller group
            that lies apart counts as outliers, and not as a component of a mixture.

    Examples:
        >>> heat, light = l2.datasets.load("stars").values()
        >>> line, flat = l2.fit(l2.Regression(l2.Normal()), light, heat), l2.fit(l2.Normal(), light)
        >>> l2.compare(line, flat).best.model
        Regression(Normal())
    """
    if not (isinstance(trim, Real) and 0 <= trim <= 0.5):
        raise InputError(f"`trim` must be a share from 0 to 0.5, not {trim!r}.")
    _require_comparable(fits)
    weight, log_f = _log_densities(fits)
    sizes, kept = np.array([fit._size for fit in fits]), np.full(len(weight), True)
    if not all(fit._is_likelihood for fit in fits):
        total = weight.sum()
        tails = (np.concatenate(list(fit._iter_tails())) for fit in fits)
        believed = np.array([tail > _FALSE_OUTLIERS / total for tail in tails]) & np.isfinite(log_f)
        # No row costs one fit more than two parameters' worth beyond what it costs another.
        log_f = np.maximum(log_f, log_f.max(0) - np.log(total))
        some = believed.any(0)
        bulk = [_best_part(each[some], weight[some], 1 - trim) for each in log_f]
        kept = believed[np.argmin(sizes * np.log(total) - 2 * np.array(bulk))]
    likelihoods = log_f[:, kept] @ weight[kept]
    scores = sizes * np.log(weight[kept].sum()) - 2 * likelihoods
    return Comparison(fits, scores, likelihoods, fits[0].labels.align(~kept, False))


def _best_part(log_f: np.ndarray, weight: np.ndarray, share: float) -> float:
    """The log likelihood of the `share` of the weight that has the highest densities."""
    order = np.argsort(-log_f)
    through = np.minimum(np.cumsum(weight[order]), share * weight.sum())
    return float(np.diff(through, prepend=0) @ log_f[order])


def _require_comparable(fits: Sequence[Any]) -> None:
    if not fits:
        raise InputError("`compare` needs at least one fit.")
    for number, fit in enumerate(fits):
        if not isinstance(fit, Fit):
            hint = " Write `compare(*fits)`." if isinstance(fit, list | tuple) else ""
            raise TypeError(f"`compare` takes fits, not a {type(fit).__name__}.{hint}")
        if fit.status == "exact_fit":
            raise InputError(f"Fit {number} is exact, so its density is infinite and has no score.")
        if _with_probability(fit.model) != _with_probability(fits[0].model):
            raise InputError(
                f"{fits[0].model!r} and {fit.model!r} cannot be compared: one gives probabilities "
                "of counts or of atoms where the other gives a density, "
                "which depends on the units of y."
            )


def _with_probability(model: Model) -> Any:
    """The values of y that have a probability: True for all."""
    return model.discrete or model.atoms


def _log_densities(fits: Sequence[Fit]) -> tuple[np.ndarray, np.ndarray]:
    """The rows' frequencies, and each fit's log density at them, once they are the same rows."""
    found: list[np.ndarray] = []
    for number, fit in enumerate(fits):
        pieces = zip(*fit._mapped(_scored, fit._space), strict=True)
        *rows, log_f = map(np.concatenate, pieces)
        if len(log_f) != fit.source.count:
            raise InputError("`compare` needs all rows in one process. Compare fits to a sample.")
        if not found:
            y, weight = rows
        elif len(log_f) != len(y):
            raise InputError(
                f"The fits are to different rows: fit 0 has {len(y):,}, and fit {number} has "
                f"{len(log_f):,}. If values are missing, drop the same rows before every fit."
            )
        elif not np.array_equal(rows[0], y):
            raise InputError(
                f"The fits are to different rows: fits 0 and {number} have other values of y, or "
                "another order. In place of a fit to log y, compare one with `LogNormal()`."
            )
        elif not np.array_equal(rows[1], weight):
            raise InputError(
                f"The fits are to different rows: fits 0 and {number} differ in `sample_weight`."
            )
        if effects := fit.solution.effects:  # each row bears a share of the random effects' cost
            log_f = log_f + effects.log_likelihood / weight.sum()
        found.append(log_f)
    return weight, np.array(found)


def _scored(space: Space, block: Rows, *point: Any) -> tuple[Arr, Arr, Arr]:
    """log f is without the `mass` of a partial model, which is no part of the distribution."""
    at, centred = on_block(space, block, *point)
    y = library(block).column_stack(block.ends) if space.layout.censored else block.y
    return y, block.weight, rowwise.log_density(at, centred) - at.log_mass()


def _described(fit: Fit) -> str:
    terms = getattr(fit.encoder, "terms", None)
    columns = terms.text if terms else ", ".join(fit.labels.x or ())
    model = f"{fit.model!r} with {fit.penalty.describe()}" if fit.penalty else repr(fit.model)
    return f"{model}: {columns}" if columns else model
