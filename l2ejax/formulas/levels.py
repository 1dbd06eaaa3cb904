"""Checks on the levels of a categorical factor."""

from collections.abc import Sequence
from typing import Any
from unicodedata import category, normalize

import numpy as np
import pandas as pd

from l2ejax.errors import InputError
from l2ejax.formulas.variables import kind
from l2ejax.inputs.tables import listed


def refuse_mistakes(code: str, values: pd.Series) -> None:
    """Raise for levels that look unintended, in a factor that the user did not put in `C`."""
    levels = pd.Series(values.dropna().unique())
    # Text with many distinct values is more likely numbers read as text, or names, than levels.
    if kind(values) == "text" and len(levels) > 10:
        numerals = pd.to_numeric(levels, errors="coerce").notna().mean() > 0.5
        if numerals or 2 * len(levels) > len(values):
            raise TypeError(
                f"{shown(code)} holds text with {len(levels)} distinct values, such as "
                f"{listed(levels[:3].tolist())}. Convert it to numbers, or write `C({code})` "
                "to make each value a category."
            )
    refuse_respellings(code, levels.tolist())


def refuse_respellings(code: str, levels: list[Any]) -> None:
    """Raise for one label in two spellings."""
    spellings: dict[str, Any] = {}
    for level in filter(lambda level: isinstance(level, str), levels):
        if (other := spellings.setdefault(_folded(level), level)) != level:
            escaped = "" if (other + level).isascii() else f" ({other!a} and {level!a})"
            raise InputError(
                f"{shown(code)} has the levels {other!r} and {level!r}{escaped}, which differ only "
                f"in case, spaces or Unicode form. Spell them one way, or write `C({code})` if "
                "they are different levels."
            )


def refuse_lookalikes(code: str, seen: list[Any], new: list[Any], *, exactly: bool) -> None:
    """Raise for a new label that is a known one in another type or, unless `exactly`, spelling."""

    def text(level: Any) -> str:
        written = str(level.tz_localize(None) if isinstance(level, pd.Timestamp) else level)
        return written if exactly else _folded(written)

    known = {text(level): level for level in seen}
    for level in new:
        if (other := known.get(text(level), level)) != level:
            raise InputError(
                f"{shown(code)} has the label {level!r}, which the fit knows as {other!r}. Give "
                "it the same type and spelling, or another label if the group is new."
            )


def require_codable(code: str, values: pd.Series, rows: np.ndarray) -> None:
    """Raise where formulaic would, in silence, give a level no column of its own."""
    _require(code, values, values.notna(), rows, "is missing", "Give every row a category.")
    levels = values.drop_duplicates().tolist()
    if len(levels) == 1:
        raise InputError(f"{shown(code)} is {levels[0]!r} in every row. Drop it from the formula.")
    names: dict[str, Any] = {}
    for level in levels:
        if (other := names.setdefault(str(level), level)) is not level:
            raise InputError(f"{shown(code)} has both {other!r} and {level!r}. Give it one type.")
        if str(level).startswith("__"):
            raise InputError(
                f"{shown(code)} has the level {level!r}, and formulaic hides names that begin with "
                "two underscores. Rename the level."
            )


def require_seen(code: str, values: pd.Series, seen: Sequence[Any], rows: np.ndarray) -> None:
    """Raise for a level that the fit did not have."""
    known, remedy = values.astype(object).isin(seen), f"The fit knows {listed(seen)}."
    _require(code, values, known, rows, "is a category unseen in the fit", remedy)


def shown(code: str) -> str:
    """Code in backticks, for a message."""
    return code if code[0] == code[-1] == "`" else f"`{code}`"


def _require(
    code: str, values: pd.Series, good: pd.Series, rows: np.ndarray, fault: str, remedy: str
) -> None:
    if not good.all():
        at = int(good.argmin())
        raise InputError(
            f"{shown(code)} at row {rows[at]} {fault}: {values.tolist()[at]!r}. {remedy}"
        )


def _folded(level: str) -> str:
    """Without case, spaces and invisible marks, in one Unicode form."""
    if level.isascii():
        return "".join(level.lower().split())
    letters = normalize("NFKC", normalize("NFKC", level).casefold())
    return "".join(c for c in letters if not c.isspace() and category(c) != "Cf")
