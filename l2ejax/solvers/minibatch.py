"""Any optax optimiser on random minibatches."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from l2ejax.errors import InputError
from l2ejax.solvers.newton import Evaluation

_AVERAGED = 0.05


@dataclass(frozen=True)
class Minibatch:
    """A `solver` that runs an optax optimiser on random minibatches of the rows.

    The optimiser sees the unconstrained parameters for a standardised y, as one vector, and a
    positive loss that starts at 1. The answer is the mean of the last twentieth of the iterates.

    Args:
        optimizer: Such as `optax.adam(1e-2)`. Passed as `solver` itself, it gets these defaults.
        batch_size: The rows in a step.
        steps: How many steps to take.
    """

    optimizer: Any
    batch_size: int = 256
    steps: int = 5000

    def __post_init__(self) -> None:
        if not (hasattr(self.optimizer, "init") and hasattr(self.optimizer, "update")):
            raise TypeError(
                '`solver` must be None, "lbfgs", an optax optimiser such as optax.adam(1e-2), or '
                f"Minibatch(optimizer, ...), not {self.optimizer!r}."
            )
        for name in ("batch_size", "steps"):
            if not isinstance(value := getattr(self, name), Integral) or int(value) < 1:
                raise InputError(f"`{name}` must be a whole number above 0, not {value!r}.")

    def checked_start(self, point: Array) -> "Progress":
        """The first state, once a step has been shown to be possible."""

        def bowl(point: Array) -> Evaluation:
            return Evaluation(point @ point, jnp.ones(()), 2 * point, None)

        zero, point = jnp.zeros(()), jnp.asarray(point)
        try:
            state = Progress(point, self.optimizer.init(point), zero, zero, point)
            after = jax.eval_shape(lambda state: self.step(state, bowl, jnp.exp), state)
        except Exception as error:
            raise TypeError(
                "This optimiser cannot be the `solver`. It is given one vector of parameters, its "
                "mean gradient, and `value`, `grad` and `value_fn`, and it raised "
                f"{type(error).__name__}: {error}. Use another, such as optax.adam(1e-2)."
            ) from error
        return jax.tree.map(lambda now, later: jnp.asarray(now, later.dtype), state, after)

    def step(
        self,
        state: "Progress",
        evaluate: Callable[[Array], Evaluation],
        positive: Callable[[Array], Array],
    ) -> "Progress":
        """One step on the batch that `evaluate` sees. One that is not finite is skipped.

        Args:
            positive: An increasing function of the loss, for optimisers that take 0 as its floor.
        """
        import optax

        new = evaluate(state.point)
        # Earlier batches give the unit: this one's own would bias the stationary point.
        unit = jnp.where(state.unit > 0, state.unit, new.unit)
        value, gradient = positive(new.value), new.gradient / unit

        def value_fn(point: Array) -> Array:
            there = evaluate(jax.lax.stop_gradient(point))
            slope = there.gradient @ (point - jax.lax.stop_gradient(point))
            return value + (there.value - new.value + slope) / unit

        change, memory = optax.with_extra_args_support(self.optimizer).update(
            gradient, state.memory, state.point, value=value, grad=gradient, value_fn=value_fn
        )
        after = state.point + change, memory, 0.9 * unit + 0.1 * new.unit
        finite = jnp.isfinite(change.sum() + new.unit)
        point, memory, unit = jax.tree.map(lambda a, b: jnp.where(finite, a, b), after, state[:3])
        share = 1 / jnp.maximum(state.taken - (1 - _AVERAGED) * self.steps, 1)
        return Progress(
            point, memory, unit, state.taken + 1, state.mean + share * (point - state.mean)
        )


class Progress(NamedTuple):
    point: Any
    memory: Any
    unit: Any
    taken: Any
    mean: Any
