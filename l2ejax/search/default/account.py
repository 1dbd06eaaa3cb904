"""What the default did and why, for the summary."""

import numpy as np

from l2ejax.criteria.objective import Setting, Sums, Widths
from l2ejax.inputs.rows import Rows
from l2ejax.inputs.tables import listed
from l2ejax.search.default.relaxing import Relaxation, Relaxed
from l2ejax.search.default.steps import STEPS, WALKED
from l2ejax.sources.source import Source

_NEXT_TO_NOTHING = 0.01
"""At this α a row ten deviations out still has over half of its weight."""


def account(
    rule: Relaxation,
    relaxed: Relaxed,
    setting: Setting,
    means: Sums | None,
    source: Source,
    *,
    pinned: bool,
) -> tuple[str, ...]:
    """The others are those of one member, without the leading axis."""
    notes = [] if pinned else [_alpha(relaxed)]
    if not pinned and relaxed.alpha * rule.cautious.excess[0] < _NEXT_TO_NOTHING:
        notes.append("That is maximum likelihood in effect, which any row not set aside can move.")
    if setting.fences is not None:
        notes.append(_set_aside(rule.samples.rows, setting, means, source))
    elif relaxed.lost.any():
        names = _names(relaxed.lost, source)
        notes.append(f"Rows beyond a gap in {names} disagree with the rest, and are discounted.")
    if setting.widths is not None:
        notes.append(_spread(setting.widths, rule.samples.rows, source))
    if (dispersion := rule.cautious.dispersion[0]) > 1:
        notes.append(
            f"The family describes the data badly: the counts vary about {dispersion:,.2g} times "
            "as much as it allows. Standard errors allow for that, but `outliers()` and "
            "prediction intervals do not."
        )
    return tuple(notes)


def _alpha(relaxed: Relaxed) -> str:
    last, step = relaxed.alpha, relaxed.step
    first = last / STEPS[step]
    fell = f"alpha fell from {first:.3g} to {last:.3g}"
    if relaxed.nearer:
        return (
            f"{fell}, where the fit is nearer to the rows. Those that a higher alpha gives up "
            "adjoin the rest, so they suggest a wrong model more than outliers."
        )
    if relaxed.forced or step >= WALKED:
        return f"{fell}, as no higher alpha has a fit to most of the rows."
    if step == 0:
        return f"alpha stayed at {first:.3g}: any lower, and the rows it discounts move the fit."
    if step < WALKED - 1:
        return f"{fell} for efficiency. Any lower, and the rows it discounts move the fit."
    return f"{fell} for efficiency, as the fit moved by less than its sampling error."


def _set_aside(rows: Rows, setting: Setting, means: Sums | None, source: Source) -> str:
    count = (rows.weight * ~setting.admits(rows)).sum()
    if means is not None:
        count = source.total - means.weight
    names = _names(np.isfinite(setting.fences[0]), source)
    found = f"{count:,.10g} row(s) beyond a gap in {names}"
    return f"{found} disagree with the rest, and have weight 0."


def _spread(widths: Widths, rows: Rows, source: Source) -> str:
    x = rows.x[0, rows.weight[0] > 0]
    reach = np.abs(widths.coef[1:]) * np.ptp(np.quantile(x, [0.01, 0.99], axis=0), axis=0)
    names = _names(np.append(False, reach >= reach.max() / 2), source)
    return (
        f"The spread follows {names}: some rows vary {np.exp(np.ptp(widths.limits)):,.2g} times as "
        "much as others. The fit, its errors and `outliers()` allow for that. Prediction intervals "
        "have one pooled scale, unless `predictors` or `columns` gives it its own."
    )


def _names(chosen: np.ndarray, source: Source) -> str:
    """Those of some among y and the columns of X."""
    labels = source.labels
    columns = labels.x or [f"X[:, {j}]" for j in range(len(chosen) - 1)]
    return listed(np.array([*(labels.y or ["y"]), *columns])[chosen].tolist())
