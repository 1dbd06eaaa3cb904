"""The precisions of smooth curves' coefficients, by the rule of Fellner and Schall."""

import numpy as np

_STEPS = 25
_STIFFEST = 1e5
"""The most precision, over the rows' information on a curve's smoothest bend."""
_BROAD = 8
"""Past so many, a curve's bends are fine ones, which may be held stiffer still. A curve that has no
use for them then costs no more than one with fewer knots."""
_ROWS_EACH = 8
"""A start has one degree of freedom for so many rows."""


def first_precisions(information: np.ndarray, curves: list[np.ndarray], rows: float) -> np.ndarray:
    """Supple enough that a peak is not taken for outliers. With no `rows`, the curves are lines.

    Args:
        information: Each coefficient's.
        curves: The positions of each curve's penalised coefficients.
    """
    found = np.zeros(len(information))
    for own in curves:
        ordered, bends = np.sort(information[own])[::-1], int(rows / len(curves) / _ROWS_EACH)
        found[own] = ordered[min(bends, len(own) - 1)] if rows else _STIFFEST * ordered[0]
    return found + 1e-300 * (found > 0)


def updated_precisions(
    information: np.ndarray, precisions: np.ndarray, natural: np.ndarray, curves: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Towards REML's for a quadratic log likelihood; and each curve's change in freedom.

    Args:
        information: The rows', without the `precisions`.
        natural: Their score where every coefficient is 0.
    """
    if not curves:
        return precisions, np.zeros(0)
    precisions, freedoms = precisions.copy(), []
    for _ in range(_STEPS):
        inverse = inverse_of(information + np.diag(precisions))
        coef, spent = inverse @ natural, np.vecdot(inverse, information)
        freedoms.append([spent[own].sum() for own in curves])
        for own in curves:
            most = _STIFFEST * information.diagonal()[own].max()
            parts = own, own[:_BROAD], own[_BROAD:]
            whole, broad, fine = (
                min(max(spent[at].sum(), 1e-12) / (coef[at] @ coef[at] + 1e-300), most)
                for at in parts
            )
            precisions[parts[1]], precisions[parts[2]] = (
                (broad, fine) if fine > broad else (whole, whole)
            )
    return precisions, np.subtract(freedoms[-1], freedoms[0])


def inverse_of(information: np.ndarray) -> np.ndarray:
    """In any units. A direction with no information is left out."""
    unit = np.sqrt(information.diagonal() + 1e-300)
    return (
        np.linalg.pinv(information / unit / unit[:, None], 1e-14, hermitian=True)
        / unit
        / unit[:, None]
    )
