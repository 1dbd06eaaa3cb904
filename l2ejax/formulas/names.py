"""Column names in the text of a formula, where neither formulaic nor Python can read them all."""

import ast
import keyword
import re
from collections.abc import Sequence
from unicodedata import normalize

_TOKEN = re.compile(
    r"""(?P<text>(?i:[rbf]{0,2})(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'))"""
    r"|`(?P<quoted>[^`]*)`"
    r"|(?P<word>(?:[\w.]|[^\x00-\x7f\s])+)"
)
_ALIAS = re.compile(r"_(name|text)_([0-9a-f]*)_alias")
_NUMBER = re.compile(r"[\d.]+([eE]\d*)?")
_CALL_OR_KEYWORD = re.compile(r"\s*(\(|=(?!=))")


def quoted(name: str) -> str:
    """`name` as a formula must write it inside a function, where a bare `np` is NumPy."""
    plain = name.isidentifier() and not keyword.iskeyword(name) and normalize("NFKC", name) == name
    return name if plain and name != "np" else f"`{name}`"


def alias(name: str, kind: str = "name") -> str:
    """An ASCII identifier that stands for `name`, and for no other."""
    return f"_{kind}_{name.encode(errors='surrogatepass').hex()}_alias"


def unaliased(identifier: str) -> str:
    """The name that an identifier stands for."""
    return _decoded(found) if (found := _ALIAS.fullmatch(identifier)) else identifier


def identifier(name: str) -> str:
    """What `syntax` calls `name`."""
    return name if quoted(name) == name else alias(name)


def syntax(expression: str) -> ast.expr:
    """An expression's tree, with identifiers in place of the names in backticks."""
    python = _TOKEN.sub(
        lambda token: token[0] if token["quoted"] is None else f" {identifier(token['quoted'])} ",
        expression,
    )
    return ast.parse(python.strip(), mode="eval").body


def masked(formula: str, columns: Sequence[str]) -> str:
    """The formula with an alias for each column and each string."""
    # Keyboards differ in how they write "µ" or "é", so a name may match in its normal form.
    forms: dict[str, list[str]] = {}
    for column in columns:
        forms.setdefault(normalize("NFKC", column), []).append(column)

    def column_for(name: str) -> str | None:
        alike = forms.get(normalize("NFKC", name), [])
        return name if name in alike else alike[0] if len(alike) == 1 else None

    def mask(token: re.Match[str]) -> str:
        if token["text"]:
            return alias(ast.unparse(ast.parse(token["text"], mode="eval")), "text")
        if token["quoted"] is not None:
            return f" {alias(column_for(token['quoted']) or token['quoted'])}"
        word, parts = token[0], token[0].split(".")
        if _NUMBER.fullmatch(word) or (keyword.iskeyword(word) and not _is_operand(token)):
            return word
        # In `Sepal.Length.abs()`, the column is the longest that the dots allow.
        longest = len(parts) - bool(_CALL_OR_KEYWORD.match(formula, token.end()))
        for count in range(longest, int(word.startswith("np.")), -1):
            if column := column_for(".".join(parts[:count])):
                return ".".join([alias(column), *parts[count:]])
        return word

    return _TOKEN.sub(mask, formula)


def unmasked(code: str, formula: str) -> str:
    """A part of the masked `formula`, with names in backticks where they were or must be."""

    def unmask(found: re.Match[str]) -> str:
        text = _decoded(found)
        if found[1] == "text":
            return text
        return f"`{text}`" if f"`{text}`" in formula else quoted(text)

    return _ALIAS.sub(unmask, code)


def _decoded(found: re.Match[str]) -> str:
    return bytes.fromhex(found[2]).decode(errors="surrogatepass")


def _is_operand(token: re.Match[str]) -> bool:
    """Whether a keyword stands where Python could make no sense of it, as in `C(class)`."""
    before, after = token.string[: token.start()].rstrip(), token.string[token.end() :].lstrip()
    if token[0] in ("True", "False", "None"):
        return not before.endswith(("=", ","))
    return not (re.match(r"[\w`'\")\]]", before[-1:]) or re.match(r"[\w`'\"(]", after))
