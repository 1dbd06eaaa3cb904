"""The one evaluation of an objective and its derivatives. It is array code.

θ has the axes (member, start, coordinate), and the rows (member, row). A `Setting` has one value,
or one for each member, or for each start too.

There are three routes to the derivatives. A mixture or a normal vector goes by its components, a
row with few coordinates has a jet from the row kernel, and any other model is differentiated whole.
"""

from functools import lru_cache
from typing import Any

import jax
import numpy as np
from jax import Array

from l2ejax.criteria.curves import chained, kernel_jacobian
from l2ejax.criteria.interpolation import interpolated
from l2ejax.criteria.jets import pairs
from l2ejax.criteria.mixtures import Mixtures
from l2ejax.criteria.objective import (
    Objective,
    Setting,
    Sums,
    by_start,
    distributions,
    row_parameters,
)
from l2ejax.criteria.row_kernel import (
    Form,
    RowTerms,
    Tuning,
    row_integral,
    row_log_density,
    row_loss,
)
from l2ejax.criteria.totals import one_row, shared_integral, summed_in_blocks
from l2ejax.designs.components import ComponentDesign
from l2ejax.designs.linear import LinearDesign
from l2ejax.execution.arrays import Arr, library
from l2ejax.execution.kernels import over_groups, over_rows
from l2ejax.inputs.rows import Layout, Rows, without_ends
from l2ejax.models.base import Model, Params
from l2ejax.models.composite.components import by_parts, closed_up
from l2ejax.models.composite.modified import plain
from l2ejax.models.composite.wrapper import innermost
from l2ejax.models.distributions import Distributions
from l2ejax.models.families.multivariate_normal import MultivariateNormal
from l2ejax.models.layers import curve_of, has_closed_form, is_dear, mass_name, mixture_of
from l2ejax.models.methods import constant, fixed_bounds, has_terms
from l2ejax.models.numeric import STRETCHED
from l2ejax.models.space import Space

_MOST_COORDINATES = 6
"""Second derivatives taken row by row cost the square of this. A curve may have twice as many."""
_DEAR_BLOCK = 32


def evaluate(
    objective: Objective, theta: Arr, rows: Rows, setting: Setting, order: int, weight: Arr = None
) -> Sums:
    """Sum over the rows: order 1 gives the gradient, 2 the Hessian too, and 3 the meat as well.

    Args:
        weight: For each start, weights that replace the rows' own.
    """
    space, (rows, setting) = objective.space, setting.applied(rows)
    weight = rows.weight[:, None] if weight is None else weight
    components = _components(space, rows)
    if components and not rows.known:
        return Mixtures(objective, components, theta, setting, order).sums(rows, weight)
    if not (components or _has_jets(space)):
        common, own = _whole(objective, theta, rows, setting, order)
        found = summed_in_blocks(space, order, common, (own, rows.y[:, None], weight))
        return found._replace(**dict.fromkeys(("hessian", "meat")[order - 1 :]))
    arguments = objective, theta, rows, setting, min(order, 2), weight, rows.y[:, None]
    terms = row_terms(*arguments).unstacked() if components else _by_kernel(*arguments)
    design, size = design_of(space), len(terms.slopes)
    loss, slopes = weight * terms.loss, {i: weight * each for i, each in terms.slopes.items()}
    scalars = weight, loss, weight * terms.mass, weight * terms.outside
    tensors = [*({(): each} for each in scalars), slopes]
    if order > 1:
        tensors.append({pair: weight * each for pair, each in terms.curves.items()})
    if order > 2:
        tensors.append({(i, j): slopes[i,] * terms.slopes[j,] for i, j in pairs(size)})
    if not space.layout.censored:
        return Sums(*design.summed(rows.x, *tensors))

    xp = library(terms)
    slipping = xp.less(*rows.ends)[:, None] & (by_start(setting.alpha)[..., None] > 0)
    tensors += {(): xp.where(slipping, loss, 0)}, {i: each * slipping for i, each in slopes.items()}
    *totals, value, gradient = design.summed(rows.x, *tensors)
    return Sums(*totals)._replace(slip=xp.concatenate([value[..., None], gradient], -1))


