"""A formula's encoding as plain data: its terms, levels, knots and constants."""

import ast
import builtins
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

from formulaic import ModelSpec, SimpleFormula
from formulaic.materializers.base import EncodedTermStructure
from formulaic.materializers.types import EvaluatedFactor, FactorValues, ScopedFactor, ScopedTerm
from formulaic.parser.types import Factor, Term

from l2ejax.errors import InputError
from l2ejax.formulas.cells import Gaps
from l2ejax.formulas.design import Encoder, _Module
from l2ejax.formulas.groups import GroupTerm
from l2ejax.formulas.names import quoted, syntax, unmasked
from l2ejax.formulas.terms import Terms, lookup, mentioned
from l2ejax.storage import vetting
from l2ejax.storage.archive import UnstorableError, encoded

_METHODS = {"column": "lookup", "code": "python", "number": "literal"}
_HARMLESS = {"numpy", "scipy.special:exp10", *(f"numpy:{name}" for name in vetting.NUMPY)}
_HOMES = "numpy", "scipy.special"
"""Where to look for a ufunc, which may not know its module."""


def formula_entry(encoder: Encoder) -> dict[str, Any]:
    terms, spec, gaps = encoder.terms, encoder.spec, encoder.gaps
    used, response = mentioned(encoder.factors), mentioned(terms.response)
    learnt: dict[str, dict[str, Any]] = {"transforms": {}, "summaries": {}, "names": {}}
    for factor in _code([*encoder.factors, *terms.response]):
        for kind, code, value in _learnt(syntax(factor.expr), encoder.state):
            learnt[kind][unmasked(code, "")] = value
    variables = {
        name: entry
        for name, value in encoder.variables.items()
        if _is_harmless(entry := _variable(value)) or name in used
    }
    used |= response
    needed = learnt.pop("names")
    for name, variable in variables.items():
        if "value" in variable and quoted(name) not in needed:
            variable["value"] = None  # only its summary is used, and it may be rows
    return {
        "text": terms.text,
        "response": _factors(terms.response),
        "censoring": terms.censoring,
        "others": {name: formula_entry(each) for name, each in encoder.others.items()},
        "terms": [_factors(term.factors) for term in terms.predictors],
        "offsets": _factors(terms.offsets),
        "fixed": {name: _factors(factors) for name, factors in encoder.sums.items()},
        "missing": encoder.missing,
        "columns": {name: kind for name, kind in encoder.kinds.items() if name in used},
        "categories": {
            name: dict(zip(("levels", "ordered"), encoder.state["categories", name], strict=True))
            for name in used
            if ("categories", name) in encoder.state
        },
        "units": {
            name: encoder.state["unit", name] for name in used if ("unit", name) in encoder.state
        },
        "variables": variables,
        **learnt,
        "factors": {
            code: {"kind": kind.value, "levels": state.get("categories")}
            for code, (kind, state) in spec.encoder_state.items()
        },
        "design": [
            {
                "term": _factors(term.factors),
                "products": [
                    {"times": p.scale, "contrasts": {f.factor.expr: f.reduced for f in p.factors}}
                    for p in products
                ],
                "names": list(names),
            }
            for term, products, names in spec.structure
        ],
        "empty_cells": gaps and gaps._asdict(),
        "groups": [
            {"columns": list(term.columns), "parts": list(map(formula_entry, parts))}
            for term, parts in encoder.groups
        ],
    }


def untrusted_part(entry: dict[str, Any]) -> str | None:
    """What, if anything, a prediction would run beyond the known transforms."""
    found = (_unknown(part, _unlearnt(part).factors) for part in (entry, *_parts(entry)))
    return next(filter(None, found), None)


def _unknown(entry: dict[str, Any], factors: Any, columns: Iterable[str] = ()) -> str | None:
    data, functions = {*entry["columns"], *columns}, set[str]()
    for name, variable in entry["variables"].items():
        if not _is_harmless(variable):
            return name
        (data if "value" in variable else functions).add(name)
    found = (vetting.unknown_part(factor.expr, data, functions) for factor in _code(factors))
    return next(filter(None, found), None)


def _is_harmless(variable: dict[str, Any]) -> bool:
    return "value" in variable or variable["import"] in _HARMLESS


def vetted(encoder: Encoder, entry: dict[str, Any]) -> Encoder:
    """Without its response, which only new rows' outliers need, if that would run unknown code."""
    response = encoder.terms.response
    # A name that is no column of the new frame would be looked up among Python's own.
    columns = [name for name in mentioned(response) if not hasattr(builtins, name)]
    if _unknown(entry, response, columns) is None:
        return encoder
    return replace(encoder, terms=encoder.terms._replace(response=()))


