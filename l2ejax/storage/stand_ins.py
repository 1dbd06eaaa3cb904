"""The records in a pickle of release 0.1.0, as they were then. Nothing here follows the engine."""

from collections.abc import Callable
from copy import deepcopy
from inspect import signature
from typing import Any, ClassVar

_TUPLES = {
    "criteria.objective:Setting": "fixed alpha level",
    "criteria.objective:Sums": "weight value mass outside gradient hessian meat",
    "data.batch:Column": "values start",
    "data.design:_Module": "name",
    "data.memory:MemorySource": "rows layout labels",
    "data.rare:_Outside": "units null",
    "data.rare:_Units": "centre scale",
    "data.rows:Layout": "event columns",
    "data.rows:Rows": "y known weight",
    "data.sampling:Picked": "position rows",
    "data.terms:Terms": "text response predictors offsets",
    "models.space:Origin": "y x",
    "models.space:Space": "model layout fixed",
    "results.many:Outcomes": "natural stderr dof objective nobs code messages",
    "search.problem:Minimum": "params objective hits rows sound",
    "search.trimming.passes:Cut": "level slack ties",
    "studies.resampling:_Units": "copies unit weight",
}
"""Those that were pickled as a list of values, with the names of the values."""
_OTHERS = """
    criteria.objective:Objective data.batch:Batch data.design:Encoder data.inputs:Request
    data.processes:ProcessSource data.rare:Spares data.reader:Reader data.sampling:Pool
    data.source:Labels data.stream:StreamSource fitting.hellinger:HellingerFit
    fitting.members:Members inference.covariance:Errors models.regression:Regression
    results.fit:Fit results.many:Fits results.path:Path results.trimmed:TrimmedFit
    search.problem:Problem search.problem:Solution studies.resampling:_Refits
"""
"""Those that were pickled with the names of their attributes."""


class LaterReleaseError(Exception):
    """The pickle is from release 0.2.0, whose records have the same names and more values."""


class StandIn:
    """A record's values, with none of its behaviour."""

    path: ClassVar[str]
    """Its module within the package, and its name."""
    fit = member = property(lambda self: self)
    """A batch's pickle asks for one of these methods. The record stands in for that too."""

    def values(self) -> dict[str, Any]:
        return vars(self)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        """What `replaced` builds from it. Values that the builder has no use for are left."""
        build = memo[StandIn](self.path)
        wanted = signature(build).parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in wanted.values())
        used = {name: v for name, v in self.values().items() if takes_all or name in wanted}
        return build(**deepcopy(used, memo))


class Listed(tuple[Any, ...], StandIn):
    def __new__(cls, *values: Any) -> "Listed":
        # This record comes early in every pickle, and its layout tells the releases apart.
        if cls.path == "models.space:Space" and len(values[1]) > 2:
            raise LaterReleaseError
        return super().__new__(cls, values)

    def values(self) -> dict[str, Any]:
        return dict(zip(_TUPLES[self.path].split(), self, strict=True))


STAND_INS = {
    path: type(path, (Listed if path in _TUPLES else StandIn,), {"path": path})
    for path in (*_TUPLES, *_OTHERS.split())
}


def replaced(holder: Any, builder: Callable[[str], Callable[..., Any]]) -> Any:
    """A copy of any object, in which `builder(path)` has been given each stand-in's values."""
    memo: dict[Any, Any] = {StandIn: builder}
    return deepcopy(holder, memo)