def row_terms(
    objective: Objective,
    theta: Arr,
    rows: Rows,
    setting: Setting,
    order: int,
    weight: Arr = None,
    y: Arr = None,
) -> RowTerms:
    """Each row's loss, and its derivatives up to `order` in the coordinates of `design_of`.

    Args:
        weight: For each start, weights that replace the rows' own. So is `y`.
    """
    space, weight = objective.space, rows.weight[:, None] if weight is None else weight
    y = rows.y[:, None] if y is None else y
    # A caller may differentiate a traced loss, and the model's own methods are safe for that.
    if (components := _components(space, rows)) and (order or library(theta, rows, y) is np):
        return Mixtures(objective, components, theta, setting, order).row_terms(rows, weight, y)
    if order and not _has_jets(space):
        common, own = _whole(objective, theta, rows, setting, order)
        slopes, curves = over_rows(
            one_row, (space, order), common, (own, y, weight), 2, _DEAR_BLOCK
        )
        values = row_terms(objective, theta, rows, setting, 0, weight, y)
        return values._replace(slopes=slopes, curves=curves)
    return _by_kernel(objective, theta, rows, setting, order, weight, y).stacked()


def _by_kernel(
    objective: Objective, theta: Arr, rows: Rows, setting: Setting, order: int, weight: Arr, y: Arr
) -> RowTerms:
    """The same, with derivatives as `Entries`."""
    space = objective.space
    design, model = _linear_design(space), space.model
    wanted = order
    if _has_jets(space) and library(theta, rows) is np:
        order = 2  # one kernel serves for all
    dear = space.layout.censored and is_dear(model, space.layout)
    form = Form(design.coordinates, order, objective.integral or not dear)
    tuning, shared = _tuning(objective, setting), theta[..., design.held] if order else None
    at = _on_scale(objective, distributions(space, theta, setting.fixed, rows))
    of_start = of_row = None
    if not (has_closed_form(model) and form.powers) or model.discrete or constant(model):
        given = _integrals(objective, form, at, shared, tuning.alpha)
        if without_ends(at.own):
            of_row = given
        else:
            of_start = given[:, :, 0]
    at = at.with_nodes_for_constant()
    common = at.common, shared, tuning, of_start
    terms = over_rows(row_loss, form, common, (at.own, y, weight, of_row), 2)
    terms = terms._replace(**dict.fromkeys(("slopes", "curves")[wanted:]))
    if rows.width is not None:
        terms = _with_widths(terms, rows.width[:, None], tuning.alpha[..., None])
    if wanted and objective.chains and model.predicted and curve_of(model):
        return chained(terms, space, design, theta, setting.fixed, rows)
    return terms


def _with_widths(terms: RowTerms, width: Arr, alpha: Arr) -> RowTerms:
    """The chain rule for residuals that were divided by their rows' widths.

    f^α is also multiplied by the width, so that a wide row may pull on the predictor as hard as any
    other. Weighted least squares would trust the model's mean more, and ordinary ones less.
    """
    xp = library(terms, width)
    factor = xp.where(alpha > 0, width, 1)

    def chain(entries: Any) -> Any:
        return entries and {at: factor / width ** at.count(0) * v for at, v in entries.items()}

    return terms._replace(
        loss=factor * terms.loss + (1 - factor) / xp.where(alpha > 0, alpha, 1),
        mass=factor * terms.mass,
        slopes=chain(terms.slopes),
        curves=chain(terms.curves),
    )


def design_of(space: Space) -> LinearDesign:
    """The map between θ and the coordinates of `row_terms`."""
    by_row = _has_jets(space) or _component_design(space)
    return _linear_design(space) if by_row else LinearDesign.identity(space)


def row_derivatives(
    objective: Objective, theta: Arr, rows: Rows, setting: Setting, order: int
) -> RowTerms:
    """`row_terms`, with the derivatives in θ."""
    terms, design = row_terms(objective, theta, rows, setting, order), design_of(objective.space)
    curves = design.each(rows.x, design.each(rows.x, terms.curves.mT).mT) if order > 1 else None
    return terms._replace(slopes=design.each(rows.x, terms.slopes), curves=curves)


def unchained(space: Space, theta: Arr, fixed: Params, rows: Rows) -> np.ndarray | None:
    """The `kernel_jacobian` that an objective leaves out unless it `chains`, if there is one."""
    by_kernel = _has_jets(space) and not _components(space, rows)
    if not (by_kernel and space.model.predicted and curve_of(space.model)):
        return None
    return kernel_jacobian(space, _linear_design(space), theta, fixed, rows)


