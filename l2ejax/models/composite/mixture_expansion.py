"""The second derivatives of a mixture of many components, from those of each component alone.

A component's term depends on its own parameters only, so one tangent serves all components at
once. Differentiating the whole sum would take a tangent for every parameter of every one.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from l2ejax.models.base import Expansion, Model, Params
from l2ejax.models.composite.components import split
from l2ejax.models.composite.mixture_integral import log_terms


def expanded(mixture: Model, family: Model, params: Params, y: Array) -> Expansion:
    """About `params`, in which each component has scalars of its own."""
    stacked, shared = split(params)
    base = jnp.stack(list(stacked.values()))

    def change(moved: Params) -> Array:
        return (jnp.stack([moved[name] for name in stacked]) - base).ravel()

    def terms(y: Array, shift: Array) -> Array:
        own = shared | dict(zip(stacked, base + shift[:, None], strict=True))
        return jax.vmap(partial(log_terms, family.log_density, own), out_axes=1)(y)

    def log_integral(moved: Params, alpha: Array) -> Array:
        nodes, log_weight = mixture.nodes(params)
        log_f, slopes, curvature = _derivatives(partial(terms, nodes), len(base))
        share, step = jax.nn.softmax((1 + alpha) * log_f + log_weight), change(moved)
        gradient = (1 + alpha) * slopes @ share
        hessian = (1 + alpha) * (curvature(share) + (1 + alpha) * (slopes * share) @ slopes.T)
        bend = step @ hessian @ step - (gradient @ step) ** 2
        return mixture.log_integral(params, alpha) + gradient @ step + bend / 2

    return Expansion(change, *_derivatives(partial(terms, y), len(base))[1:], log_integral)


def _derivatives(terms: Callable[[Array], Array], size: int) -> tuple[Array, Array, Callable]:
    """The rows' log f, and their `Expansion`, from terms with the axes (component, row)."""
    zero, basis = jnp.zeros(size), jnp.eye(size)

    def first(at: Array) -> Array:
        return jax.vmap(lambda along: jax.jvp(terms, (at,), (along,))[1])(basis)

    values, slopes = terms(zero), first(zero)
    curves = jax.vmap(lambda along: jax.jvp(first, (zero,), (along,))[1])(basis)
    log_f = jax.nn.logsumexp(values, 0)
    shares = jnp.exp(values - log_f)
    scores = jnp.where(shares > 0, shares * slopes, 0).reshape(-1, len(log_f))

    def curvature(weight: Array) -> Array:
        own = jnp.where(shares > 0, shares * (curves + slopes * slopes[:, None]), 0) @ weight
        blocks = own[:, None] * jnp.eye(len(shares))[:, None]
        return blocks.reshape(len(scores), -1) - (scores * weight) @ scores.T

    return log_f, scores, curvature
