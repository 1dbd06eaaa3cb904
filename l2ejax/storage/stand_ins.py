"""The records in a pickle of release 0.1.0, as they were then. Nothing here follows the engine."""

from collections import namedtuple
from collections.abc import Callable
from copy import deepcopy
from typing import Any

_TUPLES = {
    "criteria.objective:Setting": "fixed alpha level",
    "criteria.objective:Sums": "weight value mass outside gradient hessian meat",
    "data.batch:Column": "values start",
    "data.design:_Module": "name",
    "data.memory:MemorySource": "rows layout labels",
    "data.rare:_Outside": "units null",
    "data.rare:_Units": "centre scale",
    "data.rows:Rows": "y known weight",
    "data.sampling:Picked": "position rows",
    "data.terms:Terms": "text response predictors offsets",
    "models.space:Origin": "y x",
    "results.many:Outcomes": "natural stderr dof objective nobs code messages",
    "search.problem:Minimum": "params objective hits rows sound",
    "search.trimming.passes:Cut": "level slack ties",
    "studies.resampling:_Units": "copies unit weight",
}
"""Those that were pickled as a list of values, with the names of the values."""
_OTHERS = """
    criteria.objective:Objective data.batch:Batch data.design:Encoder data.inputs:Request
    data.inputs:_nothing data.processes:ProcessSource data.rare:Spares data.reader:Reader
    data.sampling:Pool data.source:Labels data.stream:StreamSource fitting.hellinger:HellingerFit
    fitting.members:Members inference.covariance:Errors results.fit:Fit results.many:Fits
    results.path:Path results.trimmed:TrimmedFit search.problem:Problem search.problem:Solution
    studies.resampling:_Refits studies.resampling:_drawn studies.resampling:_resampled
"""
"""Those that were pickled with the names of their attributes, and some functions."""


class LaterReleaseError(Exception):
    """The pickle is from release 0.2.0, whose records have the same names and other values."""


class StandIn:
    """A record's values, with none of its behaviour."""

    fit = member = None
    """A batch's pickle asks for one of these methods, which searched a sample again."""

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        """What `replaced` builds from it."""
        return memo[StandIn](self)


class OldLayout(tuple[Any, ...], StandIn):
    """The shape of y and the count of columns. Release 0.2.0 has a third value."""

    def __new__(cls, *values: Any) -> "OldLayout":
        return super().__new__(cls, values)


class OldSpace(StandIn):
    """It comes early in every pickle, and tells the releases apart."""

    def __init__(self, model: Any, layout: OldLayout, fixed: frozenset[str]):
        if len(layout) > 2:
            raise LaterReleaseError
        self.model, self.layout, self.fixed = model, layout, fixed


def _stand_in(path: str) -> type:
    name = path.partition(":")[2]
    bases = [namedtuple(name, _TUPLES[path])] if path in _TUPLES else []
    return type(name, (*bases, StandIn), {})


STAND_INS = {path: _stand_in(path) for path in (*_TUPLES, *_OTHERS.split())}
STAND_INS |= {"data.rows:Layout": OldLayout, "models.space:Space": OldSpace}
"""By module and name within the package."""


def replaced(holder: Any, build: Callable[[Any], Any]) -> Any:
    """A copy of any object, with `build(stand_in)` in the place of each stand-in that it holds."""
    memo: dict[Any, Any] = {StandIn: build}
    return deepcopy(holder, memo)