def scores(
    space: Space, theta: Arr, fixed: Params, rows: Rows, y: Arr = None, *, chains: bool = True
) -> RowTerms:
    """`row_terms` whose slopes are those of log f, or 0 where there is no density."""
    exact = rows._replace(known=without_ends(rows.known), weight=np.ones(rows.weight.shape))
    objective = Objective(space.uncensored, integral=False, affinity=True, chains=chains)
    weight = None if y is None else np.ones((1, 1, 1))
    terms = row_terms(objective, theta, exact, Setting(fixed, 0.0, 0.0), 1, weight, y)
    return terms._replace(slopes=-terms.slopes, curves=None)


def log_density_jets(
    objective: Objective, theta: Arr, rows: Rows, fixed: Params, order: int
) -> Arr:
    """The stacked `Jet` of each exact row's log f. It costs a third of `row_terms`."""
    design = _linear_design(objective.space)
    at = _on_scale(objective, distributions(objective.space, theta, fixed, rows))
    at, tuning = at.with_nodes_for_constant(), _tuning(objective, Setting(fixed, 0.0, 0.0))
    values = (at.common, theta[..., design.held], tuning), (at.own, rows.y[:, None])
    return over_rows(row_log_density, Form(design.coordinates, order), *values, 2)


_linear_design = lru_cache(maxsize=256)(LinearDesign.of)


@lru_cache(maxsize=256)
def _has_jets(space: Space) -> bool:
    design = _linear_design(space)
    most = _MOST_COORDINATES * (2 if space.model.predicted and curve_of(space.model) else 1)
    return design.size <= most or not len(design.shared) or space.layout.censored


@lru_cache(maxsize=256)
def _component_design(space: Space) -> ComponentDesign | None:
    """For a model whose derivatives come from those of its components."""
    model, design = space.model, _linear_design(space)
    if space.layout.censored:
        return None
    if type(model) is MultivariateNormal and not _has_jets(space):
        return ComponentDesign.of(design.coordinates, design.shared)
    if not (by_parts(model) and mixture_of(model)) or mixture_of(model).shared:
        return None
    found = ComponentDesign.of(design.coordinates, design.shared)
    few = found.coordinates.size <= _MOST_COORDINATES
    return (
        found
        if model.multivariate or (few and _has_still_nodes(mixture_of(model).family))
        else None
    )


def _has_still_nodes(family: Model) -> bool:
    """Whether no end of the support takes the nodes with it when the parameters change."""
    family = innermost(family)
    shapes = tuple((name, entry.shape) for name, entry in family.declare(Layout()).items())
    return family.discrete or family.circular or fixed_bounds(family, shapes) is not None


def _components(space: Space, rows: Rows) -> ComponentDesign | None:
    """The same, except that the closed forms for a vector y have no values that vary by row."""
    return None if space.layout.event and rows.known else _component_design(space)


def _tuning(objective: Objective, setting: Setting) -> Tuning:
    return Tuning(*map(by_start, (*setting[1:4], objective.stretched, objective.affinity)))


def _on_scale(objective: Objective, at: Distributions) -> Distributions:
    """Marked for the objective's scale. A likelihood has none, and shares the default's kernel."""
    stretched, family = objective.stretched or not objective.integral, innermost(at.model)
    # The closed forms over an interval hold on one scale only, so there the mark is compiled in.
    over_intervals = objective.space.layout.censored or plain(family) is not family
    if not at.model.stretchable or (over_intervals and not stretched):
        return at
    return at._replace(common=at.common | {STRETCHED: by_start(stretched)})


def _needs_integral(objective: Objective) -> bool:
    return (objective.integral or bool(mass_name(objective.space.model))) and not objective.affinity


