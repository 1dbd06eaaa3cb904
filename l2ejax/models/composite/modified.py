"""What a truncated and a zero-inflated family share."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import numpy as np
from jax import Array

from l2ejax.errors import InputError
from l2ejax.inputs.rows import Layout
from l2ejax.models.atoms import WithAtoms
from l2ejax.models.base import Components, Model, Nesting, Parameter, Params, Predicted
from l2ejax.models.composite.wrapper import check_wrapped


@dataclass(frozen=True, repr=False)
class Modified(WithAtoms):
    """A scalar `family` whose mass is shared out anew. It keeps its parameters, and gains some."""

    family: Model
    added: ClassVar[dict[str, Parameter]]

    def __post_init__(self) -> None:
        check_wrapped(self.family, "family")
        if self.family.multivariate or self.family.circular or not self.family.normalisable:
            raise InputError(
                f"{type(self).__name__} takes a family on the line with a smooth fit, "
                f"and not {self.family!r}."
            )

    @property
    def plain(self) -> Model:
        return self.family.plain

    @property
    def discrete(self) -> bool:
        return self.family.discrete

    @property
    def atoms(self) -> tuple[float, ...]:
        return self.family.atoms

    @property
    def shared(self) -> frozenset[str]:
        return self.family.shared.union(self.added)

    @property
    def smooth(self) -> bool:
        return self.family.smooth

    @property
    def may_hide_kink(self) -> bool:
        return self.family.may_hide_kink

    @property
    def stretchable(self) -> Literal["log", "logit", "atoms"] | None:
        return self.family.stretchable

    @property
    def closed_form(self) -> bool:
        return self.family.closed_form

    @property
    def constant(self) -> Literal["exact", "declared", "numerical"]:
        return self.family.constant

    @property
    def nesting(self) -> Nesting:
        return self.family.nesting

    @property
    def core_share(self) -> float:
        return self.family.core_share

    @property
    def coefficients(self) -> tuple[str | None, str | None]:
        return self.family.coefficients

    @property
    def mixture(self) -> Components | None:
        return self.family.mixture

    def declare(self, layout: Layout) -> dict[str, Parameter]:
        own = self.family.declare(layout)
        if clash := sorted(own.keys() & self.added.keys()):
            raise InputError(
                f"{type(self).__name__} adds `{clash[0]}`, but {self.family!r} has a parameter of "
                "that name."
            )
        return own | self.added

    def fullness(self, layout: Layout) -> int | None:
        own = self.family.fullness(layout)
        return own and own + sum(entry.default is None for entry in self.added.values())

    def log_stretch(self, y: Array) -> Array:
        return self.family.log_stretch(y)

    def landmarks(self, params: Params) -> list[Array]:
        return self.family.landmarks(params)

    def derived(self, params: Params) -> Params:
        return self.family.derived(params)

    def integrates_each_row(self, layout: Layout) -> bool:
        return self.family.integrates_each_row(layout)

    @cached_property
    def linear(self) -> Predicted | None:
        inner = self.family.linear
        return inner and inner._replace(model=replace(self, family=inner.model))

    def regressed(self) -> Self:
        return replace(self, family=self.family.regressed())

    def refined(self) -> Self:
        return replace(self, family=self.family.refined(), resolution=self.resolution + 1)

    def suggest(self, y: np.ndarray, x: np.ndarray | None) -> Params:
        return self.family.suggest(y, x)

    def movable(self, fixed: Collection[str], layout: Layout | None = None) -> tuple[bool, bool]:
        return False, self.family.movable(fixed, layout)[1]

    def translate(self, params: Params, y_shift: Any, x_shift: Any) -> Params:
        return self.family.translate(params, y_shift, x_shift)

    def canonical(self, params: Params) -> Params:
        return self.family.canonical(params)
