"""A nonlinear mean as a design: its Jacobian takes the place of X. This is array code.

The row kernel differentiates in the mean, as for a linear regression, and so serves every curve.
Only the curve's own derivatives are compiled for it.
"""

from functools import partial
from itertools import product
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from l2ejax.criteria.jets import Jet, jet, pairs
from l2ejax.criteria.objective import row_parameters
from l2ejax.criteria.row_kernel import RowTerms
from l2ejax.designs.linear import LinearDesign
from l2ejax.execution.arrays import Arr, library
from l2ejax.execution.kernels import over_rows
from l2ejax.execution.stages import repays_kernels
from l2ejax.inputs.rows import Rows
from l2ejax.models.base import Params
from l2ejax.models.declared.rewriting import with_shared_powers, with_strong_zeros
from l2ejax.models.distributions import curve_arguments
from l2ejax.models.layers import curve_of
from l2ejax.models.space import Space

_BLOCK = 32
"""A curve may solve an ODE in each row, and then padding is dear."""
_MOST_APART = 4
"""Most of a curve's second derivatives are 0, which shows when they are taken one by one."""


def curve_positions(space: Space) -> np.ndarray:
    """Where the curve's free parameters are in θ."""
    return space.positions(
        name for name in curve_of(space.model).curve_names if name in space.slots
    )


def curve_jet(space: Space, theta: Arr, fixed: Params, rows: Rows, order: int) -> Jet:
    """The mean and its derivatives in those, with the axes (member, start, row, value of y)."""
    if order and library(theta, rows) is np and not repays_kernels():
        order = 2  # one kernel serves for both
    curve, at = curve_of(space.model), curve_positions(space)
    free = space.slots.keys() & set(curve.curve_names)
    own = Space(curve, space.layout, frozenset(curve.declare(space.layout).keys() - free))
    common, known = curve_arguments(
        curve, *row_parameters(space, theta, fixed, rows), rows.x[:, None]
    )
    return over_rows(_jet, (own, order * bool(free)), (common, theta[..., at]), known, 2, _BLOCK)


def chained(
    terms: RowTerms, space: Space, design: LinearDesign, theta: Arr, fixed: Params, rows: Rows
) -> RowTerms:
    """From `Entries` in the kernel's coordinates, whose first are the mean, to the design's."""
    xp, order = library(terms), 2 if terms.curves else 1
    found = curve_jet(space, theta, fixed, rows, order)
    outputs = range(found.value.shape[-1])

    def where_used(derivative: Arr, output: int) -> Arr:
        """A row that adds nothing may have no derivatives."""
        used = (terms.slopes[output,] != 0) | (terms.mass > 0)
        return xp.where(used, derivative[..., output], 0)

    # For each of the design's coordinates, its derivatives of the kernel's.
    (places, others), first = _places(space, design), len(outputs)
    slopes: dict[int, Any] = {int(place): {first + k: 1.0} for k, place in enumerate(others)}
    for place, slope in zip(places.tolist(), found.slopes, strict=True):
        slopes[place] = {output: where_used(slope, output) for output in outputs}
    every = range(design.size)
    gradient = {(a,): sum(terms.slopes[i,] * by for i, by in slopes[a].items()) for a in every}
    if order == 1:
        return terms._replace(slopes=gradient)

    bends = {
        (places[a], places[b]): each
        for (a, b), each in zip(pairs(len(places)), found.curves, strict=True)
    }

    def second(a: int, b: int) -> Arr:
        total = sum(
            terms.curves.get((i, j), terms.curves.get((j, i))) * left * right
            for (i, left), (j, right) in product(slopes[a].items(), slopes[b].items())
        )
        if (bend := bends.get((min(a, b), max(a, b)))) is None:
            return total
        return total + sum(terms.slopes[output,] * where_used(bend, output) for output in outputs)

    entries = product(every, repeat=2) if space.layout.censored else pairs(design.size)
    return terms._replace(slopes=gradient, curves={pair: second(*pair) for pair in entries})


def kernel_jacobian(
    space: Space, design: LinearDesign, theta: np.ndarray, fixed: Params, rows: Rows
) -> np.ndarray:
    """`chained` as matrices, with the axes (member, start, row, the kernel's, the design's)."""
    found, (places, others) = curve_jet(space, theta, fixed, rows, 1), _places(space, design)
    *axes, outputs = found.value.shape
    jacobian = np.zeros((*axes, outputs + len(others), design.size))
    jacobian[..., outputs + np.arange(len(others)), others] = 1
    for place, slope in zip(places, found.slopes, strict=True):
        jacobian[..., :outputs, place] = slope
    return jacobian


def _places(space: Space, design: LinearDesign) -> tuple[Any, np.ndarray]:
    """Among the design's coordinates: the curve's, and those of the kernel after the mean."""
    linear, own = len(design.terms), partial(np.searchsorted, design.shared)
    others = np.append(np.arange(linear), linear + own(design.held))
    return linear + own(curve_positions(space)), others


def _jet(static: tuple[Space, int], common: Any, own: Params) -> Jet:
    """The kernel for one row's mean, as a vector."""
    space, order = static
    curve: Any = space.model
    dear, at = curve.has_solver(space.layout), (common[0] | own, common[1])

    def mean(params: Params, theta: Array, shift: Any) -> Array:
        moved = space.constrain(tuple(theta[i] + by for i, by in enumerate(shift)))
        return curve.predictor(params | moved).reshape(-1)

    if dear:
        return jet(partial(mean, *at), space.size, order, dear=True)
    shared = with_shared_powers(mean, *at, [jnp.zeros(())] * space.size)

    def derivatives(order: int, params: Params, theta: Array) -> Jet:
        return jet(partial(shared, params, theta), space.size, order, apart=_MOST_APART)

    plain, found = with_strong_zeros(partial(derivatives, 0), partial(derivatives, order), *at)
    return found._replace(value=plain.value)