def _integrals(objective: Objective, form: Form, at: Distributions, theta: Arr, alpha: Arr) -> Arr:
    """The stacked jets of log ∫f^(1+α), with a row axis that has length 1 if the rows share one."""
    at = at._replace(own=without_ends(at.own))
    if not _needs_integral(objective):
        size = form.coordinates.size
        return np.zeros(
            (1, 1, 1, 1 + size * (form.order > 0) + len(pairs(size)) * (form.order > 1))
        )

    def computed(at: Distributions, theta: Arr, alpha: Arr) -> Arr:
        if library(at[1:3], theta, alpha) is np and form.order and has_terms(at.model):
            return _summed_jet(form, at, theta, alpha)
        at, near = closed_up(at)
        at = at.with_nodes(alpha, objective.stretched)
        if not at.own:
            return over_groups(_shared_jet, form, (at.common, theta, alpha), 2)[:, :, None]
        jets = over_rows(row_integral, form, (at.common, theta, alpha), at.own, 2, _DEAR_BLOCK)
        return jets if near is None or not form.order else _only_in(near, jets, form)

    eta: Any = at.own.get(next(iter(form.coordinates.predictors), ""))
    if len(at.own) > 1 or np.ndim(eta) != 3 or library(at[1:3], theta, alpha) is not np:
        return computed(at, theta, alpha)

    def at_points(shared: Any, eta: np.ndarray) -> np.ndarray:
        return computed(at._replace(common=shared[0], own=dict.fromkeys(at.own, eta)), *shared[1:])

    return interpolated(at_points, (at.common, theta, alpha), eta)


def _only_in(moving: Arr, jets: Arr, form: Form) -> Arr:
    """Stacked jets, with no derivative in those of the first coordinates that are not `moving`."""
    size = form.coordinates.size
    entries = [(), *((i,) for i in range(size)), *pairs(size)][: jets.shape[-1]]
    involved = np.array([[i in entry for entry in entries] for i in range(moving.shape[-1])])
    return library(jets, moving).where(~moving @ involved, 0, jets)


def _summed_jet(form: Form, at: Distributions, theta: Arr, alpha: Arr) -> np.ndarray:
    """That of a sum over the model's `terms`, from the row kernel at each of them."""
    y, weight = at.terms(alpha)
    own = {name: value.repeat(y.shape[3], 2) for name, value in at.own.items()}
    size, one = form.coordinates.size, np.ones((1, 1, 1))
    # With no integral, and at α = 0, a row's loss is −log f.
    tuning, blank = (
        Tuning(*map(by_start, (0, 0, 0, 0, 1))),
        np.zeros((1, 1, 1 + size + len(pairs(size)))),
    )
    of_start, of_row = (None, blank[None]) if own else (blank, None)
    rows = own, y.reshape(*y.shape[:2], -1), one, of_row
    found = over_rows(row_loss, form, (at.common, theta, tuning, of_start), rows, 2)
    found, power = (
        jax.tree.map(lambda a: a.reshape(*a.shape[:2], *y.shape[2:]), found),
        1 + alpha[..., None],
    )
    top = found.log_f.max(-1)
    share = weight * np.exp(power[..., None] * (found.log_f - top[..., None]))
    total = share.sum(-1)

    def mean(values: np.ndarray) -> np.ndarray:
        return power * np.vecdot(share, values) / total

    slopes = [-mean(found.slopes[i,]) for i in range(size)]
    curves = [
        power * mean(found.slopes[i,] * found.slopes[j,])
        - mean(found.curves[i, j])
        - slopes[i] * slopes[j]
        for i, j in pairs(size)
    ]
    value = np.where(np.isfinite(top), power * top + np.log(total), np.inf)
    return np.stack([value, *slopes, *curves], -1)


def _shared_jet(form: Form, common: Any) -> Array:
    return row_integral(form, common, {})


def _whole(
    objective: Objective, theta: Arr, rows: Rows, setting: Setting, order: int
) -> tuple[Any, Params]:
    """The arguments of the kernels that differentiate in all of θ."""
    space, tuning, series = objective.space, _tuning(objective, setting), None
    at = _on_scale(
        objective, Distributions(space.model, *row_parameters(space, theta, setting.fixed, rows), 2)
    )
    if not _needs_integral(objective):
        series = tuple(np.zeros((1, 1, *[space.size] * axes)) for axes in range(min(order, 2) + 1))
    else:
        at = at.with_nodes(tuning.alpha, objective.stretched)
        if not at.own:
            series = over_groups(
                shared_integral, (space, min(order, 2)), (at.common, theta, tuning.alpha), 2
            )
    common = {name: value for name, value in at.common.items() if name not in space.slots}
    return (common, theta, tuning, series), at.own