def variables(entry: dict[str, Any], context: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Those of the formula and of each part. It imports, so `untrusted_part` comes first."""
    every = [part["variables"] for part in (entry, *_parts(entry))]
    return [{name: _value(name, each, context) for name, each in own.items()} for own in every]


def built_encoder(entry: dict[str, Any], values: Iterator[dict[str, Any]]) -> Encoder:
    """`values` runs through its `variables`."""
    own, groups = next(values), []
    others = {name: built_encoder(part, values) for name, part in entry.get("others", {}).items()}
    for term in entry.get("groups", ()):
        parts = tuple(built_encoder(part, values) for part in term["parts"])
        groups.append((GroupTerm(tuple(term["columns"]), (), tuple(p.terms for p in parts)), parts))
    state: dict[Any, Any] = {_key(code): value for code, value in entry["transforms"].items()}
    state |= {("summary", _key(code)): value for code, value in entry["summaries"].items()}
    for name, declared in entry["categories"].items():
        state["categories", name] = declared["levels"], declared["ordered"]
    state |= {("unit", name): unit for name, unit in entry.get("units", {}).items()}
    gaps = entry["empty_cells"] and Gaps(**entry["empty_cells"])
    learnt = {
        "state": state,
        "spec": _spec(entry),
        "gaps": gaps,
        "groups": tuple(groups),
        "others": others,
    }
    return replace(_unlearnt(entry), variables=own, **learnt)


def _parts(entry: dict[str, Any]) -> list[dict[str, Any]]:
    """The formulas of its other parameters and of its random effects."""
    random = (part for term in entry.get("groups", ()) for part in term["parts"])
    return [*entry.get("others", {}).values(), *random]


# Terms and the design


def _factors(factors: Any) -> list[list[str]]:
    kinds = {method: kind for kind, method in _METHODS.items()}
    return [[kinds[factor.eval_method.value], factor.expr] for factor in factors]


def _built(pairs: list[list[str]]) -> tuple[Factor, ...]:
    return tuple(Factor(text, eval_method=_METHODS[kind]) for kind, text in pairs)


def _unlearnt(entry: dict[str, Any]) -> Encoder:
    """The encoder without what it learnt from the rows."""
    predictors = tuple(Term(_built(term)) for term in entry["terms"])
    terms = Terms(entry["text"], _built(entry["response"]), predictors, _built(entry["offsets"]))
    terms = terms._replace(censoring=entry.get("censoring"))
    sums = {name: _built(pairs) for name, pairs in entry["fixed"].items()}
    return Encoder(terms, sums, entry["missing"], entry["columns"])


def _code(factors: list[Factor]) -> list[Factor]:
    return [factor for factor in factors if factor.eval_method is not Factor.EvalMethod.LOOKUP]


def _spec(entry: dict[str, Any]) -> ModelSpec:
    """formulaic's record of the design. It only looks values up, so it runs no code."""
    structure = []
    for term in entry["design"]:
        factors = _built(
            [["number" if kind == "number" else "column", text] for kind, text in term["term"]]
        )
        products = [
            ScopedTerm(
                (
                    ScopedFactor(EvaluatedFactor(lookup(code), FactorValues(None)), reduced)
                    for code, reduced in product["contrasts"].items()
                ),
                product["times"],
            )
            for product in term["products"]
        ]
        structure.append(EncodedTermStructure(Term(factors), products, term["names"]))
    states = {
        code: (Factor.Kind(f["kind"]), {} if f["levels"] is None else {"categories": f["levels"]})
        for code, f in entry["factors"].items()
    }
    formula = SimpleFormula([each.term for each in structure], _ordering="none")
    return ModelSpec(
        formula, na_action="ignore", output="numpy", structure=structure, encoder_state=states
    )


# What the formula learnt from the rows


def _key(code: str) -> str:
    return ast.unparse(syntax(code))


def _learnt(node: ast.AST, state: dict[Any, Any]) -> Iterator[tuple[str, str, Any]]:
    """The state and names that `node` needs, without the parts of a summary, which may be rows."""
    if isinstance(node, ast.Name):
        yield "names", node.id, None
    if isinstance(node, ast.Call | ast.Subscript):
        code = ast.unparse(node)
        if ("summary", code) in state:
            yield "summaries", code, state["summary", code]
            return
        if code in state:
            yield "transforms", code, state[code]
    for child in ast.iter_child_nodes(node):
        yield from _learnt(child, state)


# The caller's variables


def _variable(value: Any) -> dict[str, Any]:
    """Its value if that is plain data, and otherwise where to import it from, if anywhere."""
    if isinstance(value, _Module):
        return {"import": value.name}
    try:
        encoded(value, {})
    except UnstorableError:
        name = getattr(value, "__name__", "")
        for home in (*_HOMES, getattr(value, "__module__", "")):
            if home != "__main__" and getattr(sys.modules.get(home), name, None) is value:
                return {"import": f"{home}:{name}"}
        return {"import": None}
    return {"value": value}


def _value(name: str, variable: dict[str, Any], context: Mapping[str, Any]) -> Any:
    if "value" in variable:
        return variable["value"]
    if (reference := variable["import"]) is not None:
        with suppress(ImportError, AttributeError):
            found = resolve_name(reference)
            return found if ":" in reference else _Module(reference)
    if name not in context:
        raise InputError(
            f"The formula uses `{name}`, which the file does not hold and which cannot be "
            f"imported. Define it before `load`, or pass context={{{name!r}: ...}}."
        )
    return context[name]
