"""Another library's estimator, on the samples of a study."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from l2ejax.errors import InputError
from l2ejax.execution.progress import Advance
from l2ejax.inputs.censored import Censored
from l2ejax.inputs.rows import ENDS, OPEN, PREDICTORS
from l2ejax.models.nesting import flattened
from l2ejax.models.space import Space
from l2ejax.results.many import CONVERGED, Outcomes
from l2ejax.results.record import packed
from l2ejax.sources.batch import Batch


def is_rival(value: Any) -> bool:
    """A criterion that has not been called, such as `L2E`, is not."""
    return callable(value) and not getattr(value, "__module__", "").startswith("l2ejax.criteria")


def rival_outcomes(rival: Callable, space: Space, batch: Batch, advance: Advance) -> Outcomes:
    """Its intervals are normal ones. A sample on which it raises counts as a failure."""
    outcomes = Outcomes.blank(space, len(batch.count))
    outcomes.dof[:] = np.inf
    for member in range(len(batch.count)):
        known = {name: batch.own(column, member).copy() for name, column in batch.known.items()}
        y: Any = batch.own(batch.y, member).copy()
        if space.layout.censored:
            ends = (known[end] for end in ENDS)
            y = Censored(*(np.where(abs(end) < OPEN, end, end * np.inf) for end in ends))
        try:
            found = rival(y, known.get(PREDICTORS))
        except (ArithmeticError, RuntimeError, ValueError) as error:
            outcomes.messages[member] = f"{type(error).__name__}: {error}"
        else:
            params, stderr = found if isinstance(found, tuple) and len(found) == 2 else (found, {})
            outcomes.natural[member], outcomes.stderr[member] = (
                _flat(space, each) for each in (params, stderr)
            )
            outcomes.code[member] = CONVERGED
        advance(1)
    return outcomes


def _flat(space: Space, values: Any) -> np.ndarray:
    """With NaN for any parameter that the rival leaves out."""
    if not isinstance(values, Mapping):
        raise TypeError(
            f"A rival must return a dict like `params`, or that and one like `stderr`, and not "
            f"{values!r:.60}. The parameters are {list(space.slots)}."
        )
    values = flattened(space.model.nesting, values)
    for name in values.keys() - space.model.declare(space.layout).keys():
        raise InputError(f"A rival returned {name!r}. The parameters are {list(space.slots)}.")
    every = {}
    for name, slot in space.slots.items():
        shape = slot.parameter.shape
        every[name] = np.asarray(values.get(name, np.full(shape, np.nan)), float)
        if every[name].size != np.prod(shape):
            raise InputError(
                f"A rival returned `{name}` of shape {every[name].shape}, not {shape}."
            )
    return packed(space, every)
