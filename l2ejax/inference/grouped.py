"""The errors of a grouped regression.

An estimate's error has a part from the rows' own noise, which is a sandwich that allows for their
leverage, and a part from the random effects, which is the model's.
"""

from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag

from l2ejax.designs.groups import inverses
from l2ejax.inference.covariance import Errors, inverted
from l2ejax.search.grouped.procedure import Weighed
from l2ejax.search.grouped.scoring import Scoring
from l2ejax.search.grouped.shared import summed
from l2ejax.search.grouped.system import System, cross_products

_PRIOR_ROWS = 10
"""All levels' dispersion counts as so many rows of each one's own."""


def grouped_errors(
    scoring: Scoring, found: Weighed, jacobian: np.ndarray
) -> tuple[Errors, np.ndarray, np.ndarray]:
    """Also how far each row moves the estimates, and each estimate's degrees of freedom.

    Args:
        jacobian: From the coefficients and φ to the natural parameters.
    """
    last, width, family = found.last, scoring.x.shape[1], scoring.family
    expected, equations, scores = last.expected, last.system.equations, _scores(found)
    size, belief = len(last.point.phi), found.beliefs.rows * (last.observed.log_f > -np.inf)
    weight, information = scoring.frequency * belief, equations.weight

    def in_phi(by_parameter: np.ndarray) -> list[np.ndarray]:
        return [each[:, None] * x for each, x in zip(by_parameter, family.features, strict=True)]

    # φ acts partly as more columns of X. The rest of its score is unrelated to that of η.
    follows, precisions = expected.follows, np.concatenate(last.point.precisions)
    system = System(equations, np.hstack([scoring.x, *in_phi(follows)]), precisions)
    of_one = information / np.maximum(scoring.frequency, 1)
    left = np.maximum(1 - equations.variances[0] * of_one, 1e-6)
    of_coef, score = last.system.variances * of_one, scores[0] - expected.bias[0]
    rest = scores[1:] - expected.bias[1:] * left - follows * score
    rest -= expected.growth[1:] * (1 - left + of_coef) / 2
    explained = (follows[:, None] * follows).reshape(-1, follows.shape[1]) * information
    own = summed(family, (expected.shared * weight - explained) * left)
    hessian = system.information + block_diag(np.zeros((width, width)), own)
    inverse = inverted(hessian, np.abs(jacobian).sum(0) == 0)

    spare = weight @ (left - of_coef)
    dispersion = weight @ score**2 / (information @ (left - of_coef))
    gradients = system.within * score[:, None]
    gradients[:, width:] += np.hstack([gradients[:, :0], *in_phi(rest)])
    meat = cross_products(gradients, weight * belief / left)
    # A row that fixes a coefficient has no residual, so the model's variance stands in.
    middle = meat + system.squares(information * of_coef / left * dispersion) + system.between
    # The effects of random groups cost φ as much as absorbed ones would, since Σ is estimated.
    freedom = np.clip(
        weight.sum() - weight @ of_coef - sum(each.size for each in scoring.groupings),
        spare / 4,
        spare,
    )
    inflation = np.append(np.ones(width), np.full(size, np.sqrt(spare / freedom)))
    back = jacobian @ inverse
    errors = Errors.of(
        back,
        middle * inflation * inflation[:, None],
        meat + system.between,
        max(freedom, 1),
        "sandwich for the rows"
        + " and the model's for the groups" * scoring.random
        + ", with the curves' priors" * bool(precisions.any()),
        outside=scoring.frequency @ (last.observed.log_f == -np.inf),
        model=None if found.robust else back @ jacobian.T,
    )
    if precisions.any():  # what the penalties hide is no cluster's doing
        errors = replace(
            errors, alone=back[:, precisions > 0] * np.sqrt(precisions[precisions > 0])
        )
    spent = 1 - inverse.diagonal() * precisions
    if not scoring.random:
        return errors, (gradients * weight[:, None]) @ back.T, spent
    for grouping, following in zip(scoring.groupings, system.following, strict=True):
        gradients += grouping.scattered(following) * (score * grouping.random)[:, None]
    errors = _with_shares(errors, scoring, system, found, inverse)
    return errors, (gradients * weight[:, None]) @ back.T, spent


def _scores(found: Weighed) -> np.ndarray:
    """A rejected row keeps a trace of weight, which its own score could outweigh."""
    return np.where(found.weights > 0, found.last.observed.scores, 0)


def _with_shares(
    errors: Errors, scoring: Scoring, system: System, found: Weighed, inverse: np.ndarray
) -> Errors:
    """What rests on the differences between groups has only as many degrees of freedom as they."""
    shares, freedoms = [inverted(inverse, inverse.diagonal() == 0)], [errors.dof]
    for at, levels in enumerate(scoring.levels(found.last)):
        if levels is not None:
            prior, noise = system.equations.precisions[at], levels.noise
            noise = noise + 1e-6 * noise.mean(0)
            following = system.following[at]
            whole = (prior + prior @ inverses(noise) @ prior) @ following
            shares.append(np.tensordot(following, whole, ([0, 1], [0, 1])))
            spent = np.minimum(np.linalg.eigvals(inverse @ shares[-1]).real, 1).sum()
            freedoms.append(max(found.level_weights[at].sum() - spent / noise.shape[1], 1))
    errors = replace(errors, shares=(np.array(shares), np.array(freedoms)))
    return replace(errors, dof=errors.freedom(np.eye(len(errors.covariance))).min())


def level_variances(found: Weighed, at: int) -> np.ndarray:
    """Of one grouping's effects, given all else. An absorbed level's own residuals have a say."""
    equations = found.last.system.equations
    grouping, model = equations.groupings[at], equations.own_inverses[at]
    if grouping.random:
        return model
    weight, information = equations.weight / found.last.expected.information, 1 / model.ravel()
    seen, rows = map(grouping.totals, (weight * _scores(found)[0] ** 2, weight))
    freedom = np.maximum(rows - 1, 0)
    ratios = seen * rows / information * (freedom > 0)
    pooled = ratios.sum() / freedom.sum()
    return model * ((ratios + _PRIOR_ROWS * pooled) / (freedom + _PRIOR_ROWS))[:, None, None]
