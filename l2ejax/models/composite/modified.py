"""What a truncated and a zero-inflated family share."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, ClassVar

from l2ejax.errors import InputError
from l2ejax.inputs.rows import Layout
from l2ejax.models.atoms import WithAtoms
from l2ejax.models.base import Model, Parameter
from l2ejax.models.composite.wrapper import Composite, check_wrapped
from l2ejax.models.layers import is_normalisable


@dataclass(frozen=True, repr=False)
class Modified(Composite, WithAtoms):
    """A scalar `family` whose mass is shared out anew. It keeps its parameters, and gains some."""

    family: Model
    added: ClassVar[dict[str, Parameter]]

    def __post_init__(self) -> None:
        check_wrapped(self.family, "family")
        if self.family.multivariate or self.family.circular or not is_normalisable(self.family):
            raise InputError(
                f"{type(self).__name__} takes a family on the line with a smooth fit, "
                f"and not {self.family!r}."
            )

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

    def movable(self, fixed: Collection[str], layout: Layout | None = None) -> tuple[bool, bool]:
        return False, self.family.movable(fixed, layout)[1]


def plain(model: Model) -> Any:
    """The family itself, where the model truncates it or adds zeros."""
    return plain(model.family) if isinstance(model, Modified) else model
