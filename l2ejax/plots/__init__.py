"""Pictures of fits. Each function draws on `ax`, or on a new figure, and returns the axes.

They need matplotlib, which is imported on first use.
"""

from typing import Any

from l2ejax.models.layers import can_sample, mixture_of
from l2ejax.plots.densities import components, density, ellipses, residual_density
from l2ejax.plots.diagnostics import outlier_map, qq, regression, weights
from l2ejax.plots.groups import effects
from l2ejax.plots.methods import influence, path, strengths, study
from l2ejax.plots.smooths import smooths
from l2ejax.plots.survival import survival
from l2ejax.results.fitted import BaseFit

__all__ = [
    "components",
    "density",
    "effects",
    "ellipses",
    "influence",
    "outlier_map",
    "overview",
    "path",
    "qq",
    "regression",
    "residual_density",
    "smooths",
    "strengths",
    "study",
    "survival",
    "weights",
]


def overview(fit: BaseFit, ax: Any = None) -> Any:
    """The picture that suits the model, which is what `Fit.plot` draws.

    Examples:
        >>> heat, light = l2.datasets.load("stars").values()
        >>> ax = l2.plots.overview(l2.fit(l2.Regression(l2.Normal()), light, heat))
    """
    event, columns, censored = fit.problem.space.layout
    per_row = fit.source.per_row
    if fit.solution.smooths:
        return smooths(fit, ax=ax)
    if fit.solution.effects:
        return effects(fit, ax=ax)
    if censored:
        return survival(fit, ax)
    if event and fit.status == "exact_fit":
        return weights(fit, ax)
    if event:
        plane = event == (2,) and fit.model.location is not None
        drawn = not per_row and (plane or (mixture_of(fit.model) and event[0] > 1))
        return (ellipses if drawn else qq if can_sample(fit.model) else weights)(fit, ax)
    if not columns:
        return (qq if per_row else components if mixture_of(fit.model) else density)(fit, ax)
    simple = columns == 1 or fit.model.discrete or fit.penalty or fit.status == "exact_fit"
    return (regression if simple else outlier_map)(fit, ax)
