"""Linear hypotheses in text, such as "a = b" or "2 * a - g[T.b] = 1, c = 0"."""

import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from itertools import pairwise

import numpy as np

from l2ejax.errors import InputError
from l2ejax.inputs.tables import listed

Names = Mapping[str, Sequence[int]]
"""The positions in the flat parameters for which each name stands."""

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_BRACKETED = re.compile(r"(?<=[\w`])[(\[].*[)\]]")
_ARITHMETIC = re.compile(rf"[-+*/=,()]|^{_NUMBER}$")
_TOKENS = (
    rf"`(?P<quoted>[^`]*)`|(?P<number>{_NUMBER})(?![\w.])|(?P<sign>==|[-+*/=,()])"
    r"|(?P<unknown>[^-+*/=,()\s]+)"
)


def restrictions(text: str, names: Names, size: int) -> tuple[np.ndarray, np.ndarray]:
    """R and r such that the text says Rθ − r = 0. A name with several entries gives a row each."""
    if positions := _found(text, names):
        return chosen(positions, size), np.zeros(len(positions))
    code, entries = _aliased(text, names)
    rows, constants = [], []
    for equation in code.split(","):
        # formulaic would read a = b = c as a − (b − c), so it is given one side at a time.
        sides = [_side(side, len(entries), text) for side in equation.split("=")]
        for *slopes, constant in [a - b for a, b in pairwise(sides)] or sides:
            used = [(slope, at) for slope, at in zip(slopes, entries, strict=True) if slope]
            if len({len(at) for _, at in used} - {1}) > 1:
                raise InputError(f"The names in {text!r} have different numbers of entries.")
            rows.append(sum((slope * chosen(at, size) for slope, at in used), np.zeros((1, size))))
            constants += [-constant] * len(rows[-1])
    return np.vstack(rows), np.array(constants)


def chosen(positions: Sequence[int], size: int) -> np.ndarray:
    """The rows of the identity matrix at these positions."""
    return (np.array(positions)[:, None] == np.arange(size)).astype(float)


def _key(name: str) -> list[str]:
    """A name without what does not matter: spaces, the kind of quotes, the order of factors."""
    return sorted(re.sub(r"[\s`]", "", name).replace('"', "'").split(":"))


def _found(text: str, names: Names) -> Sequence[int]:
    """What `text` stands for if it is one name, and otherwise nothing."""
    if text in names:
        return names[text]
    alike = [name for name in names if _key(name) == _key(text)]
    if len({tuple(names[name]) for name in alike}) > 1:
        raise InputError(f"{text!r} could be any of {listed(alike)}. Spell it as the fit does.")
    return names[alike[0]] if alike else ()


def _pattern(name: str) -> str:
    letters = re.sub(r"[\s`]", "", name)
    return r"[\s`]*".join("['\"]" if c in "'\"" else re.escape(c) for c in letters)


def _aliased(text: str, names: Names) -> tuple[str, list[Sequence[int]]]:
    """The text with v0, v1, … for its names, which formulaic could not read, and their entries."""
    squeezed = ":".join(_key(text))
    # A name that would also read as arithmetic, such as a-b or 2020, counts only in backticks.
    bare = [name for name in names if not _ARITHMETIC.search(_BRACKETED.sub("", name))]
    bare = [name for name in bare if name.strip() and all(part in squeezed for part in _key(name))]
    known = "|".join(map(_pattern, sorted(bare, key=len, reverse=True))) or "(?!)"
    entries: list[Sequence[int]] = []

    def replaced(token: re.Match[str]) -> str:
        if token["sign"]:
            return f" {token['sign'][0]} "
        if token["number"]:
            return f" {np.format_float_positional(float(token['number']), trim='0')} "
        name = token["quoted"] or token[0]
        if not (positions := _found(name, names)):
            close = get_close_matches(text, names, 1) or get_close_matches(name, names, 1)
            hint = "".join(f" Did you mean {match!r}?" for match in close)
            name = text if "(" in text and "=" not in text else name
            raise InputError(f"`hypothesis` names {name!r}, not one of {listed([*names])}.{hint}")
        entries.append(positions)
        return f" v{len(entries) - 1} "

    return re.sub(rf"(?:{known})(?![^-+*/=,)\s])|{_TOKENS}", replaced, text), entries


def _side(code: str, count: int, text: str) -> np.ndarray:
    """The slopes of one side of an equation in each alias, and then its constant."""
    from formulaic.errors import FormulaicError  # it imports pandas, which a fit does not need
    from formulaic.utils.constraints import LinearConstraints

    code = re.sub(r"(?<=[-+*/])\s*([-+]\s*[\w.]+)", r"(\1)", code)  # formulaic has no `* -`
    try:
        found = LinearConstraints.from_spec(code, [f"v{at}" for at in range(max(count, 1))])
        (slopes,), (value,) = found.constraint_matrix, found.constraint_values
    except (FormulaicError, RuntimeError, ValueError, ZeroDivisionError):
        raise InputError(
            f'{text!r} is not a linear hypothesis such as "a = b" or "2 * a - b = 1, c = 0". '
            "For a product or a ratio of estimates, pass a function of `params`."
        ) from None
    return np.append(slopes[:count], -value)
