"""Live objects from the stand-ins of release 0.1.0. This follows the engine, as they do not."""

from typing import Any

from l2ejax.criteria.objective import Objective, Setting
from l2ejax.errors import InputError
from l2ejax.formulas.design import Encoder, _Module
from l2ejax.formulas.terms import Terms
from l2ejax.inference.covariance import Errors
from l2ejax.inputs.checks import Request
from l2ejax.inputs.labels import Labels
from l2ejax.inputs.rows import Layout, Rows
from l2ejax.models.space import Origin, Space
from l2ejax.results.fit import Fit
from l2ejax.results.hellinger import HellingerFit
from l2ejax.results.many import Fits, Outcomes
from l2ejax.results.path import Path
from l2ejax.results.trimmed import TrimmedFit
from l2ejax.search.problem import Answer, Minimum, Problem
from l2ejax.search.trimming.passes import Cut
from l2ejax.sources.memory import MemorySource
from l2ejax.sources.processes import ProcessSource
from l2ejax.sources.reader import Reader
from l2ejax.sources.source import Source
from l2ejax.sources.stream import StreamSource
from l2ejax.storage import catalogue, formulas

MOVED = {
    "l2ejax.data.chunks": "l2ejax.sources.chunks",
    "l2ejax.data.parquet": "l2ejax.sources.parquet",
    "l2ejax.models.declaration": "l2ejax.models.declared.declaration",
    "l2ejax.models.from_numpyro": "l2ejax.models.declared.from_numpyro",
}
"""Where the private parts of a `Density` and of `Chunks` are now. They hold the user's code."""


def built(old: Any) -> Any:
    """The live form of a stand-in that a user may hold, or that a public result does."""
    match type(old).__name__:
        case "Fit" | "TrimmedFit" | "HellingerFit":
            return _fit(old)
        case "Fits":
            return Fits(*_batch(old), _no_member, old.given)
        case "Path":
            fits = tuple(each and _fit(each) for each in old.member.__self__)
            return Path(*_batch(old), fits.__getitem__, old.given, over=old.over, jumps=old.jumps)
        case "Minimum":
            return Minimum(*old)
        case "OldSpace":
            return _space(old)
        case "OldLayout":
            return Layout(*old)
    raise TypeError(f"a {type(old).__name__} opens only as a part of a fit")


def _fit(old: Any) -> Fit:
    problem, space, kind = old.problem, _space(old.problem.space), type(old).__name__
    solution = _answer(old.solution)
    options = problem.start, problem.restarts, problem.seed, problem.smooth, problem.solver
    shared = {
        "problem": Problem(space, problem.fixed, *options),
        "solution": solution,
        "errors": Errors(**vars(old.errors)),
        "source": _source(old.source),
        "labels": Labels(**vars(old.labels)),
        "given": old.given,
        "encoder": old.encoder and _encoder(old.encoder),
        "checksums": old.checksums,
    }
    if kind == "TrimmedFit":
        optimum = solution if old.optimum is old.solution else _answer(old.optimum)
        cut = Cut(*old.cut)
        return TrimmedFit(**shared, optimum=optimum, cut=cut, profile=old.profile, taper=old.taper)
    if kind == "HellingerFit":
        return HellingerFit(**shared, moves=old.moves)
    return Fit(**shared)


def _answer(old: Any) -> Answer:
    """Without what served only to find the errors."""
    return Answer(
        criterion=old.criterion,
        objective=Objective(_space(old.objective.space), old.objective.integral),
        setting=Setting(*old.setting),
        theta=old.theta,
        origin=Origin(*old.origin),
        minima=tuple(Minimum(*each) for each in old.minima),
        starts=old.starts,
        status=old.status,
        smooth=old.smooth,
        notes=old.notes,
        slack=old.slack,
    )


def _space(old: Any) -> Space:
    """A built-in model is made again from its arguments, and so forgets what it had cached."""
    entry = catalogue.model_entry(old.model)
    model = old.model if entry is None else catalogue.built_model(entry)
    return Space(model, Layout(*old.layout), old.fixed)


def _encoder(old: Any) -> Encoder:
    terms = Terms(*old.terms)
    variables = {
        name: _Module(*value) if type(value).__name__ == "_Module" else value
        for name, value in old.variables.items()
    }
    state = formulas.rekeyed(terms, old.sums, old.state)
    return Encoder(terms, old.sums, old.missing, old.kinds, variables, state, old.spec)


def _source(old: Any) -> Source:
    described: dict[str, Any] = {
        "layout": Layout(*old.layout),
        "labels": Labels(**vars(old.labels)),
    }
    if type(old).__name__ == "MemorySource":
        return MemorySource(Rows(*old.rows), **described)
    if type(old).__name__ == "ProcessSource":
        return _resumed(ProcessSource, old, **described, local=_source(old.local), _spares=None)
    asked = old._reader._request
    request = Request(asked.multivariate, asked.discrete, asked.missing)
    reader = _resumed(Reader, old._reader, **described, _request=request)
    parts = {"_reader": reader, "_shapes": Rows(*old._shapes), "_pool": None, "_spares": None}
    return _resumed(StreamSource, old, **described, **parts)


def _resumed(kind: type, old: Any, **parts: Any) -> Any:
    """With the attributes of `old`, and without the constructor, which would read the rows."""
    made: Any = object.__new__(kind)
    vars(made).update(vars(old), **parts)
    return made


def _batch(old: Any) -> tuple[Any, Space, Labels, Outcomes]:
    return old.keys, _space(old.space), Labels(**vars(old.labels)), Outcomes(*old.outcomes)


def _no_member(position: int) -> Fit:
    raise InputError(
        "These fits were pickled by l2ejax 0.1.0, which kept only their estimates and errors. "
        "For the whole fit of one, fit it again."
    )
