"""A formula's grouping terms: `| firm + year` for absorbed effects, `(1 + t | id)` for random."""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from l2ejax.errors import InputError
from l2ejax.formulas import levels
from l2ejax.formulas.names import masked, unaliased, unmasked
from l2ejax.formulas.terms import Terms, parse
from l2ejax.formulas.variables import Frame, kind
from l2ejax.inputs.tables import listed

_LABEL = re.compile(r"\s*(?:(?:C|factor)\(\s*(?P<declared>\w+)\s*\)|(?P<bare>\w+))\s*")
_FORMS = "Write `y ~ x | firm + year` to absorb effects, or `y ~ x + (1 | id)` for random ones."


class GroupTerm(NamedTuple):
    """One way to group the rows."""

    columns: tuple[str, ...]
    """Each combination of their values is a level."""
    declared: tuple[str, ...]
    """Those that are in `C(...)`, and so are labels whatever they hold."""
    parts: tuple[Terms, ...] = ()
    """Sets of random effects that are independent of one another. Absorbed effects have none."""

    @property
    def name(self) -> str:
        return ":".join(self.columns)


def split(formula: Any, columns: Sequence[str]) -> tuple[Any, list[GroupTerm]]:
    """The formula without its grouping terms, and those."""
    if not isinstance(formula, str) or "|" not in formula or "~" not in formula:
        return formula, []
    left, _, right = masked(formula, columns).partition("~")
    right, *absorbed = _pieces(right, "|")
    if len(absorbed) > 1:
        raise InputError(f"`formula` has more than one `|` outside parentheses. {_FORMS}")
    found = [_term(each, formula, columns) for text in absorbed for each in _pieces(text, "+")]
    kept = []
    for piece in _pieces(right, "+"):
        term, *removed = _pieces(piece, "-")
        inner = (
            _pieces(term.strip()[1:-1], "|") if re.fullmatch(r"\s*\(.*\)\s*", term, re.S) else []
        )
        if len(inner) < 2:
            kept.append(piece)
            continue
        if "".join(inner[1:-1]).strip() or len(inner) > 3:
            raise InputError(f"`{unmasked(term, formula).strip()}` has too many `|`. {_FORMS}")
        effects = parse(unmasked(f"{left} ~ {inner[0]}", formula), columns)
        parts = [effects]
        if len(inner) == 3:
            parts = [effects._replace(predictors=(each,)) for each in effects.predictors]
        if effects.offsets or not effects.predictors:
            raise InputError(f"`{unmasked(term, formula).strip()}` needs effects, and no offset.")
        for nesting in accumulate(_pieces(inner[-1], "/"), "{}:{}".format):
            found.append(_term(nesting, formula, columns)._replace(parts=tuple(parts)))
        if removed or not kept:
            kept.append("-".join(["".join(kept[-1:]) or "1", *removed]))
            del kept[-2:-1]
    if not found:
        return formula, []
    return unmasked(f"{left}~{'+'.join(kept)}", formula), _merged(found)


def _pieces(text: str, mark: str) -> list[str]:
    """The text between the marks that are in no brackets."""
    depths = accumulate((letter in "([{") - (letter in ")]}") for letter in text)
    cuts = [at for at, depth in enumerate(depths) if text[at] == mark and not depth]
    return [text[start + 1 : stop] for start, stop in zip([-1, *cuts], [*cuts, None], strict=True)]


def _term(text: str, formula: str, columns: Sequence[str]) -> GroupTerm:
    labels = [_LABEL.fullmatch(each) for each in _pieces(text.replace("^", ":"), ":")]
    names = [unaliased(each["declared"] or each["bare"]) if each else "" for each in labels]
    if not set(names) <= set(columns):
        raise InputError(
            f"After `|` come columns of labels, alone or as `a:b`, and "
            f"{unmasked(text, formula).strip()!r} is not that. `frame` has {listed(list(columns))}."
        )
    declared = (name for name, each in zip(names, labels, strict=True) if each and each["declared"])
    return GroupTerm(tuple(dict.fromkeys(names)), tuple(declared))


def _merged(terms: list[GroupTerm]) -> list[GroupTerm]:
    """With one term for each way to group the rows."""
    found: dict[frozenset[str], GroupTerm] = {}
    for term in terms:
        if (first := found.setdefault(key := frozenset(term.columns), term)) is term:
            continue
        if bool(first.parts) != bool(term.parts):
            raise InputError(f"The effects of `{term.name}` are both absorbed and random. Choose.")
        found[key] = first._replace(parts=first.parts + term.parts)
    return list(found.values())


def labels_of(term: GroupTerm, frame: Frame, keep: np.ndarray) -> tuple[np.ndarray, pd.Index]:
    """The position of each row of `keep` among the term's levels, and those levels, in order."""
    (codes, first), *more = (_factorised(name, frame.rows(name, keep)) for name in term.columns)
    distinct = [first]
    for own, found in more:
        codes, pairs = pd.factorize(codes * len(found) + own, sort=True)
        earlier, last = np.divmod(pairs, len(found))
        distinct = [*(each.take(earlier) for each in distinct), found.take(last)]
    return codes, pd.MultiIndex.from_arrays(distinct) if more else first


def _factorised(name: str, values: Any) -> tuple[np.ndarray, pd.Index]:
    if not isinstance(values, pd.Series):
        raise InputError(f"After `|`, `{name}` must have one label a row.")
    codes, found = pd.factorize(values, sort=True)
    found = pd.Index(np.asarray(found) if kind(values) == "category" else found, name=name)
    whole = found.dtype.kind == "f" and ((found % 1 == 0) & (abs(found) < 2**53)).all()
    return codes, found.astype(np.int64) if whole else found


def positions(term: GroupTerm, frame: Frame, keep: np.ndarray, known: pd.Index) -> np.ndarray:
    """Those of new rows among the `known` levels, or −1 for a random group that is new too."""
    codes, found = labels_of(term, frame, keep)
    codes = known.get_indexer(found)[codes]
    for name in term.columns if (codes < 0).any() else ():
        old, new = (each.get_level_values(name).unique().tolist() for each in (known, found))
        levels.refuse_lookalikes(name, old, new, exactly=name in term.declared)
    if not term.parts and (codes < 0).any():
        row = np.flatnonzero(keep)[codes.argmin()]
        label = [frame[name].iloc[[row]].tolist()[0] for name in term.columns]
        raise InputError(
            f"`{term.name}` at row {row} is a group unseen in the fit: {listed(label)}. Only "
            "a fitted group has an absorbed effect. For a typical one, pass effects=False."
        )
    return codes


def refuse_mistakes(term: GroupTerm, found: pd.Index) -> None:
    """Raise for levels that look like measurements, or like one label in two spellings."""
    for name in set(term.columns) - set(term.declared):
        values = pd.Series(found.get_level_values(name).unique())
        if values.dtype.kind == "f" and (fraction := values[values % 1 != 0]).size:
            raise InputError(
                f"After `|` come labels of groups, but `{name}` is continuous, with values such as "
                f"{fraction.iloc[0]:.6g}. Move it before the `|`, or write `C({name})` if each "
                "value is a group."
            )
        if values.dtype.kind not in "iufbmM":
            levels.refuse_respellings(name, values.tolist())
